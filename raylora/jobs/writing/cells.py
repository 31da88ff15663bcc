"""Arrow values as a spreadsheet's cells: empty, a truth value, a finite number, or text."""

import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa

from raylora.jobs.inputs.reading import ROW
from raylora.jobs.writing.jsonl import ROWS_AT_ONCE, as_json, as_plain_text

Cell = bool | int | float | Decimal | str | None

# A spreadsheet may take text that starts with one of these for a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def cell_rows(tables: Iterable[pa.Table]) -> Iterator[list[Cell]]:
    for table in tables:
        kept = [at for at, name in enumerate(table.column_names) if name != ROW]
        for batch in table.select(kept).to_batches(ROWS_AT_ONCE):
            for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                yield list(map(_cell, values))


def _cell(value: Any) -> Cell:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int | Decimal):
        return value
    return as_json(value) if isinstance(value, list | tuple | dict) else as_plain_text(value)
