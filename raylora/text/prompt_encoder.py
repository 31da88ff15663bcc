"""Turns prompts into tokens, with the tokenizer, template and EOS of the row's own adapter."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from raylora.attempts import Attempt, attempt_each, only
from raylora.errors import RequestError
from raylora.requests import Prompt
from raylora.text.chat import check_nothing_is_lost, read_chat
from raylora.text.placeholders import Placeholders
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.templates import Chat
from raylora.text.tokenizer import Tokenizer, Tokens
from raylora.text.tools import read_tools
from raylora.text.truncation import Tokenization
from raylora.values import as_options, as_text, as_token_ids, shown

# What goes with `messages`. `tool_choice` has no bearing on the tokens: `ReplyReader` reads it.
CHAT_KEYS = ("chat_template_kwargs", "tools", "tool_choice")
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "token_type_ids", "messages", *CHAT_KEYS)
# Tokenising takes about 120 bytes a character, so one call to the tokenizer stops near this many.
_CHARS_AT_ONCE = 100_000


class EncodedPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    token_type_ids: list[int] | None


class LocatedText(EncodedPrompt):
    """It also has the start and end of each token's characters in the text."""

    offsets: list[tuple[int, int]]

    @classmethod
    def of(cls, encoded: EncodedPrompt, offsets: list[tuple[int, int]]) -> "LocatedText":
        made = cls(*encoded)
        made.offsets = offsets
        return made


class EncodedChat(EncodedPrompt):
    """It also has what the template was given, which says how a reply is to be read."""

    chat: Chat

    @classmethod
    def of(cls, encoded: EncodedPrompt, chat: Chat) -> "EncodedChat":
        made = cls(*encoded)
        made.chat = chat
        return made


class _Text(NamedTuple):
    """A prompt that has been read as far as the tokenizer."""

    text: str
    # Enough of the text, and of a pair's second text.
    first: str
    second: str | None = None
    chat: Chat | None = None


