"""From a file's bytes to its text: the digest, the encoding, and lines of bounded length."""

import codecs
import hashlib
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TextIO

import charset_normalizer

from raylora.errors import ConfigError
from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import MAX_ROW_CHARS, PICTURES

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"

_CHUNK = 1 << 20
_NOT_TEXT = {
    b"PAR1": "a Parquet file; pass --format parquet",
    b"PK\x03\x04": "a workbook or a zip archive; pass --format xlsx, or unpack it",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook; save it as .xlsx or CSV",
    b"\x1f\x8b": "compressed with gzip; add .gz to its name",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}
# Bytes that cannot be decoded become lone surrogates, so that only their own row fails.
_SURROGATE = re.compile("[\ud800-\udfff]")
# A word with no ASCII letter. The euro sign and the no-break space are no letters either.
_WORD = re.compile(rb"[^\x00-\x80\xa0]{4,}")
_MARK_UNDECODABLE = "raylora.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", error.end))


@dataclass(slots=True)
class Record:
    """One row of a text file or a sheet, from `line` on. `error` says why it could not be read."""

    line: int
    values: dict[str, Any]
    error: str | None = None
    # In characters.
    size: int = 0


def problem(file: InputFile, line: int, cause: str) -> ConfigError:
    return ConfigError(f"{file.location}, {file.place(line)}: {cause}")


def undecodable(text: str) -> bool:
    return not text.isascii() and bool(_SURROGATE.search(text))


def bad_bytes(file: InputFile) -> str:
    remedy = "mend it, or pass --encoding (such as cp1251 or shift_jis) with a new output"
    return f"the row holds bytes that are not {file.encoding}; {remedy}"


def scan(file: InputFile, encoding: str | None, note: Callable[[str], None]) -> InputFile:
    """Read every byte once, to fill in the file's digest and encoding."""
    if file.format == PICTURES:  # Its digest is of its listing.
        return file
    digest, sample, lines = hashlib.sha256(), b"", b""
    is_text = file.format not in ("parquet", "xlsx")
    with file.open() as stream:
        head = chunk = stream.read(_CHUNK)
        for magic, kind in _NOT_TEXT.items():
            if is_text and head.startswith(magic):
                raise ConfigError(f"{file.location} is {kind}")
        while chunk:
            digest.update(chunk)
            # Only bytes beyond ASCII tell encodings apart, and the first may come late.
            if len(sample) < _CHUNK and not chunk.isascii():
                sample += re.sub(rb"[\x00-\x7f]+", b" ", chunk)
                lines = lines or chunk.rpartition(b"\n")[0] or chunk
            chunk = stream.read(_CHUNK)
    # The UTF family shows in a file's first bytes, whatever the flag says.
    if (family := json.detect_encoding(head)) != "utf-8":
        encoding = family.removesuffix("-sig")
    elif encoding is None and is_text and _is_another_encoding(sample):
        if _is_western(sample):
            note(f"{file.location} is not UTF-8, so it was read as Windows-1252 (see --encoding)")
            encoding = "cp1252"
        elif guess := charset_normalizer.from_bytes(lines).best():
            note(f"{file.location} is not UTF-8; it may need --encoding {guess.encoding}")
    return replace(file, digest=digest.hexdigest(), encoding=encoding or "utf-8")


def _is_another_encoding(sample: bytes) -> bool:
    """UTF-8 with stray bytes stays UTF-8, or its sound rows would be misread."""
    sound = sample.decode(errors="ignore")
    return 100 * (len(sound.encode()) - len(sound)) < len(sample) - len(sound.encode())


def _is_western(sample: bytes) -> bool:
    """Accents here and there, not whole words. Detectors take a few accents for noise."""
    in_words = sum(len(word) for word in _WORD.findall(sample) if len(set(word)) > 2)
    defined = "\ufffd" not in sample.decode("cp1252", "replace")
    return defined and 3 * in_words < len(sample.replace(b" ", b""))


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
