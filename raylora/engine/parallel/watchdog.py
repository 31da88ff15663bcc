"""Tells a rank that has died or hangs from one that is only slow."""

import signal
import subprocess
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import psutil

from raylora.engine.parallel.link import Link

TICK_SECONDS = 0.25
# Below this share of a core, only its libraries' timers are running.
_IDLE_SHARE = 0.03
Phase = Literal["idle", "loading", "stepping"]


class Patience(NamedTuple):
    """In seconds: for a rank that is waited for and computes nothing, and for any wait at all."""

    with_idle: float
    with_busy: float


# The ranks do equal work between votes, so a step's waits are short however long the step is.
STEPPING = Patience(10, 60)
# Storage may stall, and may serve one rank long before another.
LOADING = Patience(300, float("inf"))


class Rank(NamedTuple):
    number: int
    process: subprocess.Popen[bytes]
    commands: Link
    questions: Link

    def end(self, seconds: float = 0) -> str | None:
        """How it ended, if it does within that time."""
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if status >= 0:
            return f"rank {self.number} exited with status {status}"
        hint = " (the system does that when memory runs out)" * (status == -signal.SIGKILL)
        return f"rank {self.number} was killed by {signal.Signals(-status).name}{hint}"


class Watchdog:
    """It counts ticks and reads no clock, so a job that was suspended whole is not blamed."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._ranks = ranks
        self._cpu_seconds = dict.fromkeys(ranks, 0.0)
        self._waits: dict[Link, int] = {}
        # In ticks: for how long a rank has computed nothing, and a link has been as it is.
        self._idle: Counter[Rank] = Counter()
        self._still: Counter[Link] = Counter()

    def tick(self, phase: Phase) -> str | None:
        """What is wrong, if anything."""
        if ended := first_end(self._ranks):
            return ended
        for rank in self._ranks:
            is_stopped = self._measure(rank)
            patience = LOADING if phase == "loading" and not is_stopped else STEPPING
            for link in (rank.commands, rank.questions):
                waited = self._still[link] * TICK_SECONDS * (link.waits % 2)
                idle = min(waited, self._idle[rank] * TICK_SECONDS)
                if idle >= patience.with_idle or waited >= patience.with_busy:
                    return f"rank {rank.number} has not answered for {waited:.0f} seconds"
            if phase != "stepping":
                self._still[rank.commands] *= rank.commands.waits % 2
        silent = min(min(self._idle[rank], self._still[rank.commands]) for rank in self._ranks)
        if phase == "stepping" and silent * TICK_SECONDS >= STEPPING.with_busy:
            return f"rank 0 or a device has been in one step for {STEPPING.with_busy:.0f} seconds"
        return None

    def _measure(self, rank: Rank) -> bool:
        """Whether it has been stopped by a signal."""
        for link in (rank.commands, rank.questions):
            self._still[link] = (self._still[link] + 1) * (link.waits == self._waits.get(link))
            self._waits[link] = link.waits
        with suppress(psutil.Error):  # It has just died, which the next tick finds.
            process = psutil.Process(rank.process.pid)
            used, before = sum(process.cpu_times()[:4]), self._cpu_seconds[rank]
            # The system counts in hundredths of a second, so one of those proves nothing.
            is_idle = used - before <= 0.01 + _IDLE_SHARE * TICK_SECONDS
            self._cpu_seconds[rank], self._idle[rank] = used, (self._idle[rank] + 1) * is_idle
            return process.status() == psutil.STATUS_STOPPED
        return False


def first_end(ranks: Sequence[Rank]) -> str | None:
    """A rank that loses another leaves with status 0, and is not the cause."""
    ended = [rank for rank in ranks if rank.process.poll() is not None]
    return min(ended, key=lambda rank: not rank.process.returncode).end() if ended else None
