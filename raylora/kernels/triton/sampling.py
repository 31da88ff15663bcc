"""Draws every row's token in one launch, with no sort and no copy of the logits.

top-k and top-p are floors on a token's weight. Weights lie in [0, 1], where floats are ordered as
their bits are, so a floor is found a few bits at a time, each in one pass over the row.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from raylora.kernels import noise
from raylora.kernels.triton.launch import Launch
from raylora.kernels.triton.upload import upload

_BLOCK = tl.constexpr(noise.BLOCK)
_PER_POSITION = tl.constexpr(noise.PER_POSITION)
_GOLDEN = tl.constexpr(noise.GOLDEN)
(_SHIFT_0, _MIXER_0), (_SHIFT_1, _MIXER_1) = (map(tl.constexpr, each) for each in noise.MIXERS)
# 1.0 has no higher bit set.
_WEIGHT_BITS = tl.constexpr(30)
_BITS_PER_PASS = tl.constexpr(2)
_CHUNK = 8192


@triton.jit
def _weights(row: tl.tuple, at: tl.tensor) -> tl.tensor:
    logits, width, peak, scale = row
    return tl.exp2((tl.load(logits + at, at < width, float("-inf")) - peak) * scale)


@triton.jit
def _floor(
    row: tl.tuple, wanted: tl.tensor, BY_MASS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """The highest floor that leaves `wanted` tokens, or that much weight."""
    found = tl.full((), 0, tl.int32)
    for done in range(_BITS_PER_PASS, _WEIGHT_BITS + 1, _BITS_PER_PASS):
        step = tl.full((), 1, tl.int32) << (_WEIGHT_BITS - done)
        first = tl.full((CHUNK,), 0, tl.float32)
        second = tl.full((CHUNK,), 0, tl.float32)
        third = tl.full((CHUNK,), 0, tl.float32)
        for start in range(0, row[1], CHUNK):
            weights = _weights(row, start + tl.arange(0, CHUNK))
            bits = weights.to(tl.int32, bitcast=True)
            share = weights if BY_MASS else 1.0
            first += tl.where(bits >= found + step, share, 0.0)
            second += tl.where(bits >= found + 2 * step, share, 0.0)
            third += tl.where(bits >= found + 3 * step, share, 0.0)
        passed = (tl.sum(first, 0) >= wanted).to(tl.int32)
        passed += (tl.sum(second, 0) >= wanted).to(tl.int32)
        found += step * (passed + (tl.sum(third, 0) >= wanted).to(tl.int32))
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _high_bits(bits: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return (bits.to(tl.uint64) >> SHIFT).to(tl.int64)


@triton.jit
def _noise(stream: tl.tensor, position: tl.tensor, index: tl.tensor) -> tl.tensor:
    bits = (position * _PER_POSITION + index) * _GOLDEN + stream
    bits = (bits ^ _high_bits(bits, _SHIFT_0)) * _MIXER_0
    bits = (bits ^ _high_bits(bits, _SHIFT_1)) * _MIXER_1
    return -tl.log((_high_bits(bits, 12).to(tl.float64) + 0.5) * 2.0**-52)


@triton.jit
def random_sample(
    logits: tl.tensor,
    peaks: tl.tensor,
    token_ids: tl.tensor,
    integers: tl.tensor,
    reals: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    MASK: tl.constexpr,
) -> None:
    """Grid: (rows that are drawn,)."""
    own, own_reals = integers + tl.program_id(0) * 4, reals + tl.program_id(0) * 3
    index, stream = tl.load(own), tl.load(own + 1)
    position, top_k = tl.load(own + 2), tl.load(own + 3)
    floor, top_p = tl.load(own_reals + 1), tl.load(own_reals + 2)
    row = (logits + index * row_stride, width, tl.load(peaks + index), tl.load(own_reals))
    if top_k > 0:
        floor = tl.maximum(floor, _floor(row, top_k.to(tl.float32), False, CHUNK))
    if top_p < 1:
        kept = tl.full((CHUNK,), 0, tl.float32)
        for start in range(0, width, CHUNK):
            chunk = _weights(row, start + tl.arange(0, CHUNK))
            kept += tl.where(chunk >= floor, chunk, 0.0)
        floor = tl.maximum(floor, _floor(row, tl.sum(kept, 0) * top_p, True, CHUNK))

    lane, token = tl.arange(0, CHUNK // _BLOCK), tl.arange(0, _BLOCK)
    best = tl.full(lane.shape, 0, tl.float64)
    best_block = tl.full(lane.shape, 0, tl.int32)
    for start in range(0, width, CHUNK):
        block = start // _BLOCK + lane
        at = block[:, None] * _BLOCK + token[None, :]
        blocks = _weights(row, at)
        if MASK:  # Only below the floor, so a later read of them gives the same draw.
            tl.store(row[0] + at, float("-inf"), (at < width) & (blocks < floor))
        sums = tl.sum(tl.where(blocks >= floor, blocks, 0.0), 1)
        score = sums.to(tl.float64) / _noise(stream, position, block + _BLOCK)
        best_block = tl.where(score > best, block, best_block)
        best = tl.where(score > best, score, best)
    first = tl.max(tl.where(best == tl.max(best, 0), best_block, 0), 0) * _BLOCK
    weights = _weights(row, first + token)
    scores = tl.where(weights >= floor, weights, 0.0) / _noise(stream, position, token)
    tl.store(token_ids + index, first + tl.argmax(scores, 0))


def launch_sample(
    launch: Launch,
    logits: torch.Tensor,
    peaks: torch.Tensor,
    token_ids: torch.Tensor,
    integers: np.ndarray,
    reals: np.ndarray,
    mask: bool,
) -> None:
    launch(
        random_sample,
        (len(integers),),
        *(logits, peaks, token_ids, *upload([integers, reals], logits.device)),
        *(logits.stride(0), logits.shape[1]),
        CHUNK=_CHUNK,
        MASK=mask,
        num_warps=16,
    )
