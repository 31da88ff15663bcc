"""A job's input as a stream of numbered rows with one schema.

`survey` goes through the files once, to count rows, settle types and refuse what is ambiguous
before any work starts. `Source.chunks` goes through them again, holding one chunk at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylora.errors import ConfigError, RequestError
from raylora.images.slots import MARKER
from raylora.jobs.inputs.column_types import ColumnTypes, to_table
from raylora.jobs.inputs.json_records import ROW_TO_A_LINE
from raylora.jobs.inputs.listing import InputFile, list_files
from raylora.jobs.inputs.lookalikes import lookalike_notes, turns_note
from raylora.jobs.inputs.openai_rows import BatchSurvey, openai_rows
from raylora.jobs.inputs.options import PICTURES, ReadOptions, loosely
from raylora.jobs.inputs.parquet_rows import common_schema, parquet_shape, parquet_tables
from raylora.jobs.inputs.pictures import Pictures
from raylora.jobs.inputs.records import CELL_FORMATS, naming_faults, partition_columns, read_records
from raylora.jobs.inputs.sheet_records import with_sheet
from raylora.jobs.inputs.stage_rows import STAGE_SCHEMA, stage_row
from raylora.jobs.inputs.text import Record, problem, scan
from raylora.openai import requests as openai
from raylora.requests import INPUT_COLUMNS, LIKELIHOOD_COLUMNS
from raylora.storage.paths import StoragePath
from raylora.tasks import TASKS

ROW = "__row__"
READ_ERROR = "__read_error__"
REQUEST_SCHEMA = pa.schema([*STAGE_SCHEMA, (ROW, pa.int64()), (READ_ERROR, pa.string())])

_CHUNK_ROWS = 1024
_CHUNK_CHARS = 4 << 20
_ROWS_TO_RECOGNISE = 100

Note = Callable[[str], None]


def _no_note(text: str) -> None:
    """For callers with nobody to tell."""


class Chunk(NamedTuple):
    """The same rows twice: as the input has them, and as REQUEST_SCHEMA.

    A malformed row's request has only its ROW and its READ_ERROR.
    """

    inputs: pa.Table
    requests: pa.Table


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[InputFile, ...]
    options: ReadOptions
    task: str
    is_openai: bool
    # Of `Chunk.inputs`, and the rows in each file. Both come from the survey.
    schema: pa.Schema
    counts: tuple[int, ...]
    # Whether the job has a `max_tokens` of its own for OpenAI requests that give none.
    job_limits_tokens: bool = False
    # The base model as the user spelt it, where the stage knows it by its absolute path.
    base_name: str | None = None
    # See `BatchSurvey.repeats`.
    repeated_ids: Mapping[int, int] = field(default_factory=dict)
    # Set by `with_pictures`, for a model that takes images.
    pictures: Pictures | None = None

    @property
    def num_rows(self) -> int:
        return sum(self.counts)

    @property
    def names_adapters(self) -> bool:
        return self.is_openai or self._model_column in self.schema.names

    @property
    def has_cells(self) -> bool:
        """Whether every value was read as text."""
        return self.files[0].format in CELL_FORMATS

    @property
    def columns(self) -> list[str]:
        """Those that are read and that the input has, by the stage's names."""
        present = [name for name, at in self.options.sources.items() if at in self.schema.names]
        return present + ["prompt"] * bool(self.options.template)

    def has_plain_prompts(self) -> bool:
        """Whether any row's own text is what the model is given. It may read the input."""
        if not self.is_openai and {"prompt", "text_1"}.isdisjoint(self.columns):
            return False
        for _, requests in self.chunks():
            alone = pc.and_(requests["messages"].is_null(), requests["tokenized_prompt"].is_null())
            text = pc.or_(requests["prompt"].is_valid(), requests["text_1"].is_valid())
            # The engine makes a chat of a picture and its text, unless that marks its place.
            marked = pc.match_substring(requests["prompt"], MARKER).fill_null(False)
            text = pc.and_(text, pc.or_(requests["images"].is_null(), marked))
            if pc.any(pc.and_(alone, text)).as_py():
                return True
        return False

    def chunks(
        self, pending: np.ndarray | None = None, quote_strings: bool = False
    ) -> Iterator[Chunk]:
        """The rows whose entry in `pending` is true, or all of them. See `to_table` for quoting."""
        pending = np.ones(self.num_rows, bool) if pending is None else pending
        first = 0
        for file, count in zip(self.files, self.counts, strict=True):
            wanted = pending[first : first + count]
            if wanted.any():
                # The survey may have been hours ago, and row numbers must mean what they did.
                if scan(file, file.encoding, _no_note).digest != file.digest:
                    raise _changed(file)
                with naming_faults(file):
                    if file.format == "parquet":
                        yield from self._parquet_chunks(file, first, wanted)
                    else:
                        yield from self._text_chunks(file, first, wanted, quote_strings)
            first += count

    def _parquet_chunks(self, file: InputFile, first: int, wanted: np.ndarray) -> Iterator[Chunk]:
        pictured = self.pictures.reads if self.pictures else ()
        used = [name for name in self.schema.names if name in pictured or self.options.reads(name)]
        start = 0
        for table in parquet_tables(file, self.schema, self.options):
            picked = np.flatnonzero(wanted[start : start + len(table)])
            if len(picked):
                inputs = table.take(picked)
                rows = zip((picked + start).tolist(), inputs.select(used).to_pylist(), strict=True)
                requests = [
                    _numbered(self._request(file, values), first + at, file, at + 1)
                    for at, values in rows
                ]
                yield Chunk(inputs, pa.Table.from_pylist(requests, REQUEST_SCHEMA))
            start += len(table)

    def _text_chunks(
        self, file: InputFile, first: int, wanted: np.ndarray, quote_strings: bool
    ) -> Iterator[Chunk]:
        inputs: list[dict[str, Any]] = []
        requests: list[dict[str, Any]] = []
        at, size = -1, 0
        for record in read_records(file, self.options, _no_note):
            for values, request in self._rows(file, record, first + at + 1):
                at += 1
                if at == len(wanted):
                    raise _changed(file)
                if wanted[at]:
                    inputs.append(values)
                    requests.append(_numbered(request, first + at, file, record.line))
            size += record.size
            is_full = len(inputs) >= _CHUNK_ROWS or size >= _CHUNK_CHARS
            if inputs and (is_full or at + 1 == len(wanted)):
                yield Chunk(
                    to_table(inputs, self.schema, quote_strings),
                    pa.Table.from_pylist(requests, REQUEST_SCHEMA),
                )
                inputs, requests = [], []
            size = size if inputs else 0
        if at + 1 != len(wanted):
            raise _changed(file)

    def _rows(
        self, file: InputFile, record: Record, row: int
    ) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        if self.is_openai:
            rows = openai_rows(
                record, self.task, self.job_limits_tokens, self.repeated_ids.get(row)
            )
            return [
                (
                    columns,
                    {READ_ERROR: row} if isinstance(row, str) else self._pictured(file, row, {}),
                )
                for columns, row in rows
            ]
        if record.error:
            return [(record.values, {READ_ERROR: record.error})]
        return [(record.values, self._request(file, record.values))]

    def _request(self, file: InputFile, values: dict[str, Any]) -> dict[str, Any]:
        try:
            images = self.pictures.images(file, values) if self.pictures else None
            request = stage_row(values, self.options, file.format in CELL_FORMATS, bool(images))
            request = self._pictured(file, request | {"images": images or None}, values)
        except RequestError as error:
            return {READ_ERROR: str(error)}
        if file.partition and (
            name := partition_columns(file, self.options).get(self._model_column)
        ):
            if request.get("model") not in (None, "", name):
                return {READ_ERROR: f"its folder names {name!r}, but it names {request['model']!r}"}
            request["model"] = name
        if self.options.default_adapter and not request.get("model"):
            request["model"] = self.options.default_adapter
        return request

    def _pictured(
        self, file: InputFile, request: dict[str, Any], values: dict[str, Any]
    ) -> dict[str, Any]:
        return self.pictures.completed(file, request, values) if self.pictures else request

    @property
    def _model_column(self) -> str:
        return self.options.sources.get("model", "")


