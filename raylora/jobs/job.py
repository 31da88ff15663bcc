"""A job from files to files, which the same command finishes however often it is stopped."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raylora.config import EngineConfig
from raylora.errors import ConfigError, RayLoRAError
from raylora.jobs.advice import Advice, advise
from raylora.jobs.computing import Computation, Connect, Watcher, noting_interrupts
from raylora.jobs.images import allowing, with_pictures
from raylora.jobs.inputs.options import ReadOptions
from raylora.jobs.inputs.reading import ROW, Note, Source, survey
from raylora.jobs.inputs.stage_rows import PARAM_HOMES
from raylora.jobs.resume.identity import READ_DIFFERENTLY, changed_adapters, identify
from raylora.jobs.resume.output import OpenOutput, Output
from raylora.jobs.resume.parts import Progress
from raylora.jobs.resume.picture_marks import redo_mended_pictures, survey_pictures
from raylora.jobs.resume.rereading import READING, has_other_columns, misread_rows
from raylora.jobs.resume.summary import Summary, has_failed
from raylora.jobs.rows import JobRows
from raylora.jobs.writing import check_room, writer
from raylora.stage.settings import StageSettings
from raylora.storage.paths import StoragePath
from raylora.storage.uris import absolute, public_name
from raylora.tasks import TASKS


@dataclass(frozen=True)
class Job:
    input: str
    output: str
    model: str
    # None: an OpenAI batch has its own, and any other input generates.
    task: str | None = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    stage_arguments: Mapping[str, Any] = field(default_factory=dict)
    # The rest of `infer`'s arguments. They have no bearing on results.
    tuning: Mapping[str, Any] = field(default_factory=dict)
    retry_failed: bool = False
    redo_changed_adapters: bool = False
    commit_seconds: float = 60.0
    # Whether the engines may be on other machines than the input.
    on_cluster: bool = False


@dataclass(frozen=True)
class Outcome:
    whole_job: Summary
    this_run: Summary
    # From asking for the engines to the last commit.
    seconds: float
    summary_file: str
    advice: Advice


@noting_interrupts()
def run_job(job: Job, connect: Connect, watcher: Watcher) -> Outcome:
    """`connect` is called only if there are rows to compute."""
    output = Output(job.output)
    output.check_apart(StoragePath.parse(job.input))
    if job.task:
        # A survey can take minutes, and a typo should not wait for it.
        StageSettings(job.model, job.task, **job.stage_arguments)
    watcher.phase("reading the input")
    source = survey(job.input, job.read_options, job.task, watcher.note)
    source, arguments = _plan(job, add_pictures(job, source, watcher.note))
    settings = StageSettings(absolute(job.model), **arguments)
    check_fit(source, settings)
    job_rows = partial(JobRows, source, return_token_ids=settings.return_token_ids)
    check_room(output.file_kind, job_rows().schema, source.num_rows)
    total, is_jsonl = source.num_rows, output.file_kind == "jsonl"
    if source.is_openai and is_jsonl and settings.return_token_ids:
        raise ConfigError(
            "--return-token-ids adds a column, for which the Batch output format has no place; "
            "write a .parquet file or a folder"
        )
    if not total:
        watcher.note(f"{source.name} holds no rows")
    if source.is_openai and output.file_kind in ("csv", "tsv", "xlsx"):
        watcher.note("the output is a table of results; a .jsonl one has the Batch output format")
    pictures = survey_pictures(source)
    watcher.phase("checking for earlier results")
    identity = identify(source, settings)
    with output.open(identity) as opened:
        redo_mended_pictures(source, pictures.marks, output, opened, watcher.note)
        if opened.published:
            progress = Progress(np.zeros(total, bool), opened.published)
        else:
            progress = opened.parts.progress(total)
        if discard_stale(job, progress.summary, settings, output, opened, watcher.note):
            progress = opened.parts.progress(total)
        committed = opened.parts.schema()
        rows = job_rows(is_jsonl and source.is_openai and settings.task.generates, committed)
        if progress.pending.any():
            progress = _one_reading(source, rows, output, opened, progress, watcher.note)
            note_columns(rows, watcher.note)
        pending, summary = progress
        work = Computation(opened.parts, watcher, total, summary.rows, summary.failed_rows)
        with work.noted():
            if pending.any():
                read = partial(rows.pending, np.packbits(pending), is_jsonl)
                everything = {"model": settings.model, **arguments, **pictures.tuning, **job.tuning}
                work.run(
                    rows, read, everything, connect, public_name(job.model), job.commit_seconds
                )
                pending, summary = opened.parts.progress(total)
                if pending.any():
                    raise RayLoRAError(f"{pending.sum():,} rows have no result")
            watcher.phase(f"writing the output's {total:,} rows")
            advice, schema = advise(summary, source, settings), committed or rows.schema
            batch_model = public_name(job.model) if source.is_openai else None
            write = writer(
                output.file_kind, schema, watcher.note, batch_model, source.pictures is not None
            )
            opened.finish(summary, asdict(advice), schema, write)
    return Outcome(summary, work.this_run, work.seconds, str(output.state / "summary.json"), advice)


def add_pictures(job: Job, source: Source, note: Note) -> Source:
    engine_kwargs = job.stage_arguments.get("engine_kwargs") or {}
    engine = EngineConfig.from_kwargs(absolute(job.model), source.task, engine_kwargs)
    return with_pictures(source, job.input, engine, note, job.on_cluster)


def _plan(job: Job, source: Source) -> tuple[Source, dict[str, Any]]:
    """The source and the stage's arguments, now that the input's kind is known."""
    arguments = {**job.stage_arguments, "task_type": source.task, "should_continue_on_error": True}
    if source.is_openai and TASKS[source.task].generates:
        defaults = arguments.get("sampling_params") or {}
        source = replace(source, job_limits_tokens="max_tokens" in defaults)
        # In that format, a chat request that sets no limit has none.
        arguments["sampling_params"] = {"max_tokens": None, **defaults}
    return replace(source, base_name=job.model), allowing(source, arguments)


def check_fit(source: Source, settings: StageSettings) -> None:
    default = source.options.default_adapter
    replace(settings, default_adapter=default).check_default_adapter(remote=True)
    if source.is_openai and settings.chats:
        raise ConfigError(
            f"--chat and --system have no meaning for {source.name}: an OpenAI request's url says "
            "whether it is a chat, and its messages are whole"
        )
    needs_names = settings.adapter_names().configured or settings.require_adapter
    if source.num_rows and needs_names and not (source.names_adapters or default):
        raise ConfigError(
            f"{source.name} has no 'model' column to say which adapter each row needs; its columns "
            f"are {', '.join(map(repr, source.schema.names[:50]))}. Name one with --model-column, "
            "or give every row one adapter with --default-adapter"
        )
    for param in source.options.param_columns:
        if PARAM_HOMES[param] != settings.task.params_column:
            raise ConfigError(f"{param} has no meaning for the task {source.task}")


def discard_stale(
    job: Job,
    summary: Summary,
    settings: StageSettings,
    output: Output,
    opened: OpenOutput,
    note: Note,
) -> bool:
    """Discards the results that are to be computed again. False if there are none."""
    changed = changed_adapters(summary, settings)
    if changed and not job.redo_changed_adapters:
        remedy = "Put it back, pass --redo-changed-adapters"
        raise output.refusal([change.description for change in changed.values()], remedy)
    # Rows that cannot be computed again are kept: the store may only be down.
    for label, change in list(changed.items()):
        if not change.readable:
            note(f"{change.description}; its finished rows are kept")
            del changed[label]
    if not changed and not (job.retry_failed and summary.failed_rows):
        return False

    def unwanted(table: pa.Table) -> pa.Array:
        labels = zip(table["lora_name"].to_pylist(), table["lora_digest"].to_pylist(), strict=True)
        stale = np.array([label in changed for label in labels], bool)
        return pa.array(stale | (has_failed(table).to_numpy() & job.retry_failed))

    opened.reopen()
    opened.parts.discard(unwanted)
    return True


def _one_reading(
    source: Source,
    rows: JobRows,
    output: Output,
    opened: OpenOutput,
    progress: Progress,
    note: Note,
) -> Progress:
    """Before rows are added to an earlier version's: those that it misread become pending."""
    if opened.reading == READING:
        return progress
    if (committed := opened.parts.schema()) is not None:
        if has_other_columns(source, rows.schema, committed):
            raise output.refusal([READ_DIFFERENTLY])
        note("an earlier raylora began this job; docs/upgrading.md lists the results that differ")
        misread = misread_rows(source, opened.parts, ~progress.pending, output.file_kind == "jsonl")
        if misread.any():
            note(
                f"it read {misread.sum():,} finished row(s) differently, first row "
                f"{misread.argmax()}; they are computed again"
            )
            opened.parts.discard(lambda table: pa.array(misread[table[ROW].to_numpy()]))
            progress = opened.parts.progress(source.num_rows)
    opened.confirm_reading()
    return progress


def note_columns(rows: JobRows, note: Note) -> None:
    for name, new_name in rows.renamed.items():
        note(f"the input's column {name!r} has a result's name, so it is {new_name!r}")
    for name, new_name in rows.renamed_results.items():
        note(f"the input has a column {name!r} of its own, so that result is {new_name!r}")
    for name in rows.left_out:
        note(f"this job's finished rows have no {name!r} result, so the rest get none either")
