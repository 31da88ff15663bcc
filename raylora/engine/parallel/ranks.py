"""The other ranks' processes, as rank 0 starts, commands, watches and ends them."""

import os
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import Pipe
from typing import Any

import torch

from raylora.engine.parallel.group import RankGroup
from raylora.engine.parallel.link import Link
from raylora.engine.parallel.watchdog import TICK_SECONDS, Phase, Rank, Watchdog, first_end
from raylora.errors import RankError
from raylora.process import start_module

_EXIT_SECONDS = 1.0
# NCCL's abort waits for every graph that holds its calls, and a traceback may keep one.
_ABORT_SECONDS = 10.0
_STDERR = 2


class Ranks:
    """They outlast a model, so that sleeping and waking start no process."""

    def __init__(self, size: int, device: torch.device) -> None:
        """`device` is rank 0's."""
        # It hears of a loss before any thread that was waiting for that rank does.
        self.on_death: Callable[[BaseException], None] = lambda _: None
        # The keys of shards that no plan will name again. They go with the next message.
        self.dropped: deque[int] = deque()
        self.others: list[Rank] = []
        self._phase: Phase = "idle"
        self._loss: str | None = None
        self._lock = threading.Lock()
        self._asking = threading.Lock()
        self._closed = threading.Event()
        self._ended = threading.Event()
        started: Future[None] = Future()
        # The system kills a rank when the thread that started it ends, so that one must last.
        self._thread = threading.Thread(
            target=self._watch, args=(size, device, started), name="raylora-ranks", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def doing(self, phase: Phase, command: Callable[..., None], *arguments: Any) -> Iterator[None]:
        """The others run a method of `Follower` while rank 0 runs the block. One at a time."""
        message = command, arguments, self._take_dropped()
        try:
            with self.watching(phase):
                for rank in self.others:
                    rank.commands.send(message)
                with self.group.together():
                    yield
        except KeyboardInterrupt:  # The others are left half-way through.
            self._lose("rank 0 was interrupted")
            raise

    @contextmanager
    def watching(self, phase: Phase) -> Iterator[None]:
        self._phase = phase
        try:
            yield
        finally:
            self._phase = "idle"

    def ask(self, question: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Each other rank's answer to its own arguments. From any thread, beside the steps."""
        answers: list[tuple[Any, str | None]] = []
        with self._asking, ExitStack() as asked:  # Whatever fails, no answer is left unread.
            dropped = self._take_dropped()
            for rank, own in zip(self.others, arguments, strict=True):
                rank.questions.send((question, own, dropped))
                asked.callback(lambda link: answers.insert(0, link.receive()), rank.questions)
        for rank, (_, error) in zip(self.others, answers, strict=True):
            if error is not None:
                raise RuntimeError(f"on rank {rank.number}: {error}")
        return [answer for answer, _ in answers]

    def stop(self) -> None:
        """As `close`, without waiting."""
        self._closed.set()

    def close(self) -> None:
        """From any thread, any number of times. No process is left when it returns."""
        self.stop()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._ended.wait()
            self._thread.join(_ABORT_SECONDS)

    def _take_dropped(self) -> list[int]:
        with self._lock:
            return [self.dropped.popleft() for _ in range(len(self.dropped))]

    def _watch(self, size: int, device: torch.device, started: Future[None]) -> None:
        try:
            for number in range(1, size):
                own = f"cuda:{device.index + number}" if device.type == "cuda" else "cpu"
                self.others.append(self._start(number, size, own))
            links = [rank.commands for rank in self.others]
            self.group = RankGroup(0, size, device, links)
        except Exception as error:
            started.set_exception(error)
            self._end_all()
            return
        started.set_result(None)
        watchdog = Watchdog(self.others)
        try:
            while not self._closed.wait(TICK_SECONDS):
                if fault := watchdog.tick(self._phase):
                    self._lose(fault)
        finally:
            self._end_all()
            self.group.close()

    def _start(self, number: int, size: int, device: str) -> Rank:
        ours, theirs = zip(Pipe(), Pipe(), strict=True)
        sockets = [each.fileno() for each in theirs]
        process = start_module(
            "raylora.engine.parallel.process",
            *(os.getpid(), number, size, device, *sockets),
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,  # A command's own output may be a job's results.
            pass_fds=sockets,
        )
        for each in theirs:
            each.close()
        return Rank(number, process, *(Link(each, partial(self._lost, number)) for each in ours))

    def _lost(self, number: int, error: Exception) -> RankError:
        """A link has broken, usually a moment before its process can be seen to have ended."""
        if self._loss is None:
            self.others[number - 1].end(_EXIT_SECONDS)
        return self._lose(first_end(self.others) or f"the ranks could not exchange data: {error}")

    def _lose(self, reason: str) -> RankError:
        with self._lock:
            self._loss = self._loss or reason
        self.on_death(RankError(self._loss))
        self.stop()
        return RankError(self._loss)

    def _end_all(self) -> None:
        self._loss = self._loss or "the ranks have been stopped"
        for rank in self.others:
            rank.process.kill()
        for rank in self.others:
            rank.process.wait()
        self._ended.set()
