"""The base matmul on prepacked weights, each row's adapter on top of it, and what follows them.

Large and small steps do the same arithmetic in the same order, so a row's result is the same in
any batch. int8 needs that: the next layer's rounding would magnify the last bit.
"""

from typing import NamedTuple

from raylora.kernels.cpu.epilogues import Epilogue, run_epilogue
from raylora.kernels.cpu.lora import (
    RANK,
    A,
    B,
    adapt_row,
    shrink_and_expand,
    slice_entry,
)
from raylora.kernels.cpu.panels import DEPTH_CHUNK, GROUP, Layout, multiply_panel, stage_row
from raylora.kernels.cpu.simd import compiled, integers
from raylora.kernels.cpu.threads import (
    arguments,
    kernel,
    next_rows,
    next_task,
    next_worker,
    num_threads,
)
from raylora.kernels.cpu.tiles import PANEL, TILE_ROWS

# The rows of x that pass over a panel together should stay in L2 beside it.
_BLOCK_BYTES = 512 << 10
_MOST_BLOCK_ROWS = 192
_LEAST_BLOCK_ROWS = 24
# With this many rows for each thread, reading all of W costs a thread little.
ROWS_WORTH_A_THREAD = 8 * TILE_ROWS

# Of a small step's panels, one in this many goes to whichever thread is free first.
_UNASSIGNED = 4


class MatmulCall(NamedTuple):
    """The arguments of all three kernels. The weight's `Layout` and an `Epilogue` follow them."""

    y: int
    x: int
    x_stride: int
    # Whether a block of x is staged in scratch space, or read where it lies.
    staged: int
    # The panels, or 0 if y holds the base's part already.
    weight: int
    bias: int
    zeros: int
    rows: int
    width: int
    depth: int
    # Each is (first row, rows, the address of its adapter's table of addresses), in row order.
    tiles: int
    tile_count: int
    first_slice: int
    slices: int
    # The address of the slices' widths.
    widths: int
    scratch: int
    scratch_bytes: int
    # Where a widened panel lies in a thread's scratch space.
    widened: int
    # [rows, width] for x @ A.T @ B. In a large step: where one tile's lies in a thread's scratch.
    updates: int
    # The most rows that pass over a panel together.
    block_rows: int


_LAYOUT_AT = 8 * len(MatmulCall._fields)
_EPILOGUE_AT = _LAYOUT_AT + 8 * len(Layout._fields)


