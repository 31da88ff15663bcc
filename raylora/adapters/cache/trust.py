"""The checks of remote adapters that are recent enough to stand in for a new one."""

import logging
import math
from collections.abc import MutableMapping
from time import monotonic
from typing import NamedTuple

from cachetools import LRUCache

from raylora.adapters.sources.source import AdapterSource, Fingerprint

logger = logging.getLogger("raylora")


class Check(NamedTuple):
    store: str
    fingerprint: Fingerprint
    ended: float


class Trust:
    """At 0 seconds it keeps nothing. `HostCache` does the locking."""

    def __init__(self, seconds: float, capacity: int) -> None:
        self._seconds = seconds
        self._checks: MutableMapping[AdapterSource, Check] = LRUCache(capacity)
        self._down_at: dict[str, float] = {}

    def recall(self, source: AdapterSource) -> Check | None:
        check = self._checks.get(source) if self._seconds else None
        if check is None:
            return None
        since = max(check.ended, self._down_at.get(check.store, -math.inf))
        return check if monotonic() - since < self._seconds else None

    def remember(self, source: AdapterSource, store: str | None, fingerprint: Fingerprint) -> None:
        # A local check costs next to nothing.
        if self._seconds and store is not None:
            self._checks[source] = Check(store, fingerprint, monotonic())

    def forget(self, source: AdapterSource) -> None:
        self._checks.pop(source, None)

    def extend(self, store: str, cause: str) -> None:
        """The store is down, so every check of it is trusted for another period."""
        if not self._seconds:
            return
        if store not in self._down_at:
            logger.warning("%s; the adapters already read from that store stay in use", cause)
        # One period at a time, or one broken adapter would keep the others from their checks.
        if monotonic() - self._down_at.get(store, -math.inf) >= self._seconds:
            self._down_at[store] = monotonic()
