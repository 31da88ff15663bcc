"""Triton's `Reductions`: each has one block size, whatever the shapes, and so one order of sums."""

import torch
import triton
import triton.language as tl

from raylora.kernels.triton.launch import Launch, ceil_div

_BLOCK_M, _BLOCK_N, _BLOCK_K = 64, 128, 64
# This many blocks of rows pass over the weight together, and stay in L2.
_GROUP = tl.constexpr(8)
_ROW_BLOCK = 2048
# Alignment would decide which thread sums which entries, so no compilation may know it.
_unaligned = triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["x", "out"])


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """out = x @ weight.T + bias, all contiguous. `bias` may be None. Grid: (blocks, batch)."""
    per_group = _GROUP * tl.cdiv(width, BLOCK_N)
    top, within = tl.program_id(0) // per_group * _GROUP, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - top, _GROUP)
    row = ((top + within % height) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (within // height * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    index = tl.program_id(1).to(tl.int64)
    x_rows, weight_rows = (
        x + (index * rows + row) * depth,
        weight + (index * width + column) * depth,
    )
    total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for first in range(0, depth, BLOCK_K):
        at = first + tl.arange(0, BLOCK_K)
        inputs = tl.load(x_rows + at[None, :], (row < rows) & (at < depth)[None, :], 0.0)
        weights = tl.load(weight_rows + at[:, None], (at < depth)[:, None] & (column < width), 0.0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, column < width, 0.0)
    target = out + (index * rows + row) * width + column
    tl.store(target, total.to(out.dtype.element_ty), (row < rows) & (column < width))


@_unaligned
def row_sums(x: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    sums = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        sums += tl.load(x + row * width + at, at < width, 0.0)
    tl.store(out + row, tl.sum(sums, 0))


@_unaligned
def log_softmax(x: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Grid: (rows,)."""
    start = tl.program_id(0).to(tl.int64) * width
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(x + start + at, at < width, float("-inf")))
    peak = tl.max(peaks, 0)
    sums = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        sums += tl.exp(tl.load(x + start + at, at < width, float("-inf")) - peak)
    log_sum = tl.log(tl.sum(sums, 0))
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(out + start + at, tl.load(x + start + at, at < width) - peak - log_sum, at < width)


def launch_matmul(
    launch: Launch, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    (batch, rows, depth), width, half = x.shape, weight.shape[1], x.itemsize == 2
    out = x.new_empty(batch, rows, width)
    launch(
        matmul,
        (ceil_div(rows, _BLOCK_M) * ceil_div(width, _BLOCK_N), batch),
        *(x.contiguous(), weight.contiguous(), bias, out, rows, width, depth),
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_BLOCK_K if half else _BLOCK_K // 4,
        num_warps=4 if half else 8,
        num_stages=3,
    )
    return out


class TritonReductions:
    launch: Launch

    def matmul(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return launch_matmul(self.launch, x, weight, None)

    def row_sums(self, x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), 1)
        self.launch(row_sums, (len(x),), x, out, x.shape[1], BLOCK=_ROW_BLOCK, num_warps=8)
        return out

    def log_softmax(self, x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        self.launch(log_softmax, (len(x),), x, out, x.shape[1], BLOCK=_ROW_BLOCK, num_warps=8)
        return out
