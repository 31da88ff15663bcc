"""The accounts of the adapters in host memory. `HostCache` owns them and does the locking."""

from collections import OrderedDict
from dataclasses import dataclass

from raylora.adapters.adapter import Adapter

_LEAST_TRIM_BYTES = 8 << 20


@dataclass
class _Resident:
    adapter: Adapter
    size: int
    holds: int = 0
    # It leaves with its last hold.
    discarded: bool = False


class HostMemory:
    """Adapters by digest, within two limits. Only those that nobody holds are evicted."""

    def __init__(self, max_bytes: int, max_count: int | None) -> None:
        self.max_bytes = max_bytes
        self._max_count = max_count
        self._residents: dict[str, _Resident] = {}
        # Least recently used first.
        self._idle: OrderedDict[str, _Resident] = OrderedDict()
        self._idle_bytes = 0
        self._evicted_since_trim = 0
        self.bytes = 0
        self.holds = 0

    def __len__(self) -> int:
        return len(self._residents)

    def __contains__(self, digest: object) -> bool:
        return digest in self._residents

    def get(self, digest: str) -> Adapter | None:
        return self._residents[digest].adapter if digest in self else None

    def can_add(self, adapter: Adapter) -> bool:
        return adapter.digest in self or self._fits(
            adapter.host_bytes, self.bytes - self._idle_bytes, len(self) - len(self._idle)
        )

    def add(self, adapter: Adapter) -> None:
        """Equal content that is already here is kept, so that all its users share one object."""
        if adapter.digest in self:
            return
        size = adapter.host_bytes
        while not self._fits(size, self.bytes, len(self)):
            self._evict_oldest()
        self._residents[adapter.digest] = self._idle[adapter.digest] = _Resident(adapter, size)
        self.bytes += size
        self._idle_bytes += size

    def hold(self, digest: str) -> Adapter:
        resident = self._residents[digest]
        if self._idle.pop(digest, None) is not None:
            self._idle_bytes -= resident.size
        resident.holds += 1
        self.holds += 1
        return resident.adapter

    def release(self, digest: str) -> None:
        resident = self._residents[digest]
        resident.holds -= 1
        self.holds -= 1
        if not resident.holds:
            self._idle[digest] = resident
            self._idle_bytes += resident.size
            if resident.discarded:
                self._evict(digest)

    def discard(self, digest: str) -> None:
        if digest in self._idle:
            self._evict(digest)
        elif digest in self:
            self._residents[digest].discarded = True

    def evict_idle(self) -> None:
        while self._idle:
            self._evict_oldest()

    def take_trim(self) -> bool:
        """Whether enough was evicted, since the last True, to be worth a `trim_allocator`."""
        due = self._evicted_since_trim >= max(self.max_bytes // 8, _LEAST_TRIM_BYTES)
        if due:
            self._evicted_since_trim = 0
        return due

    def _fits(self, size: int, beside_bytes: int, beside_count: int) -> bool:
        return beside_bytes + size <= self.max_bytes and (
            self._max_count is None or beside_count < self._max_count
        )

    def _evict_oldest(self) -> None:
        self._evict(next(iter(self._idle)))

    def _evict(self, digest: str) -> None:
        resident = self._idle.pop(digest)
        del self._residents[digest]
        self.bytes -= resident.size
        self._idle_bytes -= resident.size
        self._evicted_since_trim += resident.size
