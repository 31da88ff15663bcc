"""Makes requests ready to run, off the stepping thread: their adapter first, then their tokens."""

import heapq
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import partial

from raylora.adapters.adapter import BASE
from raylora.adapters.cache.host import Hold, HostCache
from raylora.adapters.sources import AdapterSources
from raylora.engine.lanes import Lanes
from raylora.engine.loop import EngineLoop
from raylora.engine.prepare import HasImagesError, HasUrlsError, Preparer
from raylora.engine.request import Bundle, Ended, Request, RequestState
from raylora.errors import AdapterError, NotQuickError, RayLoRAError, RequestError
from raylora.kernels.openmp import dismiss_team
from raylora.storage.uris import redact

_THREAD_NAME = "raylora-intake"
_SLOW_THREADS = 4
_MOST_IMAGE_THREADS = 16
# Enough to share one call to the tokenizer, and few enough that a step soon has the GIL back.
_ROWS_PER_TURN = 128

Row = tuple[Bundle, Request]


class Intake:
    """Owns the threads that prepare requests.

    One takes them in order, many at a time. It hands any that would be slow, such as a schema to
    compile, to a lane of the rows that wait for the same thing. Rows with images have lanes of
    their own, and so do those with URLs, whose hosts may stall.
    """

    def __init__(
        self, prepare: Preparer, sources: AdapterSources, adapters: HostCache, loop: EngineLoop
    ) -> None:
        self._prepare = prepare
        self._sources = sources
        self._adapters = adapters
        self._loop = loop
        self._worker = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
        threads = min(max(loop.threads, _SLOW_THREADS), _MOST_IMAGE_THREADS)
        self._lanes: dict[type, Lanes] = {
            NotQuickError: Lanes(_SLOW_THREADS, f"{_THREAD_NAME}-slow"),
            # Rows with the same images follow each other, while those are sure to be in the cache.
            HasImagesError: Lanes(threads, f"{_THREAD_NAME}-images", take_turns=False),
            HasUrlsError: Lanes(threads, f"{_THREAD_NAME}-urls", take_turns=False),
        }
        self._lock = threading.Lock()
        # Bundles that have their adapter, as a heap by the number of each one's first request.
        self._ready: list[tuple[int, Bundle]] = []
        self._working = False

    def open(self, on_end: Callable[[list[Ended]], None]) -> None:
        """`on_end` hears of the requests that never reach the loop."""
        self._on_end = on_end

    def start(self, bundles: list[Bundle]) -> None:
        named = [(bundle, path) for bundle in bundles if (path := bundle.lora_path) is not None]
        wanted = [
            (bundle.call.live.get(path) or self._sources.open(path), len(bundle.requests))
            for bundle, path in named
        ]
        for (bundle, _), claim in zip(named, self._adapters.acquire_each(wanted), strict=True):
            bundle.call.claims.append(claim)
            claim.add_done_callback(partial(self._on_adapter, bundle))
            if bundle.call.closed:
                claim.cancel()
        for bundle in bundles:
            if bundle.lora_path is None:
                self._enqueue(bundle)

    def fail(self, bundle: Bundle, error: BaseException | None) -> None:
        requests, bundle.requests = bundle.requests, []
        # An error each: one that is raised again and again gathers every traceback.
        self._on_end([(bundle, request.index, copy(error)) for request in requests])

    def wait_until_settled(self, seconds: float) -> None:
        """Return once everything submitted has reached the loop or must wait for its adapter."""
        deadline = time.monotonic() + seconds
        while not self._adapters.settled() and time.monotonic() < deadline:
            time.sleep(0.001)
        with suppress(RuntimeError, TimeoutError):  # Shut down meanwhile, or slow.
            self._worker.submit(lambda: None).result(max(0, deadline - time.monotonic()))
        for lanes in self._lanes.values():
            lanes.wait_until_empty(deadline - time.monotonic())

    def close(self) -> None:
        """Call once every call has closed, so that the queue empties without any work."""
        wait = not threading.current_thread().name.startswith(_THREAD_NAME)
        self._worker.shutdown(wait)
        for lanes in self._lanes.values():
            lanes.close(wait)
        vars(self).pop("_prepare", None)

    def _on_adapter(self, bundle: Bundle, claim: Future[Hold]) -> None:
        try:
            bundle.hold = claim.result()
        except CancelledError:
            self.fail(bundle, None)
        except RayLoRAError as error:
            self.fail(bundle, error.with_traceback(None))
        else:
            self._enqueue(bundle)

    def _enqueue(self, bundle: Bundle) -> None:
        try:
            with self._lock:
                if not self._working:
                    self._worker.submit(self._work)
                    self._working = True
                heapq.heappush(self._ready, (bundle.requests[0].number, bundle))
        except RuntimeError:  # Shut down, or Python is exiting. The engine fails the call.
            self.fail(bundle, None)

    def _work(self) -> None:
        while rows := self._next_rows():
            self._admit(rows, quick=True)
            if self._loop.is_backlogged:
                self._loop.give_way()

    def _next_rows(self) -> list[Row]:
        rows: list[Row] = []
        with self._lock:
            while self._ready and (room := _ROWS_PER_TURN - len(rows)):
                _, bundle = self._ready[0]
                rows += [(bundle, request) for request in bundle.requests[:room]]
                del bundle.requests[:room]
                if not bundle.requests:
                    heapq.heappop(self._ready)
            self._working = bool(rows)
        return rows

    def _admit(self, rows: list[Row], quick: bool) -> None:
        wanted: list[Row] = []
        ended: list[Ended] = []
        for row in rows:
            if row[0].call.closed:
                ended.append((row[0], row[1].index, None))
            else:
                wanted.append(row)
        given = [(request, b.hold.adapter if b.hold else BASE) for b, request in wanted]
        prepared, states = self._prepare(given, quick) if given else [], []
        dismiss_team()
        for (bundle, request), state in zip(wanted, prepared, strict=True):
            if isinstance(state, RequestState) and not state.sequences:
                ended.append((bundle, request.index, state))
            elif isinstance(state, RequestState):
                state.bundle = bundle
                states.append(state)
            elif not isinstance(state, NotQuickError):
                ended.append((bundle, request.index, _as_row_error(state, bundle)))
            else:
                lanes = self._lanes[type(state)]
                try:
                    lanes.submit(state.cause, partial(self._admit, [(bundle, request)], False))
                except RuntimeError:  # As in `_enqueue`.
                    ended.append((bundle, request.index, None))
        if states:
            self._loop.add(states)
        if ended:
            self._on_end(ended)


def _as_row_error(error: BaseException, bundle: Bundle) -> RayLoRAError:
    if isinstance(error, AdapterError) and bundle.lora_path is not None:
        live = bundle.call.live.get(bundle.lora_path)
        return error.naming(live.name if live else redact(bundle.lora_path))
    if isinstance(error, RayLoRAError):
        return error
    failure = RequestError(f"the request could not be prepared: {error!r}")
    failure.__cause__ = error
    return failure
