"""Writes a grammar in llguidance's Lark, for one tokenizer."""

import json
from collections.abc import Mapping
from typing import Any

from raylora.text.tokenizer import Tokenizer

# Templates write one space after each separator, and some models write none.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Bounded, so that a model that is unsure cannot fill max_tokens with blanks.
BLANKS = r"/[ \n]{1,2}/?"
ANY = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_value(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': _SPACING, **schema}, ensure_ascii=False)}"


class Lark:
    """Each method gives an expression, and keeps the rules that it needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"rule{len(self._names)}")

    def has_token(self, marker: str) -> bool:
        return marker in self._tokenizer.added_ids

    def marker(self, text: str) -> str:
        """A model writes a marker as one token where it has one, and no literal matches that."""
        return f"<[{self._tokenizer.added_ids[text]}]>" if self.has_token(text) else literal(text)

    def until(self, end: str, text: str = ANY) -> str:
        """Text, and then `end` where it first occurs."""
        spelt = self.rule(f"{text} {literal(end)}", "[lazy]")
        return f"({spelt} | /(?s:.+)/? {self.marker(end)})" if self.has_token(end) else spelt

    def text(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])
