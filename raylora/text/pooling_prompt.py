"""A prompt to embed, classify or score, as the library that trained its head would read it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeGuard

from raylora.attempts import Attempt, attempt_each
from raylora.errors import RequestError
from raylora.model.heads.head import Pooling
from raylora.model.heads.text_recipe import TextRecipe
from raylora.params import PoolingParams
from raylora.requests import Prompt
from raylora.text.prompt_encoder import CHAT_KEYS, EncodedPrompt, PromptEncoder, is_bare_ids
from raylora.values import as_dict, as_list, parse_json

# More tokens than a template writes around a few letters.
_PROBE_TOKENS = 1 << 16


class PoolingEncoder:
    """For rows that share their parameters and their head."""

    def __init__(
        self, encode: PromptEncoder, params: PoolingParams, recipe: TextRecipe | None
    ) -> None:
        self._params, self._recipe, self._encode, self._prefix = params, recipe, encode, ""
        tokenizer = encode.processor.tokenizer
        pad_id = tokenizer.pad_id if tokenizer else None
        self._pooling = Pooling(params.dimensions, params.use_activation, pad_token_id=pad_id)
        if recipe is not None:
            max_len = min(encode.max_len, recipe.max_length or encode.max_len)
            self._encode = replace(encode, max_len=max_len, truncate=True)
            self._prefix = recipe.prefix(params.prompt_name)
        elif params.prompt_name is not None:
            raise RequestError(
                "prompt_name needs the prompts in sentence-transformers' files, and neither the "
                "model nor the adapter has them; put the prompt in the text"
            )

    def each(self, prompts: list[Prompt]) -> list[Attempt[tuple[EncodedPrompt, Pooling]]]:
        read = attempt_each(self._read, prompts)
        return attempt_each(self._with_pooling, self._encode.each(read), prompts, read)

    def _read(self, prompt: Prompt) -> Prompt:
        if (recipe := self._recipe) is None:
            return prompt
        if texts := _texts(prompt):
            return recipe.read_as(self._prefix, texts)
        return _as_given(prompt, self._prefix, self._params, recipe)

    def _with_pooling(
        self, encoded: EncodedPrompt, prompt: Prompt, read: Prompt
    ) -> tuple[EncodedPrompt, Pooling]:
        recipe, processor = self._recipe, self._encode.processor
        if recipe is not None and recipe.restores_closing and _is_chat(read):
            encoded = _with_closing_tokens(encoded, self._encode, read)
        if recipe is None or recipe.pools_prefix or not (texts := _texts(prompt)):
            return encoded, self._pooling
        if not self._prefix:
            _warn_of_written_prefix(texts[0], recipe, processor.shared.warn)
            return encoded, self._pooling
        if self._prefix_tokens >= len(encoded.token_ids):
            raise RequestError(
                f"the model leaves its prompt {self._prefix!r:.60} out of pooling, and no token of "
                "the text comes after it"
            )
        return encoded, self._pooling._replace(skipped=self._prefix_tokens)

    @cached_property
    def _prefix_tokens(self) -> int:
        assert self._recipe is not None
        tokenizer = self._encode.processor.require_tokenizer("a text prompt")
        alone = self._encode(self._recipe.read_as(self._prefix, ("",))).token_ids
        return len(alone) - (alone[-1] in tokenizer.hf.all_special_ids)


def _texts(prompt: Prompt) -> tuple[str, ...]:
    """A text or a pair. Empty for a chat or tokens, and for what `encode` is to refuse."""
    if isinstance(prompt, str):
        return (prompt,) if prompt else ()
    if is_bare_ids(prompt):
        return ()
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
    encoded: EncodedPrompt, encode: PromptEncoder, chat: Mapping[str, Any]
) -> EncodedPrompt:
    """What the template writes last, which last-token pooling reads, survives a cut.

    It is the ending that the chat keeps whatever its turns say.
    """
    how = encode.how
    if len(encoded.token_ids) < how.limit:
        return encoded

    def backwards(text: str) -> list[int]:
        turns = [
            turn if turn["role"] == "system" else {**turn, "content": text}
            for turn in chat["messages"]
        ]
        options = {"add_special_tokens": how.add_special_tokens}
        uncut = replace(encode, tokenization_kwargs=options, max_len=_PROBE_TOKENS, images=None)
        return uncut({**chat, "messages": turns}).token_ids[::-1]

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
