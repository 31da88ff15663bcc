"""Moves small tables to and from the device without making the host wait for it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

import numpy as np
import numpy.typing as npt
import torch

OnStream = Callable[[], AbstractContextManager[object]]


def staged(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`host` in memory that `device` can copy from asynchronously.

    Torch's allocator keeps pinned memory from reuse until the copies that read it have run.
    """
    return host.pin_memory() if device.type == "cuda" else host


def upload(
    values: npt.ArrayLike, device: torch.device, dtype: npt.DTypeLike = np.int64
) -> torch.Tensor:
    host = torch.from_numpy(np.asarray(values, dtype))
    return staged(host, device).to(device, non_blocking=True)


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One that sees the work queued so far, and holds up none that follows."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream


def lasting_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """As `side_stream`, but the same each time: cuBLAS keeps a workspace for each that it meets."""
    stream = _stream_for(device, purpose)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream


def beside_the_steps(device: torch.device) -> OnStream:
    """For reading the weights that are on the device by now, as an adapter's load does."""
    if device.type != "cuda":
        return nullcontext
    return partial(torch.cuda.stream, lasting_stream(device, "adapters"))


@cache
def _stream_for(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Download:
    """A copy to the host that starts now. Reading it waits for no work queued later."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = list(tensors)
        self._done: torch.cuda.Event | None = None
        if tensors[0].is_cuda:
            self._tensors = [
                torch.empty(t.shape, dtype=t.dtype, pin_memory=True).copy_(t, non_blocking=True)
                for t in tensors
            ]
            self._done = torch.cuda.Event()
            self._done.record(torch.cuda.current_stream(tensors[0].device))

    def tensors(self) -> list[torch.Tensor]:
        if self._done is not None:
            self._done.synchronize()
        return self._tensors

    def lists(self) -> list[list]:
        return [tensor.tolist() for tensor in self.tensors()]
