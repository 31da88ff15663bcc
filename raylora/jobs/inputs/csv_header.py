"""Which line of a CSV or TSV file is its header, and how its cells are separated."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import ReadOptions, loosely, named_twice
from raylora.jobs.inputs.text import TOO_LONG, bad_bytes, problem, undecodable

HEADER_WITHIN = 50
# A table with one column has no delimiter, so its commas are text. Decoding yields no U+D800.
NO_DELIMITER = "\ud800"

_DELIMITERS = (",", "\t", ";", "|")
_ROWS_TO_FIT = 5
_QUOTED = re.compile(r'"[^"]*"')
# A column's name rather than a piece of a sentence: up to three words.
_NAME = re.compile(r"[^\s:?!]*( [^\s:?!]+){0,2}")

# The file's first lines. None is one over the limit.
Head = list[str | None]


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    dialect: dict[str, Any]
    # How many of its cells name a column that bears on a request.
    known: int
    # The spaces between each delimiter and the name after it.
    padding: list[int]

    @property
    def delimiter(self) -> str:
        return self.dialect["delimiter"]

    @property
    def width(self) -> int:
        """Without the unnamed columns that a spreadsheet leaves at the end."""
        return max(at for at, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def rank(self) -> tuple[int, bool]:
        return self.known, self.width > 1


def find_header(
    file: InputFile, head: Head, options: ReadOptions, note: Callable[[str], None]
) -> Header:
    """The first line that names a prompt column, unless it is a title above a better one."""
    candidates = [
        max(readings, key=lambda reading: (reading.known, len(reading.cells) > 1))
        for number, line in enumerate(head, 1)
        if line and (readings := list(_readings(file, number, line, options)))
    ]
    if not candidates:
        number, line = next((n, line) for n, line in enumerate(head, 1) if line != "\n")
        cause = (
            f"found no header with a column named {' or '.join(options.prompt_sources)} in the "
            f"first {HEADER_WITHIN} lines; this one reads {(line or '').strip()[:200]!r}. "
            f"{options.how_to_name_prompts}; --delimiter names the separator"
        )
        raise problem(file, number, TOO_LONG if line is None else cause)
    header = candidates[0]
    for later in candidates[1:]:
        if later.rank > header.rank and _fits(later, head):
            if _is_title(header, later, head):
                header = later
            elif header.delimiter in (later.delimiter, NO_DELIMITER):
                note(
                    f"{file.location}: line {header.line} is the header, and line {later.line} a "
                    "row; if that is the header, remove the lines above it"
                )
    if not all(map(_is_blank, head[: header.line - 1])):
        note(f"{file.location}: the header is line {header.line}; lines above it were skipped")
    return header


def known_names(cells: Iterable[str], options: ReadOptions) -> int:
    """How many cells name a column that bears on a request. 0 if none names a prompt column."""
    names = {loosely(cell) for cell in cells if len(cell) < 200}
    has_prompt = not names.isdisjoint(map(loosely, options.prompt_sources))
    return len(names & options.wanted.keys()) if has_prompt else 0


def are_names(cells: Iterable[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in cells)


def column_names(file: InputFile, line: int, given: list[str], options: ReadOptions) -> list[str]:
    if any(map(undecodable, given)):
        raise problem(file, line, bad_bytes(file))
    cells = [cell.strip() for cell in given]
    names: list[str] = []
    for position, name in enumerate(options.respell(cells), 1):
        if name in names and loosely(name) in options.wanted and options.reads(name):
            raise problem(file, line, named_twice("columns", name, cells))
        names.append(name if name and name not in names else f"{name or 'column'}_{position}")
    return names


def _readings(file: InputFile, number: int, line: str, options: ReadOptions) -> Iterator[Header]:
    """The ways of splitting the line in which it names a prompt column."""
    usual = "\t" if file.format == "tsv" else ","
    quoting = csv.QUOTE_MINIMAL if options.quoting else csv.QUOTE_NONE
    bare = _QUOTED.sub('""', line) if options.quoting else line
    for delimiter in [options.delimiter] if options.delimiter else [usual, *_DELIMITERS]:
        spaced = delimiter != "\t" and f"{delimiter} " in bare
        dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting}
        dialect["skipinitialspace"] = spaced
        cells = next(csv.reader([line], **dialect), [])
        if known := known_names(cells, options):
            if len(cells) == 1 and not options.delimiter:
                dialect["delimiter"] = NO_DELIMITER
            padding = [len(cell) - len(cell.lstrip(" ")) for cell in bare.split(delimiter)]
            yield Header(number, cells, dialect, known, padding)


def _is_title(first: Header, later: Header, head: Head) -> bool:
    follows = later.line == first.line + 1 and are_names(later.cells)
    stands_apart = _is_blank(head[first.line]) or follows
    if first.width == 1:
        # Any line fits a header of one column, and a title can be the one word "Prompt".
        return stands_apart
    if not _fits(first, head, unless_most_differ=True):
        return True
    # The lines below are its rows, and what they hold says nothing unless it is split as they are.
    return stands_apart and later.delimiter == first.delimiter and later.known > first.known


def _fits(header: Header, head: Head, unless_most_differ: bool = False) -> bool:
    """Whether most of the next rows have its number of cells. The flag settles a tie."""
    rows = csv.reader(filter(None, head[header.line :]), **header.dialect)
    try:
        some = list(islice((cells for cells in rows if "".join(cells).strip()), _ROWS_TO_FIT))
    except csv.Error:
        return False
    fitting = sum(header.width <= len(cells) <= len(header.cells) for cells in some)
    return 2 * fitting + unless_most_differ > len(some)


def _is_blank(line: str | None) -> bool:
    return not (line or "").strip(" \n,;|\t")
