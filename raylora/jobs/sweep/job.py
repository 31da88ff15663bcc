"""A sweep from a file to results and a ranking. A rerun computes only what its output lacks."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from raylora.errors import ConfigError, RayLoRAError, some_of
from raylora.jobs.advice import advise
from raylora.jobs.computing import Computation, Connect, Watcher, noting_interrupts
from raylora.jobs.inputs.reading import Source, survey
from raylora.jobs.job import Job, check_fit, discard_stale, note_columns
from raylora.jobs.resume.identity import identify
from raylora.jobs.resume.output import Output
from raylora.jobs.resume.summary import Summary
from raylora.jobs.rows import JobRows
from raylora.jobs.sweep.contrasts import Contrast, contrast
from raylora.jobs.sweep.fan_out import FanOut, assign_places
from raylora.jobs.sweep.ranking import Ranking, rank
from raylora.jobs.sweep.scores import read_scores
from raylora.jobs.sweep.truths import read_truths
from raylora.jobs.writing import check_room, writer
from raylora.params import SamplingParams
from raylora.requests import LIKELIHOOD_COLUMNS
from raylora.stage.evaluation import (
    LABEL_ACCURACY,
    LOSS,
    TRUTH_COLUMNS,
    Metric,
    fitting_metrics,
)
from raylora.stage.settings import StageSettings
from raylora.storage.paths import StoragePath
from raylora.storage.uris import absolute, public_name

# Rows times adapters. Ranking holds about 35 bytes for each.
MAX_RESULTS = 100_000_000
_NO_METRIC = (
    "A sweep needs `completion` or `messages` that end with the assistant's turn (loss), `choices` "
    "and `answer` (accuracy), `answer` alone (exact_match), or `label` with --task classify "
    "(accuracy). Name such a column with --column, as in --column answer=Expected"
)


@dataclass(frozen=True)
class Sweep:
    job: Job
    # Locations by name.
    adapters: Mapping[str, str]
    # None: the input picks it.
    metric: str | None = None
    score_prompt: bool = False
    eval_batch_size: int | None = None


@dataclass(frozen=True)
class SweepOutcome:
    ranking: Ranking
    contrast: Contrast | None
    this_run: Summary
    seconds: float

    @property
    def has_failures(self) -> bool:
        """A base with no head for the adapters' labels is no failure."""
        base = self.ranking.base
        excused = base if self.ranking.metric == LABEL_ACCURACY and base.score is None else None
        return any(entry.error for entry in self.ranking.entries if entry is not excused)


@noting_interrupts()
def run_sweep(sweep: Sweep, connect: Connect, watcher: Watcher) -> SweepOutcome:
    job, output = sweep.job, Output(sweep.job.output, grows=True)
    output.check_apart(StoragePath.parse(job.input))
    watcher.phase("reading the input")
    source, metric = _read(sweep, watcher)
    arguments = _arguments(sweep, metric)
    # Adapters come and go between runs, so they are no part of what the job is.
    shared = StageSettings(absolute(job.model), **arguments)
    check_fit(source, shared)
    settings = replace(shared, lora_modules=sweep.adapters)
    truths, count = read_truths(source, metric), source.num_rows
    if len(truths.errors) == count:
        raise ConfigError(f"no row of {source.name} can be judged; {truths.errors[0]}")
    watcher.phase("checking for earlier results")
    identity = identify(source, shared)
    identity["settings"]["sweep"] = metric.name

    with output.open(identity) as opened:
        parts, places = opened.parts, assign_places(output, opened, sweep.adapters)
        fanned = FanOut.of(source, places, metric, truths.errors)
        rows = JobRows(fanned, committed=parts.schema())
        check_room(output.file_kind, rows.schema, fanned.num_rows)
        names = [None, *sweep.adapters]
        chosen = [*map({name: place for place, name in enumerate(places)}.__getitem__, names)]
        is_chosen = np.isin(np.arange(len(places)), chosen).repeat(count)

        pending, summary = parts.progress(fanned.num_rows)
        used = Counter({key: n for key, n in summary.adapters.items() if key[0] in sweep.adapters})
        if discard_stale(
            job, replace(summary, adapters=used), settings, output, opened, watcher.note
        ):
            pending, summary = parts.progress(fanned.num_rows)
        pending, total = pending & is_chosen, count * len(names)
        work = Computation(parts, watcher, total, total - int(pending.sum()), summary.failed_rows)
        with work.noted():
            if pending.any():
                note_columns(rows, watcher.note)
                opened.reopen()
                read = partial(rows.pending, np.packbits(pending), output.file_kind == "jsonl")
                everything = {**vars(settings), **job.tuning, "group_by_adapter": False}
                work.run(
                    rows, read, everything, connect, public_name(job.model), job.commit_seconds
                )
                pending, summary = parts.progress(fanned.num_rows)
                if missing := (pending & is_chosen).sum():
                    raise RayLoRAError(f"{missing:,} rows have no result")
            watcher.phase(f"writing the output's {summary.rows:,} rows")
            opened.finish(
                summary, {}, rows.schema, writer(output.file_kind, rows.schema, watcher.note)
            )

        watcher.phase("ranking")
        scores = read_scores(parts, chosen, count, truths)
        ranking = rank(names, scores, metric, sweep.eval_batch_size)
        ranking.notes += _remarks(ranking, [name for name in places if name and name not in names])
        ranking.notes += advise(summary, source, settings).advice
        differing = contrast(ranking, scores, fanned, parts, truths)
    return SweepOutcome(ranking, differing, work.this_run, work.seconds)


