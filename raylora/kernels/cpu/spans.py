"""A step's spans as the recurrent kernels read them: their rows, and where their states go."""

from typing import NamedTuple

import numpy as np
import torch

from raylora.kernels.cpu.simd import compiled, integers
from raylora.kernels.operands import NO_STATE, Sequences, StateColumn


class Span(NamedTuple):
    row: int
    rows: int
    read: int
    write: int
    snapshot: int
    snapshot_after: int


_FIELDS = len(Span._fields)


class StatePlan:
    def __init__(self, sequences: Sequences) -> None:
        lengths, states = sequences.query_lens.astype(np.int64), sequences.state_table()
        table = np.column_stack([np.cumsum(lengths) - lengths, lengths, states])
        # Longest first, so that the threads finish together.
        self._table = np.ascontiguousarray(table[np.argsort(-lengths, kind="stable")])
        self._stateless = self._table.copy()
        self._stateless[:, -len(StateColumn) :] = NO_STATE
        self._rows = int(lengths.sum())
        self._states_needed = int(states[:, : StateColumn.SNAPSHOT_AFTER].max(initial=-1)) + 1

    def locate(
        self, rows: int, states: torch.Tensor | None, *shape: int
    ) -> tuple[int, int, int, int]:
        """A kernel's arguments: the states' address and stride, the spans' address and count."""
        if rows != self._rows:
            raise ValueError(f"{rows} tokens were given, and {self._rows} planned")
        if states is None:
            return 0, 0, self._stateless.ctypes.data, len(self._table)
        fits = states.shape[1:] == shape and len(states) >= self._states_needed
        if not fits or states.dtype != torch.float32 or not states[:1].is_contiguous():
            raise ValueError(
                f"{states.dtype} {states.shape} does not hold {self._states_needed} contiguous "
                f"float32 states of {shape}"
            )
        return states.data_ptr(), states.stride(0), self._table.ctypes.data, len(self._table)


@compiled
def span_at(spans: int, index: int) -> Span:
    own = integers(spans + 8 * _FIELDS * index)
    return Span(own[0], own[1], own[2], own[3], own[4], own[5])
