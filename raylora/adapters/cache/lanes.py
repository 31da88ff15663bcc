"""A queue and a share of the workers for each store, so that one that hangs stops no other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from sortedcontainers import SortedSet

# So many remote stores can use their whole share at once. Local folders have theirs besides.
MAX_STORES = 3


class Queued(Protocol):
    arrival: int
    # None is this machine.
    store: str | None


Job = TypeVar("Job", bound=Queued)


@dataclass
class _Lane(Generic[Job]):
    waiting: SortedSet = field(default_factory=lambda: SortedSet(key=attrgetter("arrival")))
    # Each with whether its store has answered anything since it started.
    running: dict[Job, bool] = field(default_factory=dict)


class Lanes(Generic[Job]):
    """Jobs start oldest first, `width` at a time for each store."""

    def __init__(self, width: int, fits: Callable[[Job], bool] = lambda _: True) -> None:
        """A job that does not `fit` starts only once its lane is idle."""
        self._width = width
        self._fits = fits
        self._lanes: dict[str | None, _Lane[Job]] = {}
        self.running: set[Job] = set()

    def __len__(self) -> int:
        return len(self._lanes)

    def add(self, job: Job) -> None:
        if job.store not in self._lanes:
            self._lanes[job.store] = _Lane()
        self._lanes[job.store].waiting.add(job)

    def discard(self, job: Job) -> None:
        """If it is waiting."""
        if lane := self._lanes.get(job.store):
            lane.waiting.discard(job)
            if not lane.waiting and not lane.running:
                del self._lanes[job.store]

    def waiting(self, store: str | None) -> list[Job]:
        return list(self._lanes[store].waiting) if store in self._lanes else []

    def can_start(self) -> bool:
        return any(self._startable())

    def start(self) -> Job:
        job = min(self._startable(), key=attrgetter("arrival"))
        self._lanes[job.store].waiting.remove(job)
        self._lanes[job.store].running[job] = False
        self.running.add(job)
        return job

    def finish(self, job: Job, *, answered: bool) -> bool:
        """Whether its store has answered any job since this one started."""
        lane = self._lanes[job.store]
        if answered:
            lane.running = dict.fromkeys(lane.running, True)
        answered = lane.running.pop(job)
        self.running.remove(job)
        self.discard(job)
        return answered

    def _startable(self) -> Iterator[Job]:
        local = self._lanes.get(None)
        remote = len(self.running) - (len(local.running) if local else 0)
        lanes = self._lanes.values() if remote < MAX_STORES * self._width else filter(None, [local])
        for lane in lanes:
            if lane.waiting and len(lane.running) < self._width:
                job = lane.waiting[0]
                if not lane.running or self._fits(job):
                    yield job
