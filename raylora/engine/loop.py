"""The engine's loop, and the thread that runs it."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from raylora.engine.execution.runner import Runner, StepHandle
from raylora.engine.request import RequestState
from raylora.engine.scheduling.scheduler import Scheduler
from raylora.engine.scheduling.sequence import Sequence
from raylora.outputs import EngineStats


class EngineLoop:
    """Only the stepping thread drives the scheduler and the runner. Others leave it messages."""

    def __init__(self, scheduler: Scheduler, runner: Runner, num_steps: int, threads: int) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._num_scheduler_steps = num_steps
        self._num_threads = threads
        self._states: dict[Sequence, RequestState] = {}
        self._wake = threading.Condition()
        self._arrived: list[RequestState] = []
        self._cancelled: list[RequestState] = []
        self._gatherers = 0
        self._stopping = False
        self._final_stats: EngineStats | None = None

    def _run(self) -> None:
        """Schedule, launch, update."""
        scheduler, runner = self.scheduler, self.runner
        launched: deque[StepHandle] = deque()
        decodes_left = 0
        while self._take_messages():
            # Multi-step: a step that admits rows is followed by several that only decode.
            admit = not (decodes_left and scheduler.only_decoding)
            decodes_left = self._num_scheduler_steps - 1 if admit else decodes_left - 1

            plan = scheduler.schedule(admit)
            if plan is not None:
                launched.append(runner.launch(plan))

            # Running ahead: the newest step stays unread until the next one has been launched.
            unread = 1 if plan is not None and launched[-1].allows_next else 0
            while len(launched) > unread:
                for sequence in scheduler.update(launched.popleft().read()):
                    self._report(sequence)

    def start(self, on_death: Callable[[BaseException], None]) -> None:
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

    def add(self, state: RequestState) -> None:
        with self._wake:
            if self._stopping:
                state.close()
            else:
                self._arrived.append(state)
                self._wake.notify()

    def cancel(self, state: RequestState) -> None:
        with self._wake:
            self._cancelled.append(state)
            self._wake.notify()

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
            torch.set_num_threads(self._num_threads)
            if (device := self.runner.model.kernels.device).type == "cuda":
                torch.cuda.set_device(device)
            with torch.inference_mode():
                self._run()
        except BaseException as error:
            # Every waiter gets this error, and its frames hold the model. It keeps them as text.
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            on_death(error.with_traceback(None))
        finally:
            with self._wake:
                self._stopping, self._final_stats = True, self.scheduler.stats()
                for state in (*self._arrived, *self._states.values()):
                    state.close()
                self._states.clear()
                del self.scheduler, self.runner

    def _take_messages(self) -> bool:
        """Waits until there is work. False once the loop is to end."""
        with self._wake:
            self._wake.wait_for(self._has_work)
            if self._stopping or self._gatherers:
                return not self._stopping
            arrived, self._arrived = self._arrived, []
            cancelled, self._cancelled = self._cancelled, []
        for state in _by_adapter(arrived):
            for sequence in state.sequences:
                self._states[sequence] = state
                self.scheduler.add(sequence)
        for state in cancelled:
            self._close(state)
        return True

    def _has_work(self) -> bool:
        messages = not self._gatherers and (self._arrived or self._cancelled)
        return bool(self._stopping or messages or self.scheduler.has_work)

    def _report(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence, None) if sequence.finished else self._states[sequence]
        if state is None:  # Cancelled, or another of its request's samples failed.
            return
        state.take_news(sequence)
        if sequence.error is not None or not state.sequences:
            self._close(state)
            state.request.settle(sequence.error or state)
        elif state.request.on_token is not None:
            state.request.on_token(state)

    def _close(self, state: RequestState) -> None:
        for sequence in state.sequences:
            self.scheduler.finish(sequence)
            del self._states[sequence]
        state.close()


def _by_adapter(states: list[RequestState]) -> list[RequestState]:
    """Each adapter's requests together, in an order that does not depend on which loaded first."""
    groups: dict[str | None, list[RequestState]] = {}
    for state in sorted(states, key=lambda state: state.request.number):
        groups.setdefault(state.sequences[0].variant.digest, []).append(state)
    return [state for group in groups.values() for state in group]
