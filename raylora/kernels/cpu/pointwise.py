"""Row-by-row kernels: one pass over memory each, where torch would make several."""

import numpy as np

from raylora.kernels.cpu.simd import (
    LANES,
    compiled,
    exp,
    floats,
    integers,
    larger,
    load,
    splat,
    store,
    take_next,
    total,
)
from raylora.kernels.cpu.threads import FIRST, TASKS, THREADS, kernel


@compiled
def _next_rows(arguments: int, rows: int) -> tuple[int, int]:
    """This thread's next share of the rows; (rows, rows) when none is left."""
    threads = integers(arguments)[THREADS]
    each = (rows + threads - 1) // threads
    first = min(rows, each * take_next(arguments + TASKS))
    return first, min(rows, first + each)


@kernel
def rms_norm(arguments: int) -> None:
    a, numbers = integers(arguments + 8 * FIRST), floats(arguments + 8 * (FIRST + 6))
    y, x, x_stride, weight, rows, width = a[0], a[1], a[2], a[3], a[4], a[5]
    eps, offset = numbers[0], splat(numbers[2])
    first, stop = _next_rows(arguments, rows)
    while first < stop:
        for row in range(first, stop):
            squares = splat(0.0)
            for i in range(0, width, LANES):
                v = load(x, row * x_stride + i, width - i, 0.0)
                squares = squares + v * v
            factor = splat(1.0 / np.sqrt(total(squares) / width + eps))
            for i in range(0, width, LANES):
                v = load(x, row * x_stride + i, width - i, 0.0) * factor
                store(y, row * width + i, width - i, v * (offset + load(weight, i, width - i, 0.0)))
        first, stop = _next_rows(arguments, rows)


@kernel
def act_and_mul(arguments: int) -> None:
    """Both activations are g * sigmoid(g * (linear + cubic * g^2))."""
    a, numbers = integers(arguments + 8 * FIRST), floats(arguments + 8 * (FIRST + 5))
    y, x, x_stride, rows, width = a[0], a[1], a[2], a[3], a[4]
    linear, cubic = splat(-numbers[0]), splat(-numbers[2])
    first, stop = _next_rows(arguments, rows)
    while first < stop:
        for row in range(first, stop):
            for i in range(0, width, LANES):
                gate = load(x, row * x_stride + i, width - i, 0.0)
                up = load(x, row * x_stride + width + i, width - i, 0.0)
                divisor = splat(1.0) + exp(gate * (linear + cubic * gate * gate))
                store(y, row * width + i, width - i, gate * up / divisor)
        first, stop = _next_rows(arguments, rows)


@kernel
def gelu(arguments: int) -> None:
    """max(x, 0) - |x| * tail(|x|), with the normal tail of Abramowitz and Stegun's 26.2.17."""
    a = integers(arguments + 8 * FIRST)
    x, x_stride, rows, width = a[0], a[1], a[2], a[3]
    zero, one = splat(0.0), splat(1.0)
    first, stop = _next_rows(arguments, rows)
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
        first, stop = _next_rows(arguments, rows)


@kernel
def rope(arguments: int) -> None:
    a = integers(arguments + 8 * FIRST)
    x, x_stride, x_head, cos, sin, rows, heads, dim = a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]
    half = dim // 2
    first, stop = _next_rows(arguments, rows)
    while first < stop:
        for row in range(first, stop):
            for i in range(0, half, LANES):
                count, at = half - i, row * dim + i
                cos_low, cos_high = load(cos, at, count, 0.0), load(cos, at + half, count, 0.0)
                sin_low, sin_high = load(sin, at, count, 0.0), load(sin, at + half, count, 0.0)
                for head in range(heads):
                    at = row * x_stride + head * x_head + i
                    low, high = load(x, at, count, 0.0), load(x, at + half, count, 0.0)
                    store(x, at, count, low * cos_low - high * sin_low)
                    store(x, at + half, count, high * cos_high + low * sin_high)
        first, stop = _next_rows(arguments, rows)
