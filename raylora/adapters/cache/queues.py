"""Who waits for which adapter, and who goes next. No threads, locks or I/O: see `HostCache`.

Requests for one source move together, as a group:

    unchecked -> (check) -> hit ------------------------------------> granted
                         -> miss -> (read, load) -> waiting for room -> granted

While a loaded adapter waits for room, nothing more is loaded, and only so many later hits are
granted. The rest wait, so the holds that fill the cache run out and the room does come.
"""

from collections.abc import Hashable, MutableMapping
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from cachetools import LRUCache
from sortedcontainers import SortedSet

from raylora.adapters.adapter import Adapter
from raylora.adapters.cache.memory import HostMemory
from raylora.adapters.sources.source import READ_ATTEMPTS, AdapterSource, Fingerprint
from raylora.errors import AdapterError, RayLoRAError

Waiter = TypeVar("Waiter", bound=Hashable)
MAX_CHECKS = 6
MAX_LOADS = 4
MAX_PASSES = 256
REMEMBERED_SOURCES = 1 << 15
_ByVersion = MutableMapping[AdapterSource, tuple[Fingerprint, str]]


@dataclass(eq=False)
class Group(Generic[Waiter]):
    source: AdapterSource
    arrival: int
    # Each waiter, with the number of times that its files changed under a read.
    waiters: dict[Waiter, int] = field(default_factory=dict)
    fingerprint: Fingerprint = field(default=Fingerprint(()))
    loaded: Adapter | None = None


