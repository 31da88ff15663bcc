"""The engine behind `LLM` and `AsyncLLM`: one `submit` for every task."""

import gc
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import torch

from raylora.adapters.cache.host import HostCache
from raylora.config import EngineConfig
from raylora.engine.intake import Intake
from raylora.engine.loop import EngineLoop
from raylora.engine.request import Request
from raylora.engine.sizing import Sizes
from raylora.errors import EngineDeadError, RequestError
from raylora.kernels.openmp import dismiss_team
from raylora.outputs import EngineStats
from raylora.params import LikelihoodParams
from raylora.requests import LoRARequest
from raylora.text.tokenizer import Tokenizer

# How long a call's first rows may wait for its last, so that all are ordered together.
_GATHER_SECONDS = 2.0
_SHUT_DOWN = "the engine has been shut down"


@dataclass(eq=False)
class Engine:
    config: EngineConfig
    sizes: Sizes
    loop: EngineLoop
    intake: Intake
    adapters: HostCache
    # The base's.
    model_folder: str
    tokenizer: Tokenizer | None
    is_multimodal: bool

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = count()
        self._active: set[Request] = set()
        # Past `max_queued_requests`, requests wait here untouched: no tokens, no adapter.
        self._overflow: deque[Request] = deque()
        self._this_thread = threading.local()
        self._death: EngineDeadError | None = None
        self._shut_down = False
        self.loop.start(self._die)

    def submit(self, request: Request) -> None:
        """Never blocks or raises: the outcome, good or bad, arrives on `request.future`."""
        if problem := self._problem(request):
            request.settle(RequestError(problem))
            return
        request.future.add_done_callback(partial(self._on_done, request))
        with self._lock:
            death = self._death
            if death is None:
                request.number = next(self._numbers)
                self._overflow.append(request)
        if death is not None:
            request.settle(death)
        self._start_what_fits()

    def submit_together(self, requests: Iterable[Request]) -> None:
        """So that the scheduler sees them all, and the same call always makes the same steps."""
        if self._shut_down:
            raise EngineDeadError(_SHUT_DOWN)
        dismiss_team()
        with self.loop.gathering():
            for request in requests:
                self.submit(request)
            self.intake.wait_until_settled(_GATHER_SECONDS)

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

    def _problem(self, request: Request) -> str | None:
        task, params = self.config.task, request.params
        wanted = task.params_type
        if not isinstance(params, wanted | LikelihoodParams if task.generates else wanted):
            method = "generate" if task.generates else "encode"
            return (
                f"this engine has task_type={task.name!r}: call {method}() with {wanted.__name__}, "
                f"not {type(params).__name__}"
            )
        if not isinstance(request.lora_request, LoRARequest | None):
            return f"lora_request must be a LoRARequest or None, not {request.lora_request!r}"
        return None

    def _start_what_fits(self) -> None:
        # A request that fails at once calls back into this. The loop that started it goes on.
        if getattr(self._this_thread, "starting", False):
            return
        try:
            self._this_thread.starting = True
            while request := self._next_that_fits():
                try:
                    self.intake.start(request)
                except Exception as error:
                    request.settle(RequestError(f"the request could not be started: {error!r}"))
        finally:
            self._this_thread.starting = False

    def _next_that_fits(self) -> Request | None:
        with self._lock:
            while self._overflow and len(self._active) < self.sizes.max_queued_requests:
                request = self._overflow.popleft()
                self._active.add(request)
                if not request.future.done():
                    return request
                self._active.discard(request)
        return None

    def _on_done(self, request: Request, _: object) -> None:
        with self._lock:
            self._active.discard(request)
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
        for request in waiters:
            request.settle(death)
