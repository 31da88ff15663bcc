"""Parquet input, a batch at a time. Columns keep their Arrow types."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from raylora.errors import ConfigError
from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import ReadOptions, named_twice

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 1024


def parquet_shape(file: InputFile, options: ReadOptions) -> tuple[pa.Schema, int]:
    """The file's columns, as `parquet_tables` gives them, and its number of rows."""
    with _open(file) as parquet:
        schema = _tidy(file, parquet.schema_arrow.empty_table(), options).schema
        return schema, parquet.metadata.num_rows


def common_schema(files: Sequence[InputFile], schemas: Sequence[pa.Schema]) -> pa.Schema:
    common = schemas[0]
    for file, schema in zip(files, schemas, strict=True):
        try:
            common = pa.unify_schemas([common, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise ConfigError(
                f"{file.location} has a column of another type than the files before it: {error}"
            ) from None
    return common


def parquet_tables(file: InputFile, schema: pa.Schema, options: ReadOptions) -> Iterator[pa.Table]:
    with _open(file) as parquet:
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
        rows = min(max(_BATCH_BYTES // (row_bytes + 1), 1), _BATCH_ROWS)
        for batch in parquet.iter_batches(rows, use_threads=False):
            table = _tidy(file, pa.Table.from_batches([batch]), options)
            absent = set(schema.names) - set(table.column_names)
            columns = [
                pa.nulls(len(table), field.type) if field.name in absent else table[field.name]
                for field in schema
            ]
            yield pa.Table.from_arrays(columns, schema=schema)


@contextmanager
def _open(file: InputFile) -> Iterator[pq.ParquetFile]:
    try:
        with file.location.open() as stream:
            # Unbuffered, a whole row group is read at once, and one can be the whole file.
            yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"cannot read {file.location} as Parquet: {error}") from None


def _tidy(file: InputFile, table: pa.Table, options: ReadOptions) -> pa.Table:
    columns: dict[str, pa.ChunkedArray | pa.Array] = {}
    for name, column in zip(options.respell(table.column_names), table.columns, strict=True):
        if name in columns:
            cause = named_twice("columns", name, table.column_names)
            raise ConfigError(f"{file.location}: {cause}")
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_string_view(column.type):
            column = column.cast(pa.string())
        columns[name] = column
    for name, value in zip(options.respell(file.partition), file.partition.values(), strict=True):
        columns.setdefault(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
    return pa.table(columns)
