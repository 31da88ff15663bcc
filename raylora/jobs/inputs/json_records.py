"""JSON rows: one to a line, in one array, or indented one after another."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import MAX_NESTING, MAX_ROW_CHARS
from raylora.jobs.inputs.text import (
    TOO_LONG,
    Record,
    bad_bytes,
    bounded_lines,
    open_text,
    problem,
    undecodable,
)

ROW_TO_A_LINE = (
    "Write one JSON object for each row, as pandas does with to_json(orient='records', lines=True)"
)

_CHUNK = 1 << 18
_SHOWN_CHARS = 20
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_GAP = re.compile(r"[\s,\ufeff]*")
# A whole string, a quote that opens none, or a character that bounds values.
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|["\[\]{},]')
_CLOSERS = {"[": "]", "{": "}"}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] is not value and values[key] != value:
                raise ValueError(f"the key {key!r} is given twice, with different values")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def json_records(file: InputFile) -> Iterator[Record]:
    """The layout is taken from the content, as extensions are often wrong about it."""
    with open_text(file) as text:
        by_line = _is_one_to_a_line(text)
    with open_text(file) as text:
        yield from _lines(file, text) if by_line else _Values(file, text).records()


def _is_one_to_a_line(text: TextIO) -> bool:
    lines = (line.strip() for line in text.read(_CHUNK).split("\n"))
    first, second = [*islice(filter(None, lines), 2), "", ""][:2]
    if first.startswith("["):
        # A stray list on the first line of JSONL, rather than an array's opening.
        return first.endswith("]") and second.startswith("{")
    # The start of an indented object, or of one that wraps the rows: `{"data": [`.
    goes_on = second.startswith('"') or first.endswith("[")
    return not (first.startswith("{") and goes_on)


def _lines(file: InputFile, text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(text), 1):
        if line is None:
            yield Record(number, {}, TOO_LONG)
        # Files that were joined with `cat` have a byte-order mark at each seam.
        elif row := line.lstrip("\ufeff").strip():
            yield _parse(file, number, row.removesuffix(","))


def _parse(file: InputFile, line: int, text: str) -> Record:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        found = text[error.pos : error.pos + _SHOWN_CHARS]
        return Record(line, {}, f"not valid JSON: {cause}" + (f", {found!r}" if found else ""))
    except RecursionError:
        return Record(line, {}, _TOO_DEEP)
    except ValueError as error:
        return Record(line, {}, str(error))
    return _checked(file, line, text, value)


def _checked(file: InputFile, line: int, text: str, value: Any) -> Record:
    error = None
    if not isinstance(value, dict):
        error = 'a row must be a JSON object, such as {"prompt": "..."}'
    elif len(text) > MAX_ROW_CHARS:
        error = TOO_LONG
    elif text.count("{") + text.count("[") > MAX_NESTING and _is_too_deep(value):
        error = _TOO_DEEP
    elif undecodable(text):
        error = bad_bytes(file)
    elif _ESCAPED_SURROGATE.search(text) and undecodable(json.dumps(value, ensure_ascii=False)):
        error = "a \\u escape is half of a surrogate pair, as when text is cut inside an emoji"
    return Record(line, {} if error else value, error, len(text))


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True


class _Values:
    """Walks values that may span lines, holding little more than one at a time."""

    def __init__(self, file: InputFile, text: TextIO) -> None:
        self._file, self._text = file, text
        self._buffer, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        in_array = False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self._at + 1)
            else:
                yield self._record()
        if in_array:
            raise problem(self._file, self._line, "the file ends inside the array; is it cut off?")

    def _next_character(self) -> str:
        while True:
            gap = _GAP.match(self._buffer, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _record(self) -> Record:
        line = self._line
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._at)
        except (ValueError, RecursionError):
            value = None
        if isinstance(value, dict):
            record = _checked(self._file, line, self._buffer[self._at : end], value)
        else:
            # Malformed, or only partly in the buffer. Its brackets tell where the next row starts.
            while (found := self._find_end()) is None:
                if len(self._buffer) - self._at > MAX_ROW_CHARS:
                    cause = f"{TOO_LONG}, or a bracket is never closed. {ROW_TO_A_LINE}"
                    raise problem(self._file, line, cause)
                if not self._read_more():
                    raise problem(self._file, line, "the file ends inside this row; is it cut off?")
            end = found
            record = _parse(self._file, line, self._buffer[self._at : end])
        self._advance(end)
        return record

    def _find_end(self) -> int | None:
        expected: list[str] = []
        for match in _TOKEN.finditer(self._buffer, self._at):
            token = match[0]
            if token in _CLOSERS:
                expected.append(_CLOSERS[token])
                if len(expected) > 100 * MAX_NESTING:
                    raise problem(self._file, self._line, _TOO_DEEP)
            elif token == '"':
                if self._buffer.find("\n", match.end()) < 0:
                    return None
                raise self._lost(match.start(), "a quote is not closed on its line")
            elif token in (",", "]") and not expected and match.start() > self._at:
                return match.start()
            elif token in ("]", "}"):
                if not expected or expected.pop() != token:
                    raise self._lost(match.start(), f"this {token} closes no bracket of its kind")
                if not expected:
                    return match.end()
        return None

    def _lost(self, at: int, cause: str) -> Exception:
        line = self._line + self._buffer.count("\n", self._at, at)
        return problem(self._file, line, f"{cause}, so the rows after it cannot be told apart")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        # Doubling keeps the rescans of a long row linear.
        more = self._text.read(max(_CHUNK, len(rest)))
        self._buffer, self._at = rest + more, 0
        return bool(more)
