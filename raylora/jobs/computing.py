"""Computes the rows that an output lacks, and commits them as they come."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from raylora.jobs.resume.committer import Committer
from raylora.jobs.resume.parts import Parts
from raylora.jobs.resume.summary import Summary
from raylora.jobs.rows import JobRows

_GO_ON = "run the same command to go on"


class Watcher(Protocol):
    def note(self, text: str) -> None: ...

    def phase(self, text: str) -> None: ...

    def starting(self, what: str, done: int, total: int) -> None: ...

    def progress(self, done: int, failed: int, total: int) -> None: ...


# Gives a Ray, as a function from a stream of tables to their results.
Connect = Callable[[], AbstractContextManager[Any]]


@dataclass
class Computation:
    parts: Parts
    watcher: Watcher
    total: int
    # Of the rows that would outlive this process.
    saved: int
    failed_before: int
    this_run: Summary = field(default_factory=Summary)
    # From asking for the engines to the last commit.
    seconds: float = 0.0

    def run(
        self,
        rows: JobRows,
        read: Callable[[], Iterator[pa.Table]],
        arguments: Mapping[str, Any],
        connect: Connect,
        model_name: str,
        commit_seconds: float,
    ) -> None:
        """`read` gives the pending rows, and `arguments` are `infer`'s."""
        watcher, done, total = self.watcher, self.saved, self.total
        if done:
            watcher.note(f"resuming: {done:,} of {total:,} rows are done")
        watcher.starting("Ray", done, total)
        with connect() as infer_stream:
            watcher.starting(f"the engines: loading {model_name}, then the first rows", done, total)
            started = time.monotonic()
            tables = infer_stream(read, total - done, **arguments)
            with closing(tables), Committer(self._commit, commit_seconds) as commits:
                for table in map(rows.from_stage, tables):
                    commits.add(table)
                    self.this_run.add(table)
                    failed = self.failed_before + self.this_run.failed_rows
                    watcher.progress(done + self.this_run.rows, failed, total)
            self.seconds = time.monotonic() - started

    def _commit(self, table: pa.Table) -> None:
        self.parts.commit(table)
        self.saved += len(table)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Whatever stops the job in here gets a note of how many rows are saved."""
        try:
            yield
        except BaseException as error:
            # A fault before the first row, such as a mistyped model, needs another command.
            if self.saved or not isinstance(error, Exception):
                error.add_note(f"{self.saved:,} of {self.total:,} rows are saved; {_GO_ON}")
            raise


@contextmanager
def noting_interrupts() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as error:
        if not hasattr(error, "__notes__"):
            error.add_note(f"This run had not begun to compute; {_GO_ON}")
        raise