def block_rows(depth: int, layout: Layout, by_rows: bool) -> int:
    if by_rows and layout.convert:
        # Its tiles are so quick that it matters more to find a block's outputs still in L2.
        return ROWS_WORTH_A_THREAD
    fitting = _BLOCK_BYTES * GROUP // (min(depth, DEPTH_CHUNK) * layout.row_group_bytes)
    return min(_MOST_BLOCK_ROWS, fitting // TILE_ROWS * TILE_ROWS)


@compiled
def _block(call: MatmulCall, layout: Layout, row: int, rows: int, scratch: int) -> tuple[int, int]:
    """Where to read these rows of x: an address, and a row stride in bytes."""
    x = call.x + 4 * row * call.x_stride
    if not call.staged:
        return x, 4 * call.x_stride
    for i in range(rows):
        stage_row(layout, scratch + i * layout.pitch, x + 4 * i * call.x_stride, call.depth)
    return scratch, layout.pitch


@compiled
def _base(
    call: MatmulCall,
    layout: Layout,
    panels: tuple[int, int],
    rows: tuple[int, int],
    x: tuple[int, int],
    beside: tuple[int, int],
    scratch: int,
) -> None:
    """y = x @ W.T + bias for ranges of panels and rows, while `beside` is prefetched."""
    each = beside[1] // max(1, panels[1] - panels[0])
    for panel in range(panels[0], panels[1]):
        column, w = panel * PANEL, call.weight + panel * layout.panel_bytes
        c = (call.y + 4 * (rows[0] * call.width + column), call.width)
        sizes = (rows[1] - rows[0], call.width - column, 0, call.depth)
        piece = (beside[0] + (panel - panels[0]) * each, each)
        multiply_panel(
            layout, c, call.bias + 4 * column, x, w, sizes, piece, scratch + call.widened
        )


@compiled
def _matrices(call: MatmulCall, table: int) -> tuple[int, int]:
    """An adapter's A and B for this site: an address and a count of bytes."""
    start, floats = call.y, 0
    for index in range(call.slices - 1, -1, -1):
        entry = integers(slice_entry(table, call.first_slice + index))
        if entry[RANK]:
            # They lie together, in order. If not, this only prefetches in vain.
            start = entry[A]
            floats += entry[RANK] * (call.depth + integers(call.widths)[index])
    return start, 4 * floats


@compiled
def _update(call: MatmulCall, row: int, rows: int, table: int, updates: int, h: int) -> None:
    x = (call.x + 4 * row * call.x_stride, call.x_stride)
    for index in range(call.slices):
        width = integers(call.widths)[index]
        entry = integers(slice_entry(table, call.first_slice + index))
        y, b, sizes = (updates, call.width), (entry[B], width), (rows, width, call.depth)
        shrink_and_expand(y, (call.zeros, 0), x, entry[A], b, (*sizes, entry[RANK]), h, True)
        updates += 4 * width


@compiled
def _finish(
    call: MatmulCall, then: Epilogue, row: int, rows: int, table: int, updates: int
) -> None:
    width = call.width
    for i in range(rows):
        y, column = call.y + 4 * (row + i) * width, 0
        for index in range(call.slices if table else 0):
            own, entry = integers(call.widths)[index], slice_entry(table, call.first_slice + index)
            adapt_row(y + 4 * column, updates + 4 * (i * width + column), own, entry)
            column += own
        run_epilogue(then, y, row + i, width)


@compiled
def _run_at(call: MatmulCall, row: int, stop: int, index: int) -> tuple[int, int, int]:
    """The rows from `row` on that share an adapter: their count, its table or 0, and its tile.

    The search starts at the tile `index`.
    """
    while index < call.tile_count:
        tile = integers(call.tiles + 24 * index)
        if row < tile[0]:
            return min(stop, tile[0]) - row, 0, index
        if row < tile[0] + tile[1]:
            return min(stop, tile[0] + tile[1]) - row, tile[2], index
        index += 1
    return stop - row, 0, index


@kernel
def linear_by_rows(launch: int) -> None:
    """A large step, a block of rows at a time. Blocks shrink, so the threads finish together."""
    call, layout = arguments(launch, MatmulCall), arguments(launch + _LAYOUT_AT, Layout)
    scratch = call.scratch + call.scratch_bytes * next_worker(launch)
    then = arguments(launch + _EPILOGUE_AT, Epilogue)
    updates, panels = scratch + call.updates, (call.width + PANEL - 1) // PANEL
    most_rows, threads = call.block_rows, num_threads(launch)
    row, block, index, task = 0, 0, 0, next_task(launch)
    while row < call.rows:
        share = (call.rows - row) // (2 * threads - 1) // TILE_ROWS * TILE_ROWS
        stop = min(call.rows, row + min(most_rows, max(_LEAST_BLOCK_ROWS, share)))
        if block == task:
            x = _block(call, layout, row, stop - row, scratch)
            # Each run's adapter is prefetched during its share of the panels.
            at, ahead, done, fetched = row, index, 0, 0
            while at < stop:
                rows, table, ahead = _run_at(call, at, stop, ahead)
                at += rows
                due = (panels * (at - row) + stop - row - 1) // (stop - row)
                beside = _matrices(call, table) if table and table != fetched else (call.y, 0)
                _base(call, layout, (done, due), (row, stop), x, beside, scratch)
                done, fetched = due, table
            while row < stop:
                rows, table, index = _run_at(call, row, stop, index)
                if table:
                    _update(call, row, rows, table, updates, scratch)
                _finish(call, then, row, rows, table, updates)
                row += rows
            task = next_task(launch)
        row, block = stop, block + 1


@kernel
def linear_by_panels(launch: int) -> None:
    """A small step, short of `finish_rows`. Each thread has a share of panels and of tiles.

    It takes them in turns, so that a tile's adapter comes from memory while panels are multiplied.
    """
    call, layout = arguments(launch, MatmulCall), arguments(launch + _LAYOUT_AT, Layout)
    scratch = call.scratch + call.scratch_bytes * next_worker(launch)
    most_rows, threads = call.block_rows, num_threads(launch)
    panels, count = (call.width + PANEL - 1) // PANEL if call.weight else 0, call.tile_count
    h = scratch + (layout.pitch * min(most_rows, call.rows) if call.staged else 0)
    # With several blocks, each further task would stage them all again.
    assigned = panels if call.rows > most_rows else panels - panels // _UNASSIGNED
    each = max(1, (panels - assigned) // (8 * threads))
    task, x, x_row = next_task(launch), (0, 0), -1
    while task < threads + (panels - assigned + each - 1) // each:
        low, high = task * assigned // threads, (task + 1) * assigned // threads
        first, stop = task * count // threads, (task + 1) * count // threads
        if task >= threads:
            low = assigned + (task - threads) * each
            high, stop = min(panels, low + each), first
        for row in range(0, call.rows, most_rows):
            rows = (row, min(call.rows, row + most_rows))
            if high > low and row != x_row:
                x, x_row = _block(call, layout, row, rows[1] - row, scratch), row
            turns, done = 0 if row else stop - first, low
            for turn in range(turns):
                tile = integers(call.tiles + 24 * (first + turn))
                due = low + ((turn + 1) * (high - low) + turns - 1) // turns
                _base(call, layout, (done, due), rows, x, _matrices(call, tile[2]), scratch)
                _update(call, tile[0], tile[1], tile[2], call.updates + 4 * tile[0] * call.width, h)
                done = due
            _base(call, layout, (done, high), rows, x, (call.y, 0), scratch)
        task = next_task(launch)


@kernel
def finish_rows(launch: int) -> None:
    call, then, index = arguments(launch, MatmulCall), arguments(launch + _EPILOGUE_AT, Epilogue), 0
    row, stop = next_rows(launch, call.rows)
    while row < stop:
        rows, table, index = _run_at(call, row, stop, index)
        _finish(call, then, row, rows, table, call.updates + 4 * row * call.width)
        row, stop = (row + rows, stop) if row + rows < stop else next_rows(launch, call.rows)
