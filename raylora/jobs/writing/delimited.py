"""CSV and TSV files that a spreadsheet opens as UTF-8, and in which it finds no formula."""

import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import BinaryIO

from raylora.jobs.inputs.reading import Note
from raylora.jobs.writing.cells import FORMULA_STARTS, Cell

# Numbers that came from a CSV or a workbook are text.
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def write_delimited(
    names: Sequence[str], rows: Iterable[Sequence[Cell]], file: BinaryIO, delimiter: str, note: Note
) -> None:
    marked = 0

    def guarded(cell: Cell) -> Cell:
        nonlocal marked
        # Text that looks marked already gets a mark too, so that the marks can be taken off.
        is_risky = isinstance(cell, str) and cell.lstrip("'").startswith(FORMULA_STARTS)
        if not is_risky or _NEGATIVE.fullmatch(str(cell)):
            return cell
        marked += 1
        return f"'{cell}"

    # All text is quoted, or an import that also splits at `;` would find a formula in `a;=1`.
    text = codecs.getwriter("utf-8-sig")(file)
    lines = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    lines.writerows(map(guarded, row) for row in chain([names], rows))
    if marked:
        note(
            f"{marked:,} cell(s) start like a formula, so a ' was put before each; "
            ".xlsx, .jsonl and .parquet outputs keep such text as it is"
        )
