"""Expand inside the kernels that read a site's output, which then crosses memory once.

The arguments from `low` to `slices` are `lora_expand`'s.
"""

import triton
import triton.language as tl

from raylora.kernels.triton.attention_kernels import cache_rows
from raylora.kernels.triton.lora_kernels import VARYING, expanded, read_tile
from raylora.kernels.triton.pointwise import activated


@triton.jit(do_not_specialize=VARYING)
def lora_expand_act_and_mul(
    y: tl.tensor,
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
    out: tl.tensor,
    width: tl.tensor,
    part_width: tl.tensor,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """y is [rows, 2 * width], in one part or two. Grid: (column blocks, tile lanes)."""
    update = (low, weights, table, rows, splits, parts, first_slice, slices)
    column = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    inside = column < width
    up_column = column + (part_width - width)
    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        tile = read_tile(tiles, index, BLOCK_M)
        row, mask = tile[0], tile[1] & inside
        gates = tl.load(y + row * (2 * width) + column, mask, 0.0)
        ups = tl.load(y + row * (2 * width) + width + column, mask, 0.0)
        gate = expanded(gates, update, tile, 0, part_width, column, inside, None, MAX_SPLITS)
        up = expanded(ups, update, tile, parts - 1, part_width, up_column, inside, None, MAX_SPLITS)
        tl.store(out + row * width + column, (activated(gate, GELU) * up).to(gates.dtype), mask)


@triton.jit(do_not_specialize=[*VARYING, "page_rows", "heads", "kv_heads"])
def lora_expand_rope_write_kv(
    y: tl.tensor,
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
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    block_tables: tl.tensor,
    page_rows: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """y is [rows, heads + 2 * kv_heads, 2 * HALF]. Grid: (all those heads, tile lanes).

    q stays in y. So do k and v unless PAGE, the cache's block size, sends them there.
    """
    update = (low, weights, table, rows, splits, parts, first_slice, slices)
    own = tl.program_id(0)
    part = (own >= heads).to(tl.int32) + (own >= heads + kv_heads).to(tl.int32)
    head = own - tl.where(part == 0, 0, heads + (part - 1) * kv_heads)
    width = tl.where(part == 0, heads, kv_heads) * (2 * HALF)
    d = tl.arange(0, BLOCK_N)[None, :]
    inside = d < HALF
    column = head * (2 * HALF) + d
    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        tile = read_tile(tiles, index, BLOCK_M)
        row, mask = tile[0], tile[1] & inside
        start = y + (row * tl.num_programs(0) + own) * (2 * HALF)
        if PAGE > 0:
            place, cached = cache_rows(tokens, block_tables, row, tile[1], page_rows, PAGE)
        firsts = tl.load(start + d, mask, 0.0)
        seconds = tl.load(start + HALF + d, mask, 0.0)
        first = expanded(firsts, update, tile, part, width, column, inside, None, MAX_SPLITS)
        second = expanded(
            seconds, update, tile, part, width, column + HALF, inside, None, MAX_SPLITS
        )
        if part < 2:
            if q_norm is not None:
                gains = q_norm if part == 0 else k_norm
                squares = tl.sum(first * first + second * second, 1)[:, None]
                factor = tl.rsqrt(squares / (2 * HALF) + eps)
                first *= factor * tl.load(gains + d, inside, 0.0)
                second *= factor * tl.load(gains + HALF + d, inside, 0.0)
            at = row * (2 * HALF) + d
            turned = first * tl.load(cos + at, mask) - second * tl.load(sin + at, mask)
            second *= tl.load(cos + at + HALF, mask)
            second += first * tl.load(sin + at + HALF, mask)
            first = turned
        # A small block is held by several threads at once. All must read it before one writes.
        tl.debug_barrier()
        if PAGE > 0:
            target = (keys if part == 1 else values) + (place * kv_heads + head) * (2 * HALF) + d
            tl.store(target, first.to(firsts.dtype), mask & cached & (part > 0))
            tl.store(target + HALF, second.to(firsts.dtype), mask & cached & (part > 0))
            mask = mask & (part == 0)
        tl.store(start + d, first.to(firsts.dtype), mask)
        tl.store(start + HALF + d, second.to(firsts.dtype), mask)
