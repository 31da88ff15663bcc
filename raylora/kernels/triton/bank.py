"""Adapters on the device: one arena and one table, at addresses that a CUDA graph can keep."""

import numpy as np
import torch

from raylora.kernels.operands import ABSENT, AttentionShape, Column
from raylora.kernels.transfer import staged
from raylora.kernels.triton.adapter_copies import AdapterCopies
from raylora.kernels.triton.attention import PagedCache


class ArenaBank:
    """Its methods belong to the thread that launches the steps."""

    def __init__(
        self, slots: int, slices: int, budget_bytes: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        with torch.inference_mode(False):
            size = max(budget_bytes // dtype.itemsize, 1)
            self.weights = torch.empty(size, dtype=dtype, device=device)
            # As an adapter's own table, but with offsets into `weights`.
            self.table = torch.full((slots, slices, len(Column)), ABSENT, device=device)
        # What planning needs of the table, kept on the host.
        self.filled = np.zeros(slots, bool)
        self.max_rank = np.zeros(slots, np.int64)
        self.adapts = np.zeros((slots, slices), bool)
        self._copies = AdapterCopies(self.weights) if device.type == "cuda" else None

    def caches(self, shape: AttentionShape, layers: int, block_size: int) -> list[PagedCache]:
        width = shape.kv_heads * shape.head_dim
        rows = self.weights[: len(self.weights) // width * width].view(-1, *shape[1:])
        page_rows = 2 * layers * block_size
        return [
            PagedCache(rows[first:], rows[first + block_size :], block_size, page_rows)
            for first in range(0, page_rows, 2 * block_size)
        ]

    def place(
        self, slot: int, offset: int, weights: torch.Tensor, table: np.ndarray
    ) -> torch.Tensor:
        if self.filled[slot]:
            raise ValueError(f"slot {slot} already holds an adapter")
        start = offset // weights.itemsize
        end = start + len(weights)
        if self._copies is None:
            self.weights[start:end] = weights
        else:
            self._copies.start(slot, offset, weights)
        absolute = np.where(table == ABSENT, ABSENT, table + start)
        absolute[:, Column.RANK] = ranks = table[:, Column.RANK]
        # On the steps' own stream, so those already launched still see the slot's last adapter.
        row = staged(torch.from_numpy(absolute), self.table.device)
        self.table[slot].copy_(row, non_blocking=True)
        self.filled[slot] = True
        self.max_rank[slot] = ranks.max(initial=0)
        self.adapts[slot] = (ranks > 0) | (table[:, [Column.GAIN, Column.SHIFT]] != ABSENT).any(1)
        return self.weights[start:end]

    def use(self, slots: np.ndarray) -> None:
        """The work that is launched next reads these slots."""
        if not (filled := self.filled[slots]).all():
            raise ValueError(f"a step names empty adapter slots: {slots[~filled].tolist()}")
        if self._copies is not None:
            self._copies.use(slots.tolist())

    def clear(self, slot: int) -> None:
        self.filled[slot] = False
        if self._copies is not None:
            self._copies.retire(slot)
