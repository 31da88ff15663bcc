"""The CPU's `Reductions`. Its other kernels are batch-invariant as they are."""

from typing import NamedTuple

import numpy as np
import torch

from raylora.kernels.cpu.pointwise import RowsCall
from raylora.kernels.cpu.simd import (
    LANES,
    exp,
    floats,
    larger,
    largest,
    load,
    splat,
    store,
    total,
)
from raylora.kernels.cpu.threads import arguments, kernel, next_rows, next_task
from raylora.kernels.cpu.tiles import DOT_COLUMNS, DOT_ROWS, dot_tile
from raylora.kernels.cpu.workspace import Workspace, threads_for

# A task's part of the output. Its rows of x and of the weight should stay in L2.
_TASK_ROWS, _TASK_COLUMNS = 64, 16 * DOT_COLUMNS


class DenseCall(NamedTuple):
    """All three are contiguous, and y's rows are `y_stride` long."""

    y: int
    x: int
    weight: int
    y_stride: int
    batch: int
    rows: int
    width: int
    depth: int


@kernel
def dense_matmul(launch: int) -> None:
    call = arguments(launch, DenseCall)
    down = (call.rows + _TASK_ROWS - 1) // _TASK_ROWS
    across, depth = (call.width + _TASK_COLUMNS - 1) // _TASK_COLUMNS, call.depth
    task = next_task(launch)
    while task < call.batch * across * down:
        index, left = task // (across * down), task // down % across * _TASK_COLUMNS
        top = task % down * _TASK_ROWS
        for column in range(left, min(call.width, left + _TASK_COLUMNS), DOT_COLUMNS):
            weight = call.weight + 4 * (index * call.width + column) * depth
            for row in range(top, min(call.rows, top + _TASK_ROWS), DOT_ROWS):
                at, height = index * call.rows + row, min(DOT_ROWS, call.rows - row)
                y, x = call.y + 4 * (at * call.y_stride + column), call.x + 4 * at * depth
                lead = DOT_COLUMNS * depth if row == top else 0
                dot_tile(
                    y, call.y_stride, x, depth, weight, height, call.width - column, depth, lead
                )
        task = next_task(launch)


@kernel
def row_sums(launch: int) -> None:
    call = arguments(launch, RowsCall)
    first, stop = next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            sums = splat(0.0)
            for i in range(0, call.width, LANES):
                sums = sums + load(call.x, row * call.x_stride + i, call.width - i, 0.0)
            floats(call.y)[row] = total(sums)
        first, stop = next_rows(launch, call.rows)


@kernel
def log_softmax(launch: int) -> None:
    call = arguments(launch, RowsCall)
    width = call.width
    first, stop = next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            x, peak = call.x + 4 * row * call.x_stride, splat(-np.inf)
            for i in range(0, width, LANES):
                peak = larger(load(x, i, width - i, -np.inf), peak)
            peak, sums = splat(largest(peak)), splat(0.0)
            for i in range(0, width, LANES):
                sums = sums + exp(load(x, i, width - i, -np.inf) - peak)
            log_sum = splat(np.log(total(sums)))
            for i in range(0, width, LANES):
                store(
                    call.y, row * width + i, width - i, load(x, i, width - i, 0.0) - peak - log_sum
                )
        first, stop = next_rows(launch, call.rows)


class CPUReductions:
    def __init__(self, work: Workspace | None = None) -> None:
        self._work = work or Workspace(openmp=True)

    def matmul(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        dtype, x, weight = x.dtype, x.float().contiguous(), weight.float().contiguous()
        (batch, rows, depth), width = x.shape, weight.shape[1]
        if weight.shape != (batch, width, depth):
            raise ValueError(f"matmul cannot multiply {x.shape} by {weight.shape}")
        # A tile stores all its columns.
        y = self._work.output(batch, rows, width + -width % DOT_COLUMNS)
        addresses = (each.data_ptr() for each in (y, x, weight))
        call = DenseCall._make([*addresses, y.shape[2], batch, rows, width, depth])
        self._work.run(dense_matmul, threads_for(x.numel() + weight.numel()), call)
        return y[..., :width].contiguous().to(dtype)

    def row_sums(self, x: torch.Tensor) -> torch.Tensor:
        return self._by_rows(row_sums, self._work.output(len(x), 1), x)

    def log_softmax(self, x: torch.Tensor) -> torch.Tensor:
        return self._by_rows(log_softmax, self._work.output(*x.shape), x)

    def _by_rows(self, function: object, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        call = RowsCall(y.data_ptr(), x.data_ptr(), x.stride(0), *x.shape)
        self._work.run(function, threads_for(x.numel()), call)
        return y
