"""Writing results as one file, in level memory. The file's extension gives its kind."""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from raylora.extras import require_extra
from raylora.jobs.inputs.reading import ROW, Note
from raylora.jobs.writing.cells import cell_rows
from raylora.jobs.writing.delimited import write_delimited
from raylora.jobs.writing.jsonl import plain_rows, write_jsonl
from raylora.jobs.writing.workbook import check_size, write_workbook
from raylora.openai.answers import answers

FILE_KINDS = ("parquet", "jsonl", "csv", "tsv", "xlsx")

Writer = Callable[[Iterable[pa.Table], BinaryIO], None]


def check_installed(kind: str | None) -> None:
    if kind == "xlsx":
        require_extra("excel", "openpyxl", "writing a workbook")


def check_room(kind: str | None, schema: pa.Schema, num_rows: int) -> None:
    """Call before computing: it refuses a table that this kind of file cannot hold."""
    if kind == "xlsx":
        check_size(num_rows, len(_without_row(schema)))


def writer(
    kind: str | None,
    schema: pa.Schema,
    note: Note,
    batch_model: str | None = None,
    has_pictures: bool = False,
) -> Writer:
    """It writes every column but ROW. `batch_model` is the base's name, for an OpenAI batch."""
    written = _without_row(schema)

    def write(tables: Iterable[pa.Table], file: BinaryIO) -> None:
        if kind == "parquet":
            with pq.ParquetWriter(file, written) as parquet:
                for table in tables:
                    parquet.write_table(table.select(written.names))
        elif kind == "jsonl":
            rows = plain_rows(tables)
            write_jsonl(answers(rows, batch_model) if batch_model else rows, file)
        elif kind == "xlsx":
            write_workbook(written.names, cell_rows(tables, has_pictures), file, note)
        else:
            delimiter = "\t" if kind == "tsv" else ","
            write_delimited(written.names, cell_rows(tables, has_pictures), file, delimiter, note)

    return write


def _without_row(schema: pa.Schema) -> pa.Schema:
    return schema.remove(schema.get_field_index(ROW)) if ROW in schema.names else schema
