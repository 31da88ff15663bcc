"""The gate in front of the scheduler: a request waits here until its adapter is in host memory.

It waits holding nothing, and then keeps its `Hold` until it finishes. Worker threads do all the
checking, reading and loading, so no caller ever waits for storage. `HostQueues` sets the order.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial

from raylora.adapters.adapter import Adapter
from raylora.adapters.cache.memory import HostMemory
from raylora.adapters.cache.queues import MAX_CHECKS, MAX_LOADS, Group, HostQueues
from raylora.adapters.cache.store_queues import MAX_STORES
from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources.folder import StoreDownError
from raylora.adapters.sources.source import AdapterChangedError, AdapterSource
from raylora.errors import AdapterError, EngineDeadError, RayLoRAError
from raylora.host import trim_allocator
from raylora.storage.uris import redact

# One more than can be stuck in storage, so that a release is always acted on.
_WORKERS = (MAX_STORES + 1) * (MAX_CHECKS + MAX_LOADS) + 1
_CLOSE_WAIT_S = 5.0


class Hold:
    """Keeps one adapter in host memory."""

    __slots__ = ("_adapter", "_cache")

    def __init__(self, adapter: Adapter, cache: HostCache) -> None:
        self._adapter: Adapter | None = adapter
        self._cache = cache

    @property
    def adapter(self) -> Adapter:
        if self._adapter is None:
            raise RuntimeError("this hold has been released")
        return self._adapter

    def release(self) -> None:
        """From any thread. It runs no callback, and a second call does nothing."""
        self._cache._release(self)


class _Claim(Future[Hold]):
    """Leaves the queue when it is cancelled."""

    def __init__(self, cache: HostCache) -> None:
        super().__init__()
        self._cache = cache

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._cache._withdraw(self)
        return cancelled


class HostCache:
    def __init__(
        self,
        load: Callable[[AdapterFiles], Adapter],
        max_bytes: int,
        max_count: int | None,
        refresh_seconds: float = 0,
    ) -> None:
        self._load = load
        self._memory = HostMemory(max_bytes, max_count)
        self._queues: HostQueues[Future[Hold]] = HostQueues(self._memory, refresh_seconds)
        self._changed = threading.Condition()
        self._workers: list[threading.Thread] = []
        # Those in a call to a source, which nothing can interrupt.
        self._in_storage: set[threading.Thread] = set()
        self._busy = 0
        self._closed = False
        self.reads = 0

    @property
    def bytes(self) -> int:
        return self._memory.bytes

    @property
    def holds(self) -> int:
        return self._memory.holds

    def acquire(self, source: AdapterSource) -> Future[Hold]:
        """A hold on the files as they are now or later, or as a trusted check found them."""
        return self.acquire_each([(source, 1)])[0]

    def acquire_each(self, wanted: Sequence[tuple[AdapterSource, int]]) -> list[Future[Hold]]:
        """As `acquire`. With each source goes the number of rows that will share its hold."""
        claims: list[Future[Hold]] = [_Claim(self) for _ in wanted]
        with self._changed:
            # Nobody else has the futures yet, so telling them here runs no callback of theirs.
            for claim, (source, rows) in zip(claims, wanted, strict=True):
                if self._closed:
                    claim.set_exception(_closed_error())
                else:
                    self._queues.add(claim, source, rows)
            self._record()
        return claims

    def forget(self, source: AdapterSource, digest: str | None) -> None:
        """That source will not be named again. Those weights leave as soon as nobody holds them."""
        with self._changed:
            self._queues.forget(source)
            if digest is not None:
                self._memory.discard(digest)

    def settled(self) -> bool:
        """No more will be granted until a hold is released, and every callback so far has run."""
        with self._changed:
            return not self._busy and not self._has_work()

    def close(self) -> None:
        """Once this returns, no worker is inside torch, or will enter it."""
        with self._changed:
            self._closed = True
            waiters, in_storage = self._queues.withdraw_all(), set(self._in_storage)
            self._memory.evict_idle()
            self._changed.notify_all()
        for future in waiters:
            self._tell(future, _closed_error())
        # A worker whose download hangs is left behind. It ends by itself when that returns.
        deadline = time.monotonic() + _CLOSE_WAIT_S
        for worker in set(self._workers) - {threading.current_thread()}:
            worker.join(max(0.0, deadline - time.monotonic()) if worker in in_storage else None)
        vars(self).pop("_load", None)

    def _release(self, hold: Hold) -> None:
        with self._changed:
            if hold._adapter is not None:
                self._memory.release(hold._adapter.digest)
                # Finished futures outlive their requests, and must not keep the weights.
                hold._adapter = None
                if self._closed:
                    self._memory.evict_idle()
                if self._queues.can_advance():
                    self._wake_a_worker()

    def _withdraw(self, claim: Future[Hold]) -> None:
        with self._changed:
            self._queues.withdraw(claim)
            self._wake_a_worker()

    def _has_work(self) -> bool:
        queues = self._queues
        return queues.can_advance() or queues.can_check() or queues.can_load()

    def _wake_a_worker(self) -> None:
        if not self._has_work():
            return
        if self._busy == len(self._workers) < _WORKERS:
            worker = threading.Thread(target=self._work, name="raylora-adapters", daemon=True)
            worker.start()
            self._workers.append(worker)
        self._changed.notify()

    def _work(self) -> None:
        while self._run_one_job():
            pass

    def _run_one_job(self) -> bool:
        """A function of its own, so that an idle worker keeps no evicted adapter alive."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._has_work())
            if self._closed:
                return False
            self._queues.advance()
            job = None
            if self._queues.outcomes:
                job = partial(self._tell_all, self._take_outcomes())
            elif self._queues.can_load():
                job = partial(self._read_and_load, self._queues.start_load())
            elif self._queues.can_check():
                job = partial(self._check, self._queues.start_checks())
            self._busy += 1
            self._wake_a_worker()
        try:
            if job is not None:
                job()
        finally:
            with self._changed:
                self._busy -= 1
        return True

    @contextmanager
    def _storage(self) -> Iterator[None]:
        """Around a call to a source. Nothing comes of a call that ends after `close`."""
        with self._changed:
            if self._closed:
                raise _closed_error()
            self._in_storage.add(threading.current_thread())
        try:
            yield
        finally:
            with self._changed:
                self._in_storage.remove(threading.current_thread())
                if self._closed:
                    raise _closed_error()

    def _check(self, groups: list[Group[Future[Hold]]]) -> None:
        with suppress(EngineDeadError), self._storage():
            steps = [self._checked(group) for group in groups if not self._closed]
        if not self._closed:
            self._record(*steps)

    def _checked(self, group: Group[Future[Hold]]) -> Callable[[], None]:
        queues = self._queues
        try:
            return partial(queues.finish_check, group, group.source.version())
        except StoreDownError as error:
            return partial(queues.give_up_check, group, error.reason or str(error))
        except BaseException as error:
            fault = error.fault if isinstance(error, AdapterError) else None
            return partial(queues.fail_check, group, _message(group.source, error), fault)

    def _read_and_load(self, group: Group[Future[Hold]]) -> None:
        queues, files = self._queues, None
        try:
            with self._storage():
                files = _read(group)
            step = partial(queues.finish_load, group, self._adapter_in(files))
        except AdapterChangedError as error:
            step = partial(queues.check_again, group, str(error))
        except StoreDownError as error:
            step = partial(queues.give_up_load, group, error.reason or str(error))
        except BaseException as error:  # A Rust extension's panic is not an Exception.
            lasting = files is not None and not _may_pass(error)
            step = partial(queues.fail_load, group, _message(group.source, error), lasting=lasting)
        del files
        self._record(step)
        with self._changed:
            # After a burst of loads, the files' bytes are what lies freed.
            due = self._memory.take_trim() or not self._queues.can_load()
        if due:
            trim_allocator()

    def _adapter_in(self, files: AdapterFiles) -> Adapter:
        with self._changed:
            self.reads += 1
            adapter = self._memory.get(files.digest)
        if adapter is None:
            adapter = self._load(files)
        if adapter.host_bytes > self._memory.max_bytes:
            raise AdapterError(
                f"it takes {adapter.host_bytes:,} bytes of host memory, and lora_host_bytes is "
                f"{self._memory.max_bytes:,}; raise that setting"
            )
        return adapter

    def _record(self, *steps: Callable[[], None]) -> None:
        with self._changed:
            for step in steps:
                step()
            outcomes = self._take_outcomes()
            self._wake_a_worker()
        self._tell_all(outcomes)

    def _take_outcomes(self) -> list[tuple[Future[Hold], Adapter | RayLoRAError]]:
        outcomes, self._queues.outcomes = self._queues.outcomes, []
        return outcomes

    def _tell_all(self, outcomes: list[tuple[Future[Hold], Adapter | RayLoRAError]]) -> None:
        # Outside the lock: callbacks run here, and may take locks of their own.
        for future, outcome in outcomes:
            self._tell(future, outcome)

    def _tell(self, future: Future[Hold], outcome: Adapter | RayLoRAError) -> None:
        wanted = future.set_running_or_notify_cancel()
        if isinstance(outcome, RayLoRAError):
            if wanted:
                future.set_exception(outcome)
        elif wanted:
            future.set_result(Hold(outcome, self))
        else:
            Hold(outcome, self).release()


def _read(group: Group[Future[Hold]]) -> AdapterFiles:
    if group.outage is None:
        return group.source.read(group.fingerprint)
    if (files := group.source.read_downloaded(group.fingerprint)) is None:
        raise AdapterError(group.outage)
    return files


def _may_pass(error: BaseException) -> bool:
    # A parser may have taken a lack of memory for damage. torch's CPU allocator has no error class.
    cause = error.__cause__
    starved = isinstance(cause, MemoryError) or "can't allocate memory" in str(cause)
    # RuntimeError: torch.OutOfMemoryError, and a device's other faults.
    return starved or isinstance(error, MemoryError | OSError | RuntimeError)


def _closed_error() -> EngineDeadError:
    return EngineDeadError("the engine was shut down")


def _message(source: AdapterSource, error: BaseException) -> str:
    if not isinstance(error, AdapterError):
        error = AdapterError(redact(f"loading it failed: {type(error).__name__}: {error}"))
    return str(error.naming(source.name))
