"""Results as JSON: a row to a line, or one value as text."""

import base64
import datetime
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from raylora.jobs.inputs.column_types import is_json_text
from raylora.jobs.inputs.reading import ROW

ROWS_AT_ONCE = 256


def plain_rows(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    """Each row as Python values, with columns of JSON text as the values that they came from."""
    for table in tables:
        encoded = [field.name for field in table.schema if is_json_text(field)]
        for batch in table.drop_columns(ROW).to_batches(ROWS_AT_ONCE):
            for row in batch.to_pylist():
                for name in encoded:
                    row[name] = row[name] and json.loads(row[name])
                yield row


def write_jsonl(rows: Iterable[dict[str, Any]], file: BinaryIO) -> None:
    for line in map(as_json, rows):
        # Legal in JSON, but many readers split lines at them.
        for separator in "\x85\u2028\u2029":
            line = line.replace(separator, f"\\u{ord(separator):04x}")
        file.write(f"{line}\n".encode())


def as_plain_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=as_plain_text)


def as_json(value: Any) -> str:
    try:
        return _ENCODER.encode(value)
    except ValueError:
        return _ENCODER.encode(_finite(value))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
