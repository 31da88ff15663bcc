"""The experts' matrix products over routed rows, and the sum of each token's rows."""

from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl

from raylora.kernels.operands import Site
from raylora.kernels.triton.launch import Launch, ceil_div, power_of_two_from, stride
from raylora.kernels.triton.lora import ExpertRows, launch_lora
from raylora.kernels.triton.routing import TALL_ROWS, Routing

_COMBINE_ENTRIES = 2048


@triton.jit(do_not_specialize=["by_token"])
def expert_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    experts: tl.tensor,
    tokens: tl.tensor,
    by_token: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """out = x @ weight[expert].T + bias[expert]. Grid: (tiles * column blocks,).

    With `by_token`, a row reads its token's row of x. `bias` may be None.
    """
    blocks = tl.cdiv(width, BLOCK_N)
    tile = tl.program_id(0) // blocks
    if tile >= tl.load(count):
        return
    first_row = tl.load(tiles + tile * 3)
    row = first_row.to(tl.int64) + tl.arange(0, BLOCK_M)
    in_tile = row < tl.load(tiles + tile * 3 + 1)
    source = tl.where(by_token != 0, tl.load(tokens + row, in_tile, 0), row)
    column = (tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    line = tl.load(experts + first_row).to(tl.int64) * width + column
    x_rows, weight_rows = x + source[:, None] * x_stride, weight + line * depth
    total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for first in range(0, depth, BLOCK_K):
        at = first + tl.arange(0, BLOCK_K)
        inputs = tl.load(x_rows + at[None, :], in_tile[:, None] & (at < depth)[None, :], 0.0)
        weights = tl.load(weight_rows + at[:, None], (at < depth)[:, None] & (column < width), 0.0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    mask = in_tile[:, None] & (column < width)
    if bias is not None:
        total += tl.load(bias + line, column < width, 0.0)
    tl.store(out + row[:, None] * width + column, total.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["tokens"])
def combine_experts(
    y: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    y_stride: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sums in the order of the token's own choices. Grid: (token blocks, column blocks)."""
    token = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    real = token < tokens
    mask = real & (column < width)
    total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        row = tl.load(rows + pair, real, 0).to(tl.int64)
        value = tl.load(y + row * y_stride + column, mask, 0.0).to(tl.float32)
        total += value * tl.load(weights + pair, real, 0.0)
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), mask)


class _Backend(Protocol):
    launch: Launch


class Experts(NamedTuple):
    weight: torch.Tensor  # contiguous [experts, out, in]
    kernels: _Backend

    def linear(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        index: int,
        routing: Routing,
        by_token: bool,
    ) -> torch.Tensor:
        launch, (_, width, depth) = self.kernels.launch, self.weight.shape
        rows = ExpertRows(routing.experts, routing.tokens, int(by_token))
        out = x.new_empty(len(routing.tokens), width)
        # Short tiles are bound by reading the weights, and narrow blocks share that more widely.
        block_n, block_k = (128, 64) if routing.tile_rows == TALL_ROWS else (64, 128)
        half = x.itemsize == 2
        launch(
            expert_matmul,
            (len(routing.tiles) * ceil_div(width, block_n),),
            *(x, self.weight, None if bias is None else bias.contiguous(), out),
            *(routing.count, routing.tiles, *rows, stride(x, 0), width, depth),
            BLOCK_M=routing.tile_rows,
            BLOCK_N=block_n,
            BLOCK_K=block_k if half else block_k // 4,
            num_warps=4 if half else 8,
            num_stages=3,
        )
        launch_lora(launch, x, out, Site(index, (out.shape[1],)), routing.lora, rows)
        return out


def launch_combine(
    launch: Launch, y: torch.Tensor, weights: torch.Tensor, routing: Routing
) -> torch.Tensor:
    (tokens, top_k), width = weights.shape, y.shape[1]
    out = y.new_empty(tokens, width)
    block_n = min(power_of_two_from(width), _COMBINE_ENTRIES // 2)
    block_m = _COMBINE_ENTRIES // block_n
    launch(
        combine_experts,
        (ceil_div(tokens, block_m), ceil_div(width, block_n)),
        *(y, weights.contiguous(), routing.rows, out, tokens, stride(y, 0), width),
        TOP_K=top_k,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    return out
