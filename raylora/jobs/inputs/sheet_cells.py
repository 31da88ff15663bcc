"""A sheet's cells as text, like a CSV's, so that both give the same rows."""

import datetime
import re
from typing import Any, NamedTuple


class ErrorCell(str):
    """A formula's error, such as `#N/A`, rather than text that spells one."""


class Unsaved(str):
    """A formula whose value is not in the file. Its text is empty."""


class Row(NamedTuple):
    """Rows and columns are numbered from 1. Empty cells are left out."""

    number: int
    cells: dict[int, str]

    @property
    def filled(self) -> dict[int, str]:
        return {column: text for column, text in self.cells.items() if text.strip()}


def cell_text(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    # Excel shows 15 digits, and those after them are the noise of its arithmetic.
    text = str(value) if isinstance(value, int) else f"{value:.15g}"
    # The format `000` is how a sheet shows the name 007.
    is_padded = text.isdigit() and re.fullmatch("0+", number_format)
    return text.zfill(len(number_format)) if is_padded else text
