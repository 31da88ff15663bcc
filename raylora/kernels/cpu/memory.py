"""Memory for packed weights, which stream faster from huge pages, and for activations."""

import math
import mmap
import weakref
from bisect import bisect_left
from contextlib import suppress

import numpy as np
import torch

_SLAB_BYTES = 64 << 20
_LINE_BYTES = 64
_POOLED_BYTES = 128 << 10


class HugePageSlabs:
    """Hands out zeroed bytes. A slab is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0

    def zeros(self, count: int) -> torch.Tensor:
        size = -(-count // _LINE_BYTES) * _LINE_BYTES
        if self._slab is None or self._used + size > len(self._slab):
            self._slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            self._used = 0
            with suppress(AttributeError, OSError):  # Not Linux, or no huge pages.
                self._slab.madvise(mmap.MADV_HUGEPAGE)
        offset, self._used = self._used, self._used + size
        return torch.frombuffer(self._slab, dtype=torch.uint8, count=count, offset=offset)


class ActivationPool:
    """Reuses large buffers, which glibc would scatter over its heaps or fault in at every step."""

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []

    def empty(self, *shape: int) -> torch.Tensor:
        size, free = 4 * math.prod(shape), self._free
        if size < _POOLED_BYTES:
            return torch.empty(shape, dtype=torch.float32, device="cpu")
        # The smallest that fits. If none does, the largest makes way for a new one.
        free.sort(key=len)
        buffer = free.pop(bisect_left(free, size, hi=len(free) - 1, key=len)) if free else None
        if buffer is None or len(buffer) < size:
            buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        lent = np.ndarray(shape, np.float32, buffer)
        weakref.finalize(lent, free.append, buffer)
        return torch.from_numpy(lent)
