"""What every kind of source offers, and the rules that they share for time."""

import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from raylora.errors import AdapterError

# Kernels stamp files from a clock that ticks every 1 to 16 ms; some stores keep whole seconds.
_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000


class Entries(NamedTuple):
    files: frozenset[str]
    folders: frozenset[str]


class Stamp(NamedTuple):
    """One version of one file."""

    size: int
    version: str
    # Set where `version` rests on a clock, and so can miss a second write within its tick.
    changed_ns: int | None = None


class Folder(Protocol):
    """Paths are relative, with `/`. What is not there raises FileNotFoundError."""

    def entries(self, subfolder: str) -> Entries: ...

    def stamp(self, path: str) -> Stamp: ...

    def read(self, path: str, stamp: Stamp) -> bytes:
        """At most `stamp.size` bytes. They may be of a later version: stamp it again to know."""

    def walk(self) -> Iterable[str]:
        """Every file, at any depth."""


class NoFolderError(AdapterError):
    """The store answered, and has nothing at that location."""


class StoreDownError(AdapterError):
    """The store gave no answer, or said that it was busy, for as long as its client retried."""


def wait_out_tick(stamps: Iterable[Stamp]) -> None:
    """Returns once any further write to these files is sure to get a later time stamp."""
    waits = [tick_left(stamp.changed_ns) for stamp in stamps if stamp.changed_ns is not None]
    if any(waits):
        time.sleep(max(waits) / 1e9)


def tick_left(changed_ns: int) -> int:
    """The nanoseconds in which another change could still get this time stamp."""
    tick = _FINE_TICK_NS if changed_ns % 1_000_000_000 else _COARSE_TICK_NS
    left = changed_ns + tick - time.time_ns()
    # A file server's clock may run ahead of ours: one tick is enough then too.
    return 0 if left < 0 else min(tick, left)
