"""From a file's bytes to its text: the digest, the encoding, and lines of bounded length."""

import codecs
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TextIO

from raylora.errors import ConfigError
from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import MAX_ROW_CHARS

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"

_CHUNK = 1 << 20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PAR1": "a Parquet file; pass --format parquet",
    b"PK\x03\x04": "a workbook or a zip archive; export it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; export it as CSV",
    b"\x1f\x8b": "compressed with gzip; add .gz to its name",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}
# Bytes that cannot be decoded become lone surrogates, so that only their own row fails.
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_RUN = re.compile("[\ud800-\udfff]+")
_MARK_UNDECODABLE = "raylora.mark"
_NOT_IN_WINDOWS_1252 = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]")
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", error.end))


@dataclass(slots=True)
class Record:
    """One row of a text file, starting on `line`. `error` says why it could not be read."""

    line: int
    values: dict[str, Any]
    error: str | None = None
    # In characters.
    size: int = 0


def problem(file: InputFile, line: int, cause: str) -> ConfigError:
    return ConfigError(f"{file.location}, line {line}: {cause}")


def undecodable(text: str) -> bool:
    return not text.isascii() and bool(_SURROGATE.search(text))


def bad_bytes(file: InputFile) -> str:
    return f"the row holds bytes that are not {file.encoding}; mend it, or pass --encoding"


def scan(file: InputFile, encoding: str | None, note: Callable[[str], None]) -> InputFile:
    """Read every byte once, to fill in the file's digest and encoding."""
    digest, evidence = hashlib.sha256(), _Utf8Evidence()
    is_text = file.format != "parquet"
    with file.open() as stream:
        chunk = stream.read(_CHUNK)
        if is_text:
            encoding = _declared_encoding(file, chunk, encoding)
        while chunk:
            digest.update(chunk)
            if is_text and encoding is None:
                evidence.add(chunk)
            chunk = stream.read(_CHUNK)
    encoding = encoding or evidence.verdict(file, note)
    return replace(file, digest=digest.hexdigest(), encoding=encoding)


def open_text(file: InputFile) -> TextIO:
    """The file's text with every line end as `\\n`, inside quoted cells too."""
    is_utf8 = codecs.lookup(file.encoding).name == "utf-8"
    return io.TextIOWrapper(
        io.BufferedReader(file.open(), _CHUNK),
        encoding="utf-8-sig" if is_utf8 else file.encoding,
        errors=_MARK_UNDECODABLE,
    )


def bounded_lines(text: TextIO) -> Iterator[str | None]:
    """Each line, or None for one over the limit, which is passed over without being held."""
    while line := text.readline(MAX_ROW_CHARS + 1):
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(_CHUNK)


def _declared_encoding(file: InputFile, head: bytes, given: str | None) -> str | None:
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise ConfigError(f"{file.location} is {kind}")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if given is not None:
        return given
    # UTF-16 with no mark: names and punctuation are ASCII, so every other byte is zero.
    even, odd = head[0:64:2], head[1:64:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even[:1]:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and 0 not in odd[:1]:
        return "utf-16-be"
    return None


class _Utf8Evidence:
    """Tells UTF-8, damaged UTF-8, Windows-1252 and other code pages apart."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._lines = 0
        self._first_bad_line = 0
        self._good = self._bad = self._bad_in_words = 0
        self._undefined = False

    def add(self, chunk: bytes, final: bool = False) -> None:
        text = self._decoder.decode(chunk, final)
        if not text.isascii():
            runs = _SURROGATE_RUN.findall(text)
            bad = sum(map(len, runs))
            if runs and not self._bad:
                self._first_bad_line = self._lines + text.count("\n", 0, text.index(runs[0])) + 1
            self._bad += bad
            self._good += len(text) - len(text.encode("ascii", "ignore")) - bad
            # Western text has accents here and there. Other scripts have whole words of them.
            words = (run for run in runs if len(run) >= 4 and len(set(run)) >= 3)
            self._bad_in_words += sum(map(len, words))
            self._undefined |= bool(runs and _NOT_IN_WINDOWS_1252.search(text))
        self._lines += text.count("\n")

    def verdict(self, file: InputFile, note: Callable[[str], None]) -> str:
        self.add(b"", final=True)
        if self._bad == 0 or self._good >= 3 * self._bad:
            return "utf-8"
        western = self._bad_in_words < self._bad / 3 and not self._undefined
        # A pair of Windows-1252 characters is now and then valid UTF-8 by chance.
        if western and self._good <= self._bad / 100:
            note(f"{file.location} is not UTF-8, so it was read as Windows-1252 (see --encoding)")
            return "cp1252"
        raise problem(
            file,
            self._first_bad_line,
            "the text is not UTF-8, and does not look like Windows-1252 throughout; save it as "
            "UTF-8, or name its encoding, as in --encoding cp1251 or --encoding shift_jis",
        )
