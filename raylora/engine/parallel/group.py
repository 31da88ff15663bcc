"""Collectives that cannot leave a rank waiting for one that has failed.

Before each, the ranks vote over their links. One that has failed votes with its error, and all of
them then raise that at the same point. So they can handle it alike, and go on in step.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from raylora.config import EngineConfig
from raylora.engine.execution.runner import is_out_of_memory
from raylora.engine.parallel.backends import NCCL, Gloo, meet
from raylora.engine.parallel.link import Link
from raylora.errors import ConfigError, RankError
from raylora.host import share_of_cores
from raylora.kernels.select import Check
from raylora.model.sharding.cuts import Cut
from raylora.model.sharding.group import Group

T = TypeVar("T")


class RankFailedError(RuntimeError):
    """What every rank raises for one rank's error."""


# The least grave first.
_KINDS = (torch.OutOfMemoryError, ConfigError, RankFailedError)
_LONGEST_TEXT = 1500


class _Failure(NamedTuple):
    kind: type[Exception]
    text: str

    @classmethod
    def of(cls, error: Exception, rank: int) -> "_Failure":
        for kind in (ConfigError, RankFailedError):
            if isinstance(error, kind):
                return cls(kind, str(error)[:_LONGEST_TEXT])
        text = f"{type(error).__name__} on rank {rank}: {error}"[:_LONGEST_TEXT]
        return cls(torch.OutOfMemoryError if is_out_of_memory(error) else RankFailedError, text)

    def error(self) -> Exception:
        return self.kind(self.text)


def _gravest(votes: Sequence[object]) -> _Failure | None:
    failures = (vote for vote in votes if isinstance(vote, _Failure))
    return max(failures, key=lambda failure: _KINDS.index(failure.kind), default=None)


class RankGroup(Group):
    """Rank 0 has a link to each other rank, and they have only theirs to it."""

    def __init__(self, rank: int, size: int, device: torch.device, links: list[Link]) -> None:
        self.rank, self.size = rank, size
        # Whether sums go in the ranks' order. NCCL's own order depends on a tensor's size.
        self._sums_in_order = False
        # For the thread that steps. Left free, ranks that wake each other keep swapping cores.
        self.cores: set[int] | None = None
        self._device = device
        self._links = links
        self._backend: Gloo | NCCL | None = None
        # One that all ranks have heard of. It stands until their `together` ends.
        self._failure: _Failure | None = None

    def configure(self, config: EngineConfig) -> None:
        self._sums_in_order = config.batch_invariant
        if self._device.type == "cpu" and self._backend is None:
            self.cores = share_of_cores(self.rank, self.size, config.num_threads or 0)

    def connect(self) -> None:
        if self._backend is not None:
            return
        self._vote("meet")
        with nullcontext("") if self.rank else TemporaryDirectory(prefix="raylora-") as folder:
            path = os.path.join(self.everyones(folder)[0], "store")
            with self._links[0].waiting():
                self._backend = meet(path, self.rank, self.size, self._device, self.cores)
            self._vote("met")

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort()

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        if isinstance(backend := self._backend, NCCL) and not self._sums_in_order:
            with self._collective("reduce", x):
                backend.all_reduce(x)
            return x
        total, *others, last = self._exchanged(x)
        for term in others:
            total += term
        return torch.add(total, last, out=x)

    def all_gather(self, x: torch.Tensor, columns: Cut) -> torch.Tensor:
        widths = [columns.width(rank) for rank in range(self.size)]
        missing = max(widths) - x.shape[1]
        parts = self._exchanged(F.pad(x, (0, missing)) if missing else x.contiguous())
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def everyones(self, value: T) -> list[T]:
        if self._failure is None:
            values = self._passed_round(value)
            if (failure := _gravest(values)) is None:
                return values
            self._failure = failure
        raise self._failure.error()

    @contextmanager
    def together(self) -> Iterator[None]:
        self._vote("begin")  # A failure before this is for the `together` around it.
        try:
            yield
            self._vote("end")
        except RankError:
            raise
        except Exception as error:
            own = _Failure.of(error, self.rank)
            raise (self._failure or _gravest(self._passed_round(own)) or own).error() from error
        finally:
            self._failure = None

    def jointly(self, check: Check) -> Check:
        def joint() -> None:
            with self.together():
                if fault := check():
                    raise RankFailedError(f"{fault} on rank {self.rank}")

        return joint

    def _vote(self, *coming: object) -> None:
        self.agree(coming, "what comes next")

    def _passed_round(self, value: T) -> list[T]:
        """All speak before they listen, so a value must fit a socket's buffer.

        Of two ranks, the later one then never waits.
        """
        for link in self._links:
            link.send(value)
        values = [link.receive() for link in self._links]
        if self.size == 2:
            return [*values, value] if self.rank else [value, *values]
        if self.rank:
            return [*values, *self._links[0].receive()]
        for link in self._links:
            link.send(values)
        return [value, *values]

    def _exchanged(self, x: torch.Tensor) -> list[torch.Tensor]:
        if (backend := self._backend) is None:
            raise RankError("the ranks have been stopped")
        room = backend.room_for(x)  # Before the vote, since it may fail.
        with self._collective("exchange", x):
            return backend.exchange(x, room)

    def _collective(self, kind: str, x: torch.Tensor) -> AbstractContextManager[None]:
        self._vote(kind, x.nbytes)
        return self._links[0].waiting(RuntimeError)