def survey(
    input: str, options: ReadOptions | None = None, task: str | None = None, note: Note = _no_note
) -> Source:
    """With no `task`, an OpenAI batch has that of its first request, and any other generates."""
    options = _for_task(options or ReadOptions(), task)
    root = StoragePath.parse(input)
    listed = list_files(root, options.format, note)
    if options.sheet is not None and listed[0].format != "xlsx":
        raise ConfigError(f"--sheet has no meaning for {listed[0].location}, which is no workbook")
    if listed[0].format == PICTURES and not options.template:
        raise ConfigError(
            f'{root} is read as pictures; say what to ask of each, as in --prompt-template "What '
            'is the total?"'
        )
    with ThreadPoolExecutor(8) as pool:
        files = tuple(pool.map(partial(_scan, options=options, note=note), listed))
    source = Source(str(root), files, options, task or "generate", False, pa.schema([]), ())
    if files[0].format == "parquet":
        schemas, counts = zip(*(parquet_shape(file, options) for file in files), strict=True)
        source = replace(source, schema=common_schema(files, schemas), counts=counts)
        _check_columns(source, [schema.names for schema in schemas], note)
        return source
    sample = islice(
        (record.values for file in files for record in read_records(file, options, _no_note)),
        _ROWS_TO_RECOGNISE,
    )
    if requests := [] if options.columns else list(filter(openai.is_openai_request, sample)):
        task = task or next(filter(None, map(openai.url_task, requests)), None)
        return _survey_openai(replace(source, task=task or source.task), note)
    types = ColumnTypes()
    names, counts = zip(*(_survey_text(file, options, types, note) for file in files), strict=True)
    source = replace(source, schema=types.schema(), counts=counts)
    _check_columns(source, names, note)
    return source


