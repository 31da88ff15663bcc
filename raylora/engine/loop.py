"""The engine's loop, and the thread that runs it."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch

from raylora.attempts import attempt_each, only
from raylora.engine.execution.runner import Runner, StepHandle
from raylora.engine.plan import StepOutput
from raylora.engine.request import Ended, RequestState
from raylora.engine.scheduling.scheduler import Scheduler
from raylora.engine.scheduling.sequence import Sequence
from raylora.errors import RequestError
from raylora.outputs import EngineStats

# With this many sequences in hand, launching the next step matters more than preparing others.
_BACKLOG = 2048
_GIVE_WAY_SECONDS = 0.05
_STOPPED = "the engine has stopped"


class EngineLoop:
    """Only the stepping thread drives the scheduler and the runner. Others leave it messages."""

    def __init__(self, scheduler: Scheduler, runner: Runner, num_steps: int, threads: int) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._num_scheduler_steps = num_steps
        self.threads = threads
        self._states: dict[Sequence, RequestState] = {}
        self._wake = threading.Condition()
        self._arrived: list[RequestState] = []
        self._cancelled = False
        self._discarded: list[str] = []
        self._errands: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._runs_ahead = runner.model.kernels.runs_ahead
        # Set unless the stepping thread has a device to feed, and is not waiting for it.
        self._waiting = threading.Event()
        self._waiting.set()
        self._gatherers = 0
        self._stopping = False
        self._final_stats: EngineStats | None = None

    def _run(self) -> None:
        """Schedule, launch, update."""
        scheduler, runner = self.scheduler, self.runner
        launched: deque[StepHandle] = deque()
        decodes_left = 0
        while self._take_messages():
            if self._errands:
                self._run_errand()

            # Multi-step: a step that admits rows is followed by several that only decode.
            admit = not (decodes_left and scheduler.only_decoding)
            decodes_left = self._num_scheduler_steps - 1 if admit else decodes_left - 1

            plan = scheduler.schedule(admit)
            if plan is not None:
                launched.append(runner.launch(plan))

            # Running ahead: the newest step stays unread until the next one has been launched.
            unread = 1 if plan is not None and launched[-1].allows_next else 0
            while len(launched) > unread:
                self._report(scheduler.update(self._read(launched.popleft())))

    def start(
        self, on_end: Callable[[list[Ended]], None], on_death: Callable[[BaseException], None]
    ) -> None:
        self._on_end = on_end
        self._thread = threading.Thread(
            target=self._serve, args=(on_death,), name="raylora-steps", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Returns once the thread has let go of the model, and ended."""
        with self._wake:
            self._stopping = True
            self._wake.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def add(self, states: list[RequestState]) -> None:
        with self._wake:
            if not self._stopping:
                self._arrived += states
                self._wake.notify()
                return
        self._drop(states)

    def cancel(self) -> None:
        """Has the requests of every closed call taken out."""
        with self._wake:
            self._cancelled = True
            self._wake.notify()

    def discard(self, digest: str) -> None:
        """Has that adapter's slot and cached blocks freed, unless a row is using it."""
        with self._wake:
            if not self._stopping:
                self._discarded.append(digest)
                self._wake.notify()

    def between_steps(self, errand: Callable[[], Any]) -> Any:
        """Waits for the stepping thread to run `errand`, and returns or raises as that does."""
        outcome: Future[Any] = Future()
        with self._wake:
            if self._stopping:
                raise RequestError(_STOPPED)
            self._errands.append((errand, outcome))
            self._wake.notify()
        return only(outcome.result())

    @property
    def is_busy(self) -> bool:
        return bool(self._states or self._arrived)

    @property
    def has_ended(self) -> bool:
        return self._final_stats is not None

    @property
    def is_backlogged(self) -> bool:
        return len(self._states) + len(self._arrived) >= _BACKLOG

    def give_way(self) -> None:
        """For a thread with much Python to run, to call every millisecond or so.

        The stepping thread lets go of the GIL at each of torch's calls, and a busy thread keeps it
        for 5 ms each time. So that work should fall in the steps' waits for the device.
        """
        if self._runs_ahead:
            time.sleep(0)
            self._waiting.wait(_GIVE_WAY_SECONDS)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Requests added inside this block reach the scheduler together."""
        with self._wake:
            self._gatherers += 1
        try:
            yield
        finally:
            with self._wake:
                self._gatherers -= 1
                self._wake.notify()

    def reset_prefix_cache(self) -> None:
        with self._wake:
            if not self._stopping:
                self.scheduler.reset_prefix_cache()

    def stats(self) -> EngineStats:
        with self._wake:
            return self._final_stats or self.scheduler.stats()

    def _serve(self, on_death: Callable[[BaseException], None]) -> None:
        try:
            self.runner.take_thread(self.threads)
            with torch.inference_mode():
                self._run()
        except BaseException as error:
            # Every waiter gets this error, and its frames hold the model. It keeps them as text.
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            on_death(error.with_traceback(None))
        finally:
            with self._wake:
                self._stopping, self._final_stats = True, self.scheduler.stats()
                del self.scheduler, self.runner
            self._waiting.set()
            while self._errands:
                self._errands.popleft()[1].set_result([RequestError(_STOPPED)])
            self._drop({*self._arrived, *self._states.values()})
            self._states.clear()
            self._arrived.clear()

    def _take_messages(self) -> bool:
        """Waits until there is work. False once the loop is to end."""
        with self._wake:
            if not self._has_work():
                self._waiting.set()
                self._wake.wait_for(self._has_work)
            if self._stopping or self._gatherers:
                return not self._stopping
            arrived, self._arrived = self._arrived, []
            cancelled, self._cancelled = self._cancelled, False
            discarded, self._discarded = self._discarded, []
        for state in _by_adapter(arrived):
            cancelled |= state.bundle.call.closed
            for sequence in state.sequences:
                self._states[sequence], sequence.arrival = state, state.request.number
                self.scheduler.add(sequence)
        if cancelled:
            unwanted = {state: None for state in self._states.values() if state.bundle.call.closed}
            self._on_end([self._close(state, None) for state in unwanted])
        for digest in discarded:
            self.runner.evict(self.scheduler.discard(digest))
        return True

    def _run_errand(self) -> None:
        errand, outcome = self._errands.popleft()
        outcome.set_result(attempt_each(lambda run: run(), [errand]))

    def _has_work(self) -> bool:
        messages = not self._gatherers and (self._arrived or self._cancelled or self._discarded)
        return bool(self._stopping or messages or self._errands or self.scheduler.has_work)

    def _read(self, handle: StepHandle) -> StepOutput:
        """While a device computes, other threads may have the GIL."""
        if not self._runs_ahead:
            return handle.read()
        self._waiting.set()
        output = handle.read()
        self._waiting.clear()
        return output

    def _report(self, sequences: list[Sequence]) -> None:
        states, ended = self._states, []
        for sequence in sequences:
            state = states.pop(sequence, None) if sequence.finished else states.get(sequence)
            if state is None:  # Cancelled, or another of its request's samples failed.
                continue
            state.take_news(sequence)
            if sequence.error is not None:
                ended.append(self._close(state, sequence.error))
            elif not state.sequences:
                ended.append((state.bundle, state.request.index, state))
            elif state.request.on_token is not None:
                state.request.on_token(state)
        if ended:
            self._on_end(ended)

    def _close(self, state: RequestState, error: BaseException | None) -> Ended:
        for sequence in state.sequences:
            self.scheduler.finish(sequence)
            del self._states[sequence]
        state.sequences.clear()
        return state.bundle, state.request.index, error

    def _drop(self, states: Collection[RequestState]) -> None:
        """For when the scheduler is gone."""
        for state in states:
            state.sequences.clear()
        self._on_end([(state.bundle, state.request.index, None) for state in states])


def _by_adapter(states: list[RequestState]) -> list[RequestState]:
    """Each adapter's requests together, in an order that does not depend on which loaded first."""
    groups: dict[str | None, list[RequestState]] = {}
    for state in sorted(states, key=lambda state: state.request.number):
        groups.setdefault(state.sequences[0].variant.digest, []).append(state)
    return [state for group in groups.values() for state in group]
