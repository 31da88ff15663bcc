"""Threads for slow work, shared out so that one cause of slowness takes only one of them."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor


class Lanes:
    """A lane's jobs run one at a time, in order. Lanes run side by side."""

    def __init__(self, threads: int, name: str, take_turns: bool = True) -> None:
        """Unless they `take_turns`, a lane keeps its thread until it is empty."""
        self._take_turns = take_turns
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=name)
        # The jobs that have not started, of each lane that has or awaits a thread.
        self._lanes: dict[Hashable, deque[Callable[[], None]]] = {}
        self._changed = threading.Condition()

    def submit(self, lane: Hashable, job: Callable[[], None]) -> None:
        """`job` must not raise. After `close`, this raises RuntimeError."""
        with self._changed:
            if lane not in self._lanes:
                self._pool.submit(self._run, lane)
            self._lanes.setdefault(lane, deque()).append(job)

    def wait_until_empty(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._lanes, seconds)

    def close(self, wait: bool) -> None:
        """Jobs that were submitted still run."""
        self._pool.shutdown(wait)

    def _run(self, lane: Hashable) -> None:
        while True:
            with self._changed:
                jobs = self._lanes[lane]
            jobs.popleft()()
            with self._changed:
                if not jobs:
                    del self._lanes[lane]
                    self._changed.notify_all()
                    return
                if self._take_turns and self._requeue(lane):
                    return

    def _requeue(self, lane: Hashable) -> bool:
        """Sends a lane to the back of the queue. False once closed, when it must go on here."""
        try:
            self._pool.submit(self._run, lane)
        except RuntimeError:
            return False
        return True