@dataclass(frozen=True)
class PromptEncoder:
    """Gives each prompt at most `max_len` tokens, all below `vocab_size`."""

    processor: PromptProcessor
    tokenization_kwargs: Mapping[str, Any] | None
    max_len: int
    # Cut an over-long prompt unasked.
    truncate: bool
    vocab_size: int
    # The model tells the two texts of a pair apart.
    pair_types: bool
    # A chat ends by opening the assistant's turn.
    generating: bool = True
    # Raise NotQuickError in place of slow work.
    quick: bool = False
    # Make one text a `LocatedText`.
    offsets: bool = False
    # For a single row that has images.
    images: Placeholders | None = None

    @cached_property
    def how(self) -> Tokenization:
        limits = self.max_len, self.truncate, self.generating, self.quick
        return Tokenization.read(self.tokenization_kwargs, *limits)

    def __call__(self, prompt: Prompt) -> EncodedPrompt:
        return only(self.each([prompt]))

    def each(self, prompts: Iterable[Attempt[Prompt]]) -> list[Attempt[EncodedPrompt]]:
        """Their texts go to the tokenizer together."""
        rows: list[Any] = attempt_each(self._read, prompts)
        for special, places in self._text_batches(rows):
            texts, tokenizer = [rows[i] for i in places], self.processor.require_tokenizer("text")
            pairs = [(text.first, text.second) for text in texts]
            tokens = tokenizer.encode_each(pairs, special, self.offsets)
            for i, row in zip(places, attempt_each(self._from_tokens, tokens, texts), strict=True):
                rows[i] = row
        return attempt_each(self._checked, rows)

    def _text_batches(self, rows: list[Any]) -> Iterator[tuple[bool, list[int]]]:
        """The places of texts that one call can tokenise, and whether they get special tokens."""
        places: dict[bool, list[int]] = {False: [], True: []}
        chars = 0
        for place, row in enumerate(rows):
            if type(row) is _Text:
                places[self._adds_special_tokens(row)].append(place)
                chars += len(row.first) + len(row.second or "")
            if chars > _CHARS_AT_ONCE or place == len(rows) - 1:
                yield from (batch for batch in places.items() if batch[1])
                places, chars = {False: [], True: []}, 0

    def _adds_special_tokens(self, text: _Text) -> bool:
        # A chat's template has written them already.
        asked = self.how.add_special_tokens
        return text.chat is None if asked is None else asked

    def _read(self, prompt: Prompt) -> EncodedPrompt | _Text:
        how = self.how  # Its faults are named before the prompt's.
        if isinstance(prompt, str):
            return self._text(how, _prompt_text("the prompt", prompt))
        if isinstance(prompt, (dict, Mapping)):
            return self._from_fields(prompt)
        if isinstance(prompt, tuple | list) and len(prompt) == 2:
            first, second = _prompt_text("text_1", prompt[0]), _prompt_text("text_2", prompt[1])
            return self._text(how, first, second)
        return self._text(how, _prompt_text("the prompt", prompt))

    def _checked(self, encoded: EncodedPrompt) -> EncodedPrompt:
        if not encoded.token_ids:
            raise RequestError("the prompt is empty: it has no tokens")
        if (highest := max(encoded.token_ids)) >= self.vocab_size:
            tokenizer = self.processor.tokenizer
            added = tokenizer.added_tokens.get(highest) if tokenizer else None
            hint = f"; {added!r} was added to the tokenizer, but no embedding was saved for it"
            raise RequestError(
                f"the prompt has token id {shown(highest)}, outside this row's vocabulary of "
                f"{self.vocab_size} tokens{hint if added else ''}"
            )
        return encoded

    def _from_fields(self, prompt: Mapping[str, Any]) -> EncodedPrompt | _Text:
        if is_bare_ids(prompt):
            return self._from_ids(prompt)
        fields = as_options("prompt", prompt, _PROMPT_KEYS)
        if "prompt_token_ids" in fields:
            # As in vLLM, a `prompt` beside ids is their text.
            self._warn_unread(fields, "prompt_token_ids", ("messages", *CHAT_KEYS))
            return self._from_ids(fields)
        if "token_type_ids" in fields:
            raise RequestError("token_type_ids go with prompt_token_ids, which is missing")
        if "messages" in fields:
            self._warn_unread(fields, "messages", ("prompt",))
            return self._from_chat(fields)
        if "prompt" not in fields:
            raise RequestError("the prompt is null: give prompt, messages or prompt_token_ids")
        self._warn_unread(fields, "prompt", CHAT_KEYS)
        return self._text(self.how, _prompt_text("the prompt", fields["prompt"]))

    def _warn_unread(self, fields: Mapping[str, Any], used: str, others: Sequence[str]) -> None:
        for other in filter(fields.__contains__, others):
            message = f"a prompt has both {used!r} and {other!r}; {other!r} is ignored"
            self.processor.shared.warn(message)

    def _text(self, how: Tokenization, text: str, pair: str | None = None) -> _Text:
        tokenizer = self.processor.require_tokenizer("a text prompt")
        first = self.images.expand(text, "the prompt") if self.images else text
        return _Text(text, how.enough_of(first, tokenizer), pair and how.enough_of(pair, tokenizer))

    def _from_tokens(self, tokens: Tokens, given: _Text) -> EncodedPrompt:
        how, tokenizer = self.how, self.processor.require_tokenizer("text")
        if given.chat is None:
            return self._from_text(tokens, given, tokenizer)
        if how.add_special_tokens:
            return EncodedChat.of(self._from_text(tokens, given, tokenizer), given.chat)
        return self._cut_chat(given.text, tokens.ids, given.chat, tokenizer)

    def _from_text(self, tokens: Tokens, given: _Text, tokenizer: Tokenizer) -> EncodedPrompt:
        how, (ids, details), (text, first, pair, _) = self.how, tokens, given
        special, eos_ids = how.add_special_tokens is not False, self.processor.eos_token_ids
        # The text may open with the BOS that the tokenizer has just added.
        doubled = special and tokenizer.adds_bos and ids[1:2] == [tokenizer.bos_id]
        # A tokenizer saved with `add_eos_token` would end the text that is to be continued.
        closed = special and how.generating and tokenizer.closing_id in eos_ids
        part = slice(doubled, len(ids) - closed)
        ids = ids[part]
        typed = pair and self.pair_types and tokenizer.has_token_types
        types = details.type_ids[part] if typed else None
        located = self.offsets and pair is None
        offsets = details.offsets[part] if located and details.offsets else None
        if len(ids) > how.limit:
            fixed = tokenizer.added_mask(tokens, special)[part]
            fixed[0] |= doubled
            length = len(tokenizer.encode(first, None, False).ids) - doubled if pair else None
            kept = how.kept(fixed, length, tokenizer.hf.truncation_side)
            ids, types = [ids[i] for i in kept], types and [types[i] for i in kept]
            offsets = offsets and [offsets[i] for i in kept]
        if offsets and len(first) < len(text):
            shifts = [how.skipped_before(start, text, first, tokenizer) for start, _ in offsets]
            offsets = [(a + by, b + by) for (a, b), by in zip(offsets, shifts, strict=True)]
        encoded = EncodedPrompt(None if pair else text, ids, types)
        return LocatedText.of(encoded, offsets) if offsets else encoded

    def _from_chat(self, fields: Mapping[str, Any]) -> EncodedPrompt | _Text:
        processor, how, options = self.processor, self.how, fields.get("chat_template_kwargs")
        tokenizer = processor.require_tokenizer("a chat")
        tools = read_tools(fields["tools"], how.quick) if "tools" in fields else []
        template = (self.images and self.images.template) or processor.template
        given = read_chat(template, fields["messages"], options, how.generating, tools)
        chat = given._replace(variables=tokenizer.special_tokens | given.variables)
        outcome = processor.shared.templates.render(chat, how.quick)
        check_nothing_is_lost(given, outcome, processor.shared.warn)
        text = _prompt_text("the rendered chat", outcome.text)
        if not tokenizer.sanitizes:
            return _Text(text, how.enough_of(self._with_images(text), tokenizer), chat=given)
        how.check_chars(len(text))
        return self._cut_chat(text, self._sanitized_ids(tokenizer, given), given, tokenizer)

    def _with_images(self, chat: str) -> str:
        return self.images.expand(chat, "the rendered chat") if self.images else chat

    def _cut_chat(self, text: str, ids: list[int], chat: Chat, tokenizer: Tokenizer) -> EncodedChat:
        if len(ids) > self.how.limit:
            fixed = [ids[0] == tokenizer.bos_id] + [False] * (len(ids) - 1)
            ids = [ids[i] for i in self.how.kept(fixed, None, tokenizer.hf.truncation_side)]
        return EncodedChat.of(EncodedPrompt(text, ids, None), chat)

    def _sanitized_ids(self, tokenizer: Tokenizer, chat: Chat) -> list[int]:
        """With control tokens in the row's own text as plain text, as `apply_chat_template` does.

        Its steps are taken apart here, since the template must run within its limits.
        """
        (turns,), _, _, variables = tokenizer.hf._mark_chat_inputs(
            chat.template, [chat.turns], None, None, chat.variables, True, False
        )
        marked = Chat(chat.template, turns, tokenizer.special_tokens | variables)
        text = self.processor.shared.templates.render(marked, self.how.quick).text
        text = self._with_images(text)
        self.how.check_chars(len(text))
        return tokenizer.hf(text, add_special_tokens=False, sanitize_control_tokens=True).input_ids

    def _from_ids(self, fields: Mapping[str, Any]) -> EncodedPrompt:
        how, pair_types = self.how, self.pair_types
        ids = as_token_ids("prompt_token_ids", fields["prompt_token_ids"])
        if self.images:
            ids = self.images.expand_ids(ids, self.processor.require_tokenizer("an image"))
        types = None
        if "token_type_ids" in fields:
            types = as_token_ids("token_type_ids", fields["token_type_ids"])
            if len(types) != len(ids):
                raise RequestError(f"there are {len(types)} token_type_ids for {len(ids)} tokens")
            if max(types, default=0) > pair_types:
                allowed = "0 or 1" if pair_types else "0, as this model has no token types"
                raise RequestError(f"token_type_ids must each be {allowed}")
        if len(ids) > how.limit:
            how.check_may_cut(f"{len(ids)} tokens")
            # Whichever side is cut, the middle of a very long list goes.
            for values in (ids, types or []):
                del values[how.limit : -how.limit]
            tokenizer = self.processor.tokenizer
            # A head may read the closing token. Text that is continued has none to keep.
            closed = bool(tokenizer and not how.generating and ids[-1] == tokenizer.closing_id)
            side = tokenizer.hf.truncation_side if tokenizer else "right"
            kept = how.kept([False] * (len(ids) - 1) + [closed], None, side)
            ids, types = [ids[i] for i in kept], types and [types[i] for i in kept]
        text = as_text("the prompt", fields["prompt"]) if "prompt" in fields else None
        return EncodedPrompt(text, ids, types if pair_types else None)


def is_bare_ids(prompt: Any) -> bool:
    """The usual prompt of a large call, which has no other field to look at."""
    return type(prompt) is dict and len(prompt) == 1 and prompt.get("prompt_token_ids") is not None


def _prompt_text(name: str, value: Any) -> str:
    if text := as_text(name, value):
        return text
    raise RequestError(f"{name} is empty")
