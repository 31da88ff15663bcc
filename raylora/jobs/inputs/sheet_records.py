"""Which sheet of a workbook holds the table, where its header is, and the rows below it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import dropwhile, islice
from typing import TYPE_CHECKING

from raylora.errors import ConfigError, some_of
from raylora.extras import require_extra
from raylora.jobs.inputs.csv_header import HEADER_WITHIN, are_names, column_names, known_names
from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import ReadOptions, loosely
from raylora.jobs.inputs.sheet_cells import ErrorCell, Row, Unsaved
from raylora.jobs.inputs.text import Record, problem

if TYPE_CHECKING:
    from raylora.jobs.inputs.workbook import Workbook

_NAMED_SHEETS = 20
_RECALCULATE = "open the workbook in a spreadsheet program, recalculate it and save it"


def with_sheet(file: InputFile, options: ReadOptions, note: Callable[[str], None]) -> InputFile:
    """The file, with the sheet that is named, or else the one visible sheet that fits."""
    with _open(file) as book:
        visible = book.sheets()
        if not visible:
            raise ConfigError(f"{file.location} has no sheet that can be read; save it as .xlsx")
        if options.sheet is not None:
            return replace(file, sheet=_named_sheet(file, list(visible), options.sheet))
        heads = {name: _head(book, name) for name in visible}
    with_prompts = [name for name in heads if _candidates(heads[name], options)]
    fitting = [name for name in with_prompts if visible[name]]
    fitting = [name for name in fitting if _has_table(heads[name], options)] or fitting
    fitting = [name for name in fitting if _fills_template(heads[name], options)] or fitting
    if len(fitting) > 1:
        raise ConfigError(
            f"{file.location} has several sheets with prompts: {_listed(fitting)}; choose one "
            "with --sheet"
        )
    if with_prompts and not fitting:
        raise ConfigError(
            f"{file.location} has prompts only on hidden sheets: {_listed(with_prompts)}; "
            "choose one with --sheet"
        )
    filled = [name for name in visible if heads[name]]
    if not fitting and len(filled) > 1:
        each = (f"sheet {name!r}, {_widest(heads[name])}" for name in filled)
        raise ConfigError(f"{file.location}: {_no_header(options, some_of(each, 4, '; '))}")
    sheet = (fitting or filled or list(visible))[0]
    if len(filled) > 1:
        others = _listed(name for name in filled if name != sheet)
        note(f"{file.location}: read the sheet {sheet!r}, and not {others} (see --sheet)")
    return replace(file, sheet=sheet)


def sheet_records(
    file: InputFile, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    assert file.sheet is not None
    with _open(file) as book:
        if not (head := _head(book, file.sheet)):
            return
        header = _find_header(file, head, options, note)
        if any(isinstance(cell, Unsaved) for cell in header.cells.values()):
            cause = "a column's name is a formula with no saved value"
            raise problem(file, header.number, f"{cause}; {_RECALCULATE}")
        given = [header.cells.get(at, "") for at in range(1, max(header.filled) + 1)]
        spelt = column_names(file, header.number, given, options)
        names = {column: spelt[column - 1] for column in sorted(header.filled)}
        said: set[str] = set()

        def note_once(row: Row, text: str) -> None:
            if text not in said:
                said.add(text)
                note(f"{file.location}, {file.place(row.number)}: {text}")

        below = dropwhile(lambda row: row.number <= header.number, book.rows(file.sheet))
        for row in _unmerged(below, book.merged_down(file.sheet)):
            for column, cell in row.cells.items():
                if isinstance(cell, Unsaved) and column in names:
                    cause = f"{names[column]!r} is a formula with no saved value"
                    if options.reads(names[column]):
                        raise problem(file, row.number, f"{cause}; {_RECALCULATE}")
                    note_once(row, f"{cause}, so it is empty; {_RECALCULATE}")
            filled = row.filled
            if len(names) > 1 and filled == header.filled:
                note_once(row, "skipped a repeat of the header")
            elif not filled.keys().isdisjoint(names):
                yield _record(row, names, options)
            elif filled:
                note_once(row, "skipped a row with nothing under the header's names")


def _open(file: InputFile) -> AbstractContextManager["Workbook"]:
    require_extra("excel", "openpyxl", f"reading {file.location}")
    from raylora.jobs.inputs.workbook import open_workbook

    return open_workbook(file)


def _named_sheet(file: InputFile, sheets: list[str], wanted: str) -> str:
    alike = [name for name in sheets if loosely(name) == loosely(wanted)]
    if wanted not in sheets and len(alike) != 1:
        raise ConfigError(f"{file.location} has no sheet {wanted!r}; it has {_listed(sheets)}")
    return wanted if wanted in sheets else alike[0]


def _listed(sheets: Iterable[str]) -> str:
    return some_of(map(repr, sheets), _NAMED_SHEETS)


def _head(book: "Workbook", sheet: str) -> list[Row]:
    return list(islice((row for row in book.rows(sheet) if row.filled), HEADER_WITHIN))


def _candidates(head: list[Row], options: ReadOptions) -> list[Row]:
    return [row for row in head if known_names(row.cells.values(), options)]


def _has_table(head: list[Row], options: ReadOptions) -> bool:
    """Not a blank template, nor notes that list the columns' names one below the other."""
    for row in _candidates(head[:-1], options):
        column, *others = (at for at, text in row.cells.items() if loosely(text) in options.wanted)
        if others or known_names((each.cells.get(column, "") for each in head), options) == 1:
            return True
    return False


