"""Turns prompts into tokens, with the tokenizer, template and EOS of the row's own adapter."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from raylora.adapters.files import TOKENIZER_FILES, bears_on_text, json_object
from raylora.errors import RequestError, warning_once
from raylora.requests import Prompt
from raylora.text import tokenizer_files
from raylora.text.chat import ChatTemplate, check_nothing_is_lost, read_chat
from raylora.text.grammar import GrammarCompiler
from raylora.text.templates import Chat, TemplateRenderer
from raylora.text.tokenizer import Tokenizer
from raylora.text.tools import read_tools
from raylora.text.truncation import Tokenization
from raylora.values import as_options, as_text, as_token_ids, shown

# What goes with `messages`. `tool_choice` has no bearing on the tokens: `ReplyReader` reads it.
CHAT_KEYS = ("chat_template_kwargs", "tools", "tool_choice")
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "token_type_ids", "messages", *CHAT_KEYS)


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


@dataclass(frozen=True)
class Shared:
    """What a base's processor has in common with its adapters'."""

    grammars: GrammarCompiler = field(default_factory=GrammarCompiler)
    templates: TemplateRenderer = field(default_factory=TemplateRenderer)
    warn: Callable[[str], None] = field(default_factory=warning_once)


class PromptProcessor:
    """Thread-safe. With no tokenizer it serves token ids only, and all text is empty."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        template: ChatTemplate,
        configured_eos_ids: Sequence[int],
        shared: Shared | None = None,
        response_template: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.response_template = response_template
        self.shared = shared or Shared()
        self._configured_eos_ids = configured_eos_ids
        own = [] if tokenizer is None or tokenizer.eos_id is None else [tokenizer.eos_id]
        self.eos_token_ids = frozenset([*configured_eos_ids, *own])
        # By their files, and shared by adapters that have the same, for as long as any is in use.
        self._tokenizers: WeakValueDictionary[Hashable, Tokenizer] = WeakValueDictionary()
        self._loading = threading.Lock()

    @classmethod
    def load(
        cls,
        source: str,
        revision: str | None,
        trust_remote_code: bool,
        eos_token_ids: Sequence[int],
    ) -> "PromptProcessor":
        tokenizer = tokenizer_files.load_tokenizer(source, revision, trust_remote_code)
        template = getattr(tokenizer.hf, "chat_template", None) if tokenizer else None
        template = template or tokenizer_files.processor_template(source)
        saved = tokenizer_files.response_template(vars(tokenizer.hf)) if tokenizer else None
        return cls(tokenizer, template, eos_token_ids, response_template=saved)

    def for_adapter(self, side_files: Mapping[str, bytes]) -> "PromptProcessor":
        """It may load a tokenizer, so keep the result for as long as the adapter."""
        files = {name: data for name, data in side_files.items() if bears_on_text(name)}
        if not files:
            return self
        tokenizer = self._adapter_tokenizer(files)
        template = tokenizer_files.adapter_template(files) or self.template
        saved = tokenizer_files.response_template(json_object(files, "tokenizer_config.json"))
        processor = PromptProcessor(
            tokenizer,
            template,
            tokenizer_files.adapter_eos_ids(files) or self._configured_eos_ids,
            self.shared,
            saved or (self.response_template if template == self.template else None),
        )
        unchanged = (
            processor.tokenizer is self.tokenizer
            and processor.template == self.template
            and processor.response_template == self.response_template
            and processor.eos_token_ids == self.eos_token_ids
        )
        return self if unchanged else processor

    def _adapter_tokenizer(self, files: Mapping[str, bytes]) -> Tokenizer | None:
        own = {name: files[name] for name in TOKENIZER_FILES if name in files}
        if not own:
            return self.tokenizer
        # Hashes, so that the key keeps no file alive.
        key = frozenset((name, len(data), hash(data)) for name, data in own.items())
        if known := self._tokenizers.get(key):
            return known
        with self._loading:
            tokenizer = self._tokenizers.get(key)
            if tokenizer is None:
                tokenizer = tokenizer_files.load_adapter_tokenizer(own, self.tokenizer)
                # Most trainers save the base's tokenizer unchanged.
                if self.tokenizer is not None and tokenizer.digest == self.tokenizer.digest:
                    tokenizer = self.tokenizer
                self._tokenizers[key] = tokenizer
        return tokenizer

    def decode_token(self, token_id: int) -> str:
        return self.tokenizer.decode_token(token_id) if self.tokenizer else ""

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"{purpose} needs a tokenizer, and the model folder has none; name one with the "
                "engine argument `tokenizer`"
            )
        return self.tokenizer

    def encode(
        self,
        prompt: Prompt,
        tokenization_kwargs: Mapping[str, Any] | None,
        *,
        max_len: int,
        truncate: bool,
        vocab_size: int,
        pair_types: bool,
        generating: bool = True,
        quick: bool = False,
        offsets: bool = False,
    ) -> EncodedPrompt:
        """At most `max_len` tokens, each below `vocab_size`.

        `truncate`: cut an over-long prompt unasked. `pair_types`: the model tells the two texts
        of a pair apart. `generating`: a chat ends by opening the assistant's turn. `quick`: raise
        NotQuickError in place of slow work. `offsets`: make one text a `LocatedText`.
        """
        how = Tokenization.read(tokenization_kwargs, max_len, truncate, generating, quick)
        if offsets:
            how = replace(how, offsets=True)
        if isinstance(prompt, tuple | list) and len(prompt) == 2:
            pair = _prompt_text("text_1", prompt[0]), _prompt_text("text_2", prompt[1])
            encoded = self._from_text(*pair, how, pair_types)
        elif isinstance(prompt, Mapping):
            encoded = self._from_fields(prompt, how, pair_types)
        else:
            encoded = self._from_text(_prompt_text("the prompt", prompt), None, how, pair_types)
        if not encoded.token_ids:
            raise RequestError("the prompt is empty: it has no tokens")
        if (highest := max(encoded.token_ids)) >= vocab_size:
            added = self.tokenizer.added_tokens.get(highest) if self.tokenizer else None
            hint = f"; {added!r} was added to the tokenizer, but no embedding was saved for it"
            raise RequestError(
                f"the prompt has token id {shown(highest)}, outside this row's vocabulary of "
                f"{vocab_size} tokens{hint if added else ''}"
            )
        return encoded

    def _from_fields(
        self, prompt: Mapping[str, Any], how: Tokenization, pair_types: bool
    ) -> EncodedPrompt:
        fields = as_options("prompt", prompt, _PROMPT_KEYS)
        if "prompt_token_ids" in fields:
            # As in vLLM, a `prompt` beside ids is their text.
            self._warn_unread(fields, "prompt_token_ids", ("messages", *CHAT_KEYS))
            return self._from_ids(fields, how, pair_types)
        if "token_type_ids" in fields:
            raise RequestError("token_type_ids go with prompt_token_ids, which is missing")
        if "messages" in fields:
            self._warn_unread(fields, "messages", ("prompt",))
            return self._from_chat(fields, how)
        if "prompt" not in fields:
            raise RequestError("the prompt is null: give prompt, messages or prompt_token_ids")
        self._warn_unread(fields, "prompt", CHAT_KEYS)
        return self._from_text(_prompt_text("the prompt", fields["prompt"]), None, how, pair_types)

    def _warn_unread(self, fields: Mapping[str, Any], used: str, others: Sequence[str]) -> None:
        for other in filter(fields.__contains__, others):
            self.shared.warn(f"a prompt has both {used!r} and {other!r}; {other!r} is ignored")

    def _from_text(
        self, text: str, pair: str | None, how: Tokenization, pair_types: bool
    ) -> EncodedPrompt:
        tokenizer = self.require_tokenizer("a text prompt")
        special = how.add_special_tokens is not False
        first, second = how.enough_of(text, tokenizer), pair and how.enough_of(pair, tokenizer)
        located = how.offsets and pair is None
        ids, details = tokenizer.encode(first, second, special, located)
        # The text may open with the BOS that the tokenizer has just added.
        doubled = special and tokenizer.adds_bos and ids[1:2] == [tokenizer.bos_id]
        # A tokenizer saved with `add_eos_token` would end the text that is to be continued.
        closed = special and how.generating and tokenizer.closing_id in self.eos_token_ids
        part = slice(doubled, len(ids) - closed)
        ids = ids[part]
        types = (
            details.type_ids[part] if pair_types and pair and tokenizer.has_token_types else None
        )
        offsets = details.offsets[part] if located and details.offsets else None
        if len(ids) > how.limit:
            fixed = details.special_tokens_mask[part]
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

    def _from_chat(self, fields: Mapping[str, Any], how: Tokenization) -> EncodedPrompt:
        tokenizer, options = self.require_tokenizer("a chat"), fields.get("chat_template_kwargs")
        tools = read_tools(fields["tools"], how.quick) if "tools" in fields else []
        given = read_chat(self.template, fields["messages"], options, how.generating, tools)
        chat = given._replace(variables=tokenizer.special_tokens | given.variables)
        outcome = self.shared.templates.render(chat, how.quick)
        check_nothing_is_lost(given, outcome, self.shared.warn)
        text = _prompt_text("the rendered chat", outcome.text)
        if tokenizer.sanitizes:
            how.check_chars(len(text))
            ids = self._sanitized_ids(tokenizer, given, how)
        elif how.add_special_tokens:
            return EncodedChat.of(self._from_text(text, None, how, False), given)
        else:  # The template has written the special tokens already.
            ids = tokenizer.encode(how.enough_of(text, tokenizer), None, False).ids
        if len(ids) > how.limit:
            fixed = [ids[0] == tokenizer.bos_id] + [False] * (len(ids) - 1)
            ids = [ids[i] for i in how.kept(fixed, None, tokenizer.hf.truncation_side)]
        return EncodedChat.of(EncodedPrompt(text, ids, None), given)

    def _sanitized_ids(self, tokenizer: Tokenizer, chat: Chat, how: Tokenization) -> list[int]:
        """With control tokens in the row's own text as plain text, as `apply_chat_template` does.

        Its steps are taken apart here, since the template must run within its limits.
        """
        (turns,), _, _, variables = tokenizer.hf._mark_chat_inputs(
            chat.template, [chat.turns], None, None, chat.variables, True, False
        )
        marked = Chat(chat.template, turns, tokenizer.special_tokens | variables)
        text = self.shared.templates.render(marked, how.quick).text
        how.check_chars(len(text))
        return tokenizer.hf(text, add_special_tokens=False, sanitize_control_tokens=True).input_ids

    def _from_ids(
        self, fields: Mapping[str, Any], how: Tokenization, pair_types: bool
    ) -> EncodedPrompt:
        ids = as_token_ids("prompt_token_ids", fields["prompt_token_ids"])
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
            tokenizer = self.tokenizer
            # A head may read the closing token. Text that is continued has none to keep.
            closed = bool(tokenizer and not how.generating and ids[-1] == tokenizer.closing_id)
            side = tokenizer.hf.truncation_side if tokenizer else "right"
            kept = how.kept([False] * (len(ids) - 1) + [closed], None, side)
            ids, types = [ids[i] for i in kept], types and [types[i] for i in kept]
        text = as_text("the prompt", fields["prompt"]) if "prompt" in fields else None
        return EncodedPrompt(text, ids, types if pair_types else None)


def _prompt_text(name: str, value: Any) -> str:
    if text := as_text(name, value):
        return text
    raise RequestError(f"{name} is empty")
