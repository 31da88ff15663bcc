"""JSON files that hold the whole table in one object: pandas' layouts, and `{"data": [...]}`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from raylora.errors import some_of
from raylora.jobs.inputs.json_records import ROW_TO_A_LINE
from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import ReadOptions, loosely
from raylora.jobs.inputs.stage_rows import PARAM_HOMES
from raylora.jobs.inputs.text import Record, problem
from raylora.openai.requests import is_openai_request

_LIST_COLUMNS = ("messages", "tokenized_prompt")


def unwrapped(
    file: InputFile, records: Iterator[Record], options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    """The rows inside a file's only object, if that is a table. Any other records as they are."""
    first = list(islice(records, 2))
    rows = _Table(file, first[0], options, note).rows() if len(first) == 1 else None
    if rows is None:
        yield from first
        yield from records
        return
    line, size = first[0].line, first[0].size // max(len(rows), 1)
    for number, row in enumerate(rows, 1):
        if isinstance(row, dict):
            yield Record(line, row, size=size)
        else:
            yield Record(line, {}, f"entry {number} of the table is not a row like the others")


class _Table:
    def __init__(
        self, file: InputFile, record: Record, options: ReadOptions, note: Callable[[str], None]
    ) -> None:
        self._file, self._line, self._outer = file, record.line, record.values
        self._options, self._note = options, note
        self._prompts = {loosely(name) for name in options.prompt_sources}

    def rows(self) -> list[Any] | None:
        """None if the object is itself a row."""
        outer = self._outer
        if self._is_row(outer):
            return self._by_column()
        columns, data = outer.get("columns"), outer.get("data")
        if isinstance(columns, list) and isinstance(data, list) and self._names_a_prompt(columns):
            return self._split(columns, data)
        if outer and all(map(self._is_row, outer.values())):
            return _with_index(outer.keys(), outer.values())
        return self._wrapped()

    def _by_column(self) -> list[Any] | None:
        """`{"prompt": {"0": ...}}`, which is pandas' default, or `{"prompt": [...]}`."""
        if {type(column) for column in self._outer.values()} not in ({dict}, {list}):
            return None
        columns = {
            name: column if isinstance(column, dict) else dict(enumerate(column))
            for name, column in self._outer.items()
        }
        # One conversation, or one prompt's tokens, is a list too.
        sources = self._options.sources
        of_lists = {loosely(sources[name]) for name in _LIST_COLUMNS if name in sources}
        for name, column in columns.items():
            if loosely(name) in of_lists and not all(map(_is_list_cell, column.values())):
                return None
        index, *others = (column.keys() for column in columns.values())
        if any(keys != index for keys in others):
            raise self._refusal("this object's columns do not have the same rows")
        rows = ({name: column[key] for name, column in columns.items()} for key in index)
        return _with_index(index, rows)

    def _split(self, columns: list[Any], data: list[Any]) -> list[Any]:
        names = list(map(str, columns))
        if len(set(names)) < len(names):
            raise self._refusal(f"two columns are named {max(names, key=names.count)!r}")
        self._pass_over(self._outer.keys() - {"columns", "index", "data"})
        rows = [
            dict(zip(names, cells, strict=True))
            if isinstance(cells, list) and len(cells) == len(names)
            else None
            for cells in data
        ]
        index = self._outer.get("index")
        has_index = isinstance(index, list) and len(index) == len(rows)
        return _with_index(self._outer["index"], rows) if has_index else rows

    def _wrapped(self) -> list[Any] | None:
        keys = [
            key
            for key, items in self._outer.items()
            if isinstance(items, list) and any(map(self._is_row, items))
        ]
        if len(keys) > 1:
            raise self._refusal(f"this object holds several tables, {some_of(map(repr, keys))}")
        if not keys:
            return None
        self._pass_over(self._outer.keys() - {keys[0], "schema"})
        return self._outer[keys[0]]

    def _pass_over(self, keys: Iterable[str]) -> None:
        keys = sorted(keys)
        for key in keys:
            if loosely(key) in self._options.wanted or loosely(key) in PARAM_HOMES:
                raise self._refusal(f"{key!r} is beside the rows, where it would not be applied")
        if keys:
            self._note(
                f"{self._file.location}: beside the rows, skipped {some_of(map(repr, keys))}"
            )

    def _is_row(self, value: Any) -> bool:
        return isinstance(value, dict) and (self._names_a_prompt(value) or is_openai_request(value))

    def _names_a_prompt(self, names: Iterable[Any]) -> bool:
        return any(loosely(str(name)) in self._prompts for name in names)

    def _refusal(self, cause: str) -> Exception:
        return problem(self._file, self._line, f"{cause}. {ROW_TO_A_LINE}")


def _is_list_cell(cell: Any) -> bool:
    return cell is None or isinstance(cell, list) or (isinstance(cell, str) and cell[:1] == "[")


def _with_index(index: Iterable[Any], rows: Iterable[Mapping[str, Any] | None]) -> list[Any]:
    """An index that only counts the rows is dropped. Any other may be what identifies them."""
    labels, listed = list(index), list(rows)
    if all(str(label) == str(number) for number, label in enumerate(labels)):
        return listed
    return [row and {"index": label, **row} for label, row in zip(labels, listed, strict=True)]
