"""The engine behind `LLM` and `AsyncLLM`: one way in for every task."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from raylora.adapters.cache.host import HostCache
from raylora.adapters.sources.live import LiveAdapters, LiveSource, is_live
from raylora.config import EngineConfig
from raylora.engine.device import give_back_memory
from raylora.engine.intake import Intake
from raylora.engine.loop import EngineLoop
from raylora.engine.parallel.ranks import Ranks
from raylora.engine.request import Bundle, Call, Ended, Request, TokenizeParams
from raylora.engine.sizing import Sizes
from raylora.engine.workers import Workers, totals
from raylora.errors import AdapterError, EngineAsleepError, EngineDeadError, RankError, RequestError
from raylora.kernels.openmp import dismiss_team
from raylora.outputs import EngineStats
from raylora.params import LikelihoodParams
from raylora.requests import LoRARequest
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.tokenizer import Tokenizer

# The largest call that is ordered as a whole, and how long its first rows may wait for its last.
_GATHER_ROWS = 4096
_GATHER_SECONDS = 2.0
_BUNDLE_ROWS = 1024
_DRAIN_SECONDS = 0.002
_NAMED = (LoRARequest, type(None))
_SHUT_DOWN = "the engine has been shut down"


@dataclass(eq=False)
class Engine:
    config: EngineConfig
    sizes: Sizes
    # Closed while it sleeps.
    workers: Workers
    live: LiveAdapters
    # The base's.
    model_folder: str
    processor: PromptProcessor
    is_multimodal: bool
    ranks: Ranks | None

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._next_number = 0
        self._calls: set[Call] = set()
        self._active = 0
        # Past `max_queued_requests`, requests wait here untouched: no tokens, no adapter.
        self._overflow: deque[Bundle] = deque()
        self._this_thread = threading.local()
        self.death: EngineDeadError | None = None
        self._shut_down = False
        self.is_sleeping = False
        self.live.on_freed = self._forget
        if self.ranks is not None:
            self.ranks.on_death = self._die
        self._start(self.workers)

    @property
    def loop(self) -> EngineLoop:
        return self.workers.loop

    @property
    def intake(self) -> Intake:
        return self.workers.intake

    @property
    def adapters(self) -> HostCache:
        return self.workers.adapters

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.processor.tokenizer

    @contextmanager
    def running(self, call: Call, gather: bool = False) -> Iterator[None]:
        """Outcomes, good or bad, arrive on the call. Leaving cancels those that have not.

        Only `gather` blocks: the scheduler then sees the requests together, so that the same call
        makes the same steps. Of a large call, the first requests start while the rest are prepared.
        """
        try:
            bundles = self._bundles(call)
            if gather:
                self._gather(bundles)
            self._queue(bundles)
            yield
        finally:
            self._close(call)

    def check_health(self) -> None:
        if (death := self.death) is not None:
            # A new error each: one that is raised again and again gathers every traceback.
            raise copy(death) from death.__cause__

    def check_awake(self) -> None:
        if self.is_sleeping and self.death is None:
            raise EngineAsleepError("the engine is asleep, or going to sleep; call wake_up() first")

    def stats(self) -> EngineStats:
        stats = self.workers.stats()
        stats = totals(stats) if self.workers.loop.has_ended and self.is_sleeping else stats
        return replace(stats, live_adapter_bytes=self.live.bytes)

    def suspend(self) -> None:
        """Refuses new calls, lets the others finish, and closes the workers."""
        try:
            with self._lock:
                self.is_sleeping = True
            while self._has_rows():
                time.sleep(_DRAIN_SECONDS)
            self.check_health()
        except BaseException:  # After Ctrl-C it is as awake as before.
            self.is_sleeping = False
            raise
        self.workers.close()

    def resume(self, workers: Workers) -> None:
        self.workers.close()  # An interrupt may have cut that short.
        workers.earlier = self.workers.stats()
        self._start(workers)
        with self._lock:
            self.workers, self.is_sleeping = workers, False
        if self.death is not None:  # `shutdown` may have seen only the old ones.
            workers.close()
            self.check_health()

    def shutdown(self) -> None:
        """Stops every thread and process, and frees every tensor before it returns.

        A caller's thread must not be left to free one. If that is a daemon thread and Python is
        exiting, torch aborts the process.
        """
        self._shut_down = True
        self._fail_all(EngineDeadError(_SHUT_DOWN))
        self.workers.close()
        if self.ranks is not None:
            self.ranks.close()
        self.processor.shared.templates.close()
        if torch.cuda.is_initialized():
            give_back_memory()

    def _start(self, workers: Workers) -> None:
        workers.intake.open(self._end)
        workers.loop.start(self._end, self._die)

    def _has_rows(self) -> bool:
        with self._lock:
            return self.death is None and any(call.unfinished for call in self._calls)

    def _forget(self, source: LiveSource, with_weights: bool) -> None:
        workers = self.workers
        workers.adapters.forget(source, source.digest if with_weights else None)
        if with_weights:
            workers.loop.discard(source.digest)

    def _bundles(self, call: Call) -> deque[Bundle]:
        """Its requests by adapter, in the order in which those are first named."""
        requests, call.requests = call.requests, []
        refused: list[tuple[int, BaseException]] = []
        groups: dict[tuple[str | None, type], list[Request]] = defaultdict(list)
        wanted = self.config.task.params_type
        accepted = (wanted, TokenizeParams, *[LikelihoodParams] * self.config.task.generates)
        with self._lock:
            self.check_awake()
            first, self._next_number = self._next_number, self._next_number + len(requests)
            call.death = self.death
            self._calls.add(call)
        for index, request in enumerate(requests):
            if isinstance(request, BaseException):
                refused.append((index, request))
            elif isinstance(request.params, accepted) and isinstance(request.lora_request, _NAMED):
                request.index, request.number = index, first + index
                path = request.lora_request.lora_path if request.lora_request else None
                # An `Either` is equal to its first choice, and need not be the same adapter.
                groups[path, type(path)].append(request)
            else:
                refused.append((index, RequestError(self._problem(request, accepted))))
        for path, kind in [key for key in groups if key[0] is not None and is_live(key[0])]:
            assert path is not None
            try:
                call.live[path] = call.live.get(path) or self.live.use(path)
            except AdapterError as error:
                refused += [(request.index, copy(error)) for request in groups.pop((path, kind))]
        with self._lock:
            call.take(refused)
        return deque(
            Bundle(call, path, group[start : start + _BUNDLE_ROWS])
            for (path, _), group in groups.items()
            for start in range(0, len(group), _BUNDLE_ROWS)
        )

    def _problem(self, request: Request, accepted: Any) -> str:
        task = self.config.task
        if isinstance(request.params, accepted):
            return f"lora_request must be a LoRARequest or None, not {request.lora_request!r}"
        return (
            f"this engine has task_type={task.name!r}: call "
            f"{'generate' if task.generates else 'encode'}() with {task.params_type.__name__}, "
            f"not {type(request.params).__name__}"
        )

    def _gather(self, bundles: deque[Bundle]) -> None:
        if self._shut_down:
            raise EngineDeadError(_SHUT_DOWN)
        dismiss_team()
        is_large = sum(len(bundle.requests) for bundle in bundles) > _GATHER_ROWS
        first, rows = [], 0
        while bundles and not (is_large and rows >= _BUNDLE_ROWS):
            first.append(bundles.popleft())
            rows += len(first[-1].requests)
        with self.loop.gathering():
            self._queue(first)
            self.intake.wait_until_settled(_GATHER_SECONDS)

    def _queue(self, bundles: Iterable[Bundle]) -> None:
        with self._lock:
            if self.death is None:
                self._overflow += bundles
        self._start_what_fits()

    def _start_what_fits(self) -> None:
        # A request that fails at once calls back into this. The loop that started it goes on.
        if not self._overflow or getattr(self._this_thread, "starting", False):
            return
        try:
            self._this_thread.starting = True
            while bundles := self._next_that_fit():
                try:
                    self.intake.start(bundles)
                except Exception as error:
                    failure = RequestError(f"the request could not be started: {error!r}")
                    for bundle in bundles:
                        self.intake.fail(bundle, failure)
        finally:
            self._this_thread.starting = False

    def _next_that_fit(self) -> list[Bundle]:
        bundles: list[Bundle] = []
        with self._lock:
            while self._overflow and (room := self.sizes.max_queued_requests - self._active) > 0:
                bundles.append(bundle := self._overflow.popleft())
                if rest := bundle.requests[room:]:
                    del bundle.requests[room:]
                    self._overflow.appendleft(Bundle(bundle.call, bundle.lora_path, rest))
                bundle.unfinished = len(bundle.requests)
                bundle.call.active += bundle.unfinished
                self._active += bundle.unfinished
        return bundles

    def _end(self, ended: list[Ended]) -> None:
        news: dict[Call, list[tuple[int, Any]]] = defaultdict(list)
        emptied = []
        with self._lock:
            for bundle, index, outcome in ended:
                bundle.unfinished -= 1
                if not bundle.unfinished and bundle.hold is not None:
                    emptied.append(bundle.hold)
                if outcome is not None and not bundle.call.closed:
                    news[bundle.call].append((index, outcome))
        for hold in emptied:
            hold.release()
        with self._lock:
            for call, outcomes in news.items():
                if not call.closed:
                    call.active -= len(outcomes)
                    self._active -= len(outcomes)
                    call.take(outcomes)
        self._start_what_fits()

    def _close(self, call: Call) -> None:
        with self._lock:
            self._calls.discard(call)
            if call.unfinished > call.active:
                self._overflow = deque(each for each in self._overflow if each.call is not call)
            self._active -= call.active
            call.closed, call.active = True, 0
            # These lead back to the call, and collecting such cycles stalls the steps.
            claims, call.claims, call.outcomes, call.wake = call.claims, [], [], None
        if call.unfinished:
            # Last first, so that cancelling one does not start the next.
            for claim in reversed(claims):
                claim.cancel()
            self.loop.cancel()
            self._start_what_fits()
        self.live.release(call.live.values())

    def _die(self, cause: BaseException) -> None:
        kind = "" if isinstance(cause, RankError) else f"{type(cause).__name__}: "
        death = EngineDeadError(f"the engine stopped: {kind}{cause}")
        death.__cause__ = cause
        if self.death is None:  # No caller may be waiting to hear of it.
            logging.getLogger("raylora").error("%s", death)
        self._fail_all(death)
        if self.ranks is not None:
            self.ranks.stop()

    def _fail_all(self, death: EngineDeadError) -> None:
        with self._lock:
            if self.death is not None:
                return
            self.death = death
            self._overflow.clear()
            for call in self._calls:
                call.death, call.closed = death, True
                call.take([])
