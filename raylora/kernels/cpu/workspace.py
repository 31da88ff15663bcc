"""What every launch of a CPU kernel shares: the threads, and float32 buffers."""

from functools import partial

import torch

from raylora.kernels.cpu.memory import ActivationPool
from raylora.kernels.cpu.threads import Team

# Below this many floats, waking other threads costs more than it saves.
_THREADED_FLOATS = 1 << 14
# The kernels write float32 through raw addresses, and any thread may change torch's default type.
empty = partial(torch.empty, dtype=torch.float32, device="cpu")
_zeros = partial(torch.zeros, dtype=torch.float32, device="cpu")


class Workspace:
    def __init__(self, openmp: bool) -> None:
        self.run = Team(openmp).run
        self.output = ActivationPool().empty
        self._scratch = empty(0)
        self._shared = empty(0)
        self._zeros = _zeros(0)

    def scratch_for(self, threads: int, floats: int) -> tuple[int, int]:
        """The address of the threads' scratch space, and the bytes that each one has."""
        floats = -(-floats // 16) * 16
        if self._scratch.shape[0] < threads * floats:
            self._scratch = empty(2 * threads * floats)
        return self._scratch.data_ptr(), 4 * floats

    def shared_for(self, floats: int) -> int:
        """The address of scratch space that one kernel leaves to the next."""
        if self._shared.shape[0] < floats:
            self._shared = empty(2 * floats)
        return self._shared.data_ptr()

    def zeros_for(self, floats: int) -> int:
        if self._zeros.shape[0] < floats:
            self._zeros = _zeros(2 * floats)
        return self._zeros.data_ptr()


def threads_for(floats: int) -> int:
    return torch.get_num_threads() if floats >= _THREADED_FLOATS else 1


def require_floats(name: str, *tensors: torch.Tensor | None) -> None:
    for x in tensors:
        if x is not None and (x.dtype != torch.float32 or (x.stride(-1) != 1 and x.shape[-1] > 1)):
            raise ValueError(f"{name} cannot read {x.dtype} with strides {x.stride()}")
