"""Moves a step's tables to the device in one copy that the host does not wait for."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch

from raylora.kernels.transfer import staged

# Triton compiles again for a pointer that is not a multiple of this.
_ALIGN_BYTES = 16
_TORCH_TYPES = {"int32": torch.int32, "int64": torch.int64, "float32": torch.float32}

Table = TypeVar("Table", np.ndarray, torch.Tensor)


def columns(*values: np.ndarray | int) -> np.ndarray:
    """An int32 table, as long as its first column."""
    table = np.empty((np.size(values[0]), len(values)), np.int32)
    for index, column in enumerate(values):
        table[:, index] = column
    return table


def packed_bytes(tables: Sequence[np.ndarray]) -> int:
    return _starts(tables)[-1]


def upload(tables: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    buffer = torch.empty(packed_bytes(tables), dtype=torch.uint8, device=device)
    write(tables, buffer)
    return views(tables, buffer)


def write(tables: Sequence[np.ndarray], buffer: torch.Tensor) -> None:
    """Pack the tables into the start of a byte buffer, after the work queued on this stream."""
    starts = _starts(tables)
    host = np.zeros(starts[-1], np.uint8)
    for table, start in zip(tables, starts, strict=False):
        host[start : start + table.nbytes] = table.ravel().view(np.uint8)
    buffer[: len(host)].copy_(staged(torch.from_numpy(host), buffer.device), non_blocking=True)


def views(tables: Sequence[np.ndarray], buffer: torch.Tensor) -> list[torch.Tensor]:
    """Where `write` puts tables of these shapes."""
    return [
        buffer[start : start + table.nbytes].view(_TORCH_TYPES[table.dtype.name]).view(table.shape)
        for table, start in zip(tables, _starts(tables), strict=False)
    ]


def _starts(tables: Sequence[np.ndarray]) -> list[int]:
    starts = [0]
    for table in tables:
        starts.append(starts[-1] + table.nbytes + -table.nbytes % _ALIGN_BYTES)
    return starts