def _read(sweep: Sweep, watcher: Watcher) -> tuple[Source, Metric]:
    job = sweep.job
    options = replace(job.read_options, task_columns=LIKELIHOOD_COLUMNS + TRUTH_COLUMNS)
    source = survey(job.input, options, job.task or LOSS.task, watcher.note)
    if source.is_openai:
        raise ConfigError(f"{source.name} holds OpenAI requests, and no answers. {_NO_METRIC}")
    if source.names_adapters or "model" in source.schema.names:
        raise ConfigError(
            f"{source.name} has a 'model' column, and a sweep gives every row every adapter; "
            "remove or rename that column"
        )
    if not source.num_rows:
        raise ConfigError(f"{source.name} holds no rows")
    if (results := source.num_rows * (len(sweep.adapters) + 1)) > MAX_RESULTS:
        raise ConfigError(
            f"the sweep would have {results:,} results, and the limit is {MAX_RESULTS:,}; use "
            "fewer rows, or --include"
        )
    chats = (chunk.requests["messages"].drop_null() for chunk in source.chunks())
    has_chats = "messages" in source.columns
    first = next((each[0].as_py() for each in chats if each), None) if has_chats else None
    fitting = fitting_metrics(source.columns, first)
    for metric in [LOSS] * sweep.score_prompt or fitting:
        is_usual = job.task is None and metric != LABEL_ACCURACY
        if (is_usual or job.task == metric.task) and sweep.metric in (None, metric.name):
            return replace(source, task=metric.task), metric
    flags = {"--task": job.task, "--metric": sweep.metric}
    asked = " ".join(f"{flag} {value}" for flag, value in flags.items() if value)
    raise ConfigError(
        f"{source.name} has nothing to rank by{asked and f' under {asked}'}; its columns are "
        f"{some_of(map(repr, source.schema.names), 50)}. {_NO_METRIC}"
    )


def _arguments(sweep: Sweep, metric: Metric) -> dict[str, Any]:
    arguments = metric.stage_arguments(sweep.job.stage_arguments)
    if sweep.eval_batch_size and metric != LOSS:
        raise ConfigError(f"--eval-batch-size has no meaning for {metric.name}")
    if sweep.score_prompt:
        arguments["tokenization_kwargs"]["score_prompt"] = True
    params = SamplingParams.from_mapping({}, arguments.get("sampling_params"))
    if "sampling_params" in metric.defaults and (not params.greedy or params.n > 1):
        raise ConfigError("exact_match is of one greedy answer; leave temperature and n unset")
    return arguments | {"should_continue_on_error": True}


def _remarks(ranking: Ranking, absent: list[str]) -> Iterator[str]:
    if absent:
        yield f"The output also holds earlier rows of {some_of(absent)}, not ranked in this run."
    if ranking.ranked and not ranking.metric.lower_is_better and not ranking.ranked[0].score:
        yield (
            f"No answer at all was right. Compare the output's results with its "
            f"{ranking.metric.truth!r} column: they may be spelt differently."
        )
