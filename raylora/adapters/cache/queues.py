"""Who waits for which adapter, and who goes next. No threads, locks or I/O: see `HostCache`.

Requests for one source move together, as a group:

    unchecked -> (check) -> hit ------------------------------------> granted
                         -> miss -> (read, load) -> waiting for room -> granted

A request whose source has a trusted check is a hit or a miss at once.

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
from raylora.adapters.cache.store_queues import StoreQueues
from raylora.adapters.cache.trust import Trust
from raylora.adapters.sources.source import READ_ATTEMPTS, AdapterSource, Fingerprint
from raylora.errors import AdapterError, Fault, RayLoRAError

Waiter = TypeVar("Waiter", bound=Hashable)
# For each store.
MAX_CHECKS = 6
MAX_LOADS = 4
_LOCAL_CHECKS_PER_TURN = 64

MAX_PASSES = 256
REMEMBERED_SOURCES = 1 << 15
_ByVersion = MutableMapping[AdapterSource, tuple[Fingerprint, str]]


@dataclass(eq=False)
class Group(Generic[Waiter]):
    source: AdapterSource
    store: str | None
    arrival: int
    # Each waiter, with the number of times that its files changed under a read.
    waiters: dict[Waiter, int] = field(default_factory=dict)
    fingerprint: Fingerprint = field(default=Fingerprint(()))
    loaded: Adapter | None = None
    # Why its store is not to be asked: it was found down while this waited to be read.
    outage: str | None = None


class HostQueues(Generic[Waiter]):
    def __init__(self, memory: HostMemory, refresh_seconds: float) -> None:
        self._memory = memory
        self._trust = Trust(refresh_seconds, REMEMBERED_SOURCES)
        self._arrivals = count()
        self._group_of: dict[Waiter, Group[Waiter]] = {}
        # How many rows each waiter stands for.
        self._rows: dict[Waiter, int] = {}
        # A request joins a group only before its check starts, or by a check of its own.
        self._unchecked: dict[AdapterSource, Group[Waiter]] = {}
        self._checked: dict[tuple[AdapterSource, Fingerprint], Group[Waiter]] = {}
        self._checks: StoreQueues[Group[Waiter]] = StoreQueues(MAX_CHECKS)
        self._loads: StoreQueues[Group[Waiter]] = StoreQueues(MAX_LOADS, self._fits_in_flight)
        # Of groups, oldest first.
        self._need_room = SortedSet(key=attrgetter("arrival"))
        self._held_back = SortedSet(key=attrgetter("arrival"))
        self._checking: set[AdapterSource] = set()
        self._passes = 0
        # What each source's last version gave: a digest, or the message of a lasting failure.
        self._digests: _ByVersion = LRUCache(REMEMBERED_SOURCES)
        self._failures: _ByVersion = LRUCache(REMEMBERED_SOURCES)
        # Decided, but not yet told. An adapter here is already held for its waiter.
        self.outcomes: list[tuple[Waiter, Adapter | RayLoRAError]] = []

    def add(self, waiter: Waiter, source: AdapterSource, rows: int = 1) -> None:
        self._rows[waiter] = rows
        if check := self._trust.recall(source):
            group = Group(source, check.store, next(self._arrivals), {waiter: 0})
            self._group_of[waiter] = group
            self._proceed(group, check.fingerprint)
        else:
            self._await_check(source, next(self._arrivals), {waiter: 0})

    def withdraw(self, waiter: Waiter) -> None:
        group = self._group_of.pop(waiter, None)
        if group is not None:
            del group.waiters[waiter], self._rows[waiter]
            if not group.waiters and group not in self._loads.running:
                self._retire(group)

    def withdraw_all(self) -> list[Waiter]:
        waiters = list(self._group_of)
        for waiter in waiters:
            self.withdraw(waiter)
        return waiters

    def forget(self, source: AdapterSource) -> None:
        self._digests.pop(source, None)
        self._failures.pop(source, None)

    def can_check(self) -> bool:
        return self._checks.can_start()

    def start_checks(self) -> list[Group[Waiter]]:
        """One worker's turn. Waking a thread costs more than looking at a known local folder."""
        groups = [self._checks.start()]
        if groups[0].store is None and self._is_known(groups[0]):
            groups += self._checks.take_next(None, _LOCAL_CHECKS_PER_TURN - 1, self._is_known)
        for group in groups:
            del self._unchecked[group.source]
            self._checking.add(group.source)
        return groups

    def finish_check(self, group: Group[Waiter], fingerprint: Fingerprint) -> None:
        self._end_check(group, answered=True)
        self._trust.remember(group.source, group.store, fingerprint)
        self._proceed(group, fingerprint)

    def fail_check(self, group: Group[Waiter], message: str, fault: Fault | None = None) -> None:
        self._end_check(group, answered=True)
        self._trust.forget(group.source)
        self._fail(group, message, fault)

    def give_up_check(self, group: Group[Waiter], reason: str) -> None:
        """Its store is down. If it answered nobody meanwhile, those behind are spared the wait."""
        answered = self._end_check(group, answered=False)
        self._extend_trust(group, reason)
        for each in (group, *(() if answered else self._checks.waiting(group.store))):
            self._leave_checks(each)
            if check := self._trust.recall(each.source):
                self._proceed(each, check.fingerprint)
            else:
                self._fail(each, _named(reason, each), "outage")

    def can_load(self) -> bool:
        return not self._need_room and self._loads.can_start()

    def start_load(self) -> Group[Waiter]:
        return self._loads.start()

    def finish_load(self, group: Group[Waiter], adapter: Adapter) -> None:
        self._loads.finish(group, answered=group.outage is None)
        self._digests[group.source] = (group.fingerprint, adapter.digest)
        if group.waiters:
            group.loaded = adapter
            self._need_room.add(group)
            self.advance()
        else:
            self._retire(group)

    def fail_load(self, group: Group[Waiter], message: str, *, lasting: bool) -> None:
        """`lasting`: these files will fail again. A fault of the network or of memory may not."""
        self._loads.finish(group, answered=group.outage is None)
        if lasting:
            self._failures[group.source] = (group.fingerprint, message)
        self._fail(group, message)

    def give_up_load(self, group: Group[Waiter], reason: str) -> None:
        """As `give_up_check`, but those behind still get their turn: some may be on the disk."""
        if not self._loads.finish(group, answered=False):
            for each in self._loads.waiting(group.store):
                each.outage = reason
        self._extend_trust(group, reason)
        self._fail(group, _named(reason, group), "outage")

    def check_again(self, group: Group[Waiter], message: str) -> None:
        """The files changed between their check and the end of their read."""
        self._loads.finish(group, answered=True)
        self._trust.forget(group.source)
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

    def _is_known(self, group: Group[Waiter]) -> bool:
        return group.source in self._digests

    def _fits_in_flight(self, group: Group[Waiter]) -> bool:
        # Files being loaded are outside the budget, so a store's large ones go one at a time.
        in_flight = sum(each.fingerprint.size for each in (group, *self._loads.running))
        return in_flight <= self._memory.max_bytes

    def _end_check(self, group: Group[Waiter], *, answered: bool) -> bool:
        self._checking.remove(group.source)
        if later := self._unchecked.get(group.source):
            self._checks.add(later)
        return self._checks.finish(group, answered=answered)

    def _extend_trust(self, group: Group[Waiter], reason: str) -> None:
        if group.store is not None:
            self._trust.extend(group.store, _named(reason, group))

    def _proceed(self, group: Group[Waiter], fingerprint: Fingerprint) -> None:
        if earlier := self._checked.get((group.source, fingerprint)):
            self._join(earlier, group.waiters)
        elif group.waiters:
            group.fingerprint = fingerprint
            self._checked[group.source, fingerprint] = group
            self._route(group)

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
            self._loads.add(group)
        elif not self._may_go(group):
            self._held_back.add(group)
        else:
            if self._would_pass(group):
                self._passes += sum(map(self._rows.__getitem__, group.waiters))
            self._grant(group, digest)

    def _await_check(self, source: AdapterSource, arrival: int, waiters: dict[Waiter, int]) -> None:
        if source not in self._unchecked:
            self._unchecked[source] = Group(source, source.store, arrival)
            if source not in self._checking:
                self._checks.add(self._unchecked[source])
        self._join(self._unchecked[source], waiters)

    def _join(self, group: Group[Waiter], waiters: dict[Waiter, int]) -> None:
        group.waiters.update(waiters)
        self._group_of.update(dict.fromkeys(waiters, group))

    def _grant(self, group: Group[Waiter], digest: str) -> None:
        self.outcomes += [(waiter, self._memory.hold(digest)) for waiter in group.waiters]
        self._retire(group)

    def _fail(self, group: Group[Waiter], message: str, fault: Fault | None = None) -> None:
        # An error each: one that is raised again and again gathers every traceback.
        self.outcomes += [
            (waiter, AdapterError(message).because(fault)) for waiter in group.waiters
        ]
        self._retire(group)

    def _retire(self, group: Group[Waiter]) -> None:
        for waiter in group.waiters:
            del self._group_of[waiter], self._rows[waiter]
        for queue in (self._loads, self._need_room, self._held_back):
            queue.discard(group)
        self._leave_checks(group)
        if self._checked.get((group.source, group.fingerprint)) is group:
            del self._checked[group.source, group.fingerprint]

    def _leave_checks(self, group: Group[Waiter]) -> None:
        self._checks.discard(group)
        if self._unchecked.get(group.source) is group:
            del self._unchecked[group.source]


def _named(reason: str, group: Group[Waiter]) -> str:
    return str(AdapterError(reason).naming(group.source.name))


def _recall(table: _ByVersion, group: Group[Waiter]) -> str | None:
    fingerprint, value = table.get(group.source, (None, None))
    return value if fingerprint == group.fingerprint else None
