"""What every launch of a CPU kernel shares: the threads, and float32 buffers."""

from functools import partial

import torch

from raylora.kernels.cpu.memory import ActivationPool, HugePageSlabs
from raylora.kernels.cpu.threads import Team

# Below this many floats, waking other threads costs more than it saves.
_THREADED_FLOATS = 1 << 14
# The kernels write float32 through raw addresses, and any thread may change torch's default type.
empty = partial(torch.empty, dtype=torch.float32, device="cpu")


class _Buffer:
    """It grows as needed, and is all zeros when it has."""

    def __init__(self) -> None:
        self._floats = self._address = 0

    def address_for(self, floats: int) -> int:
        if self._floats < max(1, floats):
            self._floats = 2 * max(1, floats)
            self._kept = HugePageSlabs().zeros(4 * self._floats)
            self._address = self._kept.data_ptr()
        return self._address


class Workspace:
    def __init__(self, openmp: bool) -> None:
        team = Team(openmp)
        self.run, self.again = team.run, team.again
        self.output = ActivationPool().empty
        self._scratch = _Buffer()
        # Each takes a count of floats and gives an address, for less than a tensor would cost.
        self.zeros_for = _Buffer().address_for
        # The adapters' part of a small step's linear.
        self.updates_for = _Buffer().address_for
        # A linear's output, where only the same operation reads it.
        self.unseen_for = _Buffer().address_for

    def scratch_for(self, threads: int, floats: int) -> tuple[int, int]:
        """The address of the threads' scratch space, and the bytes that each one has."""
        floats = -(-floats // 16) * 16
        return self._scratch.address_for(threads * floats), 4 * floats


def threads_for(floats: int) -> int:
    return torch.get_num_threads() if floats >= _THREADED_FLOATS else 1


def require_floats(name: str, *tensors: torch.Tensor | None) -> None:
    for x in tensors:
        if x is not None and (x.dtype != torch.float32 or (x.stride(-1) != 1 and x.shape[-1] > 1)):
            raise ValueError(f"{name} cannot read {x.dtype} with strides {x.stride()}")
