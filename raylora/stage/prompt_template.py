"""A prompt made of several columns: `{Subject}: {Body}`, or one question for each picture."""

import datetime
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from raylora.errors import ConfigError, RequestError, some_of
from raylora.values import as_text, is_null, native

# Unlike `str.format`, whatever is between braces is a column's name, dots and colons included.
_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_DOUBLING = "a brace that is meant as text is written twice"
NO_FIELDS = "prompt_template names no column (one is written in braces, as in {Body})"


class PromptTemplate:
    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = list(dict.fromkeys(filter(None, _PIECE.findall(text))))
        if stray := re.search("[{}]", _PIECE.sub("", text)):
            raise ConfigError(f"prompt_template has a {stray[0]!r} around no name; {_DOUBLING}")
        if not text.strip():
            raise ConfigError(f"{NO_FIELDS}, and has no text")

    def missing_from(self, names: Collection[str]) -> str | None:
        """What to say if some of its columns are not among these."""
        if not (missing := [name for name in self.columns if name not in names]):
            return None
        looks_like_json = any('"' in name for name in missing)
        return (
            f"prompt_template names {some_of(map(repr, missing))}, and there is no such column"
            + looks_like_json * f" ({_DOUBLING})"
        )

    def fill(self, cells: Mapping[str, Any], has_images: bool = False) -> str:
        """In one pass, so that a cell's own braces stay text."""
        texts = {name: _text(name, cells.get(name)) for name in self.columns}
        if not (has_images or texts):
            raise RequestError("the row has no image, and prompt_template takes nothing else of it")
        if not (has_images or any(text.strip() for text in texts.values())):
            raise RequestError(
                f"the row has no prompt: there is nothing in {some_of(map(repr, texts))}"
            )
        return _PIECE.sub(lambda piece: texts[piece[1]] if piece[1] else piece[0][0], self._text)


def _text(name: str, cell: Any) -> str:
    cell = native(cell)
    if is_null(cell):
        return ""
    if isinstance(cell, str | bytes):
        return as_text(f"the column {name!r}", cell)
    # A null or a fraction in another row makes floats of a column's whole numbers.
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime.datetime):
        return (cell.date() if cell.timetz() == datetime.time() else cell).isoformat()
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=lambda item: _text(name, item))
    return str(cell)
