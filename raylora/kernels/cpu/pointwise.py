"""Row-by-row kernels: one pass over memory each, where torch would make several."""

from typing import NamedTuple

import numpy as np

from raylora.kernels.cpu.simd import LANES, compiled, exp, larger, load, splat, store, total
from raylora.kernels.cpu.threads import arguments, kernel, next_rows


class RowsCall(NamedTuple):
    """From x to a contiguous y, which has `width` columns."""

    y: int
    x: int
    x_stride: int
    rows: int
    width: int
    # The norms only.
    weight: int = 0
    bias: int = 0
    eps: float = 0.0
    offset: float = 0.0
    # act_and_mul only: as `gate_row` takes them.
    linear: float = 0.0
    cubic: float = 0.0


class RopeCall(NamedTuple):
    x: int
    x_stride: int
    head_stride: int
    cos: int
    sin: int
    rows: int
    heads: int
    dim: int


@compiled
def rms_row(y: int, x: int, width: int, weight: int, eps: float, offset: float) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        v = load(x, i, width - i, 0.0)
        squares = squares + v * v
    factor = splat(1.0 / np.sqrt(total(squares) / width + eps))
    for i in range(0, width, LANES):
        v = load(x, i, width - i, 0.0) * factor
        store(y, i, width - i, v * (splat(offset) + load(weight, i, width - i, 0.0)))


@kernel
def rms_norm(launch: int) -> None:
    call = arguments(launch, RowsCall)
    first, stop = next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            y, x = call.y + 4 * row * call.width, call.x + 4 * row * call.x_stride
            rms_row(y, x, call.width, call.weight, call.eps, call.offset)
        first, stop = next_rows(launch, call.rows)


@kernel
def layer_norm(launch: int) -> None:
    call = arguments(launch, RowsCall)
    width = call.width
    first, stop = next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            x, sums, squares = call.x + 4 * row * call.x_stride, splat(0.0), splat(0.0)
            for i in range(0, width, LANES):
                sums = sums + load(x, i, width - i, 0.0)
            mean = total(sums) / np.float32(width)
            for i in range(0, width, LANES):
                v = load(x, i, width - i, mean) - splat(mean)
                squares = squares + v * v
            factor = splat(1.0 / np.sqrt(total(squares) / width + call.eps))
            for i in range(0, width, LANES):
                v = (load(x, i, width - i, 0.0) - splat(mean)) * factor
                v = v * load(call.weight, i, width - i, 0.0) + load(call.bias, i, width - i, 0.0)
                store(call.y, row * width + i, width - i, v)
        first, stop = next_rows(launch, call.rows)


@compiled
def gate_row(y: int, x: int, width: int, linear: float, cubic: float) -> None:
    """y = g * sigmoid(g * (linear + cubic * g^2)) * x[width:], where g is x[:width]."""
    for i in range(0, width, LANES):
        gate, up = load(x, i, width - i, 0.0), load(x, width + i, width - i, 0.0)
        divisor = splat(1.0) + exp(gate * (splat(-linear) + splat(-cubic) * gate * gate))
        store(y, i, width - i, gate * up / divisor)


@compiled
def gelu_row(x: int, width: int) -> None:
    """max(x, 0) - |x| * tail(|x|), with the normal tail of Abramowitz and Stegun's 26.2.17."""
    zero, one = splat(0.0), splat(1.0)
    for i in range(0, width, LANES):
        v = load(x, i, width - i, 0.0)
        size = larger(v, zero - v)
        t, series = one / (one + splat(0.2316419) * size), splat(1.330274429)
        for factor in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = series * t + splat(factor)
        # The constant is log(sqrt(2 pi)).
        density = exp(splat(-0.5) * v * v - splat(0.9189385332046727))
        store(x, i, width - i, larger(v, zero) - size * t * series * density)


@compiled
def add_row(y: int, x: int, width: int) -> None:
    for i in range(0, width, LANES):
        store(y, i, width - i, load(y, i, width - i, 0.0) + load(x, i, width - i, 0.0))


@kernel
def act_and_mul(launch: int) -> None:
    call = arguments(launch, RowsCall)
    first, stop = next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            y, x = call.y + 4 * row * call.width, call.x + 4 * row * call.x_stride
            gate_row(y, x, call.width, call.linear, call.cubic)
        first, stop = next_rows(launch, call.rows)


@kernel
def gelu(launch: int) -> None:
    """It works in place, and leaves y unused."""
    call = arguments(launch, RowsCall)
    first, stop = next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            gelu_row(call.x + 4 * row * call.x_stride, call.width)
        first, stop = next_rows(launch, call.rows)


@compiled
def rope_row(x: int, head_stride: int, heads: int, dim: int, cos: int, sin: int) -> None:
    half = dim // 2
    for i in range(0, half, LANES):
        count = half - i
        cos_low, cos_high = load(cos, i, count, 0.0), load(cos, i + half, count, 0.0)
        sin_low, sin_high = load(sin, i, count, 0.0), load(sin, i + half, count, 0.0)
        for head in range(heads):
            at = head * head_stride + i
            low, high = load(x, at, count, 0.0), load(x, at + half, count, 0.0)
            store(x, at, count, low * cos_low - high * sin_low)
            store(x, at + half, count, high * cos_high + low * sin_high)


@kernel
def rope(launch: int) -> None:
    call = arguments(launch, RopeCall)
    first, stop = next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            x, at = call.x + 4 * row * call.x_stride, 4 * row * call.dim
            rope_row(x, call.head_stride, call.heads, call.dim, call.cos + at, call.sin + at)
        first, stop = next_rows(launch, call.rows)
