"""A queue and a share of the workers for each store, so that one that hangs stops no other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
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
class _Queue(Generic[Job]):
    waiting: SortedSet = field(default_factory=lambda: SortedSet(key=attrgetter("arrival")))
    # Each with whether its store has answered anything since it started.
    running: dict[Job, bool] = field(default_factory=dict)


class StoreQueues(Generic[Job]):
    """Jobs start oldest first, `width` at a time for each store."""

    def __init__(self, width: int, fits: Callable[[Job], bool] = lambda _: True) -> None:
        """A job that does not `fit` starts only once its queue is idle."""
        self._width = width
        self._fits = fits
        self._queues: dict[str | None, _Queue[Job]] = {}
        self.running: set[Job] = set()

    def __len__(self) -> int:
        return len(self._queues)

    def add(self, job: Job) -> None:
        if job.store not in self._queues:
            self._queues[job.store] = _Queue()
        self._queues[job.store].waiting.add(job)

    def discard(self, job: Job) -> None:
        """If it is waiting."""
        if queue := self._queues.get(job.store):
            queue.waiting.discard(job)
            if not queue.waiting and not queue.running:
                del self._queues[job.store]

    def waiting(self, store: str | None) -> list[Job]:
        return list(self._queues[store].waiting) if store in self._queues else []

    def can_start(self) -> bool:
        return bool(self._queues) and any(self._startable())

    def start(self) -> Job:
        job = min(self._startable(), key=attrgetter("arrival"))
        self._queues[job.store].waiting.remove(job)
        self._queues[job.store].running[job] = False
        self.running.add(job)
        return job

    def take_next(self, store: str | None, count: int, may: Callable[[Job], bool]) -> list[Job]:
        """The oldest waiting jobs, while they `may` share the turn of one that has started."""
        waiting = self._queues[store].waiting
        jobs = list(takewhile(may, waiting[:count]))
        del waiting[: len(jobs)]
        return jobs

    def finish(self, job: Job, *, answered: bool) -> bool:
        """Whether its store has answered any job since this one started."""
        if job not in self.running:  # It shared another's turn.
            return answered
        queue = self._queues[job.store]
        if answered:
            queue.running = dict.fromkeys(queue.running, True)
        answered = queue.running.pop(job)
        self.running.remove(job)
        self.discard(job)
        return answered

    def _startable(self) -> Iterator[Job]:
        local = self._queues.get(None)
        remote = len(self.running) - (len(local.running) if local else 0)
        queues = (
            self._queues.values() if remote < MAX_STORES * self._width else filter(None, [local])
        )
        for queue in queues:
            if queue.waiting and len(queue.running) < self._width:
                job = queue.waiting[0]
                if not queue.running or self._fits(job):
                    yield job
