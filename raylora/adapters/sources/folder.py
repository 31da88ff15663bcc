"""What every kind of source offers, and the rules that they share for time and faults."""

import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from raylora.errors import AdapterError

T = TypeVar("T")

RETRY_DELAYS_S = (0.25, 1.0, 4.0)
# Kernels stamp files from a clock that ticks every 1 to 16 ms; some stores keep whole seconds.
_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000


class Entries(NamedTuple):
    files: frozenset[str]
    folders: frozenset[str]


@dataclass(frozen=True, slots=True)
class Stamp:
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


class PassingFault(Exception):
    """A fault of the network or the server, which a later attempt may not meet."""


def with_retries(attempt: Callable[[], T]) -> T:
    for delay in RETRY_DELAYS_S:
        try:
            return attempt()
        except PassingFault:
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1.5))
    try:
        return attempt()
    except PassingFault as fault:
        raise AdapterError(f"gave up after {len(RETRY_DELAYS_S) + 1} attempts: {fault}") from fault


def wait_out_tick(stamps: Iterable[Stamp]) -> None:
    """Returns once any further write to these files is sure to get a later time stamp."""
    now, wait = time.time_ns(), 0
    for stamp in stamps:
        if stamp.changed_ns is not None:
            tick = _FINE_TICK_NS if stamp.changed_ns % 1_000_000_000 else _COARSE_TICK_NS
            # A file server's clock may run ahead of ours: one tick is enough then too.
            wait = max(wait, min(tick, stamp.changed_ns + tick - now))
    if wait:
        time.sleep(wait / 1e9)
