"""Arrow values as a spreadsheet's cells: empty, a truth value, a finite number, or text."""

import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa

from raylora.jobs.inputs.reading import ROW
from raylora.jobs.writing.jsonl import ROWS_AT_ONCE, as_json, as_plain_text
from raylora.stage.images import without_pixels

Cell = bool | int | float | Decimal | str | None

# A spreadsheet may take text that starts with one of these for a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def cell_rows(tables: Iterable[pa.Table], has_pictures: bool = False) -> Iterator[list[Cell]]:
    """With `has_pictures`, a few words stand for bytes: nobody reads a photo's base64 in a cell."""
    for table in tables:
        kept = [at for at, name in enumerate(table.column_names) if name != ROW]
        for batch in table.select(kept).to_batches(ROWS_AT_ONCE):
            for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                yield list(map(_cell, map(_briefly, values) if has_pictures else values))


def _briefly(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _briefly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_briefly, value))
    return without_pixels(value) if isinstance(value, bytes | str) else value


def _cell(value: Any) -> Cell:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int | Decimal):
        return value
    return as_json(value) if isinstance(value, list | tuple | dict) else as_plain_text(value)
