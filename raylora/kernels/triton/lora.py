"""Cuts a step's rows into tiles of one adapter each, and launches shrink and expand over them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from raylora.kernels.interface import BASE_SLOT, Segments, Site
from raylora.kernels.tiling import cut
from raylora.kernels.triton.bank import ArenaBank
from raylora.kernels.triton.launch import Launch, ceil_div, stride
from raylora.kernels.triton.lora_kernels import MAX_PARTS, RANK_STEP, lora_expand, lora_shrink
from raylora.kernels.triton.upload import columns, upload


@dataclass(frozen=True)
class Tiling:
    """Block sizes for a 16-bit type. Each tiling is one compiled shrink and one expand."""

    rows: int
    depth: int
    columns: int
    max_splits: int
    shrink_stages: int
    expand_warps: int


# A decode step has a few rows per adapter and is bound by reading the adapters; a prefill step has
# long runs and is bound by reading the activations.
SHORT = Tiling(rows=16, depth=256, columns=256, max_splits=8, shrink_stages=3, expand_warps=4)
TALL = Tiling(rows=64, depth=64, columns=128, max_splits=4, shrink_stages=5, expand_warps=8)
MAX_SHORT_ROWS = 1024

# Several waves of programs on a card of 100 to 150 multiprocessors.
_PROGRAMS = 2048
_MAX_RANK_LANES = 4


@dataclass(frozen=True)
class LoRAPlan:
    bank: ArenaBank
    tiling: Tiling
    count: torch.Tensor  # int32 [1]
    tiles: torch.Tensor  # int32 [at least count, 3]
    slots: torch.Tensor  # int32 [rows]
    # No adapter in the tiles has a higher rank, or changes a slice that is False here.
    max_rank: int
    adapts: list[bool]
    # How many programs share one tile's rank.
    rank_lanes: int


class ExpertRows(NamedTuple):
    """The rows of a slice of experts."""

    experts: torch.Tensor  # int32 [rows]
    tokens: torch.Tensor  # int32 [rows]
    # 1 if a row's input is its token's row of x, and 0 if it is its own.
    by_token: int


def tiling_for(rows: int) -> Tiling:
    return SHORT if rows <= MAX_SHORT_ROWS else TALL


def cut_tiles(segments: Segments, bank: ArenaBank, tile_rows: int) -> np.ndarray:
    """int32 [tiles, 3]: (first row, end row, slot), for the rows that have an adapter."""
    adapted = segments.slots != BASE_SLOT
    ends = np.cumsum(segments.lengths)[adapted]
    lengths, slots = segments.lengths[adapted], segments.slots[adapted]
    if not bank.filled[slots].all():
        raise ValueError(f"a step names empty adapter slots: {slots[~bank.filled[slots]].tolist()}")
    run, within, rows = cut(lengths, tile_rows)
    first_row = (ends - lengths)[run] + within
    return columns(first_row, first_row + rows, slots[run])


def slot_of_each_row(segments: Segments) -> np.ndarray:
    return np.repeat(segments.slots, segments.lengths).astype(np.int32, copy=False)


def plan_lora(segments: Segments, bank: ArenaBank) -> LoRAPlan:
    tiling = tiling_for(int(segments.lengths.sum()))
    tiles = cut_tiles(segments, bank, tiling.rows)
    slots = np.unique(tiles[:, 2])
    max_rank = int(bank.max_rank[slots].max(initial=1))
    tables = [np.array([len(tiles)], np.int32), tiles, slot_of_each_row(segments)]
    count, on_device, by_row = upload(tables, bank.table.device)
    rank_lanes = min(ceil_div(max_rank, RANK_STEP), _MAX_RANK_LANES)
    adapts = bank.adapts[slots].any(axis=0).tolist()
    return LoRAPlan(bank, tiling, count, on_device, by_row, max_rank, adapts, rank_lanes)


def launch_lora(
    launch: Launch, x: torch.Tensor, out: torch.Tensor, site: Site, plan: LoRAPlan
) -> None:
    """Turn the base's output for `x` into each row's own adapter's, in place."""
    for first in range(0, len(site.widths), MAX_PARTS):
        widths = site.widths[first : first + MAX_PARTS]
        first_slice = site.first_slice + first
        if any(plan.adapts[first_slice : first_slice + len(widths)]):
            part = out[:, sum(site.widths[:first]) :] if first else out
            _apply(launch, x, part, first_slice, widths, plan)


def launch_expert_lora(
    launch: Launch, x: torch.Tensor, out: torch.Tensor, index: int, plan: LoRAPlan, rows: ExpertRows
) -> None:
    """As `launch_lora`, for a slice of experts."""
    if plan.adapts[index]:
        _apply(launch, x, out, index, (out.shape[1],), plan, rows)


def _apply(
    launch: Launch,
    x: torch.Tensor,
    out: torch.Tensor,
    first_slice: int,
    widths: tuple[int, ...],
    plan: LoRAPlan,
    expert_rows: ExpertRows | None = None,
) -> None:
    experts, tokens, by_token = expert_rows or (None, None, 0)
    rows, depth = len(out), x.shape[1]
    tiling, bank, parts, tiles = plan.tiling, plan.bank, len(widths), len(plan.tiles)
    # float32 multiplies without tensor cores, which takes many more registers per entry.
    block_k = tiling.depth if x.itemsize == 2 else tiling.depth // 4
    block_n = tiling.columns if x.itemsize == 2 else tiling.columns // 2
    max_splits = tiling.max_splits if depth > block_k else 1
    # Split the input's width until even the fewest tiles that these rows can make fill the card.
    wanted = ceil_div(_PROGRAMS // 4, ceil_div(rows, tiling.rows) * parts)
    splits = min(max_splits, ceil_div(depth, block_k), wanted)

    shape = (ceil_div(plan.max_rank, RANK_STEP), splits, parts, rows, RANK_STEP)
    low = torch.empty(shape, dtype=torch.float32, device=x.device)
    shared = (low, bank.weights, bank.table, plan.count, plan.tiles, experts)
    sizes = (rows, splits, parts, first_slice, bank.table.shape[1])

    lanes = parts * plan.rank_lanes
    launch(
        lora_shrink,
        (lanes, splits, min(tiles, ceil_div(_PROGRAMS, lanes * splits))),
        *(x, *shared, *sizes, tokens, by_token, stride(x, 0), depth),
        BLOCK_M=tiling.rows,
        BLOCK_K=block_k,
        num_warps=4,
        num_stages=tiling.shrink_stages,
    )
    blocks = sum(ceil_div(width, block_n) for width in widths)
    launch(
        lora_expand,
        (blocks, min(tiles, ceil_div(_PROGRAMS, blocks))),
        *(out, *shared, *sizes, stride(out, 0), *widths, *(0,) * (MAX_PARTS - parts)),
        BLOCK_M=tiling.rows,
        BLOCK_N=block_n,
        MAX_SPLITS=max_splits,
        num_warps=tiling.expand_warps,
        num_stages=1,
    )
