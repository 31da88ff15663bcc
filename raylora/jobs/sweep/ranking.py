"""Ranks adapters, with intervals from a paired bootstrap. docs/sweep.md gives the method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raylora.adapters.checkpoints import place_in_run
from raylora.errors import some_of
from raylora.jobs.sweep.scores import Scores
from raylora.stage.evaluation import Metric

BASE_NAME = "(base model)"
_CHANGED = "its files changed during the sweep; pass --redo-changed-adapters"
_RESAMPLES = 4000
_TAIL = 0.025
_DRAWS_AT_ONCE = 1 << 23
_ENOUGH_ROWS = 30
# Two runs of the same weights differ by this much in float32, with other rows beside them.
_ROUNDING = 1e-5


@dataclass(eq=False)
class Entry:
    """One adapter, or the base if `name` is None. With no `score` it is not ranked."""

    name: str | None
    # Its row in `Scores`.
    index: int
    digest: str | None
    rows: int
    failed: int
    error: str | None
    score: float | None = None
    interval: tuple[float, float] | None = None
    tied_with_best: bool = False
    # None if either has no score.
    beats_base: bool | None = None

    @property
    def label(self) -> str:
        return BASE_NAME if self.name is None else self.name

    @property
    def step(self) -> int | None:
        place = place_in_run(self.name or "")
        return place.step if place else None


class SharedFailure(NamedTuple):
    """Rows that fail for one reason, under each of these adapters."""

    labels: list[str]
    rows: int
    first_row: int
    example: str

    @property
    def where(self) -> str:
        return (
            f"{self.rows:,} rows from row {self.first_row}"
            if self.rows > 1
            else f"row {self.first_row}"
        )


@dataclass
class Ranking:
    metric: Metric
    # The best first, and those with no score last.
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)
    failures: list[SharedFailure] = field(default_factory=list)
    # What exactly is measured.
    about: str = ""

    @property
    def ranked(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.score is not None]

    @property
    def base(self) -> Entry:
        return next(entry for entry in self.entries if entry.name is None)

    def shown(self, score: float) -> str:
        return f"{score:.4f}" if self.metric.lower_is_better else f"{score:.1%}"

    def cells(self, entry: Entry) -> tuple[str, str, str]:
        """An entry's score, its interval and its standing, in words."""
        if entry.score is None:
            return "-", "-", "not ranked"
        place = "best" if entry is self.entries[0] else "tied with best" * entry.tied_with_best
        if place and entry is not self.entries[0] and entry.digest == self.entries[0].digest:
            place = "same as best"
        standing = ", ".join(filter(None, (place, "beats base" * bool(entry.beats_base))))
        return self.shown(entry.score), " to ".join(map(self.shown, entry.interval or ())), standing

    def verdict(self) -> list[str]:
        if not self.ranked:
            return ["Nothing could be ranked."]
        best, *rest = self.ranked
        if not (self.metric.lower_is_better or best.score):
            spelling = f"Compare the output's results with its {self.metric.truth!r} column."
            return ["No answer at all was right.", spelling]
        tied = [entry.label for entry in rest if entry.tied_with_best]
        better = [entry.label for entry in self.ranked if entry.beats_base]
        lines = [f"Best: {best.label}, {self.metric.name} {self.shown(best.score or 0)}."]
        if rest:
            lines.append(f"Tied with it: {some_of(tied)}." if tied else "None is tied with it.")
        if lost := [entry.label for entry in self.entries if entry.score is None and entry.name]:
            lines.append(f"Failed, and not ranked: {some_of(lost)}.")
        if self.base.score is None:
            return [*lines, "The base model has no score to compare with."]
        beating = f"Better than the base: {some_of(better)}."
        return [*lines, beating if better else "No adapter is shown to beat the base."]

    def to_json(self) -> dict[str, Any]:
        adapters = [
            {
                **{name: getattr(entry, name) for name in ("name", "digest", "rows", "failed")},
                self.metric.name: entry.score,
                **{
                    name: getattr(entry, name)
                    for name in ("interval", "tied_with_best", "beats_base", "step", "error")
                },
            }
            for entry in self.entries
        ]
        best = self.ranked[0].name if self.ranked else None
        return {
            "metric": self.metric.name,
            "best": best,
            "adapters": adapters,
            "notes": [self.about, *self.notes],
        }


def rank(
    names: Sequence[str | None], scores: Scores, metric: Metric, batch_size: int | None = None
) -> Ranking:
    """The base comes first in `names`. With `batch_size`, loss is a mean of batches' means."""
    entries = [_entry(name, index, scores) for index, name in enumerate(names)]
    ranking = Ranking(metric, entries, failures=_failures(entries, scores))
    # Every adapter is judged on the same rows. To leave out one's failures could flatter it.
    counted: Any = ~scores.failed.all(axis=0) | (not metric.lower_is_better)
    usable: Any = (~scores.failed).any(axis=1)
    if metric.lower_is_better:
        usable &= ~scores.failed[:, counted].any(axis=1)
    ranked = [
        e for e in entries if usable[e.index] and len(scores.summaries[e.index].adapters) == 1
    ]
    if ranked:
        picked = np.ix_([entry.index for entry in ranked], counted)
        amounts, weights = scores.amounts[picked], scores.weights[picked]
        ranking.notes += _cautions(ranking, ranked, weights, int((~counted).sum()))
        if batch_size:
            shares = _batch_shares(weights, batch_size)
            amounts, weights = amounts * shares, weights * shares
        _compare(ranked, amounts, weights, -1 if metric.lower_is_better else 1)
    sign = 1 if metric.lower_is_better else -1
    entries.sort(key=lambda entry: (entry.score is None, sign * (entry.score or 0)))
    return ranking


