"""A text as a sentence-transformers model reads it."""

from typing import Any

from raylora.params import PoolingParams
from raylora.text.pooling_prompt import encode_for_pooling


def encode_for_embedder(encode: Any, prompt: Any, recipe: Any, max_len: int) -> Any:
    return encode_for_pooling(encode, prompt, PoolingParams(), recipe, None, max_len)[0]
