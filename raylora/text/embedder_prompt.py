"""A text as a sentence-transformers model reads it."""

from collections.abc import Callable, Mapping

from raylora.model.heads.sentence_recipe import SentenceRecipe
from raylora.requests import Prompt
from raylora.text.prompt_processor import EncodedPrompt

# A limit for prompts that are cut afterwards.
_UNCUT = 1 << 24


def encode_for_embedder(
    encode: Callable[..., EncodedPrompt], prompt: Prompt, recipe: SentenceRecipe, max_len: int
) -> EncodedPrompt:
    """The tokens that sentence-transformers would give. `encode` lacks only its length limits."""
    max_len = min(max_len, recipe.max_length or max_len)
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
