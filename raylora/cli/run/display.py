"""What `raylora run` shows while it works: one bar on a terminal, and a few lines in a log."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from raylora.cli.terminal import plain

_MAX_NOTES = 20
_LOG_EVERY_SECONDS = 30
_RATE_OVER_SECONDS = 300


class Display:
    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, soft_wrap=True)
        self._bar = Progress(
            SpinnerColumn("line"),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None)
        self._notes: set[str] = set()
        # (time, rows done), at most one a second.
        self._history: deque[tuple[float, int]] = deque()
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def note(self, text: str) -> None:
        if text in self._notes or len(self._notes) > _MAX_NOTES:
            return
        self._notes.add(text)
        shown = text if len(self._notes) <= _MAX_NOTES else "there are more notes than are shown"
        self._console.print(plain(f"note: {shown}", "yellow"))

    def phase(self, text: str) -> None:
        self._bar.update(self._task, description=text)

    def progress(self, done: int, failed: int, total: int) -> None:
        now = time.monotonic()
        text = f"{done:,}/{total:,} rows" + (f", {failed:,} failed" if failed else "")
        if rate := self._rate(now, done):
            left = timedelta(seconds=round((total - done) / rate))
            text += f", {rate:,.1f} rows/s, {left} left"
        self._bar.update(self._task, completed=done, total=total, description=text)
        if not self._console.is_terminal and now - self._logged_at >= _LOG_EVERY_SECONDS:
            self._logged_at = now
            self._console.print(plain(text))

    def _rate(self, now: float, done: int) -> float | None:
        """Counted from the first result, so that neither start-up nor resumed rows skew it."""
        history = self._history
        if not history or now - history[-1][0] >= 1:
            history.append((now, done))
        while len(history) > 2 and now - history[0][0] > _RATE_OVER_SECONDS:
            history.popleft()
        then, done_then = history[0]
        return (done - done_then) / (now - then) if now - then >= 1 else None
