"""The engine behind `LLM` and `AsyncLLM`: one `submit` for every task."""

import gc
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import count

import torch

from raylora.config import EngineConfig
from raylora.engine.build import Parts, assemble
from raylora.engine.request import Request
from raylora.engine.sizing import choose_threads
from raylora.errors import EngineDeadError, RequestError
from raylora.kernels.openmp import dismiss_team
from raylora.outputs import EngineStats
from raylora.requests import LoRARequest

# How long a call's first rows may wait for its last, so that all are ordered together.
_GATHER_SECONDS = 2.0


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._stats = EngineStats()
        self.parts: Parts | None = assemble(config, self._stats)
        dismiss_team()
        self.sizes = self.parts.sizes
        self._lock = threading.Lock()
        self._numbers = count()
        self._active: set[Request] = set()
        # Past `max_queued_requests`, submissions wait here untouched: no tokens, no adapter.
        self._overflow: deque[Request] = deque()
        self._this_thread = threading.local()
        self._death: EngineDeadError | None = None
        self._thread = threading.Thread(
            target=self.parts.core.serve,
            args=(choose_threads(config), self.parts.model.kernels.device, self._die),
            name="raylora-steps",
            daemon=True,
        )
        self._thread.start()

    def submit(self, submission: Request) -> None:
        """Never blocks or raises: the outcome, good or bad, arrives on `submission.future`."""
        if problem := self._problem(submission):
            submission.settle(RequestError(problem))
            return
        submission.future.add_done_callback(partial(self._on_done, submission))
        with self._lock:
            death = self._death
            if death is None:
                submission.number = next(self._numbers)
                self._overflow.append(submission)
        if death is not None:
            submission.settle(death)
        self._start_what_fits()

    def submit_together(self, submissions: Iterable[Request]) -> None:
        """So that the scheduler sees them all, and the same call always makes the same steps."""
        parts = self.parts
        if parts is None:
            raise EngineDeadError("the engine has been shut down")
        dismiss_team()
        with parts.core.gathering():
            for submission in submissions:
                self.submit(submission)
            parts.intake.wait_until_settled(_GATHER_SECONDS)

    def stats(self) -> EngineStats:
        parts = self.parts
        if parts is None:
            return replace(self._stats)
        scheduler, pool = parts.scheduler, parts.scheduler.pool
        return replace(
            self._stats,
            adapter_reads=parts.adapters.reads,
            adapter_loads=pool.loads,
            adapter_evictions=pool.evictions,
            max_num_batched_tokens=scheduler.limits.tokens,
            waiting=scheduler.waiting,
            running=len(scheduler.running),
            kv_blocks=self.sizes.blocks,
            kv_blocks_used=scheduler.blocks.used if scheduler.blocks else 0,
            leases=pool.leases,
            host_adapter_bytes=parts.adapters.bytes,
            device_adapter_bytes=pool.bytes,
        )

    def shutdown(self) -> None:
        self._fail_all(EngineDeadError("the engine has been shut down"))
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._stats = self.stats()
        self.parts = None
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def _problem(self, submission: Request) -> str | None:
        task, params = self.config.task, submission.params
        wanted = task.params_type
        if not isinstance(params, wanted):
            method = "generate" if task.generates else "encode"
            return (
                f"this engine has task_type={task.name!r}: call {method}() with {wanted.__name__}, "
                f"not {type(params).__name__}"
            )
        if not isinstance(submission.lora_request, LoRARequest | None):
            return f"lora_request must be a LoRARequest or None, not {submission.lora_request!r}"
        return None

    def _start_what_fits(self) -> None:
        # A request that fails at once calls back into this. The loop that started it goes on.
        if getattr(self._this_thread, "starting", False):
            return
        try:
            self._this_thread.starting = True
            while (parts := self.parts) and (submission := self._next_that_fits()):
                try:
                    parts.intake.start(submission)
                except Exception as error:
                    submission.settle(RequestError(f"the request could not be started: {error!r}"))
        finally:
            self._this_thread.starting = False

    def _next_that_fits(self) -> Request | None:
        with self._lock:
            while self._overflow and len(self._active) < self.sizes.max_queued_requests:
                submission = self._overflow.popleft()
                self._active.add(submission)
                if not submission.future.done():
                    return submission
                self._active.discard(submission)
        return None

    def _on_done(self, submission: Request, _: object) -> None:
        with self._lock:
            self._active.discard(submission)
        self._start_what_fits()

    def _die(self, cause: BaseException) -> None:
        death = EngineDeadError(f"the engine stopped: {type(cause).__name__}: {cause}")
        death.__cause__ = cause
        self._fail_all(death)

    def _fail_all(self, death: EngineDeadError) -> None:
        with self._lock:
            if self._death is not None:
                return
            self._death = death
            waiters = [*self._active, *self._overflow]
            self._overflow.clear()
        for submission in waiters:
            submission.settle(death)
        if parts := self.parts:
            parts.core.stop()
            parts.intake.close()
            parts.adapters.close()
