"""A prompt to embed, classify or score, as the library that trained its head would read it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeGuard

from raylora.errors import RequestError
from raylora.model.heads.head import Pooling
from raylora.model.heads.text_recipe import TextRecipe
from raylora.params import PoolingParams
from raylora.requests import Prompt
from raylora.text.prompt_processor import CHAT_KEYS, EncodedPrompt, PromptProcessor
from raylora.text.truncation import Tokenization
from raylora.values import as_dict, as_list, parse_json

Encode = partial[EncodedPrompt]
# More tokens than a template writes around a few letters.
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
    read = recipe.read_as(prefix, texts) if texts else _as_given(prompt, prefix, params, recipe)
    encoded = encode(read)
    if recipe.restores_closing and _is_chat(read):
        encoded = _with_closing_tokens(encoded, encode, read, max_len)
    if recipe.pools_prefix or not texts or tokenizer is None:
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


def _texts(prompt: Prompt) -> tuple[str, ...]:
    """A text or a pair. Empty for a chat or tokens, and for what `encode` is to refuse."""
    given: object = prompt
    if isinstance(prompt, Mapping):
        fields = {name for name, value in prompt.items() if value is not None}
        given = prompt["prompt"] if fields.difference(CHAT_KEYS) == {"prompt"} else None
    texts = tuple(given) if isinstance(given, tuple | list) and len(given) == 2 else (given,)
    return texts if all(isinstance(text, str) and text for text in texts) else ()


def _is_chat(prompt: Prompt) -> TypeGuard[Mapping[str, Any]]:
    if not isinstance(prompt, Mapping):
        return False
    return prompt.get("prompt_token_ids") is None and prompt.get("messages") is not None


def _as_given(prompt: Prompt, prefix: str, params: PoolingParams, recipe: TextRecipe) -> Prompt:
    """Tokens stay as they are. So does a chat, unless the model reads all its texts as chats."""
    if recipe.chat_options is not None and _is_chat(prompt):
        own = as_dict("chat_template_kwargs", prompt.get("chat_template_kwargs"))
        given = prompt["messages"]
        given = parse_json("messages", given) if isinstance(given, str) else given
        turns = as_list("messages", given)
        chat = recipe.chat(prefix if turns else "", turns)
        return {**prompt, **chat, "chat_template_kwargs": {**recipe.chat_options, **own}}
    if params.prompt_name is not None and isinstance(prompt, Mapping):
        raise RequestError("prompt_name applies to a text, and not to messages or token ids")
    return prompt


def _with_closing_tokens(
    encoded: EncodedPrompt, encode: Encode, chat: Mapping[str, Any], max_len: int
) -> EncodedPrompt:
    """What the template writes last, which last-token pooling reads, survives a cut.

    It is the ending that the chat keeps whatever its turns say.
    """
    how = Tokenization.read(encode.keywords["tokenization_kwargs"], max_len, True, False, False)
    if len(encoded.token_ids) < how.limit:
        return encoded

    def backwards(text: str) -> list[int]:
        turns = [
            turn if turn["role"] == "system" else {**turn, "content": text}
            for turn in chat["messages"]
        ]
        options = {"add_special_tokens": how.add_special_tokens}
        whole = encode(
            {**chat, "messages": turns}, tokenization_kwargs=options, max_len=_PROBE_TOKENS
        )
        return whole.token_ids[::-1]

    first, second = backwards("0"), backwards("1 2 3 4")
    length = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 0)
    closing = first[: min(length, how.limit)][::-1]
    return encoded._replace(token_ids=encoded.token_ids[: how.limit - len(closing)] + closing)


def _warn_of_written_prefix(text: str, recipe: TextRecipe, warn: Callable[[str], None]) -> None:
    for name, prefix in recipe.prompts.items():
        if prefix and text.startswith(prefix):
            warn(
                f"a text opens with the model's prompt {prefix!r:.60}, which is then pooled, "
                "though the model was trained to leave it out; take it off, and set "
                f"prompt_name={name!r:.60} in pooling_params"
            )
