"""Gather an adapter's tensors into one flat buffer, copying each of them once."""

import torch

from raylora.adapters.adapter import Region

# In elements. The kernels rely on it for vector loads.
ALIGNMENT = 16


class Packer:
    def __init__(self) -> None:
        self._pending: list[tuple[Region, torch.Tensor, float]] = []
        self._regions: dict[tuple[int, float], Region] = {}
        self._size = 0
        self._padded = False

    def add(self, tensor: torch.Tensor, scale: float = 1.0) -> Region:
        """Reserve room for `tensor * scale`. A tensor added twice (a tied one) lies once."""
        key = (id(tensor), scale)
        if key not in self._regions:
            self._regions[key] = region = Region(self._size, tuple(tensor.shape))
            self._pending.append((region, tensor, scale))
            padding = -tensor.numel() % ALIGNMENT
            self._size += tensor.numel() + padding
            self._padded |= padding > 0
        return self._regions[key]

    def pack(self, dtype: torch.dtype) -> torch.Tensor:
        allocate = torch.zeros if self._padded or not self._size else torch.empty
        weights = allocate(max(self._size, ALIGNMENT), dtype=dtype)
        for region, tensor, scale in self._pending:
            strides = (region.shape[-1], 1)[-len(region.shape) :]
            target = weights.as_strided(region.shape, strides, region.offset)
            if scale == 1:
                target.copy_(tensor)
            else:  # Scaled in float32, so that a 16-bit result is rounded only once.
                torch.mul(tensor.float(), scale, out=target)
        return weights
