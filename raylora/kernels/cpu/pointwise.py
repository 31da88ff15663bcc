"""Row-by-row kernels: one pass over memory each, where torch would make several."""

from typing import NamedTuple

import numpy as np

from raylora.kernels.cpu.simd import LANES, compiled, exp, larger, load, splat, store, total
from raylora.kernels.cpu.threads import arguments, kernel, next_task, num_threads


class RowsCall(NamedTuple):
    """From x to a contiguous y, which has `width` columns."""

    y: int
    x: int
    x_stride: int
    rows: int
    width: int
    # rms_norm only.
    weight: int = 0
    eps: float = 0.0
    offset: float = 0.0
    # act_and_mul only: both activations are g * sigmoid(g * (linear + cubic * g^2)).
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
def _next_rows(launch: int, rows: int) -> tuple[int, int]:
    """This thread's next share of the rows; (rows, rows) when none is left."""
    each = (rows + num_threads(launch) - 1) // num_threads(launch)
    first = min(rows, each * next_task(launch))
    return first, min(rows, first + each)


@kernel
def rms_norm(launch: int) -> None:
    call = arguments(launch, RowsCall)
    x, width, offset = call.x, call.width, splat(call.offset)
    first, stop = _next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            squares = splat(0.0)
            for i in range(0, width, LANES):
                v = load(x, row * call.x_stride + i, width - i, 0.0)
                squares = squares + v * v
            factor = splat(1.0 / np.sqrt(total(squares) / width + call.eps))
            for i in range(0, width, LANES):
                v = load(x, row * call.x_stride + i, width - i, 0.0) * factor
                gain = offset + load(call.weight, i, width - i, 0.0)
                store(call.y, row * width + i, width - i, v * gain)
        first, stop = _next_rows(launch, call.rows)


@kernel
def act_and_mul(launch: int) -> None:
    call = arguments(launch, RowsCall)
    width, linear, cubic = call.width, splat(-call.linear), splat(-call.cubic)
    first, stop = _next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            for i in range(0, width, LANES):
                gate = load(call.x, row * call.x_stride + i, width - i, 0.0)
                up = load(call.x, row * call.x_stride + width + i, width - i, 0.0)
                divisor = splat(1.0) + exp(gate * (linear + cubic * gate * gate))
                store(call.y, row * width + i, width - i, gate * up / divisor)
        first, stop = _next_rows(launch, call.rows)


@kernel
def gelu(launch: int) -> None:
    """max(x, 0) - |x| * tail(|x|), with the normal tail of Abramowitz and Stegun's 26.2.17.

    It works in place, and leaves y unused.
    """
    call = arguments(launch, RowsCall)
    x, x_stride, width = call.x, call.x_stride, call.width
    zero, one = splat(0.0), splat(1.0)
    first, stop = _next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            for i in range(0, width, LANES):
                v = load(x, row * x_stride + i, width - i, 0.0)
                size = larger(v, zero - v)
                t, series = one / (one + splat(0.2316419) * size), zero
                for factor in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
                    series = (series + splat(factor)) * t
                density = splat(1 / np.sqrt(2 * np.pi)) * exp(splat(-0.5) * v * v)
                store(x, row * x_stride + i, width - i, larger(v, zero) - size * density * series)
        first, stop = _next_rows(launch, call.rows)


@kernel
def rope(launch: int) -> None:
    call = arguments(launch, RopeCall)
    x, cos, sin, half = call.x, call.cos, call.sin, call.dim // 2
    first, stop = _next_rows(launch, call.rows)
    while first < stop:
        for row in range(first, stop):
            for i in range(0, half, LANES):
                count, at = half - i, row * call.dim + i
                cos_low, cos_high = load(cos, at, count, 0.0), load(cos, at + half, count, 0.0)
                sin_low, sin_high = load(sin, at, count, 0.0), load(sin, at + half, count, 0.0)
                for head in range(call.heads):
                    at = row * call.x_stride + head * call.head_stride + i
                    low, high = load(x, at, count, 0.0), load(x, at + half, count, 0.0)
                    store(x, at, count, low * cos_low - high * sin_low)
                    store(x, at + half, count, high * cos_high + low * sin_high)
        first, stop = _next_rows(launch, call.rows)
