"""Compares the rows that an earlier version committed with how this one reads the same input."""

import numpy as np
import pyarrow as pa

from raylora.jobs.inputs.reading import READ_ERROR, ROW, Source
from raylora.jobs.resume.parts import Parts
from raylora.jobs.resume.summary import has_failed

# Raise it when the same bytes can give other rows than before.
READING = 2


def has_other_columns(source: Source, now: pa.Schema, committed: pa.Schema) -> bool:
    if now.names != committed.names:
        return True
    count = len(source.schema)
    return _is_parsed(source) and now.types[:count] != committed.types[:count]


def misread_rows(source: Source, parts: Parts, done: np.ndarray, quote_strings: bool) -> np.ndarray:
    """For each row, whether its result is for other values, or for a row that cannot be read."""
    marks = np.zeros(source.num_rows, np.int64)
    unreadable, misread = np.zeros((2, source.num_rows), bool)
    for inputs, requests in source.chunks(done, quote_strings):
        rows = requests[ROW].to_numpy()
        marks[rows] = _marks(source, inputs)
        unreadable[rows] = requests[READ_ERROR].is_valid().to_numpy()
    for table in parts.tables():
        rows = table[ROW].to_numpy()
        was_computed = ~has_failed(table).to_numpy()
        misread[rows] = (marks[rows] != _marks(source, table)) | (unreadable[rows] & was_computed)
    return misread


def _marks(source: Source, table: pa.Table) -> list[int]:
    """A part starts with the input's columns."""
    if not _is_parsed(source):
        return [0] * len(table)
    columns = (column.to_pylist() for column in table.columns[: len(source.schema)])
    return [hash(repr(values)) for values in zip(*columns, strict=True)]


def _is_parsed(source: Source) -> bool:
    """Parquet's values and types leave nothing to interpret."""
    return source.files[0].format != "parquet"
