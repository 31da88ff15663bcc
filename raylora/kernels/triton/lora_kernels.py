"""Shrink and expand: the two halves of every adapter's update to one site, a launch each.

A tile is (first row, end row, slot): consecutive rows with one adapter, or with none. `count` holds
how many there are. Each program strides over them, so the grid says nothing about the batch and a
CUDA graph can keep it. Ranks come from the bank's table, RANK_STEP at a time.

`experts`, `tokens` and `by_token` are an `ExpertRows`. A tile's rows then share an expert too.

`low` carries x @ A.T between the two, in float32, as [rank steps, splits, parts, rows, RANK_STEP].
Each split covers a share of the input's width; expand adds them up, so nothing is atomic.
"""

import math

import triton
import triton.language as tl

from raylora.kernels.operands import Column

RANK_STEP = 16
MAX_PARTS = 3
# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
VARYING = ["rows", "splits", "parts", "first_slice", "slices"]

_STEP = tl.constexpr(RANK_STEP)
_COLUMNS = tl.constexpr(len(Column))
_RANK, _A, _B, _GAIN, _SHIFT = (tl.constexpr(int(column)) for column in Column)
_ROOT_HALF = tl.constexpr(math.sqrt(0.5))


@triton.jit
def read_tile(tiles: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Its rows and which of them are real, as columns, and its slot."""
    row = tl.load(tiles + tile * 3) + tl.arange(0, BLOCK_M)[:, None]
    in_tile = row < tl.load(tiles + tile * 3 + 1)
    return row.to(tl.int64), in_tile, tl.load(tiles + tile * 3 + 2).to(tl.int64)


@triton.jit(do_not_specialize=[*VARYING, "by_token"])
def lora_shrink(
    x: tl.tensor,
    low: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    first_slice: tl.tensor,
    slices: tl.tensor,
    experts: tl.tensor,
    tokens: tl.tensor,
    by_token: tl.tensor,
    x_stride: tl.tensor,
    depth: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """low = x @ A.T, for x [rows, depth]. Grid: (parts * rank lanes, splits, tile lanes)."""
    part = tl.program_id(0) % parts
    first_step = tl.program_id(0) // parts
    rank_lanes = tl.num_programs(0) // parts
    split = tl.program_id(1)
    blocks = tl.cdiv(depth, BLOCK_K)
    first_block = split * blocks // splits
    end_block = (split + 1) * blocks // splits
    r = tl.arange(0, _STEP)[None, :]
    k = tl.arange(0, BLOCK_K)

    for tile in range(tl.program_id(2), tl.load(count), tl.num_programs(2)):
        row, in_tile, slot = read_tile(tiles, tile, BLOCK_M)
        entry = table + (slot * slices + first_slice + part) * _COLUMNS
        rank = tl.load(entry + _RANK, slot >= 0, 0).to(tl.int32)
        a = weights + tl.multiple_of(tl.load(entry + _A, slot >= 0, 0), 16)
        source = row
        if experts is not None:
            a += tl.load(experts + tl.load(tiles + tile * 3)).to(tl.int64) * rank * depth
            if by_token:
                source = tl.load(tokens + row, in_tile, 0).to(tl.int64)
        x_rows = x + source * x_stride

        for step in range(first_step, tl.cdiv(rank, _STEP), rank_lanes):
            ranks = step * _STEP + r
            a_rows = a + ranks.to(tl.int64) * depth
            total = tl.full((BLOCK_M, _STEP), 0, tl.float32)
            for block in range(first_block, end_block):
                at = block * BLOCK_K + k
                inside = at < depth
                inputs = tl.load(x_rows + at[None, :], in_tile & inside[None, :], 0.0)
                down = tl.load(a_rows + at[:, None], inside[:, None] & (ranks < rank), 0.0)
                total = tl.dot(inputs, down, total, input_precision="ieee")
            plane = ((step * splits + split) * parts + part).to(tl.int64) * rows
            tl.store(low + (plane + row) * _STEP + r, total, in_tile)


@triton.jit
def expanded(
    base: tl.tensor,
    update: tl.tuple,
    tile: tl.tuple,
    part: tl.tensor,
    width: tl.tensor,
    column: tl.tensor,
    in_part: tl.tensor,
    expert: tl.tensor,
    MAX_SPLITS: tl.constexpr,
) -> tl.tensor:
    """float32 v + v * gain + shift, where v = base + low @ B, at some columns of one part."""
    low, weights, table, rows, splits, parts, first_slice, slices = update
    row, in_tile, slot = tile
    entry = table + (slot * slices + first_slice + part) * _COLUMNS
    rank = tl.load(entry + _RANK, slot >= 0, 0).to(tl.int32)
    b = weights + tl.multiple_of(tl.load(entry + _B, slot >= 0, 0), 16)
    if expert is not None:
        b += expert.to(tl.int64) * rank * width
    gain = tl.load(entry + _GAIN, slot >= 0, -1)
    shift = tl.load(entry + _SHIFT, slot >= 0, -1)
    r = tl.arange(0, _STEP)
    split = tl.arange(0, MAX_SPLITS)[:, None, None]
    later, written = split * parts * rows * _STEP, (split < splits) & in_tile[None, :, :]
    value = tl.full(base.shape, 0, tl.float32)
    for step in range(tl.cdiv(rank, _STEP)):
        ranks = r[:, None] + step * _STEP
        up = tl.load(b + ranks.to(tl.int64) * width + column, (ranks < rank) & in_part, 0.0)
        first = low + ((step * splits * parts + part).to(tl.int64) * rows + row) * _STEP
        # One load, so that all the splits are in flight together.
        pieces = tl.load(first[None, :, :] + later + r[None, None, :], written, 0.0)
        value = tl.dot(tl.sum(pieces, 0).to(up.dtype), up, value, input_precision="ieee")
    value += base.to(tl.float32)
    # The rounding changes nothing, but lets the compiler see that these are aligned.
    if gain >= 0:
        value += value * tl.load(weights + gain // 16 * 16 + column, in_part, 0.0).to(tl.float32)
    if shift >= 0:
        value += tl.load(weights + shift // 16 * 16 + column, in_part, 0.0).to(tl.float32)
    return value


@triton.jit(do_not_specialize=VARYING)
def lora_expand(
    out: tl.tensor,
    low: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    first_slice: tl.tensor,
    slices: tl.tensor,
    experts: tl.tensor,
    residual: tl.tensor,
    out_stride: tl.tensor,
    width_0: tl.tensor,
    width_1: tl.tensor,
    width_2: tl.tensor,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """`out` in place, then GELU or a `residual` laid out alike. Grid: (column blocks, lanes)."""
    update = (low, weights, table, rows, splits, parts, first_slice, slices)
    block = tl.program_id(0)
    blocks_0 = tl.cdiv(width_0, BLOCK_N)
    blocks_1 = tl.cdiv(width_1, BLOCK_N)
    past_0 = block >= blocks_0
    past_1 = block >= blocks_0 + blocks_1
    part = past_0.to(tl.int32) + past_1.to(tl.int32)
    width = tl.where(past_1, width_2, tl.where(past_0, width_1, width_0))
    before = tl.where(past_1, width_0 + width_1, tl.where(past_0, width_0, 0))
    first_block = tl.where(past_1, blocks_0 + blocks_1, tl.where(past_0, blocks_0, 0))
    column = ((block - first_block) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    in_part = column < width

    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        tile = read_tile(tiles, index, BLOCK_M)
        row, in_tile, slot = tile
        mask = in_tile & in_part
        if residual is None and not GELU:
            mask = mask & (slot >= 0)
        expert = None
        if experts is not None:
            expert = tl.load(experts + tl.load(tiles + index * 3))
        at = row * out_stride + (before + column)
        base = tl.load(out + at, mask, 0.0)
        if residual is not None:
            earlier = tl.load(residual + at, mask, 0.0)
        value = expanded(base, update, tile, part, width, column, in_part, expert, MAX_SPLITS)
        if residual is not None:
            value += earlier.to(tl.float32)
        if GELU:
            value *= 0.5 + 0.5 * tl.erf(value * _ROOT_HALF)
        tl.store(out + at, value.to(base.dtype), mask)
