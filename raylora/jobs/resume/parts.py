"""Committed results: Parquet files that appear whole, and whose rows carry their own numbers.

They are the only record of what is done, so no second record can disagree with them.
"""

import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raylora.errors import ConfigError
from raylora.jobs.inputs.reading import ROW
from raylora.jobs.resume.summary import SUMMARY_COLUMNS, Summary
from raylora.storage.paths import StoragePath

_NAME = re.compile(r"part-(\d+)-[0-9a-f]+\.parquet")
_READS_AT_ONCE = 16


class Progress(NamedTuple):
    # For each input row, whether it has no committed result.
    pending: np.ndarray
    summary: Summary


class Parts:
    def __init__(
        self, folder: StoragePath, scratch: StoragePath, check: Callable[[], None]
    ) -> None:
        """`check` raises if this run may no longer write."""
        self._folder, self._scratch, self._check = folder, scratch, check
        self._run = uuid.uuid4().hex[:8]
        numbers = (int(part.name.split("-")[1]) for part in self.files())
        self._next = max(numbers, default=-1) + 1

    def files(self) -> list[StoragePath]:
        names = (entry.base_name for entry in self._folder.entries())
        return [self._folder / name for name in names if _NAME.fullmatch(name)]

    def commit(self, table: pa.Table) -> None:
        self._write(self._folder / f"part-{self._next:06}-{self._run}.parquet", table.sort_by(ROW))
        self._next += 1

    def progress(self, num_rows: int) -> Progress:
        """Also removes a row's second result, which a run that was taken over can leave."""
        pending, summary = np.ones(num_rows, bool), Summary()
        for part, table in self._briefs():
            rows = table[ROW].to_numpy()
            if len(rows) and not 0 <= rows.min() <= rows.max() < num_rows:
                raise ConfigError(f"{part} holds rows of another job; remove it")
            is_first = np.zeros(len(rows), bool)
            is_first[np.unique(rows, return_index=True)[1]] = True
            if not (keep := is_first & pending[rows]).all():
                self._write(part, _read(part).filter(keep))
                table = table.filter(keep)
            pending[rows] = False
            summary.add(table)
        return Progress(pending, summary)

    def discard(self, unwanted: Callable[[pa.Table], pa.ChunkedArray]) -> None:
        """Make rows pending again. Whenever this stops, each row is there once or is pending."""
        for part, table in self._briefs():
            if pc.any(drop := unwanted(table)).as_py():
                # An emptied part stays, as a reader may have listed it already.
                self._write(part, _read(part).filter(pc.invert(drop)))

    def clear(self) -> None:
        self._check()
        for part in self.files():
            part.filesystem.delete_file(part.path)

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        return (_read(part, columns) for part in self.files())

    def schema(self) -> pa.Schema | None:
        """The one that every part has. None before the first."""
        return next((_read(part, rows=False).schema for part in self.files()), None)

    def row_bytes(self) -> float:
        """What a row takes in memory, on average over a few parts."""
        files = self.files()
        sizes = [(table.nbytes, len(table)) for table in map(_read, files[:: len(files) // 8 + 1])]
        return sum(size for size, _ in sizes) / max(sum(rows for _, rows in sizes), 1)

    def _briefs(self) -> Iterator[tuple[StoragePath, pa.Table]]:
        files = self.files()
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            for start in range(0, len(files), _READS_AT_ONCE):
                some = files[start : start + _READS_AT_ONCE]
                briefs = pool.map(partial(_read, columns=SUMMARY_COLUMNS), some)
                yield from zip(some, briefs, strict=True)

    def _write(self, part: StoragePath, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink)
        self._check()
        part.write(sink.getvalue(), self._scratch)


def _read(part: StoragePath, columns: list[str] | None = None, rows: bool = True) -> pa.Table:
    try:
        with part.open() as file:
            parquet = pq.ParquetFile(file)
            if not rows:
                return parquet.schema_arrow.empty_table()
            return parquet.read(columns, use_threads=False)
    except pa.ArrowInvalid as error:
        raise ConfigError(
            f"{part} is damaged ({error}); remove it, and a rerun computes its rows again"
        ) from None
