"""Makes a request ready to run, off the stepping thread: its adapter first, then its tokens."""

import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from raylora.adapters.cache.host import Hold, HostCache
from raylora.adapters.sources import AdapterSources
from raylora.engine.lanes import Lanes
from raylora.engine.loop import EngineLoop
from raylora.engine.prepare import Preparer
from raylora.engine.request import Request, RequestState
from raylora.errors import AdapterError, NotQuickError, RayLoRAError, RequestError
from raylora.kernels.openmp import dismiss_team
from raylora.storage.uris import redact

_THREAD_NAME = "raylora-intake"
_SLOW_THREADS = 4


class Intake:
    """Owns the threads that prepare requests.

    One takes them in order. It hands any that would be slow, such as a schema to compile, to a lane
    of the rows that wait for the same thing.
    """

    def __init__(
        self, prepare: Preparer, sources: AdapterSources, adapters: HostCache, loop: EngineLoop
    ) -> None:
        self._prepare = prepare
        self._sources = sources
        self._adapters = adapters
        self._loop = loop
        self._worker = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
        self._lanes = Lanes(_SLOW_THREADS, f"{_THREAD_NAME}-slow")

    def start(self, request: Request) -> None:
        if request.lora_request is None:
            self._enqueue(request, None)
            return
        granted = self._adapters.acquire(self._sources.open(request.lora_request.lora_path))
        request.future.add_done_callback(lambda _: granted.cancel())
        granted.add_done_callback(partial(self._on_adapter, request))

    def wait_until_settled(self, seconds: float) -> None:
        """Return once everything submitted has reached the loop or must wait for its adapter."""
        deadline = time.monotonic() + seconds
        while not self._adapters.settled() and time.monotonic() < deadline:
            time.sleep(0.001)
        with suppress(RuntimeError, TimeoutError):  # Shut down meanwhile, or slow.
            self._worker.submit(lambda: None).result(max(0, deadline - time.monotonic()))
        self._lanes.wait_until_empty(deadline - time.monotonic())

    def close(self) -> None:
        """Call once every request has ended, so that the queue empties without any work."""
        wait = not threading.current_thread().name.startswith(_THREAD_NAME)
        self._worker.shutdown(wait)
        self._lanes.close(wait)
        self._prepare.close()
        del self._prepare

    def _on_adapter(self, request: Request, granted: Future[Hold]) -> None:
        if granted.cancelled():
            return
        if (error := granted.exception()) is not None:
            request.settle(error)
        else:
            self._enqueue(request, granted.result())

    def _enqueue(self, request: Request, hold: Hold | None) -> None:
        try:
            self._worker.submit(self._admit, request, hold, quick=True)
        except RuntimeError:  # Shut down, or Python is exiting. The engine fails the request.
            if hold is not None:
                hold.release()

    def _admit(self, request: Request, hold: Hold | None, quick: bool) -> None:
        state = None
        try:
            if not request.future.done():
                state = self._prepare(request, hold, quick)
        except NotQuickError as slow:
            with suppress(RuntimeError):  # As in `_enqueue`.
                self._lanes.submit(slow.cause, partial(self._admit, request, hold, quick=False))
                return
        except BaseException as error:  # A Rust extension's panic is not an Exception.
            # The caller may keep the error, and its frames hold the adapter.
            traceback.clear_frames(error.__traceback__)
            request.settle(_as_row_error(error, request))
        finally:
            dismiss_team()
        if state is not None:
            self._loop.add(state)
            request.future.add_done_callback(partial(self._on_done, state))
        elif hold is not None:
            hold.release()

    def _on_done(self, state: RequestState, future: Future[RequestState]) -> None:
        if future.cancelled():
            self._loop.cancel(state)


def _as_row_error(error: BaseException, request: Request) -> RayLoRAError:
    if isinstance(error, AdapterError) and request.lora_request is not None:
        return error.naming(redact(request.lora_request.lora_path))
    if isinstance(error, RayLoRAError):
        return error
    failure = RequestError(f"the request could not be prepared: {error!r}")
    failure.__cause__ = error
    return failure
