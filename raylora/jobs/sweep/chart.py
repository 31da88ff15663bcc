"""A ranking's metric against training step, as SVG."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from html import escape

from raylora.adapters.checkpoints import place_in_run
from raylora.jobs.sweep.ranking import Entry, Ranking

_WIDTH, _HEIGHT = 900, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 876, 28, 292
_COLOURS = 6
_TICKS = 6
_LABEL_CHARS = 40
_FAR_OFF = 2
_LOG_FROM = 8


def shown_range(ranking: Ranking, entries: list[Entry]) -> tuple[float, float]:
    """Their intervals, and the base's score unless it is so far off that it would flatten them."""
    ends = [end for entry in entries or ranking.ranked for end in entry.interval or ()]
    low, high, base = min(ends, default=0), max(ends, default=1), ranking.base.score
    if base is None or (high > low and max(base - high, low - base) > _FAR_OFF * (high - low)):
        return low, high
    return min(low, base), max(high, base)


def step_chart(ranking: Ranking) -> str:
    """A line for each run, in a band of its intervals. Empty if no ranked adapter has a step."""
    runs: dict[str, list[tuple[int, Entry]]] = defaultdict(list)
    for entry in ranking.ranked:
        if place := place_in_run(entry.name or ""):
            runs[place.run].append((place.step, entry))
    if not runs:
        return ""
    points = [point for run in runs.values() for point in run]
    base = ranking.base.score
    places = (place_in_run(entry.name or "") for entry in ranking.entries if entry.score is None)
    failed = sorted({place.step for place in places if place})
    steps = _ticks(0, max([*failed, *(step for step, _ in points)]), smallest=1)
    low, high = shown_range(ranking, [entry for _, entry in points])
    # A loss that falls tenfold would leave the late checkpoints, which matter most, on one line.
    is_log = ranking.metric.lower_is_better and 0 < _LOG_FROM * low < high
    scores = _log_ticks(low, high) if is_log else _ticks(low, high, smallest=0.001)
    x, y = (
        _scale(steps, _LEFT, _RIGHT),
        _scale(scores, _BOTTOM, _TOP, math.log if is_log else float),
    )

    marks = []
    for tick in scores:
        text = f"{tick:g}" if ranking.metric.lower_is_better else f"{tick * 100:g}%"
        marks.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        marks.append(_text(_LEFT - 8, y(tick) + 4, text, "end"))
    marks += (_text(x(tick), _BOTTOM + 20, f"{tick:,.0f}") for tick in steps)
    marks.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "training step"))
    marks += (_text(x(step), _BOTTOM - 6, "failed", kind="failed") for step in failed)
    if base is not None and not scores[0] <= base <= scores[-1]:
        way = "above" if base > scores[-1] else "below"
        marks.append(
            _text(_RIGHT, 14, f"base model, {ranking.shown(base)}, is {way} this range", "end")
        )
    elif base is not None:
        marks.append(f'<path class="base" d="M{_LEFT} {y(base)}H{_RIGHT}"/>')
        marks.append(_text(_RIGHT, y(base) - 7, f"base model, {ranking.shown(base)}", "end"))
    legend = []
    for number, run in enumerate(sorted(runs)):
        colour = f"c{number % _COLOURS}"
        ordered = sorted(runs[run], key=lambda point: point[0])
        marks += (f'<g class="{colour}">', *_run(ranking, ordered, x, y), "</g>")
        legend.append(f'<span class="{colour}">&#9679; {escape(run)}</span>')
    step, best = min(points, key=lambda point: ranking.entries.index(point[1]))
    anchor = "end" if x(step) > _WIDTH * 0.8 else "start" if x(step) < _WIDTH * 0.2 else "middle"
    marks.append(
        _text(x(step), y(best.score or 0) - 14, best.label[-_LABEL_CHARS:], anchor, "best")
    )
    title = f"{ranking.metric.name} against training step"
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
    key = f'<p class="legend">{" ".join(legend)}</p>' if len(runs) > 1 else ""
    return f"{svg}{''.join(marks)}</svg>{key}"


def _run(
    ranking: Ranking,
    points: list[tuple[int, Entry]],
    x: Callable[[float], float],
    y: Callable[[float], float],
) -> Iterator[str]:
    places = (
        [f"{x(step)},{y(value)}" for value in (entry.score or 0, *(entry.interval or ()))]
        for step, entry in points
    )
    line, lows, highs = zip(*places, strict=True)
    yield f'<polygon class="band" points="{" ".join(lows + highs[::-1])}"/>'
    yield f'<polyline points="{" ".join(line)}"/>'
    for step, entry in points:
        kind, score = "tied" if entry.tied_with_best else "behind", entry.score or 0
        tip = f"<title>{escape(entry.label)}: {ranking.shown(score)}</title>"
        yield f'<circle class="{kind}" cx="{x(step)}" cy="{y(score)}" r="4.5">{tip}</circle>'


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """Round numbers that take in the range."""
    rough = max((high - low) / _TICKS, smallest)
    unit = 10 ** math.floor(math.log10(rough))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first, last = math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9)
    return [round(stride * at, 9) for at in range(first, max(last, first + 1) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [k * 10.0**power for power in powers for k in ((1, 2, 5) if len(powers) < 8 else (1,))]
    return ticks[bisect_right(ticks, low) - 1 : bisect_left(ticks, high) + 1]


def _scale(
    ticks: list[float], start: float, stop: float, warp: Callable[[float], float] = float
) -> Callable[[float], float]:
    first, last = warp(ticks[0]), warp(ticks[-1])
    return lambda value: round(start + (warp(value) - first) / (last - first) * (stop - start), 1)


def _text(x: float, y: float, text: str, anchor: str = "middle", kind: str = "") -> str:
    return f'<text class="{kind}" x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>'
