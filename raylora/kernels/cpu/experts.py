"""Each expert's matmul over the pairs routed to it, and each pair's adapter on top of it."""

from typing import NamedTuple

from raylora.kernels.cpu.linear import DEPTH_CHUNK, LORA_TILE_ROWS, shrink_and_expand
from raylora.kernels.cpu.simd import compiled, copy, integers
from raylora.kernels.cpu.threads import arguments, kernel, next_task, next_worker
from raylora.kernels.cpu.tiles import DOT_COLUMNS, LINE_FLOATS, PANEL, TILE_ROWS, multiply, pitch
from raylora.kernels.interface import Column

_RUN_BYTES = 40
_COLUMNS = len(Column)
_RANK, _A, _B = int(Column.RANK), int(Column.A), int(Column.B)


class ExpertsCall(NamedTuple):
    y: int
    x: int
    x_stride: int
    by_token: int
    # [experts, panels, depth, PANEL]
    weight: int
    bias: int
    bias_stride: int
    width: int
    depth: int
    # The row stride of a piece's inputs, once gathered.
    pitch: int
    slice_index: int
    # As in `Routing`.
    pairs: int
    pieces: int
    piece_count: int
    longest: int
    # A task is one of this many parts of a piece's columns.
    parts: int
    scratch: int
    scratch_bytes: int


def scratch_floats(longest: int, depth: int, max_rank: int) -> int:
    """What one thread needs: a piece's inputs, its runs, and one run's x @ A.T."""
    return longest * (pitch(depth) + _RUN_BYTES // 4) + LORA_TILE_ROWS * (max_rank + DOT_COLUMNS)


@compiled
def _find_runs(call: ExpertsCall, runs: int, expert: int, first: int, rows: int) -> tuple[int, int]:
    """Lists the rows that share an adapter as (first row, rows, rank, A, B).

    Returns how many such runs there are, and the sum of their ranks.
    """
    pairs, count, ranks, row = integers(call.pairs + 16 * first), 0, 0, 0
    while row < rows:
        tables, stop = pairs[2 * row + 1], row + 1
        while stop < min(rows, row + LORA_TILE_ROWS) and pairs[2 * stop + 1] == tables:
            stop += 1
        table = integers(tables + 8 * _COLUMNS * call.slice_index)
        if tables and table[_RANK]:
            run, rank = integers(runs + _RUN_BYTES * count), table[_RANK]
            run[0], run[1], run[2] = row, stop - row, rank
            run[3] = table[_A] + 4 * expert * rank * call.depth
            run[4] = table[_B] + 4 * expert * rank * call.width
            count, ranks = count + 1, ranks + rank
        row = stop
    return count, ranks


@kernel
def experts_linear(launch: int) -> None:
    call = arguments(launch, ExpertsCall)
    width, depth, stride = call.width, call.depth, call.pitch
    x = call.scratch + call.scratch_bytes * next_worker(launch)
    runs = x + 4 * call.longest * stride
    h, panels = runs + _RUN_BYTES * call.longest, (width + PANEL - 1) // PANEL
    task = next_task(launch)
    while task < call.piece_count * call.parts:
        piece, part = integers(call.pieces + 24 * (task // call.parts)), task % call.parts
        expert, first, rows = piece[0], piece[1], piece[2]
        for row in range(rows):
            own = integers(call.pairs)[2 * (first + row)] if call.by_token else first + row
            copy(x + 4 * row * stride, call.x + 4 * own * call.x_stride, depth)
        count, ranks = _find_runs(call, runs, expert, first, rows)
        low, high = part * panels // call.parts, (part + 1) * panels // call.parts
        y, bias = call.y + 4 * first * width, call.bias + 4 * expert * call.bias_stride
        # The runs' matrices are prefetched one after another, at an even pace over the panels.
        steps, tiles = (high - low) * depth, (rows + TILE_ROWS - 1) // TILE_ROWS
        pace = min(LINE_FLOATS, ranks * (depth + width) // (steps * tiles) + 1) * tiles
        matrix, fetch_at, unfetched = 0, x, 0
        for panel in range(low, high):
            column, k = panel * PANEL, 0
            while k < depth:
                if unfetched == 0 and matrix < 2 * count:
                    run, is_b = integers(runs + _RUN_BYTES * (matrix // 2)), matrix % 2
                    fetch_at, unfetched = run[3 + is_b], run[2] * (width if is_b else depth)
                    matrix += 1
                span = min(DEPTH_CHUNK, depth - k)
                if unfetched:
                    span = min(span, (unfetched + pace - 1) // pace)
                fetched, c = min(unfetched, span * pace), y + 4 * column
                w = call.weight + 4 * ((expert * panels + panel) * depth + k) * PANEL
                start, start_stride = (c, width) if k else (bias + 4 * column, 0)
                matrices = (c, width, start, start_stride, x + 4 * k, stride, w, PANEL)
                sizes = (rows, min(PANEL, width - column), span)
                streams = ((w + 4 * depth * PANEL, span * PANEL), (fetch_at, fetched))
                multiply(*(matrices + sizes + streams))
                k, fetch_at, unfetched = k + span, fetch_at + 4 * fetched, unfetched - fetched
        column, columns = low * PANEL, min(width, high * PANEL) - low * PANEL
        for index in range(count):
            run = integers(runs + _RUN_BYTES * index)
            outputs = (y + 4 * (run[0] * width + column), width)
            inputs, b = (x + 4 * run[0] * stride, stride), (run[4] + 4 * column, width)
            shrink_and_expand(
                outputs, inputs, run[3], b, (run[1], columns, depth, run[2]), h, False
            )
        task = next_task(launch)
