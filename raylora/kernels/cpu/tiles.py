"""The innermost loops over plain float32 matrices, unrolled to keep their sums in registers."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from raylora.kernels.cpu.simd import INT, LANES, VECTOR, Emitter, compiled, integers, primitive
from raylora.kernels.cpu.threads import call_kernel, linked

# Two vectors by this many rows leave just enough registers (32 or 16) for the operands.
TILE_ROWS = 12 if LANES == 16 else 6
PANEL = 2 * LANES
DOT_ROWS = 4 if LANES == 16 else 2
DOT_COLUMNS = 4
LINE_FLOATS = 16


def pitch(depth: int) -> int:
    """A row stride of an odd number of cache lines, which spreads a tile's rows over L1's sets."""
    return (-(-depth // LINE_FLOATS) | 1) * LINE_FLOATS


def for_each_count(builder: Any, count: Any, most: int) -> Iterator[int]:
    """Yields 1 to `most`; what the caller emits for each runs when `count` has that value."""
    done = builder.append_basic_block()
    switch = builder.switch(count, done)
    for value in range(1, most + 1):
        block = builder.append_basic_block()
        switch.add_case(INT(value), block)
        builder.position_at_end(block)
        yield value
        builder.branch(done)
    builder.position_at_end(done)


def accumulate(
    builder: Any, steps: Any, sums: list[Any], add: Callable[[Any, list[Any]], list[Any]]
) -> list[Any]:
    """Emits `for step in range(steps): sums = add(step, sums)`."""
    cells = [cgutils.alloca_once_value(builder, value) for value in sums]
    with cgutils.for_range(builder, steps) as loop:
        updated = add(loop.index, [builder.load(cell) for cell in cells])
        for cell, value in zip(cells, updated, strict=True):
            builder.store(value, cell)
        body = builder.block
    # Unrolled, the loop needs more registers than there are, and runs at half the speed.
    module = builder.module
    rolled = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop_id = module.add_metadata([ir.MetaDataString(module, body.name), rolled])
    loop_id.operands = (loop_id, rolled)
    body.terminator.set_metadata("llvm.loop", loop_id)
    return [builder.load(cell) for cell in cells]


def _product_tile(vectors: int, masked: bool) -> Any:
    """c[:rows, :columns] = start[:rows, :columns] + x[:rows, :depth] @ w[:depth, :columns].

    Each matrix is an address and a row stride. Each step also moves two prefetch streams on.
    """

    @primitive(types.void(*[types.int64] * 15))
    def tile(builder: Any, *arguments: Any) -> None:
        c, c_stride, start, start_stride, x, x_stride, w, w_stride = arguments[:8]
        row_count, columns, depth, ahead, ahead_pace, beside, beside_pace = arguments[8:]
        emit = Emitter(builder)
        masks = [
            emit.mask(builder.sub(columns, INT(v * LANES))) if masked else None
            for v in range(vectors)
        ]

        def at(address: Any, stride: Any, row: Any, column: Any) -> Any:
            return emit.pointer(emit.pointer(address, builder.mul(stride, row)), column)

        for rows in for_each_count(builder, row_count, TILE_ROWS):
            cells = [(row, v) for row in range(rows) for v in range(vectors)]

            def add(k: Any, sums: list[Any], cells: list[tuple[int, int]] = cells) -> list[Any]:
                emit.prefetch(at(ahead, ahead_pace, k, 0))
                emit.prefetch(at(beside, beside_pace, k, 0))
                ws = [emit.load(at(w, w_stride, k, v * LANES), masks[v]) for v in range(vectors)]
                updated = []
                for row in range(len(cells) // vectors):
                    factor = emit.splat(builder.load(at(x, x_stride, INT(row), k)))
                    row_sums = zip(ws, sums[row * vectors :], strict=False)
                    updated += [emit.settle(emit.multiply_add(factor, *pair)) for pair in row_sums]
                return updated

            sums = [
                emit.load(at(start, start_stride, INT(r), v * LANES), masks[v]) for r, v in cells
            ]
            for (row, v), value in zip(cells, accumulate(builder, depth, sums, add), strict=True):
                emit.store(value, at(c, c_stride, INT(row), v * LANES), masks[v])

    return tile


_whole_panel = _product_tile(2, masked=False)
_part_of_panel = _product_tile(1, masked=True)


@compiled
def pace(amount: int, steps: int, most: int) -> int:
    """How much to prefetch in each step."""
    return min(most, (amount + steps - 1) // steps) if amount else 0


@linked
def _multiply(fields: int) -> None:
    given = integers(fields)
    c, c_stride, start, start_stride = given[0], given[1], given[2], given[3]
    x, x_stride, w, w_stride = given[4], given[5], given[6], given[7]
    rows, columns, depth = given[8], given[9], given[10]
    ahead, beside = (given[11], given[12]), (given[13], given[14])
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    steps = tiles * depth * ((columns + PANEL - 1) // PANEL)
    ahead_at, ahead_pace = ahead[0], pace(ahead[1], steps, LINE_FLOATS)
    beside_at, beside_pace = beside[0], pace(beside[1], steps, LINE_FLOATS)
    row = 0
    for tile in range(tiles):
        # Even tiles, since one of a row or two would leave the multipliers idle.
        height = (rows - row) // (tiles - tile)
        column = 0
        while column < columns:
            c_at = c + 4 * (row * c_stride + column)
            start_at = start + 4 * (row * start_stride + column)
            matrices = (c_at, c_stride, start_at, start_stride, x + 4 * row * x_stride, x_stride)
            sizes = (w + 4 * column, w_stride, height, columns - column, depth)
            streams = (ahead_at, ahead_pace, beside_at, beside_pace)
            arguments = matrices + sizes + streams
            if columns - column >= PANEL:
                _whole_panel(*arguments)
                column += PANEL
            else:
                _part_of_panel(*arguments)
                column += LANES
            ahead_at += 4 * ahead_pace * depth
            beside_at += 4 * beside_pace * depth
        row += height


@compiled
def multiply(
    c: int,
    c_stride: int,
    start: int,
    start_stride: int,
    x: int,
    x_stride: int,
    w: int,
    w_stride: int,
    rows: int,
    columns: int,
    depth: int,
    ahead: tuple[int, int],
    beside: tuple[int, int],
) -> None:
    """c = start + x @ w, for any sizes. A `start_stride` of 0 repeats one row: a bias, or zeros.

    Meanwhile it prefetches `ahead` and `beside`, each an address and a count of floats, so that
    memory is busy while the multipliers are.
    """
    matrices = (c, c_stride, start, start_stride, x, x_stride, w, w_stride)
    call_kernel(_multiply(), (*matrices, rows, columns, depth, *ahead, *beside))


@primitive(types.void(*[types.int64] * 9))
def dot_tile(builder: Any, *arguments: Any) -> None:
    """c[:rows, :DOT_COLUMNS] = x[:rows, :depth] @ w[:DOT_COLUMNS, :depth].T, with w contiguous.

    Rows of w past `columns` are not read; their results repeat the last one's. What lies
    `lead` floats beyond each piece of w is prefetched.
    """
    c, c_stride, x, x_stride, w, row_count, columns, depth, lead = arguments
    emit = Emitter(builder)
    last = builder.sub(columns, INT(1))
    clamped = [emit.smaller(INT(column), last) for column in range(DOT_COLUMNS)]
    w_rows = [emit.pointer(w, builder.mul(column, depth)) for column in clamped]
    # The last step is masked, and has from 1 to LANES floats.
    whole = builder.sdiv(builder.sub(depth, INT(1)), INT(LANES))
    tail = emit.mask(builder.sub(depth, builder.mul(whole, INT(LANES))))
    for rows in for_each_count(builder, row_count, DOT_ROWS):
        x_rows = [emit.pointer(x, builder.mul(x_stride, INT(row))) for row in range(rows)]

        def add(
            step: Any, sums: list[Any], mask: Any = None, x_rows: list[Any] = x_rows
        ) -> list[Any]:
            k = builder.mul(step, INT(LANES))
            for row in w_rows:
                emit.prefetch(emit.pointer(row, builder.add(k, lead)))
            xs = [emit.load(emit.pointer(row, k), mask) for row in x_rows]
            ws = [emit.load(emit.pointer(row, k), mask) for row in w_rows]
            pairs = [(a, b) for a in xs for b in ws]
            return [emit.multiply_add(a, b, s) for (a, b), s in zip(pairs, sums, strict=True)]

        sums = accumulate(builder, whole, [VECTOR(None)] * (rows * DOT_COLUMNS), add)
        totals = _totals(emit, add(whole, sums, tail))
        for row in range(rows):
            own = emit.pick(totals, totals, [row * DOT_COLUMNS + i for i in range(DOT_COLUMNS)])
            pointer = emit.pointer(c, builder.mul(c_stride, INT(row)))
            builder.store(own, builder.bitcast(pointer, own.type.as_pointer()), align=4)


def _totals(emit: Emitter, vectors: list[Any]) -> Any:
    """Lane i is the sum of `vectors[i]`, in an order that is the same for any number of them."""
    even, odd = list(range(0, 2 * LANES, 2)), list(range(1, 2 * LANES, 2))
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [emit.builder.fadd(emit.pick(*two, even), emit.pick(*two, odd)) for two in pairs]
    return vectors[0]
