"""Commits results as they arrive, from a thread, so that a slow batch holds none back."""

import threading
import time
from collections.abc import Callable
from typing import Self

import pyarrow as pa

_PART_BYTES = 64 << 20
_SHORTEST_WAIT = 0.5
# A kill loses at most this share of the run so far, and a long job makes few files.
_SHARE_AT_RISK = 0.1


class Committer:
    """On the way out it commits what it holds, whatever ended the run."""

    def __init__(self, commit: Callable[[pa.Table], None], longest_wait: float) -> None:
        self._commit, self._longest_wait = commit, longest_wait
        self._changed = threading.Condition()
        self._tables: list[pa.Table] = []
        self._bytes = 0
        self._closing = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="raylora-commit", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        if self._error and error is None:
            raise self._error

    def add(self, table: pa.Table) -> None:
        """Waits while a full part is still to be written. Raises an earlier commit's error."""
        with self._changed:
            self._changed.wait_for(lambda: self._error or self._bytes < _PART_BYTES)
            if self._error:
                raise self._error
            self._tables.append(table)
            self._bytes += table.nbytes
            self._changed.notify_all()

    def _run(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._tables or self._closing)
        started, wait = time.monotonic(), 0.0
        try:
            while tables := self._take(wait):
                self._commit(pa.concat_tables(tables))
                at_risk = (time.monotonic() - started) * _SHARE_AT_RISK
                wait = min(max(at_risk, _SHORTEST_WAIT), self._longest_wait)
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _take(self, wait: float) -> list[pa.Table]:
        """Nothing only once the run is over."""
        with self._changed:
            self._changed.wait_for(lambda: self._closing or self._bytes >= _PART_BYTES, wait)
            self._changed.wait_for(lambda: self._closing or self._tables)
            tables, self._tables, self._bytes = self._tables, [], 0
            self._changed.notify_all()
            return tables
