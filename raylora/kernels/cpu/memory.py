"""Memory for packed weights and for activations. Both are read faster from huge pages."""

import math
import mmap
import weakref
from bisect import insort
from contextlib import suppress
from typing import Any

import numpy as np
import torch

_SLAB_BYTES = 64 << 20
_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20
_POOLED_BYTES = 128 << 10


def _huge_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not Linux, or no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class HugePageSlabs:
    """Hands out zeroed bytes. A slab is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0

    def zeros(self, count: int) -> torch.Tensor:
        size = -(-count // _LINE_BYTES) * _LINE_BYTES
        if self._slab is None or self._used + size > len(self._slab):
            self._slab, self._used = _huge_pages(max(size, _SLAB_BYTES)), 0
        offset, self._used = self._used, self._used + size
        return torch.frombuffer(self._slab, dtype=torch.uint8, count=count, offset=offset)


class ActivationPool:
    """Reuses large buffers, which glibc would scatter over its heaps or fault in at every step."""

    def __init__(self) -> None:
        # Smallest first, each with a weak reference to the array that it was last lent as.
        self._buffers: list[list[Any]] = []

    def empty(self, *shape: int) -> torch.Tensor:
        size, idle = 4 * math.prod(shape), None
        if size < _POOLED_BYTES:
            return torch.empty(shape, dtype=torch.float32, device="cpu")
        for entry in self._buffers:
            if entry[1]() is None:
                idle = entry
                if len(entry[0]) >= size:
                    break
        else:  # The largest idle one makes way for a new one.
            self._buffers = [entry for entry in self._buffers if entry is not idle]
            entry = [_huge_pages(size + -size % _HUGE_PAGE_BYTES), None]
            insort(self._buffers, entry, key=lambda entry: len(entry[0]))
        lent = np.ndarray(shape, np.float32, entry[0])
        entry[1] = weakref.ref(lent)
        return torch.from_numpy(lent)
