"""CSV and TSV rows. Every cell stays text, so `007` and `NA` are what they say."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import MAX_ROW_CHARS, ReadOptions, loosely
from raylora.jobs.inputs.text import (
    TOO_LONG,
    Record,
    bad_bytes,
    bounded_lines,
    open_text,
    problem,
    undecodable,
)

_DELIMITERS = (",", "\t", ";", "|")
# A table with one column has no delimiter, so its commas are text. Decoding yields no U+D800.
_NO_DELIMITER = "\ud800"
_HEADER_WITHIN = 50
_QUOTED = re.compile(r'"[^"]*"')
_OPEN_QUOTE = "a quote in this row is not closed properly, so later rows cannot be told apart"
_QUOTE_REMEDY = 'write a quote inside a quoted cell as "", or pass --no-quoting'


@dataclass(frozen=True)
class _Header:
    line: int
    cells: list[str]
    dialect: dict[str, Any]


def csv_records(
    file: InputFile, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARS))
    with open_text(file) as text:
        lines = bounded_lines(text)
        head = list(islice(lines, _HEADER_WITHIN))
        if not any(line is None or line.strip() for line in head):
            return
        header = _find_header(file, head, options)
        if any(line and line.strip() for line in head[: header.line - 1]):
            note(f"{file.location}: the header is line {header.line}; lines above it were skipped")
        names = _column_names(file, header, options)
        spare = len(header.cells) - len(names)
        for row in _split(file, header, chain(head[header.line :], lines)):
            if isinstance(row, Record):
                yield row
                continue
            line, cells = row
            if not "".join(cells).strip():
                continue
            if len(names) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header.cells:
                note(f"{file.location}, line {line}: skipped a repeat of the header")
                continue
            yield _record(file, line, cells, names, spare)


def _record(file: InputFile, line: int, cells: list[str], names: list[str], spare: int) -> Record:
    if any(map(undecodable, cells)):
        return Record(line, {}, bad_bytes(file))
    extra = cells[len(names) :]
    # Which cell is missing or split cannot be known, and a guess could change the adapter.
    if len(cells) < len(names) or len(extra) > spare or any(map(str.strip, extra)):
        cause = f"the row has {len(cells)} cell(s), but the header names {len(names)}"
        return Record(line, {}, cause + ("; quote text that holds the delimiter" if extra else ""))
    values = {name: cell or None for name, cell in zip(names, cells, strict=False)}
    return Record(line, values, size=sum(map(len, cells)))


def _find_header(file: InputFile, head: list[str | None], options: ReadOptions) -> _Header:
    """The first line that names the most known columns, a prompt column among them."""
    prompts = {loosely(name) for name in options.prompt_sources}
    usual = "\t" if file.format == "tsv" else ","
    delimiters = [options.delimiter] if options.delimiter else [usual, *_DELIMITERS]
    quoting = csv.QUOTE_MINIMAL if options.quoting else csv.QUOTE_NONE
    best, best_score = None, (0, False)
    for number, line in enumerate(head, 1):
        for delimiter in delimiters if line else ():
            spaced = delimiter != "\t" and f"{delimiter} " in _QUOTED.sub("", line or "")
            dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting}
            dialect["skipinitialspace"] = spaced
            cells = next(csv.reader([line or ""], **dialect), [])
            names = {loosely(cell) for cell in cells if len(cell) < 200}
            # A title can be the one word "Prompt", so a line with several cells comes first.
            score = (len(names & options.wanted.keys()), len(cells) > 1)
            # The first line yields to the second only if that names more known columns.
            to_beat = (
                (best_score[0], True) if best and (best.line, number) == (1, 2) else best_score
            )
            if names & prompts and score > to_beat:
                if len(cells) == 1 and not options.delimiter:
                    dialect["delimiter"] = _NO_DELIMITER
                best, best_score = _Header(number, cells, dialect), score
        # Stop at a plain header, so that no row of data can outdo it.
        is_plain = best_score[0] > 1 or number == 2
        if best and best.line + (number == 2) >= number and is_plain and not _is_gap(head, best):
            break
    if best is None:
        number, line = next((n, line) for n, line in enumerate(head, 1) if line != "\n")
        cause = (
            f"found no header with a column named {' or '.join(options.prompt_sources)} in the "
            f"first {_HEADER_WITHIN} lines; this one reads {(line or '').strip()[:200]!r}. "
            "Name the column with --prompt-column, or the separator with --delimiter"
        )
        raise problem(file, number, TOO_LONG if line is None else cause)
    return best


def _is_gap(head: list[str | None], after: _Header) -> bool:
    return after.line < len(head) and not (head[after.line] or "").strip(" \n,;|\t")


def _column_names(file: InputFile, header: _Header, options: ReadOptions) -> list[str]:
    if any(map(undecodable, header.cells)):
        raise problem(file, header.line, bad_bytes(file))
    cells = [cell.strip() for cell in header.cells]
    while not cells[-1]:
        cells.pop()
    names: list[str] = []
    for position, name in enumerate(options.respell(cells), 1):
        if name in names and name in options.wanted.values():
            raise problem(file, header.line, f"two columns are named {name!r}; rename one")
        names.append(name if name and name not in names else f"{name or 'column'}_{position}")
    return names


def _are_whole_rows(lines: list[str], header: _Header) -> bool:
    """In a TSV with no quoting, two stray quotes would swallow every row between them."""
    tabs = len(header.cells) - 1
    is_tsv = header.dialect["delimiter"] == "\t"
    return is_tsv and len(lines) > 1 and all(line.count("\t") == tabs for line in lines)


def _split(
    file: InputFile, header: _Header, lines: Iterator[str | None]
) -> Iterator[tuple[int, list[str]] | Record]:
    """Each row's first line and cells, or a failed row where the next one can still be found."""
    start, size, too_long = header.line + 1, 0, False
    held: list[str] = []

    def feed() -> Iterator[str]:
        nonlocal size, too_long
        for line in lines:
            too_long, size = line is None, size + len(line or "")
            if held and (too_long or size > MAX_ROW_CHARS):
                raise problem(file, start, f"{TOO_LONG}, or a quote is never closed")
            held.append(line or "\n")
            yield held[-1]

    reader = csv.reader(feed(), strict=True, **header.dialect)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(held) > 1:
                raise problem(file, start, f"{_OPEN_QUOTE}; {_QUOTE_REMEDY}") from None
            if header.dialect["delimiter"] in ("\t", _NO_DELIMITER):
                # These are often written with no quoting at all: `"Hello," she said`.
                yield start, held[0].removesuffix("\n").split(header.dialect["delimiter"])
            else:
                yield Record(start, {}, f"a quote is not closed properly; {_QUOTE_REMEDY}")
        else:
            if _are_whole_rows(held, header):
                cause = "a quote here runs over lines that each look like a whole row"
                raise problem(file, start, f"{cause}; if they are, pass --no-quoting")
            yield Record(start, {}, TOO_LONG) if too_long else (start, cells)
        start, size = start + len(held), 0
        held.clear()