def _fills_template(head: list[Row], options: ReadOptions) -> bool:
    found = (options.in_template(list(row.cells.values())) for row in _candidates(head, options))
    return any(len(each) == len(options.prompt_sources) for each in found)


def _widest(head: list[Row]) -> str:
    """The likeliest header, for a message."""
    row = max(head, key=lambda row: len(row.filled))
    return f"row {row.number} has {some_of((repr(text[:50]) for text in row.filled.values()), 20)}"


def _no_header(options: ReadOptions, found: str) -> str:
    return (
        f"found no header with a column named {' or '.join(options.prompt_sources)} in the first "
        f"{HEADER_WITHIN} filled rows; {found}. {options.how_to_name_prompts}"
    )


def _find_header(
    file: InputFile, head: list[Row], options: ReadOptions, note: Callable[[str], None]
) -> Row:
    """The first row that names a prompt column, unless it is a title above a better one."""
    if not (candidates := _candidates(head, options)):
        raise ConfigError(
            f"{file.location}, sheet {file.sheet!r}: {_no_header(options, _widest(head))}"
        )

    def rank(row: Row) -> tuple[int, bool]:
        return known_names(row.cells.values(), options), len(row.filled) > 1

    header = candidates[0]
    for later in candidates[1:]:
        if rank(later) <= rank(header):
            continue
        if _is_title(header, later, head):
            header = later
        else:
            note(
                f"{file.location}, {file.place(header.number)} is the header; if row "
                f"{later.number} is, remove the rows above it"
            )
    if header is not head[0]:
        where = f"{file.location}, {file.place(header.number)}"
        note(f"{where} is the header; rows above it were skipped")
    return header


def _is_title(first: Row, later: Row, head: list[Row]) -> bool:
    filled = {row.number for row in head}
    if first.number + 1 not in filled or not later.filled.keys() <= first.filled.keys():
        return True
    starts_a_table = later.number == first.number + 1 or later.number - 1 not in filled
    return starts_a_table and are_names(later.cells.values())


def _unmerged(rows: Iterable[Row], merged: dict[int, dict[int, int]]) -> Iterator[Row]:
    """A cell merged over several rows is in each, or all but the first would get the base model."""
    spans: dict[int, tuple[int, str]] = {}
    for row in rows:
        spans = {column: span for column, span in spans.items() if row.number <= span[0]}
        # A row that has nothing of its own is only the lower part of a tall one.
        if row.filled:
            row.cells.update({column: text for column, (_, text) in spans.items()})
        for column, last in merged.get(row.number, {}).items():
            spans[column] = last, row.cells.get(column, "")
        yield row


def _record(row: Row, names: dict[int, str], options: ReadOptions) -> Record:
    values = {name: str(row.cells.get(column, "")) or None for column, name in names.items()}
    # A column with no name is one only where it has a value, so that empty ones leave no trace.
    for column in sorted(row.filled.keys() - names.keys()):
        name = f"column_{column}"
        values[f"{name}_{column}" if name in values else name] = str(row.cells[column])
    errors = (
        f"{name!r} holds the error {row.cells[column]}"
        for column, name in names.items()
        if isinstance(row.cells.get(column), ErrorCell) and options.reads(name)
    )
    return Record(row.number, values, next(errors, None), sum(map(len, row.cells.values())))
