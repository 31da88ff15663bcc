"""A few of the user's own rows for each adapter, drawn in one pass over the input."""

import json
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raylora.audit.pictures import generated_picture
from raylora.errors import AdapterError, RequestError
from raylora.images.slots import image_slots
from raylora.jobs.inputs.pictures import Pictures
from raylora.jobs.inputs.reading import READ_ERROR, REQUEST_SCHEMA, Note
from raylora.reference import Row
from raylora.requests import OPTION_COLUMNS, LoRARequest
from raylora.stage.batch import Batch
from raylora.stage.rows import LISTED_COMPLETION, RowReader, RowRequest
from raylora.stage.settings import StageSettings
from raylora.values import parse_json

# Wide, since a model that cuts pictures into tiles then makes few.
_PICTURE_SIZE = (448, 112)
_TASKS_WITH_IMAGES = ("generate", "likelihood", "embed", "classify")

Cells = dict[str, Any]


@dataclass
class Sample:
    """The rows that name one adapter. `name` is None for the base model."""

    name: str | None
    lora_request: LoRARequest | None = None
    # Each as the reference reads its cells, and as the stage does.
    rows: list[tuple[Row, RowRequest]] = field(default_factory=list)
    # Why some rows, or all of them, could not be run.
    errors: list[str] = field(default_factory=list)
    # A row of generated pictures, if none of `rows` has an image, and why that could not be run.
    generated: tuple[Row, RowRequest] | None = None
    image_errors: list[str] = field(default_factory=list)


def draw_samples(
    tables: Iterable[pa.Table],
    settings: StageSettings,
    rows_per_adapter: int,
    max_adapters: int | None,
    seed: int,
    note: Note,
    pictures: Pictures | None = None,
    generated_pictures: int = 0,
) -> list[Sample]:
    """In order of first appearance. Rows with images are drawn apart from those without.

    `pictures` is the input's, and None unless the model takes images.
    """
    generator = random.Random(seed)
    drawn = _draw_rows(tables, settings, rows_per_adapter, generator, note)
    named = [name for name in drawn if name is not None]
    if max_adapters is not None and len(named) > max_adapters:
        kept = {None, *generator.sample(named, max_adapters)}
        drawn = {name: rows for name, rows in drawn.items() if name in kept}

    reader, names = RowReader(settings, pictures is not None), settings.adapter_names()
    defaults = vars(settings) | {column: settings.defaults(column) for column in OPTION_COLUMNS}

    def read(cells: Cells) -> tuple[Row, RowRequest]:
        if pictures and pictures.sends_bytes:
            cells = pictures.with_bytes(cells)
        request = reader.over(Batch(pa.Table.from_pylist([cells], REQUEST_SCHEMA)))(0)
        if cells[LISTED_COMPLETION]:
            cells["completion"] = json.loads(cells[LISTED_COMPLETION])
        return Row.read(cells, defaults, settings.task.scores_pairs), request

    generates = pictures and generated_pictures and settings.task.name in _TASKS_WITH_IMAGES
    samples = []
    for name, rows in drawn.items():
        samples.append(sample := Sample(name))
        try:
            sample.lora_request = names.resolve(name)
        except AdapterError as error:
            sample.errors.append(str(error))
            continue
        for cells in rows:
            try:
                sample.rows.append(read(cells))
            except RequestError as error:
                sample.errors.append(str(error))
        if generates and sample.rows and not any(map(_has_images, rows)):
            sample.generated = read(_generated_row(name, generated_pictures, seed, settings))
    return samples


def _generated_row(name: str | None, count: int, seed: int, settings: StageSettings) -> Cells:
    images = [{"bytes": generated_picture(seed + n, _PICTURE_SIZE)} for n in range(count)]
    return dict.fromkeys(REQUEST_SCHEMA.names) | {
        "model": name or settings.model,
        "prompt": "What is the total?",
        "images": [image | {"path": None} for image in images],
        "completion": "It is unclear." if settings.task.scores_completions else None,
    }


def _has_images(cells: Cells) -> bool:
    if cells["images"] or "image" not in (cells["messages"] or ""):
        return bool(cells["images"])
    try:
        return bool(image_slots(parse_json("messages", cells["messages"])))
    except RequestError:
        return False


def _draw_rows(
    tables: Iterable[pa.Table],
    settings: StageSettings,
    count: int,
    generator: random.Random,
    note: Note,
) -> dict[str | None, list[Cells]]:
    # By adapter, and whether the rows have images. Each row of one is equally likely to be drawn.
    reservoirs: dict[tuple[str | None, bool], list[Cells]] = {}
    seen: Counter[tuple[str | None, bool]] = Counter()
    unreadable, first_error = 0, None
    for table in tables:
        rows = table.select(["model", READ_ERROR, "images", "messages"]).to_pylist()
        for index, cells in enumerate(rows):
            if (read_error := cells[READ_ERROR]) is not None:
                unreadable, first_error = unreadable + 1, first_error or read_error
                continue
            name = None if cells["model"] in (None, "", settings.model) else cells["model"]
            reservoir = reservoirs.setdefault(kind := (name, _has_images(cells)), [])
            seen[kind] += 1
            place = len(reservoir) if len(reservoir) < count else generator.randrange(seen[kind])
            if place < count:
                reservoir[place : place + 1] = table.slice(index, 1).to_pylist()
    if unreadable:
        note(f"{unreadable:,} unreadable row(s) were left out. The first: {first_error}")
    drawn: dict[str | None, list[Cells]] = {}
    for (name, _), reservoir in reservoirs.items():
        drawn.setdefault(name, []).extend(reservoir)
    return drawn
