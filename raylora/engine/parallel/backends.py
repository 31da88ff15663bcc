"""The ranks' own torch.distributed group: gloo on a CPU, NCCL on GPUs, and both on loopback.

The ranks meet through a file. A trainer's default process group is left alone.
"""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

# Its process groups have no annotations, and a CPU build has no NCCL.
dist: Any = torch.distributed

_MEETING = timedelta(seconds=60)
# The watchdog ends a wait long before this. It only has to outlast a suspended job.
_FOREVER = timedelta(days=7)
_NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    # On a fault torch would abort the process, and rank 0's is the user's.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


class Gloo:
    # Its all-reduce wakes more threads than an exchange does, which takes longer than the copies.
    reduces = False

    def __init__(self, store: Any, rank: int, size: int) -> None:
        options = dist.ProcessGroupGloo._Options()
        with ThreadPoolExecutor(1, "raylora-gloo") as thread:
            options._devices = [thread.submit(_loopback_device).result()]
        options._threads, options._timeout = 1, _MEETING
        self._group = dist.ProcessGroupGloo(store, rank, size, options)
        self._rank = rank

    def all_reduce(self, x: torch.Tensor) -> None:
        self._group.allreduce([x]).wait(_FOREVER)

    def exchange(self, x: torch.Tensor, everyones: torch.Tensor) -> None:
        """Fills [ranks, *x.shape] with each rank's x."""
        others = [rank for rank in range(len(everyones)) if rank != self._rank]
        works = [self._group.recv([everyones[rank]], rank, 0) for rank in others]
        works += [self._group.send([x], rank, 0) for rank in others]
        everyones[self._rank] = x
        for work in works:
            work.wait(_FOREVER)

    def abort(self) -> None:
        """Its waits end by themselves when a rank's sockets close."""


def _loopback_device() -> Any:
    """Its socket thread inherits this thread's policy, under which it preempts no other.

    It spins while a sender holds their lock. Had it taken that sender's core, as it does when the
    ranks use every core, each exchange would cost a time slice.
    """
    with suppress(AttributeError, OSError):  # Not Linux, or a sandbox.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")


class NCCL:
    """Its calls only queue work on the current stream, so a CUDA graph can hold them."""

    reduces = True

    def __init__(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        with _environment(_NCCL_SETTINGS), torch.cuda.device(device):
            self._group = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
            # NCCL connects at the first call of each kind, and takes its memory then.
            x = torch.zeros(size + 1, 1 << 20, device=device)
            self.all_reduce(x[0])
            self.exchange(x[0], x[1:])
            torch.cuda.synchronize(device)

    def all_reduce(self, x: torch.Tensor) -> None:
        self._group.allreduce([x]).wait()

    def exchange(self, x: torch.Tensor, everyones: torch.Tensor) -> None:
        self._group._allgather_base(everyones.view(-1), x.view(-1)).wait()

    def abort(self) -> None:
        """Ends the kernels that still wait for a rank."""
        self._group.abort()


def meet(path: str, rank: int, size: int, device: torch.device) -> Gloo | NCCL:
    store = dist.FileStore(path, -1)  # With no count of users, it leaves its file to rank 0.
    store.set_timeout(_MEETING)
    return NCCL(store, rank, size, device) if device.type == "cuda" else Gloo(store, rank, size)


def is_built(device: torch.device) -> bool:
    has_backend = "is_nccl_available" if device.type == "cuda" else "is_gloo_available"
    return dist.is_available() and getattr(dist, has_backend)()


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
