"""Writing results as one Parquet or JSONL file, in input order and in level memory."""

import base64
import datetime
import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raylora.jobs.inputs.column_types import is_json_text
from raylora.jobs.inputs.reading import ROW

_ROWS_AT_ONCE = 256


def write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    with pq.ParquetWriter(file, schema.remove(schema.get_field_index(ROW))) as writer:
        for table in tables:
            writer.write_table(table.drop_columns(ROW))


def plain_rows(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    """Each row as Python values, with columns of JSON text as the values that they came from."""
    for table in tables:
        encoded = [field.name for field in table.schema if is_json_text(field)]
        for batch in table.drop_columns(ROW).to_batches(_ROWS_AT_ONCE):
            for row in batch.to_pylist():
                for name in encoded:
                    row[name] = row[name] and json.loads(row[name])
                yield row


def write_jsonl(rows: Iterable[dict[str, Any]], file: BinaryIO) -> None:
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_as_text)
    for row in rows:
        try:
            line = encoder.encode(row)
        except ValueError:
            line = encoder.encode(_finite(row))
        # Legal in JSON, but many readers split lines at them.
        for separator in "\x85\u2028\u2029":
            line = line.replace(separator, f"\\u{ord(separator):04x}")
        file.write(f"{line}\n".encode())


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def in_row_order(
    tables: Iterable[pa.Table], schema: pa.Schema, window_rows: int, scratch: str | None
) -> Iterator[pa.Table]:
    """Deal the rows into windows of consecutive numbers on disk, then sort one window at a time.

    The file has no name, so a kill leaves nothing behind in `scratch`.
    """
    batches_of: dict[int, list[int]] = defaultdict(list)
    written = 0
    with tempfile.TemporaryFile(dir=scratch) as spill:
        options = pa.ipc.IpcWriteOptions(compression="lz4")
        with pa.ipc.new_file(spill, schema, options=options) as writer:
            for table in tables:
                table = table.sort_by(ROW)
                windows = table[ROW].to_numpy() // window_rows
                for window, start, count in zip(
                    *np.unique(windows, return_index=True, return_counts=True), strict=True
                ):
                    for batch in table.slice(start, count).to_batches():
                        writer.write_batch(batch)
                        batches_of[int(window)].append(written)
                        written += 1
        spill.flush()
        reader = pa.ipc.open_file(spill)
        for window in sorted(batches_of):
            yield pa.Table.from_batches(map(reader.get_batch, batches_of[window])).sort_by(ROW)
