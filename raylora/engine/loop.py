"""The stepping thread: take in jobs, schedule, run, and hand back those that are over."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from raylora.engine.execution.runner import Runner
from raylora.engine.request import JobSequence, RequestState
from raylora.engine.scheduling.scheduler import Chunk, Scheduler
from raylora.errors import RequestError
from raylora.outputs import EngineStats

logger = logging.getLogger("raylora")

# A lone prompt this long may itself be why memory ran out; a shorter one is not to blame.
_LONG_PROMPT = 256
_STEPS_BEFORE_GROWING = 1000


class EngineLoop:
    """Only the stepping thread touches the scheduler. Other threads leave it messages."""

    def __init__(self, scheduler: Scheduler, runner: Runner, stats: EngineStats) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._stats = stats
        self._full_limits = scheduler.limits
        self._grow_at_step = 0
        self._wake = threading.Condition()
        self._arrived: list[RequestState] = []
        self._cancelled: list[RequestState] = []
        self._gatherers = 0
        self._stopping = False

    def add(self, job: RequestState) -> None:
        with self._wake:
            self._arrived.append(job)
            self._wake.notify()

    def cancel(self, job: RequestState) -> None:
        with self._wake:
            self._cancelled.append(job)
            self._wake.notify()

    def stop(self) -> None:
        with self._wake:
            self._stopping = True
            self._wake.notify()

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Jobs added inside this block reach the scheduler together."""
        with self._wake:
            self._gatherers += 1
        try:
            yield
        finally:
            with self._wake:
                self._gatherers -= 1
                self._wake.notify()

    def serve(
        self, threads: int, device: torch.device, died: Callable[[BaseException], None]
    ) -> None:
        try:
            torch.set_num_threads(threads)
            if device.type == "cuda":
                torch.cuda.set_device(device)
            with torch.inference_mode():
                while self._take_messages():
                    self._step()
        except BaseException as error:
            died(error)

    def _take_messages(self) -> bool:
        with self._wake:
            self._wake.wait_for(self._has_work)
            if self._stopping:
                return False
            if self._gatherers:
                return True
            arrived, self._arrived = self._arrived, []
            cancelled, self._cancelled = self._cancelled, []
        for job in _by_adapter(arrived):
            for sequence in job.sequences:
                self._scheduler.add(sequence)
        for job in cancelled:
            self._close(job)
        return True

    def _has_work(self) -> bool:
        messages = not self._gatherers and (self._arrived or self._cancelled)
        return bool(
            self._stopping or messages or self._scheduler.running or self._scheduler.waiting
        )

    def _step(self) -> None:
        chunks = self._scheduler.schedule()
        if not chunks:
            if self._scheduler.waiting and not self._scheduler.running:
                raise RuntimeError("requests are waiting, but an empty engine cannot admit one")
            self._runner.drain(self._finish)
            return
        try:
            self._runner.run(chunks, self._finish)
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error) or not self._shrink(chunks):
                raise
        else:
            self._grow()

    def _finish(self, sequence: JobSequence, error: RequestError | None) -> None:
        job = sequence.job
        if not job.completions or sequence.completion is job.completions[0]:
            job.num_cached_tokens = sequence.cached_tokens or 0
        self._scheduler.remove(sequence)
        job.sequences.remove(sequence)
        sequence.over = True
        if error is not None or not job.sequences:
            self._close(job)
            job.submission.settle(error or job)

    def _close(self, job: RequestState) -> None:
        for sequence in job.sequences:
            self._scheduler.remove(sequence)
        job.close()

    def _shrink(self, chunks: list[Chunk]) -> bool:
        """Make steps half the size of one that ran out of memory; False if they cannot be."""
        limits = self._scheduler.limits
        tokens = sum(chunk.stop - chunk.start for chunk in chunks)
        self._stats.out_of_memory_steps += 1
        self._scheduler.restart()
        self._runner.drain(self._finish)
        if len(chunks) == 1 and not (limits.chunked and tokens > 1):
            sequence = chunks[0].sequence
            assert isinstance(sequence, JobSequence)
            if tokens < _LONG_PROMPT or sequence.over:
                return False
            self._finish(sequence, RequestError(f"out of memory on a prompt of {tokens} tokens"))
            self._scheduler.limits = self._full_limits
            return True
        self._limit_steps_to(max(1, min(tokens, limits.tokens) // 2))
        logger.warning("a step of %d tokens ran out of memory; trying smaller steps", tokens)
        return True

    def _grow(self) -> None:
        limits = self._scheduler.limits
        if limits.shrunk and self._stats.steps >= self._grow_at_step:
            self._limit_steps_to(2 * limits.tokens)

    def _limit_steps_to(self, tokens: int) -> None:
        full = self._full_limits
        shrunk = replace(full, tokens=tokens, sequences=min(full.sequences, tokens), shrunk=True)
        self._scheduler.limits = shrunk if tokens < full.tokens else full
        self._grow_at_step = self._stats.steps + _STEPS_BEFORE_GROWING


def _by_adapter(jobs: list[RequestState]) -> list[RequestState]:
    """Each adapter's jobs together, in an order that does not depend on which loaded first."""
    groups: dict[str | None, list[RequestState]] = {}
    for job in sorted(jobs, key=lambda job: job.submission.number):
        groups.setdefault(job.sequences[0].variant.digest, []).append(job)
    return [job for group in groups.values() for job in group]


def _is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator, cuBLAS and the CUDA driver each raise a plain RuntimeError.
    phrases = ("allocate memory", "ALLOC_FAILED", "out of memory")
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or any(phrase in str(error) for phrase in phrases)
