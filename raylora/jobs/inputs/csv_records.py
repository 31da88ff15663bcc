"""CSV and TSV rows. Every cell stays text, so `007` and `NA` are what they say."""

import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat

from raylora.jobs.inputs.csv_header import (
    HEADER_WITHIN,
    NO_DELIMITER,
    Header,
    column_names,
    find_header,
)
from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import MAX_ROW_CHARS, ReadOptions
from raylora.jobs.inputs.text import (
    TOO_LONG,
    Record,
    bad_bytes,
    bounded_lines,
    open_text,
    problem,
    undecodable,
)

_OPEN_QUOTE = "a quote in this row is not closed properly, so later rows cannot be told apart"
_QUOTE_REMEDY = 'write a quote inside a quoted cell as "", or pass --no-quoting'


def csv_records(
    file: InputFile, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARS))
    with open_text(file) as text:
        lines = bounded_lines(text)
        head = list(islice(lines, HEADER_WITHIN))
        if not any(line is None or line.strip() for line in head):
            return
        header = find_header(file, head, options, note)
        names = column_names(file, header.line, header.cells[: header.width], options)
        spare = len(header.cells) - len(names)
        if header.dialect["skipinitialspace"]:
            note(f"{file.location}: {_padding_rule(header)}")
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


def _padding_rule(header: Header) -> str:
    if max(header.padding[1:]) > 1:
        return "its columns are lined up, so spaces before a cell are dropped; quotes keep them"
    return "the header has a space after the delimiter, so one is dropped there in each row"


def _with_indentation(cells: list[str], text: str, header: Header) -> list[str]:
    """To find a quote behind `, `, the csv module drops every space there. These were text."""
    quoting, is_lined_up = header.dialect["quoting"] != csv.QUOTE_NONE, max(header.padding[1:]) > 1
    restored, at = [], 0
    for cell, padding in zip(cells, chain([0], header.padding[1:], repeat(0)), strict=False):
        start = at
        while text.startswith(" ", at):
            at += 1
        if quoting and text.startswith('"', at):
            at += cell.count('"') + 2
            restored.append(cell)
        else:
            restored.append(cell if is_lined_up or not cell else text[start + padding : at] + cell)
        at += len(cell) + 1
    return restored


def _are_whole_rows(lines: list[str], header: Header) -> bool:
    """In a TSV with no quoting, two stray quotes would swallow every row between them."""
    tabs = len(header.cells) - 1
    is_tsv = header.delimiter == "\t"
    return is_tsv and len(lines) > 1 and all(line.count("\t") == tabs for line in lines)


def _split(
    file: InputFile, header: Header, lines: Iterator[str | None]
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
            if header.delimiter in ("\t", NO_DELIMITER):
                # These are often written with no quoting at all: `"Hello," she said`.
                yield start, held[0].removesuffix("\n").split(header.delimiter)
            else:
                yield Record(start, {}, f"a quote is not closed properly; {_QUOTE_REMEDY}")
        else:
            if _are_whole_rows(held, header):
                cause = "a quote here runs over lines that each look like a whole row"
                raise problem(file, start, f"{cause}; if they are, pass --no-quoting")
            if header.dialect["skipinitialspace"]:
                cells = _with_indentation(cells, "".join(held), header)
            yield Record(start, {}, TOO_LONG) if too_long else (start, cells)
        start, size = start + len(held), 0
        held.clear()
