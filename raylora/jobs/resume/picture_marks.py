"""Notices a picture that has changed since its row was committed.

A picture inside the input is covered by the input's digest. For those that rows name, the job's
state keeps 8 bytes a row, of a hash of the files' content.
"""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raylora.errors import RequestError
from raylora.jobs.inputs.reading import ROW, Note, Source
from raylora.jobs.resume.output import OpenOutput, Output
from raylora.jobs.resume.summary import has_failed
from raylora.stage.images import tuning_for
from raylora.stage.schema import ERROR_COLUMN

_MARKS_FILE = "pictures.u64"
_MARK = np.dtype("<u8")
_READS_AT_ONCE = 8
_REMEMBERED_FILES = 4096
_NAMED_ROWS = 3


class PictureSurvey(NamedTuple):
    # For each row. None if the job reads no pictures.
    marks: np.ndarray | None
    # `infer`'s arguments, for rows of this weight.
    tuning: dict[str, int]


def survey_pictures(source: Source) -> PictureSurvey:
    """Reads each picture that a row names. One that cannot be read fails its row later."""
    pictures = source.pictures
    # For a likelihood, `prompt` may be turns.
    has_chats = source.is_openai or "messages" in source.columns or source.options.task_columns
    if pictures is None or not (pictures.columns or has_chats):
        return PictureSurvey(None, {})

    @lru_cache(_REMEMBERED_FILES)
    def content(location: str) -> tuple[bytes, int]:
        try:
            data = pictures.read(location)
        except RequestError:
            return b"unread", 0
        return hashlib.sha256(data).digest(), len(data)

    def mark(files: list[str]) -> tuple[int, int]:
        digests, sizes = zip(*map(content, files), strict=True)
        digest = hashlib.sha256(b"".join(digests)).digest()
        return int.from_bytes(digest[: _MARK.itemsize], "little"), sum(sizes)

    marks, size = np.zeros(source.num_rows, _MARK), 0
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        for inputs, requests in source.chunks():
            named = _files_by_row(source, requests)
            size += inputs.nbytes + requests.nbytes
            for row, (own, read) in zip(named, pool.map(mark, named.values()), strict=True):
                marks[row] = own
                size += read * pictures.sends_bytes
    return PictureSurvey(marks, tuning_for(size / max(source.num_rows, 1)))


def redo_mended_pictures(
    source: Source, marks: np.ndarray | None, output: Output, opened: OpenOutput, note: Note
) -> None:
    """A failed row whose picture has changed becomes pending. Any other finished one is refused."""
    if marks is None:
        return
    location = output.state / _MARKS_FILE
    was = np.frombuffer(location.read(), np.uint8) if location.exists() else None
    if was is not None and was.nbytes == marks.nbytes:
        if not (changed := was.view(_MARK) != marks).any():
            return
        failed, succeeded = _finished(opened, len(marks))
        if (stale := changed & succeeded).any():
            raise output.refusal(_described(source, stale), "Put it back")
        if count := (changed & failed).sum():
            note(
                f"the pictures of {count:,} failed row(s) have changed or can now be read, so "
                "those run again"
            )
            opened.reopen()
            # A sweep numbers its rows on, adapter after adapter.
            opened.parts.discard(
                lambda table: pa.array(changed[table[ROW].to_numpy() % len(marks)])
            )
    opened.write(location, marks.tobytes())


def _finished(opened: OpenOutput, count: int) -> tuple[np.ndarray, np.ndarray]:
    failed, succeeded = np.zeros((2, count), bool)
    # One file with no failed rows keeps no parts.
    succeeded |= bool(opened.published and not opened.parts.files())
    for table in opened.parts.tables([ROW, ERROR_COLUMN]):
        rows, is_bad = table[ROW].to_numpy() % count, has_failed(table).to_numpy()
        failed[rows[is_bad]] = succeeded[rows[~is_bad]] = True
    return failed, succeeded


def _described(source: Source, stale: np.ndarray) -> list[str]:
    first = np.isin(np.arange(len(stale)), np.flatnonzero(stale)[:_NAMED_ROWS])
    found = [
        f"the picture {' or '.join(files[:_NAMED_ROWS])} of row {row} has changed or cannot be read"
        for chunk in source.chunks(first)
        for row, files in _files_by_row(source, chunk.requests).items()
    ]
    more = stale.sum() - len(found)
    return found + [f"so it is with {more:,} more row(s)"] * bool(more)


def _files_by_row(source: Source, requests: pa.Table) -> dict[int, list[str]]:
    assert source.pictures is not None
    rows: list[Mapping[str, Any]] = requests.select([ROW, "images", "messages"]).to_pylist()
    return {row[ROW]: files for row in rows if (files := list(source.pictures.files(row)))}
