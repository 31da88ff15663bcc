"""Showing users' text on a terminal as text, never as markup or escape sequences."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.text import Text

# Control characters, lone surrogates, line separators, and the marks that reorder a line.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object, *, keep_newlines: bool = False) -> str:
    """`text` with whatever a terminal would act on spelled out, as in `\\x1b`."""

    def spell(match: re.Match[str]) -> str:
        if keep_newlines and match[0] == "\n":
            return "\n"
        return match[0].encode("unicode_escape").decode("ascii")

    return _UNPRINTABLE.sub(spell, str(text))


def plain(text: object, style: str = "", *, keep_newlines: bool = False) -> Text:
    """What to hand to rich in place of a string, which it would read as markup."""
    from rich.text import Text

    return Text(printable(text, keep_newlines=keep_newlines), style=style)
