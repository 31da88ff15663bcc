"""Reads `tokenization_kwargs`, and decides what stays of an over-long prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raylora.errors import NotQuickError, RequestError
from raylora.text.tokenizer import Tokenizer
from raylora.values import as_choice, as_options, as_switch, as_whole

_KEYS = (
    "add_special_tokens",
    "truncation",
    "max_length",
    "truncation_side",
    "truncate_prompt_tokens",
)
_STRATEGIES = ("longest_first", "only_first", "only_second", "do_not_truncate")
# Tokenising takes about 120 bytes a character. No text is tokenised past the larger of these.
_MAX_CHARS = 1_000_000
_MAX_CHARS_PER_TOKEN = 16
# A text up to this long is tokenised whole, in a few hundredths of a second.
_QUICK_CHARS = 50_000
# Tokens this near to a cut in the text may not be those of the whole text.
_SPARE_TOKENS = 512
# Enough of a text's start to hold its BOS.
_START_CHARS = 64


@dataclass(frozen=True, slots=True)
class Tokenization:
    # None: yes for text, and no for a rendered chat.
    add_special_tokens: bool | None
    limit: int
    strategy: str
    # None: the tokenizer's own.
    side: str | None
    generating: bool
    # Whether other rows are waiting behind this one.
    quick: bool

    @classmethod
    def read(
        cls, kwargs: Any, max_len: int, truncate: bool, generating: bool, quick: bool
    ) -> "Tokenization":
        options = as_options("tokenization_kwargs", kwargs, _KEYS)
        special, side = options.get("add_special_tokens"), options.get("truncation_side")
        if special is not None:
            special = as_switch("add_special_tokens", special)
        if side is not None:
            side = as_choice("truncation_side", side, ("left", "right"))
        elif generating:  # What is to be answered comes last.
            side = "left"

        limit = max_len
        if "max_length" in options:
            limit, truncate = min(limit, as_whole("max_length", options["max_length"], 1)), True
        if "truncate_prompt_tokens" in options:
            count = as_whole("truncate_prompt_tokens", options["truncate_prompt_tokens"], -1)
            if count == 0:
                raise RequestError("truncate_prompt_tokens must be -1 or at least 1, not 0")
            limit, truncate = limit if count == -1 else min(limit, count), True

        strategy = options.get("truncation", truncate)
        if not isinstance(strategy, str):
            strategy = "longest_first" if as_switch("truncation", strategy) else "do_not_truncate"
        strategy = as_choice("truncation", strategy, _STRATEGIES)
        limit = max_len if strategy == "do_not_truncate" else limit
        return cls(special, limit, strategy, side, generating, quick)

    def enough_of(self, text: str, tokenizer: Tokenizer) -> str:
        """The text; or, of a very long one, a part that truncates to the same tokens."""
        if len(text) <= _QUICK_CHARS:
            return text
        size = max(_QUICK_CHARS + 1, 8 * self.limit)
        while True:
            self.check_chars(min(size, len(text)))
            if size >= len(text):
                return text
            keeps_end = (self.side or tokenizer.hf.truncation_side) == "left"
            part = text[:_START_CHARS] + text[-size:] if keeps_end else text[:size]
            if len(tokenizer.encode(part, None, False).ids) > self.limit + _SPARE_TOKENS:
                self.check_may_cut(f"{len(text):,} characters, which make too many tokens,")
                return part
            size = min(2 * size, max(size + 1, self._max_chars))

    def skipped_before(self, offset: int, text: str, part: str, tokenizer: Tokenizer) -> int:
        """How many characters `enough_of` left out before this place in the part that it gave."""
        keeps_end = (self.side or tokenizer.hf.truncation_side) == "left"
        return len(text) - len(part) if keeps_end and offset >= _START_CHARS else 0

    def check_chars(self, count: int) -> None:
        """Raises unless so many characters may be tokenised, here and now."""
        if count > self._max_chars:
            raise RequestError(
                f"the prompt is too long to tokenise: the limit is {self._max_chars:,} characters "
                f"for {self.limit} tokens"
            )
        if self.quick and count > _QUICK_CHARS:
            raise NotQuickError("a long text")

    @property
    def _max_chars(self) -> int:
        return max(_MAX_CHARS, _MAX_CHARS_PER_TOKEN * self.limit)

    def check_may_cut(self, length: str) -> None:
        if self.strategy == "do_not_truncate":
            cut = '{"truncation": true}'
            if self.generating:  # Cut to the limit, it would have room for one token.
                cut = '{"max_length": N}, with an N that leaves room for the answer'
            raise RequestError(
                f"the prompt has {length} and the limit is {self.limit}; shorten it, raise "
                f"max_model_len if the model has more, or truncate with tokenization_kwargs={cut}"
                " (in an OpenAI request, with truncate_prompt_tokens)"
            )

    def kept(self, fixed: Sequence[int], first_length: int | None, default_side: str) -> list[int]:
        """The positions that stay, as transformers chooses them.

        `fixed` marks the special tokens, which always stay. For a pair, `first_length` counts the
        first text's tokens.
        """
        self.check_may_cut(f"{len(fixed)} tokens")
        content = [position for position, special in enumerate(fixed) if not special]
        room = self.limit - (len(fixed) - len(content))
        if first_length is None:
            shares = [(content, room)]
        else:
            first, second = content[:first_length], content[first_length:]
            first_share = self._first_share(len(first), len(second), room)
            shares = [(first, first_share), (second, room - first_share)]
        if any(share < min(1, len(text)) for text, share in shares):
            raise RequestError(
                f"the prompt is longer than the limit of {self.limit} tokens, and truncation "
                f"({self.strategy}) would leave no text"
            )
        kept = [position for position, special in enumerate(fixed) if special]
        for text, share in shares:
            kept += text[-share:] if (self.side or default_side) == "left" else text[:share]
        return sorted(kept)

    def _first_share(self, first: int, second: int, room: int) -> int:
        if self.strategy == "only_first":
            return room - second
        if self.strategy == "only_second":
            return first
        shorter = min(first, second, room // 2)
        return shorter if first <= second else room - shorter
