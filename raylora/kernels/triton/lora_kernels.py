"""Shrink and expand: the two halves of every adapter's update to one site, a launch each.

A tile is (first row, end row, slot): consecutive rows with one adapter. `count` holds how many
there are. Each program strides over them, so the grid says nothing about the batch and a CUDA graph
can keep it. Ranks come from the bank's table, RANK_STEP at a time.

`experts`, `tokens` and `by_token` are an `ExpertRows`. A tile's rows then share an expert too.

`low` carries x @ A.T between the two, in float32, as [rank steps, splits, parts, rows, RANK_STEP].
Each split covers a share of the input's width; expand adds them in order, so nothing is atomic.
"""

import triton
import triton.language as tl

from raylora.kernels.interface import Column

RANK_STEP = 16
MAX_PARTS = 3

_STEP = tl.constexpr(RANK_STEP)
_COLUMNS = tl.constexpr(len(Column))
_RANK, _A, _B, _GAIN, _SHIFT = (tl.constexpr(int(column)) for column in Column)

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_VARYING = ["rows", "splits", "parts", "first_slice", "slices"]


@triton.jit(do_not_specialize=[*_VARYING, "by_token"])
def lora_shrink(
    x: tl.tensor,
    low: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    first_slice: tl.tensor,
    slices: tl.tensor,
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
    m = tl.arange(0, BLOCK_M)
    r = tl.arange(0, _STEP)
    k = tl.arange(0, BLOCK_K)

    for tile in range(tl.program_id(2), tl.load(count), tl.num_programs(2)):
        first_row = tl.load(tiles + tile * 3)
        row = first_row.to(tl.int64) + m
        in_tile = m < tl.load(tiles + tile * 3 + 1) - first_row
        slot = tl.load(tiles + tile * 3 + 2).to(tl.int64)
        entry = table + (slot * slices + first_slice + part) * _COLUMNS
        rank = tl.load(entry + _RANK).to(tl.int32)
        a = weights + tl.multiple_of(tl.load(entry + _A), 16)
        source = row
        if experts is not None:
            a += tl.load(experts + first_row).to(tl.int64) * rank * depth
            if by_token:
                source = tl.load(tokens + row, in_tile, 0).to(tl.int64)
        x_rows = x + source[:, None] * x_stride

        for step in range(first_step, tl.cdiv(rank, _STEP), rank_lanes):
            ranks = step * _STEP + r
            a_rows = a + ranks.to(tl.int64)[None, :] * depth
            total = tl.full((BLOCK_M, _STEP), 0, tl.float32)
            for block in range(first_block, end_block):
                at = block * BLOCK_K + k
                inside = at < depth
                inputs = tl.load(x_rows + at[None, :], in_tile[:, None] & inside[None, :], 0.0)
                down = tl.load(a_rows + at[:, None], inside[:, None] & (ranks < rank)[None, :], 0.0)
                total = tl.dot(inputs, down, total, input_precision="ieee")
            plane = ((step * splits + split) * parts + part).to(tl.int64) * rows
            tl.store(low + (plane + row)[:, None] * _STEP + r[None, :], total, in_tile[:, None])


@triton.jit(do_not_specialize=_VARYING)
def lora_expand(
    out: tl.tensor,
    low: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    first_slice: tl.tensor,
    slices: tl.tensor,
    out_stride: tl.tensor,
    width_0: tl.tensor,
    width_1: tl.tensor,
    width_2: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """v = out + low @ B; out = v + v * gain + shift. Grid: (column blocks, tile lanes)."""
    block = tl.program_id(0)
    blocks_0 = tl.cdiv(width_0, BLOCK_N)
    blocks_1 = tl.cdiv(width_1, BLOCK_N)
    past_0 = block >= blocks_0
    past_1 = block >= blocks_0 + blocks_1
    part = past_0.to(tl.int32) + past_1.to(tl.int32)
    width = tl.where(past_1, width_2, tl.where(past_0, width_1, width_0))
    before = tl.where(past_1, width_0 + width_1, tl.where(past_0, width_0, 0))
    first_block = tl.where(past_1, blocks_0 + blocks_1, tl.where(past_0, blocks_0, 0))
    column = (block - first_block) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_part = (column < width)[None, :]
    m = tl.arange(0, BLOCK_M)
    r = tl.arange(0, _STEP)

    for tile in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        first_row = tl.load(tiles + tile * 3)
        row = first_row.to(tl.int64) + m
        in_tile = (m < tl.load(tiles + tile * 3 + 1) - first_row)[:, None]
        slot = tl.load(tiles + tile * 3 + 2).to(tl.int64)
        entry = table + (slot * slices + first_slice + part) * _COLUMNS
        rank = tl.load(entry + _RANK).to(tl.int32)
        b = weights + tl.multiple_of(tl.load(entry + _B), 16)
        if experts is not None:
            b += tl.load(experts + first_row).to(tl.int64) * rank * width
        gain = tl.load(entry + _GAIN)
        shift = tl.load(entry + _SHIFT)

        if (rank > 0) | (gain >= 0) | (shift >= 0):
            targets = out + row[:, None] * out_stride + (before + column)[None, :]
            base = tl.load(targets, in_tile & in_part, 0.0)
            row_splits = tl.where(in_tile, splits, 0)
            value = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
            for step in range(tl.cdiv(rank, _STEP)):
                ranks = step * _STEP + r
                b_rows = b + ranks.to(tl.int64)[:, None] * width
                up = tl.load(b_rows + column[None, :], (ranks < rank)[:, None] & in_part, 0.0)
                shrunk = tl.full((BLOCK_M, _STEP), 0, tl.float32)
                # Unrolled and masked, so that all the loads are in flight together.
                for split in tl.static_range(MAX_SPLITS):
                    plane = ((step * splits + split) * parts + part).to(tl.int64) * rows
                    pieces = low + (plane + row)[:, None] * _STEP + r[None, :]
                    shrunk += tl.load(pieces, row_splits > split, 0.0)
                value = tl.dot(shrunk.to(up.dtype), up, value, input_precision="ieee")
            value += base.to(tl.float32)
            # The rounding changes nothing, but lets the compiler see that these are aligned.
            if gain >= 0:
                gains = tl.load(weights + gain // 16 * 16 + column[None, :], in_part, 0.0)
                value += value * gains.to(tl.float32)
            if shift >= 0:
                value += tl.load(weights + shift // 16 * 16 + column[None, :], in_part, 0.0).to(
                    tl.float32
                )
            tl.store(targets, value.to(base.dtype), in_tile & in_part)