def _for_task(options: ReadOptions, task: str | None) -> ReadOptions:
    if task and TASKS[task].scores_completions and not options.task_columns:
        options = replace(options, task_columns=LIKELIHOOD_COLUMNS)
    for name in options.columns.keys() - {*INPUT_COLUMNS, "images", *(options.task_columns or ())}:
        raise ConfigError(f"--column {name} has no meaning for the task {task or 'generate'}")
    return options


def _scan(file: InputFile, options: ReadOptions, note: Note) -> InputFile:
    with naming_faults(file):
        file = scan(file, options.encoding, note)
        return with_sheet(file, options, note) if file.format == "xlsx" else file


def _survey_openai(source: Source, note: Note) -> Source:
    flags = {
        "--param-column": source.options.param_columns,
        "--prompt-template": source.options.prompt_template,
        "--default-adapter": source.options.default_adapter,
    }
    for flag in filter(flags.get, flags):
        raise ConfigError(
            f"{flag} has no meaning for {source.name}: an OpenAI request's prompt, model and "
            "parameters are in its body"
        )
    batch = BatchSurvey(source.task, note)
    counts = tuple(
        sum(map(batch.add, read_records(file, source.options, note))) for file in source.files
    )
    source = replace(source, is_openai=True, schema=openai.OPENAI_SCHEMA, counts=counts)
    return replace(source, repeated_ids=batch.repeats())


def _survey_text(
    file: InputFile, options: ReadOptions, types: ColumnTypes, note: Note
) -> tuple[list[str], int]:
    """The file's column names and its number of rows."""
    names: dict[str, Any] = {}
    count, first_failed, turns = 0, None, None
    for record in read_records(file, options, note):
        count += 1
        types.add(record.values)
        names.update(record.values)
        if record.error and first_failed is None:
            first_failed = record
        if not turns and (turns := turns_note(record.values, options)):
            note(f"{file.location}, {file.place(record.line)}: {turns}")
    if first_failed and not names:
        cause = f"{first_failed.error}. No row of this file can be read"
        remedy = "" if file.format in CELL_FORMATS else f". {ROW_TO_A_LINE}"
        raise problem(file, first_failed.line, cause + remedy)
    if first_failed and names.keys().isdisjoint(options.prompt_sources):
        # The file is about to be refused for its columns, and this may be why.
        note(str(problem(file, first_failed.line, f"{first_failed.error}")))
    return list(names), count


def _check_columns(source: Source, names: Sequence[list[str]], note: Note) -> None:
    """`names` are each file's own columns."""
    options = source.options
    required = [*options.columns.values(), *options.param_columns.values()]
    # Or this file's rows would quietly get the base model. Single JSON rows may leave the key out.
    if source.names_adapters:
        required.append(options.sources["model"])
    for file, count, columns in zip(source.files, source.counts, names, strict=True):
        has = f"its columns are {', '.join(map(repr, columns[:50])) or 'none'}"
        if count and options.template and options.template.columns:
            if missing := options.template.missing_from(options.in_template(columns)):
                raise ConfigError(f"{file.location}: {missing}; {has}")
        elif count and not _has_prompts(columns, options):
            may_wrap = count == 1 and file.format in ("json", "jsonl")
            raise ConfigError(
                f"{file.location} has no column named {' or '.join(options.prompt_sources)}; "
                f"{has}. {options.how_to_name_prompts}"
                + may_wrap
                * f". Does this one object hold all the rows? {ROW_TO_A_LINE}"
            )
        for name in required:
            if count and name not in columns:
                raise ConfigError(f"{file.location} has no column named {name!r}; {has}")

    def tables() -> Iterator[pa.Table]:
        return (chunk.inputs for chunk in source.chunks())

    for text in lookalike_notes(source.schema, tables, options, source.task):
        note(text)


def _has_prompts(columns: list[str], options: ReadOptions) -> bool:
    """A column of pictures keeps its own spelling."""
    spelt = {*columns, *map(loosely, columns if options.template else ())}
    return not spelt.isdisjoint(options.prompt_sources)


def _numbered(request: dict[str, Any], row: int, file: InputFile, position: int) -> dict[str, Any]:
    if READ_ERROR in request:
        request[READ_ERROR] = f"{file.name}, {file.place(position)}: {request[READ_ERROR]}"
    request[ROW] = row
    return request


def _changed(file: InputFile) -> ConfigError:
    return ConfigError(f"{file.location} changed while the job was running")