class HostQueues(Generic[Waiter]):
    def __init__(self, memory: HostMemory) -> None:
        self._memory = memory
        self._arrivals = count()
        self._group_of: dict[Waiter, Group[Waiter]] = {}
        # A request joins a group only before its check starts, or by a check of its own.
        self._unchecked: dict[AdapterSource, Group[Waiter]] = {}
        self._checked: dict[tuple[AdapterSource, Fingerprint], Group[Waiter]] = {}
        # Of groups, oldest first.
        self._queues = [SortedSet(key=attrgetter("arrival")) for _ in range(4)]
        self._to_check, self._to_load, self._need_room, self._held_back = self._queues
        self._checking: set[AdapterSource] = set()
        self._loading: set[Group[Waiter]] = set()
        self._passes = 0
        # What each source's last version gave: a digest, or the message of a lasting failure.
        self._digests: _ByVersion = LRUCache(REMEMBERED_SOURCES)
        self._failures: _ByVersion = LRUCache(REMEMBERED_SOURCES)
        # Decided, but not yet told. An adapter here is already held for its waiter.
        self.outcomes: list[tuple[Waiter, Adapter | RayLoRAError]] = []

    def add(self, waiter: Waiter, source: AdapterSource) -> None:
        self._await_check(source, next(self._arrivals), {waiter: 0})

    def withdraw(self, waiter: Waiter) -> None:
        group = self._group_of.pop(waiter, None)
        if group is not None:
            del group.waiters[waiter]
            if not group.waiters and group not in self._loading:
                self._retire(group)

    def withdraw_all(self) -> list[Waiter]:
        waiters = list(self._group_of)
        for waiter in waiters:
            self.withdraw(waiter)
        return waiters

    def can_check(self) -> bool:
        return bool(self._to_check) and len(self._checking) < MAX_CHECKS

    def start_check(self) -> Group[Waiter]:
        group = self._to_check.pop(0)
        del self._unchecked[group.source]
        self._checking.add(group.source)
        return group

    def finish_check(self, group: Group[Waiter], result: Fingerprint | AdapterError) -> None:
        self._checking.remove(group.source)
        if later := self._unchecked.get(group.source):
            self._to_check.add(later)
        if isinstance(result, AdapterError):
            self._fail(group, str(result))
        elif earlier := self._checked.get((group.source, result)):
            self._join(earlier, group.waiters)
        elif group.waiters:
            group.fingerprint = result
            self._checked[group.source, result] = group
            self._route(group)

    def can_load(self) -> bool:
        if not self._to_load or self._need_room or len(self._loading) >= MAX_LOADS:
            return False
        # Files being loaded are outside the budget, so large ones go one at a time.
        in_flight = sum(group.fingerprint.size for group in (self._to_load[0], *self._loading))
        return not self._loading or in_flight <= self._memory.max_bytes

    def start_load(self) -> Group[Waiter]:
        group = self._to_load.pop(0)
        self._loading.add(group)
        return group

    def finish_load(self, group: Group[Waiter], adapter: Adapter) -> None:
        self._loading.remove(group)
        self._digests[group.source] = (group.fingerprint, adapter.digest)
        if group.waiters:
            group.loaded = adapter
            self._need_room.add(group)
            self.advance()
        else:
            self._retire(group)

    def fail_load(self, group: Group[Waiter], message: str, *, lasting: bool) -> None:
        """`lasting`: these files will fail again. A fault of the network or of memory may not."""
        self._loading.remove(group)
        if lasting:
            self._failures[group.source] = (group.fingerprint, message)
        self._fail(group, message)

    def check_again(self, group: Group[Waiter], message: str) -> None:
        """The files changed between their check and the end of their read."""
        self._loading.remove(group)
        again = {each: n + 1 for each, n in group.waiters.items() if n + 1 < READ_ATTEMPTS}
        group.waiters = {each: n for each, n in group.waiters.items() if each not in again}
        self._fail(group, message)
        if again:
            self._await_check(group.source, group.arrival, again)

    def can_advance(self) -> bool:
        return self._has_room() or (bool(self._held_back) and self._may_go(self._held_back[0]))

    def advance(self) -> None:
        """Grants all that a release, a withdrawal or a load has made possible."""
        while self.can_advance():
            if self._has_room():
                group = self._need_room[0]
                assert group.loaded is not None
                self._memory.add(group.loaded)
                self._passes = 0
                self._grant(group, group.loaded.digest)
            else:
                self._route(self._held_back.pop(0))

    def _has_room(self) -> bool:
        loaded = self._need_room[0].loaded if self._need_room else None
        return loaded is not None and self._memory.can_add(loaded)

    def _may_go(self, group: Group[Waiter]) -> bool:
        return self._passes < MAX_PASSES or not self._would_pass(group)

    def _would_pass(self, group: Group[Waiter]) -> bool:
        return bool(self._need_room) and self._need_room[0].arrival < group.arrival

    def _route(self, group: Group[Waiter]) -> None:
        digest = _recall(self._digests, group)
        if (message := _recall(self._failures, group)) is not None:
            self._fail(group, message)
        elif digest is None or digest not in self._memory:
            self._to_load.add(group)
        elif not self._may_go(group):
            self._held_back.add(group)
        else:
            self._passes += len(group.waiters) if self._would_pass(group) else 0
            self._grant(group, digest)

    def _await_check(self, source: AdapterSource, arrival: int, waiters: dict[Waiter, int]) -> None:
        if source not in self._unchecked:
            self._unchecked[source] = Group(source, arrival)
            if source not in self._checking:
                self._to_check.add(self._unchecked[source])
        self._join(self._unchecked[source], waiters)

    def _join(self, group: Group[Waiter], waiters: dict[Waiter, int]) -> None:
        group.waiters.update(waiters)
        self._group_of.update(dict.fromkeys(waiters, group))

    def _grant(self, group: Group[Waiter], digest: str) -> None:
        self.outcomes += [(waiter, self._memory.hold(digest)) for waiter in group.waiters]
        self._retire(group)

    def _fail(self, group: Group[Waiter], message: str) -> None:
        # An error each: one that is raised again and again gathers every traceback.
        self.outcomes += [(waiter, AdapterError(message)) for waiter in group.waiters]
        self._retire(group)

    def _retire(self, group: Group[Waiter]) -> None:
        for waiter in group.waiters:
            del self._group_of[waiter]
        for queue in self._queues:
            queue.discard(group)
        if self._unchecked.get(group.source) is group:
            del self._unchecked[group.source]
        if self._checked.get((group.source, group.fingerprint)) is group:
            del self._checked[group.source, group.fingerprint]


def _recall(table: _ByVersion, group: Group[Waiter]) -> str | None:
    fingerprint, value = table.get(group.source, (None, None))
    return value if fingerprint == group.fingerprint else None
