"""Each expert's matmul over the pairs routed to it, and each pair's adapter on top of it."""

from typing import NamedTuple

from raylora.kernels.cpu.lora import (
    LORA_TILE_ROWS,
    RANK,
    A,
    B,
    shrink_and_expand,
    shrunk_floats,
    slice_entry,
)
from raylora.kernels.cpu.panels import GROUP, Layout, multiply_panel, stage_row, widened_floats
from raylora.kernels.cpu.simd import compiled, copy, integers
from raylora.kernels.cpu.threads import arguments, kernel, next_task, next_worker
from raylora.kernels.cpu.tiles import LINE_FLOATS, PANEL, pace, pitch

_RUN_BYTES = 40


class ExpertsCall(NamedTuple):
    """The weights' `Layout` follows these."""

    y: int
    x: int
    x_stride: int
    by_token: int
    # [experts, panels]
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


_LAYOUT_AT = 8 * len(ExpertsCall._fields)


def scratch_floats(longest: int, depth: int, layout: Layout, max_rank: int) -> int:
    """What one thread needs: a piece's inputs, those converted, its runs, and room to multiply."""
    converted = layout.pitch if layout.convert else 0
    room = max(shrunk_floats(max_rank), widened_floats(layout, longest, depth) + LINE_FLOATS)
    return longest * (pitch(depth) + (converted + _RUN_BYTES) // 4) + room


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
        table = integers(slice_entry(tables, call.slice_index))
        if tables and table[RANK]:
            run, rank = integers(runs + _RUN_BYTES * count), table[RANK]
            run[0], run[1], run[2] = row, stop - row, rank
            run[3] = table[A] + 4 * expert * rank * call.depth
            run[4] = table[B] + 4 * expert * rank * call.width
            count, ranks = count + 1, ranks + rank
        row = stop
    return count, ranks


@kernel
def experts_linear(launch: int) -> None:
    call, layout = arguments(launch, ExpertsCall), arguments(launch + _LAYOUT_AT, Layout)
    width, depth, stride = call.width, call.depth, call.pitch
    x = call.scratch + call.scratch_bytes * next_worker(launch)
    staged = x + 4 * call.longest * stride if layout.convert else x
    runs = staged + call.longest * layout.pitch
    h, panels = runs + _RUN_BYTES * call.longest, (width + PANEL - 1) // PANEL
    task = next_task(launch)
    while task < call.piece_count * call.parts:
        piece, part = integers(call.pieces + 24 * (task // call.parts)), task % call.parts
        expert, first, rows = piece[0], piece[1], piece[2]
        for row in range(rows):
            own = integers(call.pairs)[2 * (first + row)] if call.by_token else first + row
            copy(x + 4 * row * stride, call.x + 4 * own * call.x_stride, depth)
            if layout.convert:
                stage_row(layout, staged + row * layout.pitch, x + 4 * row * stride, depth)
        count, ranks = _find_runs(call, runs, expert, first, rows)
        low, high = part * panels // call.parts, (part + 1) * panels // call.parts
        y, bias = call.y + 4 * first * width, call.bias + 4 * expert * call.bias_stride
        # The runs' matrices are prefetched one after another, at an even pace over the panels.
        steps, tiles = (high - low) * depth, (rows + layout.tile_rows - 1) // layout.tile_rows
        each_group = GROUP * pace(4 * ranks * (depth + width), steps, tiles * layout.most_pace)
        matrix, fetch_at, unfetched = 0, x, 0
        for panel in range(low, high):
            column, k = panel * PANEL, 0
            w = call.weight + (expert * panels + panel) * layout.panel_bytes
            while k < depth:
                if unfetched == 0 and matrix < 2 * count:
                    run, is_b = integers(runs + _RUN_BYTES * (matrix // 2)), matrix % 2
                    fetch_at, unfetched = run[3 + is_b], 4 * run[2] * (width if is_b else depth)
                    matrix += 1
                groups = (depth - k + GROUP - 1) // GROUP
                if unfetched:
                    groups = min(groups, (unfetched + each_group - 1) // each_group)
                stop, fetched = min(depth, k + groups * GROUP), min(unfetched, groups * each_group)
                c, inputs = (y + 4 * column, width), (staged, layout.pitch)
                sizes, beside = (rows, width - column, k, stop), (fetch_at, fetched)
                multiply_panel(
                    layout, c, bias + 4 * column, inputs, w, sizes, beside, (h + 63) & -64
                )
                k, fetch_at, unfetched = stop, fetch_at + fetched, unfetched - fetched
        column, columns = low * PANEL, min(width, high * PANEL) - low * PANEL
        for index in range(count):
            run = integers(runs + _RUN_BYTES * index)
            outputs = (y + 4 * (run[0] * width + column), width)
            inputs, b = (x + 4 * run[0] * stride, stride), (run[4] + 4 * column, width)
            sizes = (run[1], columns, depth, run[2])
            shrink_and_expand(outputs, outputs, inputs, run[3], b, sizes, h, False)
        task = next_task(launch)
