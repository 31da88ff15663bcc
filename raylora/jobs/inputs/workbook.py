"""A workbook's sheets as rows of text, streamed through openpyxl's own parser.

Its public reader cannot tell a formula with no saved value from an empty cell, knows no merged
cells, and takes text that spells `_x000D_` for the escape.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any
from xml.parsers import expat

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, ROW_TAG, VALUE_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import fromstring, iterparse

from raylora.errors import ConfigError, RayLoRAError
from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.sheet_cells import ErrorCell, Row, Unsaved, cell_text

MAX_UNPACKED_BYTES = 1 << 30
# Past this size, a workbook may unpack to only so many times its own.
_SMALL_BYTES, _MAX_RATIO = 32 << 20, 200


class Workbook(ExcelReader):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, read_only=True, data_only=True, keep_links=False)

    def read_strings(self) -> None:
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as xml:
                for item in _elements(xml, f"{{{SHEET_MAIN_NS}}}si"):
                    self.shared_strings.append(Text.from_tree(item).content)

    def sheets(self) -> dict[str, bool]:
        """Whether each is visible."""
        return {sheet.title: sheet.sheet_state == "visible" for sheet in self.wb.worksheets}

    def rows(self, name: str) -> Iterator[Row]:
        """The rows that the file has, whatever size it claims for the sheet."""
        sheet, book = self.wb[name], self.wb
        parser = WorkSheetParser(
            None, self.shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )
        # A program that cannot calculate saves 0 for each formula, and asks Excel to do so.
        settings = fromstring(self.archive.read(self.parser.workbook_part_name)).find("{*}calcPr")
        asks = settings is not None and settings.get("fullCalcOnLoad") in ("1", "true")
        with sheet._get_source() as xml:
            for row in _elements(xml, ROW_TAG):
                number, parsed = parser.parse_row(row)
                parser.row_dimensions.clear()
                cells: dict[int, str] = {}
                for element, cell in zip(row, parsed, strict=True):
                    if _is_unsaved(element, asks):
                        cells[cell["column"]] = Unsaved()
                    elif cell["value"] not in (None, ""):
                        cells[cell["column"]] = _text(ReadOnlyCell(sheet, **cell))
                yield Row(number, cells)

    def merged_down(self, name: str) -> dict[int, dict[int, int]]:
        """The last row of each merged cell, by its first row and column."""
        merged: dict[int, dict[int, int]] = {}

        def start(tag: str, attributes: dict[str, str]) -> None:
            if tag.endswith("mergeCell"):
                column, first, _, last = range_boundaries(attributes["ref"])
                if first and column and last > first:
                    merged.setdefault(first, {})[column] = last

        # They are listed after the rows, and this gets there without building any.
        parser = expat.ParserCreate()
        parser.StartElementHandler = start
        with self.wb[name]._get_source() as xml:
            parser.ParseFile(xml)
        return merged


@contextmanager
def open_workbook(file: InputFile) -> Iterator[Workbook]:
    with io.BufferedReader(file.location.open(), 1 << 20) as stream:
        if stream.read(4) == b"\xd0\xcf\x11\xe0":
            raise ConfigError(
                f"{file.location} is encrypted, or in Excel's old .xls format; save it as .xlsx "
                "with no password"
            )
        try:
            book = Workbook(stream)
            _check_size(file, book.archive, stream.seek(0, io.SEEK_END))
            book.read()
            yield book
        except (RayLoRAError, OSError, MemoryError):
            raise
        # Its errors share no base class.
        except Exception as error:
            cause = str(error.__cause__ or error)[:200]
            raise ConfigError(
                f"cannot read {file.location}: it is damaged, or is not an .xlsx workbook ({cause})"
            ) from None


def _check_size(file: InputFile, archive: zipfile.ZipFile, packed: int) -> None:
    """zipfile reads no more of a part than its stated size, so that can be trusted."""
    size = sum(part.file_size for part in archive.infolist())
    limit = min(MAX_UNPACKED_BYTES, max(_SMALL_BYTES, _MAX_RATIO * packed))
    if size > limit:
        raise ConfigError(
            f"{file.location} unpacks to {size:,} bytes, and the limit for a workbook of its size "
            f"is {limit:,}; save the sheet as CSV"
        )


def _elements(xml: IO[bytes], tag: str) -> Iterator[Any]:
    for _, element in iterparse(xml):
        if element.tag == tag:
            yield element
            element.clear()


def _is_unsaved(cell: Any, zero_is_unsaved: bool) -> bool:
    if cell.find(FORMULA_TAG) is None or cell.get("t") == "inlineStr":
        return False
    saved = cell.findtext(VALUE_TAG)
    if saved == "":
        return cell.get("t") != "str"
    return saved is None or (saved == "0" and zero_is_unsaved)


def _text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return ErrorCell(value)
    if isinstance(value, str):
        # An emoji is escaped as two halves. Line ends are `\n`, as in a CSV's cells.
        text = unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return re.sub("\r\n?", "\n", text)
    return cell_text(value, cell.number_format)
