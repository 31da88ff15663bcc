"""Softmax over rows of attention scores, in scratch space that has a vector to spare after each."""

import numpy as np

from raylora.kernels.cpu.simd import (
    LANES,
    compiled,
    exp,
    floats,
    larger,
    largest,
    load,
    load_whole,
    splat,
    store,
    store_whole,
    total,
)


@compiled
def mask_scores(row: int, first: int, stop: int, length: int, softcap: float) -> None:
    """Caps row[first:stop], and makes the rest -inf, up to the end of `length`'s vector."""
    for i in range(first, stop if softcap else first, LANES):
        # softcap * tanh(score / softcap)
        grown = exp(load(row, i, stop - i, 0.0) * splat(2.0 / softcap))
        store(row, i, stop - i, splat(softcap) * (grown - splat(1.0)) / (grown + splat(1.0)))
    for i in range(0, first, LANES):
        store(row, i, first - i, splat(-np.inf))
    for i in range(stop, (length + LANES - 1) // LANES * LANES, LANES):
        store_whole(row, i, splat(-np.inf))


@compiled
def softmax_numerators(
    scores: int, stride: int, rows: int, length: int, sinks: int, group: int
) -> None:
    """In place. The last float of a row's stride becomes the factor that its weights still need.

    `sinks` is the address of one more score for each row of a group, or 0. Each pass goes over all
    rows, so that the processor need not wait for one row's reduction.
    """
    for row in range(rows):
        peak = splat(floats(sinks)[row % group] if sinks else -np.inf)
        for i in range(row * stride, row * stride + length, LANES):
            peak = larger(load_whole(scores, i), peak)
        floats(scores)[(row + 1) * stride - 1] = largest(peak)
    for row in range(rows):
        peak = splat(floats(scores)[(row + 1) * stride - 1])
        sums = exp(load(sinks, row % group, 1, -np.inf) - peak) if sinks else splat(0.0)
        for i in range(row * stride, row * stride + length, LANES):
            weights = exp(load_whole(scores, i) - peak)
            store_whole(scores, i, weights)
            sums = sums + weights
        floats(scores)[(row + 1) * stride - 1] = np.float32(1.0) / total(sums)
