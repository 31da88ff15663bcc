"""Memory for packed weights. Every step streams all of them, which is faster from huge pages."""

import mmap
from contextlib import suppress

import torch

_SLAB_BYTES = 64 << 20
_LINE_BYTES = 64


class HugePageSlabs:
    """Hands out zeroed float32 tensors. A slab is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0

    def zeros(self, floats: int) -> torch.Tensor:
        size = -(-4 * floats // _LINE_BYTES) * _LINE_BYTES
        if self._slab is None or self._used + size > len(self._slab):
            self._slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            self._used = 0
            with suppress(AttributeError, OSError):  # Not Linux, or no huge pages.
                self._slab.madvise(mmap.MADV_HUGEPAGE)
        self._used += size
        offset = self._used - size
        return torch.frombuffer(self._slab, dtype=torch.float32, count=floats, offset=offset)