def _entry(name: str | None, index: int, scores: Scores) -> Entry:
    summary = scores.summaries[index]
    digests = [digest for _, digest in summary.adapters]
    first = min(summary.failures.values(), key=lambda each: each.first_row, default=None)
    error = first and first.example
    if len(digests) > 1:
        error = _CHANGED
    digest = digests[0] if len(digests) == 1 else None
    return Entry(name, index, digest, summary.rows, summary.failed_rows, error or None)


def _failures(entries: list[Entry], scores: Scores) -> list[SharedFailure]:
    shared: dict[tuple[int, int, str], list[str]] = {}
    for entry, summary in zip(entries, scores.summaries, strict=True):
        causes = [(each.rows, each.first_row, each.example) for each in summary.failures.values()]
        for cause in [(entry.rows, 0, _CHANGED)] if entry.error == _CHANGED else causes:
            shared.setdefault(cause, []).append(entry.label)
    return [SharedFailure(shared[cause], *cause) for cause in sorted(shared, key=lambda c: -c[0])]


def _batch_shares(tokens: np.ndarray, batch_size: int) -> np.ndarray:
    """What makes each batch count by its rows, as in transformers' Trainer."""
    starts = np.arange(0, tokens.shape[1], batch_size)
    sizes = np.diff(starts, append=tokens.shape[1])
    return np.repeat(sizes / np.add.reduceat(tokens, starts, axis=1), sizes, axis=1)


def _compare(ranked: list[Entry], amounts: np.ndarray, weights: np.ndarray, sign: int) -> None:
    points = amounts.sum(1, np.float64) / weights.sum(1, np.float64)
    draws = _resampled(amounts, weights)
    intervals = np.quantile(draws, [_TAIL, 1 - _TAIL], axis=1).T
    # One row shows nothing of how rows vary.
    margin = _ROUNDING if amounts.shape[1] > 1 else np.inf
    best = np.argmax(sign * points)
    behind = _are_clear(sign * (points[best] - points), sign * (draws[best] - draws), margin)
    ahead = _are_clear(sign * (points - points[0]), sign * (draws - draws[0]), margin)
    for at, entry in enumerate(ranked):
        low, high = intervals[at].tolist()
        entry.score = score = float(points[at])
        entry.interval, entry.tied_with_best = (min(low, score), max(high, score)), not behind[at]
        if at and ranked[0].name is None:
            entry.beats_base = bool(ahead[at])


def _are_clear(leads: np.ndarray, drawn: np.ndarray, margin: float) -> np.ndarray:
    """Among many comparisons one has a lead by luck, so each must pass the luckiest."""
    spreads = np.maximum(drawn.std(axis=1), _ROUNDING)
    luckiest = ((drawn - leads[:, None]) / spreads[:, None]).max(axis=0)
    return leads > np.maximum(np.quantile(luckiest, 1 - _TAIL) * spreads, margin)


def _resampled(amounts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[adapters, resamples] of scores. Each resample draws the same rows for every adapter."""
    generator, rows = np.random.default_rng(0), amounts.shape[1]
    amounts, weights = amounts.astype(np.float64), weights.astype(np.float64)
    at_once, draws = max(1, _DRAWS_AT_ONCE // rows), []
    for done in range(0, _RESAMPLES, at_once):
        picks = generator.integers(rows, size=(min(at_once, _RESAMPLES - done), rows))
        counts = np.array([np.bincount(each, minlength=rows) for each in picks], np.float64).T
        draws.append((amounts @ counts) / (weights @ counts))
    return np.concatenate(draws, axis=1)


def _cautions(
    ranking: Ranking, ranked: list[Entry], weights: np.ndarray, left_out: int
) -> Iterator[str]:
    if (rows := weights.shape[1]) < _ENOUGH_ROWS:
        yield f"With only {rows} row(s), the intervals are narrower than they should be."
    if left_out:
        yield f"{left_out:,} row(s) failed under every adapter, and are left out for all."
    if not ranking.metric.lower_is_better and any(entry.failed for entry in ranked):
        yield "A failed row counts as a wrong answer."
    unranked = (e for e in ranking.entries if e not in ranked and left_out < e.failed < e.rows)
    if partly := [entry.label for entry in unranked]:
        yield f"Not ranked, for failing on rows that others scored: {some_of(partly)}."
    if others := [
        e.label for e, own in zip(ranked, weights, strict=True) if any(own != weights[0])
    ]:
        yield (
            f"The completions are other tokens for {some_of(others)} than for {ranked[0].label}, "
            "by their tokenizer or chat template, so those losses per token do not compare."
        )
