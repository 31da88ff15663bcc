"""What a job shows while it works: one bar on a terminal, and a few lines in a log."""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from raylora.cli.terminal import plain, printable

_MAX_NOTES = 20
_LOG_EVERY_SECONDS = 30
_RATE_OVER_SECONDS = 300


class _Notes(logging.Handler):
    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._note = note

    def emit(self, record: logging.LogRecord) -> None:
        self._note(record.getMessage())


class Display:
    """While it is open, the `raylora` logger's warnings are shown as notes."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, soft_wrap=True)
        self._bar = Progress(
            SpinnerColumn("line"),
            TimeElapsedColumn(),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None)
        self._status = ""
        self._notes: set[str] = set()
        # (time, rows done), at most one a second.
        self._history: deque[tuple[float, int]] = deque()
        self._started = time.monotonic()
        self._closing = ExitStack()

    def __enter__(self) -> Self:
        logger, handler = logging.getLogger("raylora"), _Notes(self.note)
        logger.addHandler(handler)
        self._closing.callback(logger.removeHandler, handler)
        if self._console.is_terminal:
            self._closing.enter_context(self._bar)
        else:
            closed = threading.Event()
            thread = threading.Thread(target=self._keep_logging, args=(closed,), name="raylora-log")
            thread.start()
            self._closing.callback(thread.join)
            self._closing.callback(closed.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def note(self, text: str) -> None:
        if text in self._notes or len(self._notes) > _MAX_NOTES:
            return
        self._notes.add(text)
        shown = text if len(self._notes) <= _MAX_NOTES else "there are more notes than are shown"
        self._console.print(plain(f"note: {shown}", "yellow"))

    def phase(self, text: str) -> None:
        self._status = printable(text)
        self._bar.update(self._task, description=self._status)

    def starting(self, what: str, done: int, total: int) -> None:
        self._bar.update(self._task, completed=done, total=total)
        self.phase(f"{done:,}/{total:,} rows, starting {what}")
        if not self._console.is_terminal:
            self._log()

    def progress(self, done: int, failed: int, total: int) -> None:
        text = f"{done:,}/{total:,} rows" + (f", {failed:,} failed" if failed else "")
        if rate := self._rate(time.monotonic(), done):
            left = timedelta(seconds=round((total - done) / rate))
            text += f", {rate:,.1f} rows/s, {left} left"
        # rich stops its clock at the total, and the output is still to be written.
        self._bar.update(self._task, completed=min(done, total - 0.5), total=total)
        self.phase(text)

    def _keep_logging(self, closed: threading.Event) -> None:
        while not closed.wait(_LOG_EVERY_SECONDS):
            self._log()

    def _log(self) -> None:
        elapsed = timedelta(seconds=round(time.monotonic() - self._started))
        self._console.print(plain(f"{elapsed} {self._status}"))

    def _rate(self, now: float, done: int) -> float | None:
        """Counted from the first result, so that neither start-up nor resumed rows skew it."""
        history = self._history
        if not history or now - history[-1][0] >= 1:
            history.append((now, done))
        while len(history) > 2 and now - history[0][0] > _RATE_OVER_SECONDS:
            history.popleft()
        then, done_then = history[0]
        return (done - done_then) / (now - then) if now - then >= 1 else None
