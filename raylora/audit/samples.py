"""A few of the user's own rows for each adapter, drawn in one pass over the input."""

import json
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raylora.errors import AdapterError, RequestError
from raylora.jobs.inputs.reading import READ_ERROR, REQUEST_SCHEMA, Note
from raylora.reference import Row
from raylora.requests import OPTION_COLUMNS, LoRARequest
from raylora.stage.batch import Batch
from raylora.stage.rows import LISTED_COMPLETION, RowReader, RowRequest
from raylora.stage.settings import StageSettings


@dataclass
class Sample:
    """The rows that name one adapter. `name` is None for the base model."""

    name: str | None
    lora_request: LoRARequest | None = None
    # Each as the reference reads its cells, and as the stage does.
    rows: list[tuple[Row, RowRequest]] = field(default_factory=list)
    # Why some rows, or all of them, could not be run.
    errors: list[str] = field(default_factory=list)


def draw_samples(
    tables: Iterable[pa.Table],
    settings: StageSettings,
    rows_per_adapter: int,
    max_adapters: int | None,
    seed: int,
    note: Note,
) -> list[Sample]:
    """In order of first appearance. Every row of an adapter is equally likely to be drawn."""
    generator = random.Random(seed)
    drawn = _draw_rows(tables, settings, rows_per_adapter, generator, note)
    named = [name for name in drawn if name is not None]
    if max_adapters is not None and len(named) > max_adapters:
        kept = {None, *generator.sample(named, max_adapters)}
        drawn = {name: rows for name, rows in drawn.items() if name in kept}

    reader, names = RowReader(settings), settings.adapter_names()
    defaults = vars(settings) | {column: settings.defaults(column) for column in OPTION_COLUMNS}
    samples = []
    for name, rows in drawn.items():
        samples.append(sample := Sample(name))
        try:
            sample.lora_request = names.resolve(name)
        except AdapterError as error:
            sample.errors.append(str(error))
            continue
        read = reader.over(Batch(pa.Table.from_pylist(rows, REQUEST_SCHEMA)))
        for index, cells in enumerate(rows):
            try:
                request = read(index)
                if cells[LISTED_COMPLETION]:
                    cells["completion"] = json.loads(cells[LISTED_COMPLETION])
                sample.rows.append((Row.read(cells, defaults, settings.task.scores_pairs), request))
            except RequestError as error:
                sample.errors.append(str(error))
    return samples


def _draw_rows(
    tables: Iterable[pa.Table],
    settings: StageSettings,
    count: int,
    generator: random.Random,
    note: Note,
) -> dict[str | None, list[dict[str, Any]]]:
    reservoirs: dict[str | None, list[dict[str, Any]]] = {}
    seen: Counter[str | None] = Counter()
    unreadable, first_error = 0, None
    for table in tables:
        cells = zip(table["model"].to_pylist(), table[READ_ERROR].to_pylist(), strict=True)
        for index, (cell, read_error) in enumerate(cells):
            if read_error is not None:
                unreadable, first_error = unreadable + 1, first_error or read_error
                continue
            name = None if cell in (None, "", settings.model) else cell
            reservoir = reservoirs.setdefault(name, [])
            seen[name] += 1
            place = len(reservoir) if len(reservoir) < count else generator.randrange(seen[name])
            if place < count:
                reservoir[place : place + 1] = table.slice(index, 1).to_pylist()
    if unreadable:
        note(f"{unreadable:,} unreadable row(s) were left out. The first: {first_error}")
    return reservoirs
