"""Tokenises a prompt the way its task and its weights expect."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from raylora.adapters.adapter import Variant
from raylora.errors import RequestError
from raylora.model.heads.pooling import EmbeddingHead, PoolingHead
from raylora.model.heads.sentence_recipe import SentenceRecipe
from raylora.model.packed import PackedModel
from raylora.requests import Prompt
from raylora.text.prompt_processor import EncodedPrompt, PromptProcessor

# A limit for prompts that are cut afterwards.
_UNCUT = 1 << 24


class PromptEncoder:
    def __init__(self, model: PackedModel, head: PoolingHead | None, max_model_len: int) -> None:
        self._model = model
        self._head = head
        # Generation needs room for one token.
        self._max_len = max_model_len - (head is None)
        description = model.description
        self._types = description.config.type_vocab_size if description.family.token_types else 1

    def encode(
        self,
        prompt: Prompt,
        options: Mapping[str, Any] | None,
        variant: Variant,
        processor: PromptProcessor,
    ) -> EncodedPrompt:
        encode = partial(
            processor.encode,
            tokenization_kwargs=options,
            vocab_size=self._model.vocab_size(variant),
            pair_types=self._types > 1,
            generating=self._head is None,
        )
        if isinstance(self._head, EmbeddingHead):
            encoded = self._for_embedding(encode, prompt, self._head.recipe(variant))
        else:
            encoded = encode(prompt, max_len=self._max_len, truncate=False)
        if encoded.token_type_ids and max(encoded.token_type_ids) >= self._types:
            raise RequestError(f"token_type_ids must be below {self._types} for this model")
        return encoded

    def _for_embedding(
        self, encode: Callable[..., EncodedPrompt], prompt: Prompt, recipe: SentenceRecipe
    ) -> EncodedPrompt:
        max_len = min(self._max_len, recipe.max_length or self._max_len)
        text = prompt.get("prompt") if isinstance(prompt, Mapping) and len(prompt) == 1 else prompt
        if not isinstance(text, str) or not text:
            return encode(prompt, max_len=max_len, truncate=recipe.truncates)
        if recipe.chat_options is None:
            return encode(recipe.read_as(text), max_len=max_len, truncate=recipe.truncates)

        def whole(text: str) -> EncodedPrompt:
            return encode(recipe.read_as(text), max_len=_UNCUT, truncate=False)

        encoded = whole(text)
        if len(encoded.token_ids) <= max_len:
            return encoded
        # The template's closing tokens, which last-token pooling reads, survive the cut.
        closing = _common_ending(whole("a").token_ids, whole("0").token_ids)[-max_len:]
        token_ids = encoded.token_ids[: max_len - len(closing)] + closing
        return EncodedPrompt(encoded.text, token_ids, None)


def _common_ending(first: list[int], second: list[int]) -> list[int]:
    pairs = zip(reversed(first), reversed(second), strict=False)
    length = next((index for index, (a, b) in enumerate(pairs) if a != b), 0)
    return first[len(first) - length :]
