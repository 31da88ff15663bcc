"""A run of rows through one adapter's matrices, which are read where they lie."""

from raylora.kernels.cpu.simd import LANES, compiled, integers, load, store
from raylora.kernels.cpu.tiles import DOT_COLUMNS, DOT_ROWS, TILE_ROWS, dot_tile, multiply
from raylora.kernels.operands import ABSENT, Column

# The most rows of one adapter that are shrunk and expanded together.
LORA_TILE_ROWS = 2 * TILE_ROWS

RANK, A, B, _GAIN, _SHIFT = (int(column) for column in Column)
_COLUMNS = len(Column)


def shrunk_floats(max_rank: int) -> int:
    """The scratch space of `shrink_and_expand`."""
    return LORA_TILE_ROWS * (max_rank + DOT_COLUMNS)


@compiled
def slice_entry(table: int, index: int) -> int:
    """The address of one slice's row in an adapter's table."""
    return table + 8 * _COLUMNS * index


@compiled
def shrink_and_expand(
    y: tuple[int, int],
    start: tuple[int, int],
    x: tuple[int, int],
    a: int,
    b: tuple[int, int],
    sizes: tuple[int, int, int, int],
    h: int,
    beyond: bool,
) -> None:
    """y = start + x @ a.T @ b, by way of the scratch space `h`. Pairs: an address, a row stride.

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
        matrices = y + (y if r else start) + (h + 4 * r, h_stride, w, b[1])
        rest = (rows, columns, ranks, (following, half), (following + 4 * half, half))
        multiply(*(matrices + rest))


@compiled
def adapt_row(y: int, update: int, width: int, entry: int) -> None:
    """Turns one slice's base output into its adapter's, given x @ A.T @ B."""
    rank, gain, shift = integers(entry)[RANK], integers(entry)[_GAIN], integers(entry)[_SHIFT]
    for i in range(0, width if rank or gain != ABSENT or shift != ABSENT else 0, LANES):
        v = load(y, i, width - i, 0.0)
        if rank:
            v = v + load(update, i, width - i, 0.0)
        if gain != ABSENT:
            v = v + v * load(gain, i, width - i, 0.0)
        if shift != ABSENT:
            v = v + load(shift, i, width - i, 0.0)
        store(y, i, width - i, v)
