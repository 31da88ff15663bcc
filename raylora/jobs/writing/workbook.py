"""An Excel workbook that holds every value, whatever a cell's limits."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any, BinaryIO

from raylora.errors import ConfigError
from raylora.jobs.inputs.reading import Note
from raylora.jobs.writing.cells import FORMULA_STARTS, Cell

# Excel's limits. It counts a cell's text in UTF-16 units.
_MAX_ROWS, _MAX_COLUMNS, _MAX_CELL_UNITS, _MAX_DIGITS = 1_048_576, 16_384, 32_767, 15
_PIECE_CHARS, _PREVIEW_CHARS = _MAX_CELL_UNITS // 2, 200
_LONG_VALUES = "long values"
# What XML cannot hold or would change, and text that reads as the escape for those.
_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def check_size(num_rows: int, num_columns: int) -> None:
    sizes = ((num_rows, _MAX_ROWS - 1, "rows"), (num_columns, _MAX_COLUMNS, "columns"))
    for count, limit, unit in sizes:
        if count > limit:
            raise ConfigError(
                f"the output has {count:,} {unit}, and an Excel sheet holds {limit:,}; "
                "write a .csv, .jsonl or .parquet file"
            )


def write_workbook(
    names: Sequence[str], rows: Iterable[Sequence[Cell]], file: BinaryIO, note: Note
) -> None:
    from openpyxl import Workbook
    from openpyxl.utils import get_column_letter

    book = Workbook(write_only=True)
    sheet, long_values = book.create_sheet("results"), _LongValues(book)
    sheet.freeze_panes = "A2"
    for number, row in enumerate(chain([names], rows), 1):
        check_size(number - 1, len(row))
        cells = []
        for column, value in enumerate(row, 1):
            if isinstance(value, int | Decimal) and _digits(value) > _MAX_DIGITS:
                value = str(value)
            if isinstance(value, str) and len(value.encode("utf-16-le")) > 2 * _MAX_CELL_UNITS:
                value = long_values.add(f"{get_column_letter(column)}{number}", value)
            cells.append(_text_cell(sheet, value) if isinstance(value, str) else value)
        sheet.append(cells)
    book.save(file)
    if long_values.count:
        note(
            f"{long_values.count:,} value(s) are longer than the {_MAX_CELL_UNITS:,} characters "
            f"of an Excel cell; each is whole, in pieces, on the sheet {_LONG_VALUES!r}"
        )


class _LongValues:
    """A second sheet, with a row for each value that one cell cannot hold."""

    def __init__(self, book: Any) -> None:
        self._book, self.count = book, 0

    def add(self, address: str, text: str) -> str:
        """Gives what the value's own cell shows."""
        if not self.count:
            self._book.create_sheet(_LONG_VALUES).append(["cell", "value, continued to the right"])
        self.count += 1
        sheet = self._book[_LONG_VALUES]
        pieces = [text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS)]
        check_size(self.count, 1 + len(pieces))
        sheet.append([address, *(_text_cell(sheet, piece) for piece in pieces)])
        return (
            f"[whole on the sheet {_LONG_VALUES!r}, row {self.count + 1}] {text[:_PREVIEW_CHARS]}"
        )


def _digits(number: int | Decimal) -> int:
    return len(Decimal(number).as_tuple().digits)


def _text_cell(sheet: Any, text: str) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if not text:
        return None
    cell = WriteOnlyCell(sheet)
    # Setting `value` would make a formula of `=1`, an error of `#N/A`, and cut escaped text.
    cell.data_type, cell._value = "s", _TO_ESCAPE.sub(lambda it: f"_x{ord(it[0]):04X}_", text)
    if text.startswith(FORMULA_STARTS):
        # It stays text after someone edits the cell, too.
        cell.quotePrefix = True
    return cell
