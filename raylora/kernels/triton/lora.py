"""Cuts a step's rows into tiles of one adapter each, and launches shrink and expand over them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from raylora.kernels.operands import BASE_SLOT, Segments, Site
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
    shrink_warps: int
    shrink_stages: int
    expand_warps: int
    # The most that a launch starts. Each then takes several tiles.
    programs: int


# A decode step has a few rows per adapter and is bound by reading the adapters; a prefill step has
# long runs and is bound by reading the activations.
SHORT = Tiling(16, 256, 256, 8, shrink_warps=4, shrink_stages=3, expand_warps=4, programs=4096)
TALL = Tiling(64, 64, 128, 4, shrink_warps=4, shrink_stages=5, expand_warps=8, programs=16384)
MAX_SHORT_ROWS = 1024

# A few waves of programs on a card of 100 to 150 multiprocessors.
_SHRINK_PROGRAMS = 512
_MAX_RANK_LANES = 4
# The largest step has these too, and `low` takes memory for each.
_INVARIANT_SPLITS = 2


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
    # Whether no tiling or split may depend on the number of rows.
    invariant: bool
    # Where shrink runs while the base's matmul does. Forking costs the host, so only a graph does.
    beside: torch.cuda.Stream | None = None

    def changes(self, site: Site) -> bool:
        return any(self.adapts[site.first_slice : site.first_slice + len(site.widths)])


class ExpertRows(NamedTuple):
    """The rows of a slice of experts."""

    experts: torch.Tensor  # int32 [rows]
    tokens: torch.Tensor  # int32 [rows]
    # 1 if a row's input is its token's row of x, and 0 if it is its own.
    by_token: int


def tiling_for(rows: int, invariant: bool) -> Tiling:
    return SHORT if invariant or rows <= MAX_SHORT_ROWS else TALL


def cut_tiles(segments: Segments, bank: ArenaBank, tile_rows: int) -> np.ndarray:
    """int32 [tiles, 3]: (first row, end row, slot). What is launched next may read those slots."""
    lengths, slots = segments.lengths, segments.slots
    bank.use(slots[slots != BASE_SLOT])
    run, within, rows = cut(lengths, tile_rows)
    first_row = (np.cumsum(lengths) - lengths)[run] + within
    return columns(first_row, first_row + rows, slots[run])


def slot_of_each_row(segments: Segments) -> np.ndarray:
    return np.repeat(segments.slots, segments.lengths).astype(np.int32, copy=False)


def plan_lora(segments: Segments, bank: ArenaBank, invariant: bool) -> LoRAPlan:
    tiling = tiling_for(int(segments.lengths.sum()), invariant)
    tiles = cut_tiles(segments, bank, tiling.rows)
    slots = segments.slots[segments.slots != BASE_SLOT]
    max_rank = int(bank.max_rank[slots].max(initial=1))
    tables = [np.array([len(tiles)], np.int32), tiles, slot_of_each_row(segments)]
    count, on_device, by_row = upload(tables, bank.table.device)
    rank_lanes = min(ceil_div(max_rank, RANK_STEP), _MAX_RANK_LANES)
    adapts = bank.adapts[slots].any(axis=0).tolist()
    return LoRAPlan(bank, tiling, count, on_device, by_row, max_rank, adapts, rank_lanes, invariant)


class Update:
    """What the adapters add to one site of at most MAX_PARTS parts: `shrink`, then an expand."""

    def __init__(
        self,
        launch: Launch,
        x: torch.Tensor,
        site: Site,
        plan: LoRAPlan,
        experts: ExpertRows | None = None,
    ) -> None:
        self._launch, self._x, self._site, self._plan = launch, x, site, plan
        self._experts = experts or (None, None, 0)
        tiling, bank, parts, depth = plan.tiling, plan.bank, len(site.widths), x.shape[1]
        rows = len(x if experts is None else experts.tokens)
        # float32 multiplies without tensor cores, which takes many more registers per entry.
        self._block_k = tiling.depth if x.itemsize == 2 else tiling.depth // 4
        # A kernel that holds two blocks of them at once takes half as many.
        self.columns = tiling.columns if x.itemsize == 2 else tiling.columns // 2
        self._max_splits = tiling.max_splits if depth > self._block_k else 1
        # Split the input's width until even the fewest tiles that these rows make fill the card.
        wanted = ceil_div(_SHRINK_PROGRAMS, ceil_div(rows, tiling.rows) * parts)
        wanted = _INVARIANT_SPLITS if plan.invariant else wanted
        self._splits = min(self._max_splits, ceil_div(depth, self._block_k), wanted)
        shape = (ceil_div(plan.max_rank, RANK_STEP), self._splits, parts, rows, RANK_STEP)
        low = torch.empty(shape, dtype=torch.float32, device=x.device)
        self._shared = (
            *(low, bank.weights, bank.table, plan.count, plan.tiles),
            *(rows, self._splits, parts, site.first_slice, bank.table.shape[1]),
        )

    def shrink(self) -> None:
        plan, x = self._plan, self._x
        if plan.changes(self._site):
            lanes = len(self._site.widths) * plan.rank_lanes
            self._launch(
                lora_shrink,
                (lanes, self._splits, self._tile_lanes(lanes * self._splits)),
                *(x, *self._shared, *self._experts, stride(x, 0), x.shape[1]),
                BLOCK_M=plan.tiling.rows,
                BLOCK_K=self._block_k,
                num_warps=plan.tiling.shrink_warps,
                num_stages=plan.tiling.shrink_stages,
            )

    def expand(
        self, y: torch.Tensor, residual: torch.Tensor | None = None, gelu: bool = False
    ) -> None:
        widths, block_n = self._site.widths, self.columns // (1 if residual is None else 2)
        self.run(
            lora_expand,
            sum(ceil_div(width, block_n) for width in widths),
            y,
            *(self._experts[0], residual, stride(y, 0), *(*widths, 0, 0)[:MAX_PARTS]),
            GELU=gelu,
            BLOCK_N=block_n,
        )

    def run(self, kernel: Any, blocks: int, y: torch.Tensor, *args: Any, **named: Any) -> None:
        """Launch a kernel that expands, over `blocks` blocks of columns."""
        tiling = self._plan.tiling
        self._launch(
            kernel,
            (blocks, self._tile_lanes(blocks)),
            *(y, *self._shared, *args),
            **named,
            BLOCK_M=tiling.rows,
            MAX_SPLITS=self._max_splits,
            num_warps=tiling.expand_warps,
            num_stages=1,
        )

    def _tile_lanes(self, programs_per_tile: int) -> int:
        return min(len(self._plan.tiles), ceil_div(self._plan.tiling.programs, programs_per_tile))


def launch_lora(
    launch: Launch,
    x: torch.Tensor,
    out: torch.Tensor,
    site: Site,
    plan: LoRAPlan,
    experts: ExpertRows | None = None,
) -> None:
    """Turn the base's output for `x` into each row's own adapter's, in place."""
    for first in range(0, len(site.widths), MAX_PARTS):
        some = Site(site.first_slice + first, site.widths[first : first + MAX_PARTS])
        if plan.changes(some):
            update = Update(launch, x, some, plan, experts)
            update.shrink()
            update.expand(out[:, sum(site.widths[:first]) :] if first else out)
