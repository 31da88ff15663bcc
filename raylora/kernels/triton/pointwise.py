"""RMS norm, the gated activation and RoPE, each in one pass over memory."""

import math

import torch
import triton
import triton.language as tl

from raylora.kernels.operands import Activation
from raylora.kernels.triton.launch import Launch, ceil_div, power_of_two_from, stride

# About how many entries one program takes: narrow rows go several to a program.
_ENTRIES = 2048
_MAX_ROWS = 32

_TWICE_GELU_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    mask = (row < rows) & (column < width)
    value = tl.load(x + row * x_stride + column, mask, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < width, 0.0).to(tl.float32) + offset
    value *= tl.rsqrt(tl.sum(value * value, 1) / width + eps)[:, None]
    tl.store(out + row * width + column, (value * gain).to(out.dtype.element_ty), mask)


@triton.jit
def activated(value: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    # Both are value * sigmoid(inner), since 1 + tanh(u) = 2 * sigmoid(2u).
    inner = value
    if GELU:
        inner = (value + 0.044715 * value * value * value) * _TWICE_GELU_SCALE
    return value / (1 + tl.exp(-inner))


@triton.jit(do_not_specialize=["rows"])
def act_and_mul(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    mask = (row < rows) & (column < width)
    value = tl.load(x + row * x_stride + column, mask, 0.0).to(tl.float32)
    up = tl.load(x + row * x_stride + width + column, mask, 0.0).to(tl.float32)
    value = activated(value, GELU) * up
    tl.store(out + row * width + column, value.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows", "heads"])
def rope(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    HALF: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    token = (row // heads).to(tl.int64)
    head = (row % heads).to(tl.int64)
    column = tl.arange(0, BLOCK_N)[None, :]
    mask = (row < rows)[:, None] & (column < HALF)
    own = x + (token * x_token + head * x_head)[:, None] + column
    angle = token[:, None] * (2 * HALF) + column
    low = tl.load(own, mask).to(tl.float32)
    high = tl.load(own + HALF, mask).to(tl.float32)
    new_low = low * tl.load(cos + angle, mask) - high * tl.load(sin + angle, mask)
    new_high = high * tl.load(cos + angle + HALF, mask) + low * tl.load(sin + angle + HALF, mask)
    # A small block is held by several threads at once. All must read it before one overwrites it.
    tl.debug_barrier()
    tl.store(own, new_low.to(x.dtype.element_ty), mask)
    tl.store(own + HALF, new_high.to(x.dtype.element_ty), mask)


class PointwiseKernels:
    launch: Launch

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float
    ) -> torch.Tensor:
        rows, width = x.shape
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        block_n = power_of_two_from(width)
        block_m = _rows_per_program(block_n)
        self.launch(
            rms_norm,
            (ceil_div(rows, block_m),),
            *(x, weight, out, rows, stride(x, 0), width, float(eps), float(offset)),
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            num_warps=min(max(block_n // 512, 4), 16),
        )
        return out

    def act_and_mul(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        rows, width = len(x), x.shape[1] // 2
        out = torch.empty((rows, width), dtype=x.dtype, device=x.device)
        block_n = min(power_of_two_from(width), _ENTRIES // 2)
        block_m = _rows_per_program(block_n)
        self.launch(
            act_and_mul,
            (ceil_div(rows, block_m), ceil_div(width, block_n)),
            *(x, out, rows, stride(x, 0), width),
            GELU=activation == "gelu_tanh",
            BLOCK_M=block_m,
            BLOCK_N=block_n,
        )
        return out

    def rope(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        tokens, heads, dim = x.shape
        block_n = power_of_two_from(dim // 2)
        block_m = _rows_per_program(2 * block_n)
        self.launch(
            rope,
            (ceil_div(tokens * heads, block_m),),
            *(x, cos, sin, tokens * heads, heads, stride(x, 0), stride(x, 1)),
            HALF=dim // 2,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
        )


def _rows_per_program(block_n: int) -> int:
    return min(max(_ENTRIES // block_n, 1), _MAX_ROWS)
