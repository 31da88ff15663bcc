"""A file's rows as records, in any format but Parquet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from raylora.errors import ConfigError
from raylora.jobs.inputs.csv_records import csv_records
from raylora.jobs.inputs.json_records import json_records
from raylora.jobs.inputs.json_tables import unwrapped
from raylora.jobs.inputs.listing import InputFile, partition_of
from raylora.jobs.inputs.options import PICTURES, ReadOptions, named_twice
from raylora.jobs.inputs.sheet_records import sheet_records
from raylora.jobs.inputs.text import Record

# Every value in these is text.
CELL_FORMATS = ("csv", "tsv", "xlsx")


def partition_columns(file: InputFile, options: ReadOptions) -> dict[str, str | None]:
    """The columns that the file's `name=value` folders give it."""
    return dict(zip(options.respell(file.partition), file.partition.values(), strict=True))


def read_records(
    file: InputFile, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    """The file's rows, with the wanted columns spelt as they are wanted."""
    partition = partition_columns(file, options)
    if file.format == PICTURES:
        named = enumerate(file.pictures, 1)
        records: Iterator[Record] = (
            Record(at, partition_of(name) | {"image": name}) for at, name in named
        )
    elif file.format == "xlsx":
        records = sheet_records(file, options, note)
    elif file.format in CELL_FORMATS:
        records = csv_records(file, options, note)
    else:
        records = unwrapped(file, json_records(file), options, note)
    keys: list[str] = []
    spelt: list[str] = []
    with naming_faults(file):
        for record in records:
            if keys != (given := list(record.values)):
                keys, spelt = given, options.respell(given)
            if keys != spelt:
                record.values = dict(zip(spelt, record.values.values(), strict=True))
                if len(record.values) < len(keys):
                    twice = max(spelt, key=spelt.count)
                    record = Record(record.line, {}, named_twice("keys", twice, keys))
            if partition and not record.error:
                record.values = partition | record.values
            yield record


@contextmanager
def naming_faults(file: InputFile) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise ConfigError(f"cannot read {file.location}: {error}") from None
