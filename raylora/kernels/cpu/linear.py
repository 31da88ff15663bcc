"""The base matmul on prepacked weights, and each row's adapter on top of it."""

from typing import NamedTuple

from raylora.kernels.cpu.simd import LANES, compiled, copy, integers, load, store
from raylora.kernels.cpu.threads import arguments, kernel, next_task, next_worker, num_threads
from raylora.kernels.cpu.tiles import (
    DOT_COLUMNS,
    DOT_ROWS,
    PANEL,
    TILE_ROWS,
    dot_tile,
    multiply,
    pitch,
)
from raylora.kernels.interface import ABSENT, Column

# The rows of x that pass over a panel together should stay in L2 beside it.
_BLOCK_FLOATS = 128 * 1024
DEPTH_CHUNK = 2048
# The most rows of one adapter that are shrunk and expanded together.
LORA_TILE_ROWS = 4 * TILE_ROWS
# With this many rows for each thread, reading all of W costs a thread little.
ROWS_WORTH_A_THREAD = 8 * TILE_ROWS
# Rows that lie a multiple of this apart all fall in one set of L1, which holds this many.
_L1_SET_FLOATS, _L1_WAYS = 1024, 8

_COLUMNS = len(Column)
_RANK, _A, _B, _GAIN, _SHIFT = (int(column) for column in Column)


class LinearCall(NamedTuple):
    """The arguments of all three kernels."""

    y: int
    x: int
    x_stride: int
    # The row stride of a block's copy in scratch space, or 0 to read x where it lies.
    pitch: int
    # [panels, depth, PANEL]
    weight: int
    bias: int
    rows: int
    width: int
    depth: int
    # Each is (first row, rows, the address of its adapter's table of addresses), in row order.
    tiles: int
    tile_count: int
    scratch: int
    scratch_bytes: int
    first_slice: int
    slices: int
    # The address of the slices' widths.
    widths: int


def block_copy(rows: int, depth: int, x_stride: int) -> tuple[int, int]:
    """`LinearCall.pitch`, and the floats of scratch space that it takes in each thread."""
    if x_stride % _L1_SET_FLOATS or rows <= _L1_WAYS:
        return 0, 0
    return pitch(depth), pitch(depth) * min(rows, _most_rows.py_func(depth) + TILE_ROWS)


