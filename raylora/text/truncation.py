"""Reads `tokenization_kwargs`, and decides which of an over-long prompt's tokens stay."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raylora.errors import RequestError
from raylora.values import as_choice, as_options, as_switch, as_whole

_KEYS = (
    "add_special_tokens",
    "truncation",
    "max_length",
    "truncation_side",
    "truncate_prompt_tokens",
)
_STRATEGIES = ("longest_first", "only_first", "only_second", "do_not_truncate")


@dataclass(frozen=True, slots=True)
class Tokenization:
    # None: yes for text, and no for a rendered chat.
    add_special_tokens: bool | None
    limit: int
    strategy: str
    # None: the tokenizer's own.
    side: str | None

    @classmethod
    def read(cls, kwargs: Any, max_len: int, truncate: bool, generating: bool) -> "Tokenization":
        options = as_options("tokenization_kwargs", kwargs, _KEYS)
        special, side = options.get("add_special_tokens"), options.get("truncation_side")
        if special is not None:
            special = as_switch("add_special_tokens", special)
        if side is not None:
            side = as_choice("truncation_side", side, ("left", "right"))

        limit = max_len
        if "max_length" in options:
            limit, truncate = min(limit, as_whole("max_length", options["max_length"], 1)), True
        if "truncate_prompt_tokens" in options:
            count = as_whole("truncate_prompt_tokens", options["truncate_prompt_tokens"], -1)
            if count == 0:
                raise RequestError("truncate_prompt_tokens must be -1 or at least 1, not 0")
            limit, truncate = limit if count == -1 else min(limit, count), True
            side = side or ("left" if generating else None)

        strategy = options.get("truncation", truncate)
        if not isinstance(strategy, str):
            strategy = "longest_first" if as_switch("truncation", strategy) else "do_not_truncate"
        strategy = as_choice("truncation", strategy, _STRATEGIES)
        return cls(special, max_len if strategy == "do_not_truncate" else limit, strategy, side)

    def kept(self, fixed: Sequence[int], first_length: int | None, default_side: str) -> list[int]:
        """The positions that stay, as transformers chooses them.

        `fixed` marks the special tokens, which always stay. For a pair, `first_length` counts the
        first text's tokens.
        """
        too_long = f"the prompt has {len(fixed)} tokens and the limit is {self.limit}"
        if self.strategy == "do_not_truncate":
            raise RequestError(
                f"{too_long}; shorten it, raise max_model_len, or pass "
                'tokenization_kwargs={"truncation": true}'
            )
        content = [position for position, special in enumerate(fixed) if not special]
        room = self.limit - (len(fixed) - len(content))
        if first_length is None:
            shares = [(content, room)]
        else:
            first, second = content[:first_length], content[first_length:]
            first_share = self._first_share(len(first), len(second), room)
            shares = [(first, first_share), (second, room - first_share)]
        if any(share < min(1, len(text)) for text, share in shares):
            raise RequestError(f"{too_long}; truncation ({self.strategy}) would leave no text")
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
