"""On CPU the device is the host, so a slot points at the adapter's own weights and copies none."""

import numpy as np
import torch

from raylora.kernels.operands import ABSENT, Column


class InPlaceBank:
    def __init__(self) -> None:
        self.weights: dict[int, torch.Tensor] = {}
        # Each slot's table, with byte addresses for offsets.
        self.tables: dict[int, np.ndarray] = {}
        self.addresses: dict[int, int] = {}
        self.max_rank = 0

    def place(
        self, slot: int, offset: int, weights: torch.Tensor, table: np.ndarray
    ) -> torch.Tensor:
        assert weights.dtype == torch.float32 and weights.is_contiguous()
        addresses = np.where(table == ABSENT, ABSENT, weights.data_ptr() + 4 * table)
        addresses[:, Column.RANK] = table[:, Column.RANK]
        self.tables[slot] = np.ascontiguousarray(addresses, np.int64)
        self.addresses[slot] = self.tables[slot].ctypes.data
        self.max_rank = max(self.max_rank, int(table[:, Column.RANK].max(initial=0)))
        self.weights[slot] = weights
        return weights

    def clear(self, slot: int) -> None:
        del self.tables[slot], self.addresses[slot], self.weights[slot]