@compiled
def _most_rows(depth: int) -> int:
    return max(4 * TILE_ROWS, _BLOCK_FLOATS // min(depth, DEPTH_CHUNK))


@compiled
def _block(call: LinearCall, row: int, rows: int, scratch: int) -> tuple[int, int]:
    """Where to read these rows of x: an address and a row stride."""
    x = call.x + 4 * row * call.x_stride
    if not call.pitch:
        return x, call.x_stride
    for i in range(rows):
        copy(scratch + 4 * i * call.pitch, x + 4 * i * call.x_stride, call.depth)
    return scratch, call.pitch


@compiled
def _panel(
    call: LinearCall, panel: int, row: int, rows: int, x: tuple[int, int], beside: tuple[int, int]
) -> None:
    """y = x @ W.T + bias for one panel of some rows, prefetching the next panel."""
    column, width, depth = panel * PANEL, call.width, call.depth
    c = call.y + 4 * (row * width + column)
    for k in range(0, depth, DEPTH_CHUNK):
        span = min(DEPTH_CHUNK, depth - k)
        w = call.weight + 4 * (panel * depth + k) * PANEL
        start, start_stride = (c, width) if k else (call.bias + 4 * column, 0)
        matrices = (c, width, start, start_stride, x[0] + 4 * k, x[1], w, PANEL)
        sizes = (rows, min(PANEL, width - column), span)
        streams = ((w + 4 * span * PANEL, span * PANEL), (w, 0) if k else beside)
        multiply(*(matrices + sizes + streams))


@compiled
def shrink_and_expand(
    y: tuple[int, int],
    x: tuple[int, int],
    a: int,
    b: tuple[int, int],
    sizes: tuple[int, int, int, int],
    h: int,
    beyond: bool,
) -> None:
    """y += x @ a.T @ b, by way of the scratch space `h`. Pairs are an address and a row stride.

    It prefetches ahead of its reads: `beyond` the ends of a and b too, if that is read next.
    """
    rows, columns, depth, rank = sizes
    h_stride = rank + DOT_COLUMNS
    for row in range(0, rows, DOT_ROWS):
        x_at, height = x[0] + 4 * row * x[1], min(DOT_ROWS, rows - row)
        for r in range(0, rank, DOT_COLUMNS):
            lead = DOT_COLUMNS * depth if row == 0 and (beyond or r + DOT_COLUMNS < rank) else 0
            h_at, a_at = h + 4 * (row * h_stride + r), a + 4 * r * depth
            dot_tile(h_at, h_stride, x_at, x[1], a_at, height, rank - r, depth, lead)
    # With few rows B is read once, and reading few of its rows at a time keeps that fast.
    stride = 8 if rows <= 4 else 32
    for r in range(0, rank, stride):
        ranks, w = min(stride, rank - r), b[0] + 4 * r * b[1]
        half = (ranks if beyond else min(ranks, rank - r - ranks)) * b[1] // 2
        following = w + 4 * ranks * b[1]
        matrices = (y[0], y[1], y[0], y[1], h + 4 * r, h_stride, w, b[1])
        rest = (rows, columns, ranks, (following, half), (following + 4 * half, half))
        multiply(*(matrices + rest))


@compiled
def _gain_and_shift(y: int, y_stride: int, rows: int, width: int, gain: int, shift: int) -> None:
    for row in range(rows):
        for column in range(0, width, LANES):
            count, at = width - column, row * y_stride + column
            v = load(y, at, count, 0.0)
            if gain != ABSENT:
                v = v + v * load(gain, column, count, 0.0)
            if shift != ABSENT:
                v = v + load(shift, column, count, 0.0)
            store(y, at, count, v)


@compiled
def _adapt(call: LinearCall, row: int, rows: int, tables: int, scratch: int) -> None:
    x, y = call.x + 4 * row * call.x_stride, call.y + 4 * row * call.width
    for index in range(call.slices):
        width = integers(call.widths)[index]
        table = integers(tables + 8 * _COLUMNS * (call.first_slice + index))
        b, sizes = (table[_B], width), (rows, width, call.depth, table[_RANK])
        shrink_and_expand((y, call.width), (x, call.x_stride), table[_A], b, sizes, scratch, True)
        if table[_GAIN] != ABSENT or table[_SHIFT] != ABSENT:
            _gain_and_shift(y, call.width, rows, width, table[_GAIN], table[_SHIFT])
        y += 4 * width


@compiled
def _adapter_piece(call: LinearCall, panel: int, panels: int) -> tuple[int, int]:
    """The share of the adapters' weights to prefetch during one panel: an address and floats."""
    pieces = max(1, panels // max(1, call.tile_count))
    tile, piece = divmod(panel, pieces)
    if tile >= call.tile_count:
        return call.y, 0
    start, floats = call.y, 0
    for index in range(call.slices - 1, -1, -1):
        tables = integers(call.tiles + 24 * tile)[2]
        table = integers(tables + 8 * _COLUMNS * (call.first_slice + index))
        if table[_RANK]:
            # A site's matrices lie together, in order. If not, this only fetches in vain.
            start = table[_A]
            floats += table[_RANK] * (call.depth + integers(call.widths)[index])
    return start + 4 * (piece * floats // pieces), floats // pieces


@kernel
def linear_by_rows(launch: int) -> None:
    """All of `linear` for a large step. Each thread keeps to its rows, and so to its own cache."""
    call, threads = arguments(launch, LinearCall), num_threads(launch)
    scratch = call.scratch + call.scratch_bytes * next_worker(launch)
    most_rows, share = _most_rows(call.depth), next_task(launch)
    while share < threads:
        row, last = share * call.rows // threads, (share + 1) * call.rows // threads
        for blocks in range((last - row + most_rows - 1) // most_rows, 0, -1):
            stop = min(
                last, row + ((last - row) // blocks + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
            )
            x = _block(call, row, stop - row, scratch)
            for panel in range((call.width + PANEL - 1) // PANEL if stop > row else 0):
                _panel(call, panel, row, stop - row, x, (call.y, 0))
            for index in range(call.tile_count):
                tile = integers(call.tiles + 24 * index)
                low, high = max(row, tile[0]), min(stop, tile[0] + tile[1])
                if low < high:
                    _adapt(call, low, high - low, tile[2], scratch)
            row = stop
        share = next_task(launch)


@kernel
def base_by_panels(launch: int) -> None:
    """The base's part of a small step, which also brings the adapters' weights into the cache."""
    call, threads = arguments(launch, LinearCall), num_threads(launch)
    panels = (call.width + PANEL - 1) // PANEL
    scratch = call.scratch + call.scratch_bytes * next_worker(launch)
    most_rows, share = _most_rows(call.depth), next_task(launch)
    while share < threads:
        for row in range(0, call.rows, most_rows):
            rows = min(most_rows, call.rows - row)
            x = _block(call, row, rows, scratch)
            for panel in range(share * panels // threads, (share + 1) * panels // threads):
                beside = _adapter_piece(call, panel, panels) if row == 0 else (call.y, 0)
                _panel(call, panel, row, rows, x, beside)
        share = next_task(launch)


@kernel
def adapters_by_tiles(launch: int) -> None:
    """The adapters' part of a small step. A thread takes the tiles that it prefetched."""
    call, threads = arguments(launch, LinearCall), num_threads(launch)
    scratch = call.scratch + call.scratch_bytes * next_worker(launch)
    share, count = next_task(launch), call.tile_count
    while share < threads:
        for index in range(share * count // threads, (share + 1) * count // threads):
            tile = integers(call.tiles + 24 * index)
            _adapt(call, tile[0], tile[1], tile[2], scratch)
        share = next_task(launch)
