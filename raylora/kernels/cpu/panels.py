"""The base matmul over one panel of a packed weight, in any number format.

A format's innermost loop, its tile, is a kernel of its own that is called by address. So a model
compiles only the formats that it has, and the kernels around them are the same for all.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from raylora.kernels.cpu.simd import INT, LANES, Emitter, compiled, copy
from raylora.kernels.cpu.threads import call_kernel
from raylora.kernels.cpu.tiles import (
    LINE_FLOATS,
    PANEL,
    TILE_ROWS,
    accumulate,
    for_each_count,
    pace,
)

# A weight's depth is cut only at multiples of this many inputs.
GROUP = 64
DEPTH_CHUNK = 2048
# From this many rows on, a panel is widened once, and not again by each tile.
ROWS_WORTH_WIDENING = 8 * TILE_ROWS


class Layout(NamedTuple):
    """What the kernels know of one packed weight."""

    # The address of its format's tile, the most rows that takes, and its most bytes of prefetch
    # for each input.
    tile: int
    tile_rows: int
    most_pace: int
    # The address of a kernel of (target, source, depth), if the tile does not read float32 rows.
    convert: int
    # What GROUP inputs take in a row that the tile reads, and in a panel.
    row_group_bytes: int
    panel_group_bytes: int
    panel_bytes: int
    # The stride, in bytes, of rows that are staged in scratch space.
    pitch: int
    # For 16-bit floats, the addresses of a kernel of (target, panel, depth) that widens a
    # panel to float32, and of the tile that reads the result.
    widen: int = 0
    wide_tile: int = 0


class Format(Protocol):
    def layout(self, depth: int) -> Layout: ...

    def write(self, panels: torch.Tensor, weights: torch.Tensor) -> None:
        """Fills uint8 [panels, panel_bytes] from [panels, PANEL, in]."""

    def rows(self, panels: torch.Tensor, indices: torch.Tensor, depth: int) -> torch.Tensor:
        """float32 [indices, in]."""


class TileCall(NamedTuple):
    """c[:rows, :columns] = start[:rows, :columns] + x[:rows, :depth] @ w[:depth, :columns].

    Meanwhile it prefetches from two addresses, at so many bytes for each input.
    """

    c: Any
    c_stride: Any
    start: Any
    start_stride: Any
    x: Any
    x_stride_bytes: Any
    w: Any
    rows: Any
    columns: Any
    depth: Any
    ahead: Any
    ahead_pace: Any
    beside: Any
    beside_pace: Any

    def prefetch(self, emit: Emitter, k: Any) -> None:
        for address, step in ((self.ahead, self.ahead_pace), (self.beside, self.beside_pace)):
            emit.prefetch(emit.pointer(emit.builder.add(address, emit.builder.mul(step, k))))

    def x_rows(self, emit: Emitter, count: int) -> Iterator[Any]:
        for row in range(count):
            yield emit.builder.add(self.x, emit.builder.mul(self.x_stride_bytes, INT(row)))


# Emits one step of a tile: from the step's number and the sums, two vectors a row, to new sums.
TileStep = Callable[[Emitter, TileCall, Any, list[Any]], list[Any]]


def emit_tile(most_rows: int, step_inputs: int, step: TileStep, builder: Any, fields: Any) -> None:
    """`fields` is the address of a `TileCall`."""
    emit = Emitter(builder)
    call = TileCall(*(emit.read(fields, 8 * i, INT) for i in range(len(TileCall._fields))))
    masks = [emit.mask(builder.sub(call.columns, INT(v * LANES))) for v in range(2)]
    steps = builder.sdiv(builder.add(call.depth, INT(step_inputs - 1)), INT(step_inputs))

    def at(address: Any, stride: Any, row: int, v: int) -> Any:
        return emit.pointer(emit.pointer(address, builder.mul(stride, INT(row))), v * LANES)

    for rows in for_each_count(builder, call.rows, most_rows):
        cells = [(row, v) for row in range(rows) for v in range(2)]
        # Or the stores at the end would fill the processor's queue while they wait for memory.
        for row, v in cells[:: LINE_FLOATS // LANES]:
            emit.prefetch(at(call.c, call.c_stride, row, v))
        sums = [emit.load(at(call.start, call.start_stride, r, v), masks[v]) for r, v in cells]
        sums = accumulate(builder, steps, sums, lambda k, sums: step(emit, call, k, sums))
        # Masked stores are slow without AVX-512.
        with builder.if_else(builder.icmp_signed(">=", call.columns, INT(PANEL))) as branches:
            for branch, used in zip(branches, ([None, None], masks), strict=True):
                with branch:
                    for (row, v), value in zip(cells, sums, strict=True):
                        emit.store(value, at(call.c, call.c_stride, row, v), used[v])


def widened_floats(layout: Layout, rows: int, depth: int) -> int:
    return PANEL * min(depth, DEPTH_CHUNK) if layout.widen and rows >= ROWS_WORTH_WIDENING else 0


@compiled
def stage_row(layout: Layout, target: int, source: int, depth: int) -> None:
    """Puts a row of x in scratch space, as the tile reads it."""
    if layout.convert:
        call_kernel(layout.convert, (target, source, depth))
    else:
        copy(target, source, depth)


@compiled
def multiply_panel(
    layout: Layout,
    c: tuple[int, int],
    bias: int,
    x: tuple[int, int],
    panel: int,
    sizes: tuple[int, int, int, int],
    beside: tuple[int, int],
    scratch: int,
) -> None:
    """Adds inputs `first` to `stop` of x @ the panel at that address to c, or at 0 to the bias.

    c has a row stride in floats, and x in bytes. It prefetches what the next call is likely to
    read, and `beside`: an address and a count of bytes. `scratch` is for `widened_floats`.
    """
    rows, columns, first, stop = sizes
    tiles = (rows + layout.tile_rows - 1) // layout.tile_rows
    beside_at, beside_pace = beside[0], pace(beside[1], tiles * (stop - first), layout.most_pace)
    ahead_pace = pace(layout.panel_group_bytes, tiles * GROUP, layout.most_pace)
    for k in range(first, stop, DEPTH_CHUNK):
        depth, row = min(DEPTH_CHUNK, stop - k), 0
        w = panel + k // GROUP * layout.panel_group_bytes
        ahead = w + min(layout.panel_bytes, DEPTH_CHUNK // GROUP * layout.panel_group_bytes)
        function = layout.tile
        if layout.widen and rows >= ROWS_WORTH_WIDENING:
            call_kernel(layout.widen, (scratch, w, depth))
            function, w = layout.wide_tile, scratch
        for tile in range(tiles):
            # Even tiles, since one of a row or two would leave the multipliers idle.
            height, c_at = (rows - row) // (tiles - tile), c[0] + 4 * row * c[1]
            start, start_stride = (c_at, c[1]) if k else (bias, 0)
            x_at = x[0] + row * x[1] + k // GROUP * layout.row_group_bytes
            matrices = (c_at, c[1], start, start_stride, x_at, x[1], w)
            rest = (height, columns, depth, ahead, ahead_pace, beside_at, beside_pace)
            call_kernel(function, matrices + rest)
            ahead, beside_at = ahead + ahead_pace * depth, beside_at + beside_pace * depth
            row += height
