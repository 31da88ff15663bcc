"""A sweep as one HTML page, which has no script and loads nothing."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files

from raylora.errors import some_of
from raylora.jobs.sweep.chart import shown_range, step_chart
from raylora.jobs.sweep.contrasts import Contrast, ContrastedRow
from raylora.jobs.sweep.ranking import Entry, Ranking

_CELL_CHARS = 600
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def report_page(ranking: Ranking, contrast: Contrast | None, model: str, input: str) -> bytes:
    metric, rows = ranking.metric.name.replace("_", " "), ranking.base.rows
    headline, *verdict = ranking.verdict()
    way = "lower" if ranking.metric.lower_is_better else "higher"
    body = [
        f"<h1>{escape(headline.removesuffix('.'))}</h1>",
        *(f"<p>{escape(line)}</p>" for line in verdict),
        f'<p class="faint">Adapters of {escape(model)}, on the {rows:,} rows of {escape(input)}. '
        f"{escape(ranking.about)}</p>",
        *(f'<p class="note">{escape(note)}</p>' for note in ranking.notes),
    ]
    if chart := step_chart(ranking):
        body += (
            f"<h2>{metric} against training step</h2>{chart}",
            f'<p class="faint">{way.capitalize()} is better. The band is each score\'s 95% '
            "interval. A filled point is tied with the best, by a paired bootstrap.</p>",
        )
    headers: Sequence[str] = ("adapter", metric, "95% interval", "", "verdict", "failed", "digest")
    body += "<h2>Ranking</h2>", _table(headers, _ranked_rows(ranking), "ranking")
    if failures := ranking.failures:
        texts = ((some_of(each.labels, 8), each.where, each.example) for each in failures)
        headers = ("adapters", "rows, numbered from 0", "the first one's error")
        body += "<h2>Failures</h2>", _table(headers, ([*map(_cell, each)] for each in texts))
    if contrast:
        body += _contrast(contrast, ranking)
    style = files(__package__).joinpath("report.css").read_text()
    page = (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>raylora sweep: {metric}</title><style>{style}</style></head><body>\n"
    )
    return "\n".join([page, *body, "</body></html>\n"]).encode(errors="backslashreplace")


def _ranked_rows(ranking: Ranking) -> Iterator[list[str]]:
    low, high = shown_range(ranking, [entry for entry in ranking.ranked if entry.name])

    def bar(entry: Entry) -> str:
        start, at, stop = (
            100 * min(max((value - low) / (high - low or 1), 0), 1)
            for value in sorted([*(entry.interval or ()), entry.score or 0])
        )
        kind = "tied" if entry.tied_with_best else "behind"
        return (
            f'<td class="bar {kind}"><div><i style="left:{start:.1f}%;width:{stop - start:.1f}%">'
            f'</i><b style="left:{at:.1f}%"></b></div></td>'
        )

    for entry in ranking.entries:
        score, interval, standing = ranking.cells(entry)
        yield [
            _cell(entry.label, "name"),
            _cell(score, "number"),
            _cell(interval, "number faint"),
            bar(entry) if entry.score is not None and low <= entry.score <= high else _cell(""),
            _cell(standing, "verdict"),
            _cell(f"{entry.failed:,}" if entry.failed else "", "number bad"),
            _cell((entry.digest or "")[:12], "digest faint"),
        ]


def _contrast(contrast: Contrast, ranking: Ranking) -> Iterator[str]:
    is_loss = ranking.metric.lower_is_better
    headers = ("row", "prompt", "completion" if is_loss else "answer", contrast.adapter, "base")

    def cells(row: ContrastedRow, ahead: bool) -> list[str]:
        kinds = ["good", "bad"] if ahead else ["bad", "good"]
        return [
            _cell(str(row.number), "number faint"),
            # What is asked comes last, after a system turn that every row shares.
            _cell(
                row.prompt
                if len(row.prompt) < _CELL_CHARS
                else f"\u2026{row.prompt[1 - _CELL_CHARS :]}"
            ),
            _cell(row.expected),
            *map(_cell, (row.adapter, row.base), (f"number {k}" if is_loss else k for k in kinds)),
        ]

    ways = (
        ("better", contrast.better, contrast.num_better),
        ("worse", contrast.worse, contrast.num_worse),
    )
    for way, rows, count in ways:
        if not rows:
            yield f"<h2>On no row is {escape(contrast.adapter)} {way} than the base</h2>"
            continue
        yield f"<h2>Where {escape(contrast.adapter)} is {way} than the base</h2>"
        which = (
            f"The {len(rows)} furthest apart, by loss per token"
            if is_loss
            else f"The first {len(rows)}"
        )
        more = f" {which}:" if count > len(rows) else ""
        share = f"{count:,} of {ranking.base.rows:,} rows, numbered from 0"
        yield f'<p class="faint">{share}.{more}</p>'
        yield _table(headers, (cells(row, way == "better") for row in rows))


def _cell(text: str, kind: str = "text") -> str:
    short = text if len(text) <= _CELL_CHARS else f"{text[:_CELL_CHARS]}\u2026"
    return f'<td class="{kind}" dir="auto">{escape(short)}</td>'


def _table(headers: Sequence[str], rows: Iterable[list[str]], kind: str = "") -> str:
    head = "".join(f"<th>{escape(header)}</th>" for header in headers)
    body = "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    return f'<div class="wide {kind}"><table><tr>{head}</tr>\n{body}</table></div>'
