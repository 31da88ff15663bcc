"""A sweep from a file to results and a ranking. A rerun computes only what its output lacks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raylora.errors import ConfigError, RayLoRAError, some_of
from raylora.jobs.advice import advise
from raylora.jobs.computing import Computation, Connect, Watcher, noting_interrupts
from raylora.jobs.images import allowing
from raylora.jobs.inputs.reading import Note
from raylora.jobs.job import check_fit, discard_stale, note_columns
from raylora.jobs.resume.identity import identify
from raylora.jobs.resume.output import OpenOutput, Output
from raylora.jobs.resume.parts import Parts
from raylora.jobs.resume.picture_marks import redo_mended_pictures, survey_pictures
from raylora.jobs.resume.summary import Summary
from raylora.jobs.rows import JobRows
from raylora.jobs.sweep.contrasts import Contrast, contrast
from raylora.jobs.sweep.fan_out import FanOut
from raylora.jobs.sweep.places import Places, assign_places
from raylora.jobs.sweep.plan import Sweep, read_input, stage_arguments, what_is_measured
from raylora.jobs.sweep.ranking import Ranking, rank
from raylora.jobs.sweep.scores import read_scores
from raylora.jobs.sweep.truths import Truths, read_truths
from raylora.jobs.writing import check_room, writer
from raylora.stage.evaluation import LABEL_ACCURACY
from raylora.stage.settings import StageSettings
from raylora.storage.paths import StoragePath
from raylora.storage.uris import absolute, public_name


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
    source, metric = read_input(sweep, watcher.note)
    arguments = allowing(source, stage_arguments(sweep, metric))
    # Adapters come and go between runs, so they are no part of what the job is.
    shared = StageSettings(absolute(job.model), **arguments)
    check_fit(source, shared)
    settings = replace(shared, lora_modules=sweep.adapters)
    truths, count = read_truths(source, metric), source.num_rows
    if len(truths.errors) == count:
        raise ConfigError(
            f"no row of {source.name} can be judged; in the first, {truths.errors[0]}"
        )
    pictures = survey_pictures(source)
    watcher.phase("checking for earlier results")
    identity = identify(source, shared)
    identity["settings"]["sweep"] = metric.name

    with output.open(identity) as opened:
        redo_mended_pictures(source, pictures.marks, output, opened, watcher.note)
        parts, places = opened.parts, assign_places(output, opened, sweep.adapters, count)
        fanned = FanOut.of(source, places, metric, truths.errors)
        rows = JobRows(fanned, committed=parts.schema(), return_token_ids=shared.return_token_ids)
        check_room(output.file_kind, rows.schema, fanned.num_rows)
        names = [None, *sweep.adapters]
        chosen = [*map({name: place for place, name in enumerate(places)}.__getitem__, names)]
        is_chosen = np.isin(np.arange(len(places)), chosen).repeat(count)

        pending, summary = parts.progress(fanned.num_rows)
        if _discard_changed(sweep, summary, settings, output, opened, watcher.note):
            pending, summary = parts.progress(fanned.num_rows)
        pending, total = pending & is_chosen, count * len(names)
        work = Computation(parts, watcher, total, total - int(pending.sum()), summary.failed_rows)
        with work.noted():
            if pending.any():
                note_columns(rows, watcher.note)
                opened.reopen()
                read = partial(rows.pending, np.packbits(pending), output.file_kind == "jsonl")
                everything = {
                    **vars(settings),
                    **pictures.tuning,
                    **job.tuning,
                    "group_by_adapter": False,
                }
                work.run(
                    rows, read, everything, connect, public_name(job.model), job.commit_seconds
                )
                pending, summary = parts.progress(fanned.num_rows)
                if missing := (pending & is_chosen).sum():
                    raise RayLoRAError(f"{missing:,} rows have no result")
            watcher.phase(f"writing the output's {summary.rows:,} rows")
            write = writer(output.file_kind, rows.schema, watcher.note, None, bool(source.pictures))
            opened.finish(summary, {}, rows.schema, write)

        watcher.phase("ranking")
        scores = read_scores(parts, chosen, count, truths)
        ranking = rank(names, scores, metric, sweep.eval_batch_size)
        ranking.about = what_is_measured(sweep, source, metric)
        ranking.notes += _absent(sweep, parts, places, count, truths)
        ranking.notes += advise(summary, source, settings).advice
        differing = contrast(ranking, scores, fanned, parts, truths)
    return SweepOutcome(ranking, differing, work.this_run, work.seconds)


def _discard_changed(
    sweep: Sweep,
    summary: Summary,
    settings: StageSettings,
    output: Output,
    opened: OpenOutput,
    note: Note,
) -> bool:
    """A run folder's own adapter is replaced whenever training ends, so that needs no flag."""
    parents = {
        at.rstrip("/").rpartition("/")[0] for at in map(public_name, sweep.adapters.values())
    }
    roots = {name for name, at in sweep.adapters.items() if public_name(at) in parents}
    redoing = replace(sweep.job, redo_changed_adapters=True, retry_failed=False)
    discarded = False
    for job, names in ((sweep.job, sweep.adapters.keys() - roots), (redoing, roots)):
        used = Counter({label: n for label, n in summary.adapters.items() if label[0] in names})
        if discard_stale(job, replace(summary, adapters=used), settings, output, opened, note):
            discarded = True
            if job is redoing:
                note(f"{some_of(sorted(roots))} has been saved again, so it is computed again")
    return discarded


def _absent(
    sweep: Sweep, parts: Parts, places: Places, num_rows: int, truths: Truths
) -> Iterator[str]:
    """A trainer deletes old checkpoints, and the best may have been among them."""
    gone = [at for at, name in enumerate(places) if name and name not in sweep.adapters]
    if not gone:
        return
    scores = read_scores(parts, gone, num_rows, truths)
    theirs = rank([places[at] for at in gone], scores, truths.metric, sweep.eval_batch_size)
    listed = (f"{entry.label} ({theirs.cells(entry)[0]})" for entry in theirs.entries)
    yield f"The output also holds earlier rows of {some_of(listed)}, gone or not included now."
