"""A prompt to embed, classify or score, as the library that trained its head would read it."""

from collections.abc import Callable, Mapping
from functools import partial

from raylora.errors import RequestError
from raylora.model.heads.head import Pooling
from raylora.model.heads.text_recipe import TextRecipe
from raylora.params import PoolingParams
from raylora.requests import Prompt
from raylora.text.prompt_processor import EncodedPrompt, PromptProcessor
from raylora.text.truncation import Tokenization

Encode = partial[EncodedPrompt]
# More tokens than a template writes around one letter.
_PROBE_TOKENS = 1 << 16


def encode_for_pooling(
    encode: Encode,
    prompt: Prompt,
    params: PoolingParams,
    recipe: TextRecipe | None,
    processor: PromptProcessor,
    max_len: int,
) -> tuple[EncodedPrompt, Pooling]:
    """`encode` lacks only its length limits."""
    tokenizer = processor.tokenizer
    pad_token_id = tokenizer.hf.pad_token_id if tokenizer else None
    pooling = partial(Pooling, params.dimensions, params.use_activation, pad_token_id=pad_token_id)
    if recipe is None:
        if params.prompt_name is not None:
            raise RequestError(
                "prompt_name needs the prompts in sentence-transformers' files, and neither the "
                "model nor the adapter has them; put the prompt in the text"
            )
        return encode(prompt, max_len=max_len, truncate=False), pooling()

    max_len = min(max_len, recipe.max_length or max_len)
    encode = partial(encode, max_len=max_len, truncate=True)
    prefix, texts = recipe.prefix(params.prompt_name), _texts(prompt)
    if texts is None:
        return encode(_as_given(prompt, prefix, params, recipe)), pooling()
    encoded = encode(recipe.read_as(prefix, texts))
    if recipe.chat_options is not None:
        how = Tokenization.read(encode.keywords["tokenization_kwargs"], max_len, True, False, False)
        if len(encoded.token_ids) == how.limit:
            encoded = _with_closing_tokens(encoded, encode, how, recipe, len(texts))
    if recipe.pools_prefix or tokenizer is None:
        return encoded, pooling()
    if not prefix:
        _warn_of_written_prefix(texts[0], recipe, processor.shared.warn)
        return encoded, pooling()
    alone = encode(recipe.read_as(prefix, ("",))).token_ids
    skipped = len(alone) - (alone[-1] in tokenizer.hf.all_special_ids)
    if skipped >= len(encoded.token_ids):
        raise RequestError(
            f"the model leaves its prompt {prefix!r:.60} out of pooling, and no token of the text "
            "comes after it"
        )
    return encoded, pooling(skipped)


def _texts(prompt: Prompt) -> tuple[str, ...] | None:
    """A text or a pair. None for a chat or tokens, and for what `encode` is to refuse."""
    given: object = prompt
    if isinstance(prompt, Mapping):
        fields = [name for name, value in prompt.items() if value is not None]
        given = prompt["prompt"] if fields == ["prompt"] else None
    texts = tuple(given) if isinstance(given, tuple | list) and len(given) == 2 else (given,)
    return texts if all(isinstance(text, str) and text for text in texts) else None


def _as_given(prompt: Prompt, prefix: str, params: PoolingParams, recipe: TextRecipe) -> Prompt:
    """Tokens stay as they are. So does a chat, unless the model reads all its texts as chats."""
    if not isinstance(prompt, Mapping):
        return prompt
    messages = prompt.get("messages") if prompt.get("prompt_token_ids") is None else None
    options = prompt.get("chat_template_kwargs") or {}
    if recipe.chat_options is not None and isinstance(messages, list) and messages:
        if isinstance(options, Mapping):
            options = {**recipe.chat_options, **options}
        return {**prompt, **recipe.chat(prefix, messages), "chat_template_kwargs": options}
    if params.prompt_name is not None:
        raise RequestError("prompt_name applies to a text, and not to messages or token ids")
    return prompt


def _with_closing_tokens(
    cut: EncodedPrompt, encode: Encode, how: Tokenization, recipe: TextRecipe, count: int
) -> EncodedPrompt:
    """The template's closing tokens, which last-token pooling reads, survive the cut."""
    options = {"add_special_tokens": how.add_special_tokens}
    whole = partial(encode, tokenization_kwargs=options, max_len=_PROBE_TOKENS)
    first, second = (whole(recipe.read_as("", (text,) * count)).token_ids for text in "a0")
    pairs = zip(reversed(first), reversed(second), strict=False)
    length = next((index for index, (a, b) in enumerate(pairs) if a != b), 0)
    length = min(length, len(cut.token_ids))
    kept = cut.token_ids[: len(cut.token_ids) - length]
    return cut._replace(token_ids=kept + first[len(first) - length :])


def _warn_of_written_prefix(text: str, recipe: TextRecipe, warn: Callable[[str], None]) -> None:
    for name, prefix in recipe.prompts.items():
        if prefix and text.startswith(prefix):
            warn(
                f"a text opens with the model's prompt {prefix!r:.60}, which is then pooled, "
                "though the model was trained to leave it out; take it off, and set "
                f"prompt_name={name!r:.60} in pooling_params"
            )
