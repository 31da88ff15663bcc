"""The ranks' own torch.distributed group: gloo on a CPU, NCCL on GPUs, and both on loopback.

The ranks meet through a file. A trainer's default process group is left alone.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from raylora.host import keep_thread_on
from raylora.process import environment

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
    def __init__(self, store: Any, rank: int, size: int, cores: set[int] | None) -> None:
        options = dist.ProcessGroupGloo._Options()
        with ThreadPoolExecutor(1, "raylora-gloo") as thread:
            options._devices = [thread.submit(_loopback_device, cores).result()]
        options._threads, options._timeout = 1, _MEETING
        self._group = dist.ProcessGroupGloo(store, rank, size, options)
        self._rank, self._size = rank, size
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu")

    def room_for(self, x: torch.Tensor) -> torch.Tensor:
        """[ranks, *x.shape], until the next call. New memory would be faulted in every time."""
        if len(self._room) < (needed := self._size * x.nbytes):
            with torch.inference_mode(False):
                self._room = self._room.new_empty(needed)
        return self._room[:needed].view(x.dtype).view(self._size, *x.shape)

    def exchange(self, x: torch.Tensor, room: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's x. gloo's own collectives would take it through one more thread."""
        parts = list(room.unbind())
        parts[self._rank] = x
        others = [rank for rank in range(self._size) if rank != self._rank]
        works = [self._group.recv([parts[rank]], rank, 0) for rank in others]
        for work in works + [self._group.send([x], rank, 0) for rank in others]:
            work.wait(_FOREVER)
        return parts

    def abort(self) -> None:
        """Its waits end by themselves when a rank's sockets close."""


def _loopback_device(cores: set[int] | None) -> Any:
    """Its socket thread inherits this thread's cores, and a policy under which it preempts none.

    It spins while a sender holds their lock. Had it taken that sender's core, as it does when the
    ranks use every core, each exchange would cost a time slice.
    """
    keep_thread_on(cores)
    with suppress(AttributeError, OSError):  # Not Linux, or a sandbox.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")


class NCCL:
    """Its calls only queue work on the current stream, so a CUDA graph can hold them."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        self._size = size
        with environment(_NCCL_SETTINGS), torch.cuda.device(device):
            self._group = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
            # NCCL connects at the first call of each kind, and takes its memory then.
            x = torch.zeros(size + 1, 1 << 20, device=device)
            self.all_reduce(x[0])
            self.exchange(x[0], x[1:])
            torch.cuda.synchronize(device)

    def all_reduce(self, x: torch.Tensor) -> None:
        self._group.allreduce([x]).wait()

    def room_for(self, x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(self._size, *x.shape)

    def exchange(self, x: torch.Tensor, room: torch.Tensor) -> list[torch.Tensor]:
        self._group._allgather_base(room.view(-1), x.view(-1)).wait()
        return list(room.unbind())

    def abort(self) -> None:
        """Ends the kernels that still wait for a rank."""
        self._group.abort()


def meet(
    path: str, rank: int, size: int, device: torch.device, cores: set[int] | None
) -> Gloo | NCCL:
    store = dist.FileStore(path, -1)  # With no count of users, it leaves its file to rank 0.
    store.set_timeout(_MEETING)
    if device.type == "cuda":
        return NCCL(store, rank, size, device)
    return Gloo(store, rank, size, cores)


def is_built(device: torch.device) -> bool:
    has_backend = "is_nccl_available" if device.type == "cuda" else "is_gloo_available"
    return dist.is_available() and getattr(dist, has_backend)()
