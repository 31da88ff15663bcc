"""Adapters on the device: one arena and one table, at addresses that a CUDA graph can keep."""

import numpy as np
import torch

from raylora.kernels.interface import ABSENT, AttentionShape, Column
from raylora.kernels.transfer import side_stream, staged
from raylora.kernels.triton.attention import PagedCache

# Pinning a piece at a time lets one piece travel while the next is copied, and lets torch reuse
# a few pinned blocks where it would otherwise keep one as large as each adapter.
_PIECE_BYTES = 16 << 20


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
        self._extents: dict[int, tuple[int, int]] = {}
        self._uploads = SideStreamUploads(self.weights) if device.type == "cuda" else None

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
        if self._uploads is None:
            self.weights[start:end] = weights
        else:
            if all(start < first for first, _ in self._extents.values()):
                # Below the lowest adapter, there may have been KV blocks until now.
                self._uploads.retire(start, end)
            self._uploads.copy(weights, start)
        absolute = np.where(table == ABSENT, ABSENT, table + start)
        absolute[:, Column.RANK] = ranks = table[:, Column.RANK]
        # On the steps' own stream, so those already launched still see the slot's last adapter.
        row = staged(torch.from_numpy(absolute), self.table.device)
        self.table[slot].copy_(row, non_blocking=True)
        self._extents[slot] = (start, end)
        self.filled[slot] = True
        self.max_rank[slot] = ranks.max(initial=0)
        self.adapts[slot] = (ranks > 0) | (table[:, [Column.GAIN, Column.SHIFT]] != ABSENT).any(1)
        return self.weights[start:end]

    def clear(self, slot: int) -> None:
        start, end = self._extents.pop(slot)
        self.filled[slot] = False
        if self._uploads is not None:
            self._uploads.retire(start, end)


class SideStreamUploads:
    """Copies into the arena beside the running step, ordered against the steps both ways."""

    def __init__(self, arena: torch.Tensor) -> None:
        self._arena = arena
        # The allocator may have handed over memory that queued work still uses.
        self._stream = side_stream(arena.device)
        self._retired: list[tuple[int, int, torch.cuda.Event]] = []

    def retire(self, start: int, end: int) -> None:
        """The steps launched so far may read this extent; no later one will."""
        self._retired.append((start, end, self._steps().record_event()))

    def copy(self, weights: torch.Tensor, start: int) -> None:
        end = start + len(weights)
        self._retired = [entry for entry in self._retired if not entry[2].query()]
        for old_start, old_end, last_read in self._retired:
            if old_start < end and start < old_end:
                self._stream.wait_event(last_read)
        piece = _PIECE_BYTES // weights.itemsize
        pieces = zip(self._arena[start:end].split(piece), weights.split(piece), strict=True)
        try:
            with torch.cuda.stream(self._stream):
                for target, source in pieces:
                    target.copy_(staged(source, target.device), non_blocking=True)
        finally:
            # Steps launched from now on wait for the copy. Those before it run alongside.
            self._steps().wait_stream(self._stream)

    def _steps(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._arena.device)
