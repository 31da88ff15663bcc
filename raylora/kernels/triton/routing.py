"""Sorts a layer's (token, expert) pairs by expert and cuts them into tiles, all on the device.

The sort is stable, so within an expert the pairs of one adapter stay together. Every size here
depends on the number of tokens alone, which lets a CUDA graph keep it.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from raylora.kernels.triton.launch import Launch
from raylora.kernels.triton.lora import SHORT, LoRAPlan

# Heights of the base's tiles: for a few pairs to an expert, and for more.
SHORT_ROWS = 16
TALL_ROWS = 64
# The kernels take this many pairs at a time.
BLOCK_PAIRS = 1024


@dataclass(frozen=True)
class Routing:
    """int32 tensors. A row is a pair's place in the sorted order."""

    rows: torch.Tensor  # [tokens, k]
    tokens: torch.Tensor  # [rows]
    experts: torch.Tensor  # [rows]
    # Runs of one expert, laid out as a `LoRAPlan`'s, and none taller than `tile_rows`.
    count: torch.Tensor
    tiles: torch.Tensor
    tile_rows: int
    # Runs of one expert and one adapter.
    lora: LoRAPlan


@triton.jit(do_not_specialize=["pairs", "top_k"])
def sort_by_expert(
    expert_ids: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    starts: tl.tensor,
    pairs: tl.tensor,
    top_k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (experts,). Each counts the pairs that come before its own, which is its start."""
    expert = tl.program_id(0)
    lower = tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        lower += (tl.load(expert_ids + pair, pair < pairs, expert) < expert).to(tl.int32)
    taken = tl.sum(lower, 0)
    tl.store(starts + expert, taken)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = tl.load(expert_ids + pair, pair < pairs, -1) == expert
        row = taken + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(rows + pair, row, own)
        tl.store(tokens + row, pair // top_k, own)
        tl.store(experts + row, expert, own)
        taken += tl.sum(own.to(tl.int32), 0)


@triton.jit(do_not_specialize=["pairs", "tile_rows"])
def cut_expert_tiles(
    tokens: tl.tensor,
    experts: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    base_count: tl.tensor,
    base_tiles: tl.tensor,
    lora_count: tl.tensor,
    lora_tiles: tl.tensor,
    pairs: tl.tensor,
    tile_rows: tl.tensor,
    LORA_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (2,). The first program cuts the base's tiles, and the second the adapters'."""
    for_lora = tl.program_id(0) == 1
    count, tiles, height = base_count, base_tiles, tile_rows
    if for_lora:
        count, tiles, height = lora_count, lora_tiles, tl.full((), LORA_ROWS, tl.int32)
    made = tl.full((), 0, tl.int32)
    for first in range(0, pairs, BLOCK):
        row = first + tl.arange(0, BLOCK)
        real, followed = row < pairs, row + 1 < pairs
        expert = tl.load(experts + row, real, 0)
        place = (row - tl.load(starts + expert)) % height
        # To the base, every row has slot 0.
        slot = tl.load(slots + tl.load(tokens + row, real, 0), real & for_lora, 0)
        previous = tl.load(slots + tl.load(tokens + row - 1, real & (row > 0), 0), for_lora, 0)
        following = tl.load(slots + tl.load(tokens + row + 1, followed, 0), for_lora, 0)
        last = tl.load(experts + row + 1, followed, -1) != expert
        tiled = real & (slot >= 0)
        opens = tiled & ((place == 0) | (slot != previous))
        closes = tiled & ((place == height - 1) | (slot != following) | last)
        entry = tiles + (made + tl.cumsum(opens.to(tl.int32), 0) - 1) * 3
        tl.store(entry, row, opens)
        tl.store(entry + 1, row + 1, closes)
        tl.store(entry + 2, slot, opens)
        made += tl.sum(opens.to(tl.int32), 0)
    tl.store(count, made)


def route(launch: Launch, expert_ids: torch.Tensor, experts: int, plan: LoRAPlan) -> Routing:
    def table(*shape: int) -> torch.Tensor:
        return expert_ids.new_empty(shape, dtype=torch.int32)

    pairs, top_k = expert_ids.numel(), expert_ids.shape[1]
    rows, tokens, owners = table(*expert_ids.shape), table(pairs), table(pairs)
    starts = table(experts)
    launch(
        sort_by_expert,
        (experts,),
        *(expert_ids.contiguous(), rows, tokens, owners, starts, pairs, top_k),
        BLOCK=BLOCK_PAIRS,
        num_warps=8,
    )
    tile_rows = SHORT_ROWS if pairs <= SHORT_ROWS * experts and not plan.invariant else TALL_ROWS
    # Each expert has at most one tile that is not full.
    count, tiles = table(1), table(min(pairs, pairs // tile_rows + experts), 3)
    lora = replace(plan, tiling=SHORT, count=table(1), tiles=table(pairs, 3))
    launch(
        cut_expert_tiles,
        (2 if any(plan.adapts) else 1,),
        *(tokens, owners, starts, plan.slots, count, tiles, lora.count, lora.tiles),
        *(pairs, tile_rows),
        LORA_ROWS=SHORT.rows,
        BLOCK=BLOCK_PAIRS,
        num_warps=8,
    )
    return Routing(rows, tokens, owners, count, tiles, tile_rows, lora)
