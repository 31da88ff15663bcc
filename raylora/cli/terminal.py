"""Showing users' text on a terminal as text, never as markup or escape sequences."""

import re

from rich.text import Text

# Control characters, lone surrogates, line separators, and the marks that reorder a line.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` with whatever a terminal would act on spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def plain(text: object, style: str = "") -> Text:
    """What to hand to rich in place of a string, which it would read as markup."""
    return Text(printable(text), style=style)
