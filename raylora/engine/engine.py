"""The engine behind `LLM` and `AsyncLLM`: one way in for every task."""

import gc
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from raylora.adapters.cache.host import HostCache
from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources.live import LiveAdapters, is_live
from raylora.config import EngineConfig
from raylora.engine.intake import Intake
from raylora.engine.loop import EngineLoop
from raylora.engine.request import Bundle, Call, Ended, Request, TokenizeParams
from raylora.engine.sizing import Sizes
from raylora.errors import AdapterError, EngineDeadError, RequestError
from raylora.kernels.openmp import dismiss_team
from raylora.outputs import EngineStats
from raylora.params import LikelihoodParams
from raylora.requests import LoRARequest
from raylora.text.tokenizer import Tokenizer

# The largest call that is ordered as a whole, and how long its first rows may wait for its last.
_GATHER_ROWS = 4096
_GATHER_SECONDS = 2.0
_BUNDLE_ROWS = 1024
_NAMED = (LoRARequest, type(None))
_SHUT_DOWN = "the engine has been shut down"


@dataclass(eq=False)
class Engine:
    config: EngineConfig
    sizes: Sizes
    loop: EngineLoop
    intake: Intake
    adapters: HostCache
    live: LiveAdapters
    # The base's.
    model_folder: str
    tokenizer: Tokenizer | None
    is_multimodal: bool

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
        self.intake.open(self._end)
        self.loop.start(self._end, self._die)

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

    def load_adapter(self, name: str, files: AdapterFiles) -> None:
        source = self.live.stage(name, files)
        try:
            self.adapters.acquire(source).result().release()
            self.live.publish(source)
        finally:
            self.live.release([source])

    def stats(self) -> EngineStats:
        reads, held = self.adapters.reads, self.adapters.bytes
        return replace(self.loop.stats(), adapter_reads=reads, host_adapter_bytes=held)

    def shutdown(self) -> None:
        """Stops every thread, and frees every tensor before it returns.

        A caller's thread must not be left to free one. If that is a daemon thread and Python is
        exiting, torch aborts the process.
        """
        self._shut_down = True
        self._fail_all(EngineDeadError(_SHUT_DOWN))
        self.loop.close()
        self.adapters.close()
        self.intake.close()
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def _bundles(self, call: Call) -> deque[Bundle]:
        """Its requests by adapter, in the order in which those are first named."""
        requests, call.requests = call.requests, []
        refused: list[tuple[int, BaseException]] = []
        groups: dict[tuple[str | None, type], list[Request]] = defaultdict(list)
        wanted = self.config.task.params_type
        accepted = (wanted, TokenizeParams, *[LikelihoodParams] * self.config.task.generates)
        with self._lock:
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
        death = EngineDeadError(f"the engine stopped: {type(cause).__name__}: {cause}")
        death.__cause__ = cause
        self._fail_all(death)

    def _fail_all(self, death: EngineDeadError) -> None:
        with self._lock:
            if self.death is not None:
                return
            self.death = death
            self._overflow.clear()
            for call in self._calls:
                call.death, call.closed = death, True
                call.take([])
