"""What follows a linear layer, done to each of its rows while that is still in the cache."""

from typing import NamedTuple

import numpy as np

from raylora.kernels.cpu.pointwise import add_row, gate_row, gelu_row, rms_row, rope_row
from raylora.kernels.cpu.simd import compiled

NOTHING, GELU, GATE, ADD, ROTATE = range(5)


class Epilogue(NamedTuple):
    kind: int = NOTHING
    # GATE's output, or the residual that ADD adds to. Both are contiguous.
    other: int = 0
    # GATE: as `gate_row` takes them.
    linear: float = 0.0
    cubic: float = 0.0
    # ROTATE: a row starts with the heads of q and then k. Their norms' weights are 0 if absent.
    heads: int = 0
    kv_heads: int = 0
    dim: int = 0
    cos: int = 0
    sin: int = 0
    q_norm: int = 0
    k_norm: int = 0
    eps: float = 0.0


@compiled
def run_epilogue(then: Epilogue, y: int, row: int, width: int) -> None:
    """`y` is the address of that row."""
    if then.kind == GELU:
        gelu_row(y, width)
    elif then.kind == GATE:
        gate_row(then.other + 4 * row * (width // 2), y, width // 2, then.linear, then.cubic)
    elif then.kind == ADD:
        add_row(then.other + 4 * row * width, y, width)
    elif then.kind == ROTATE:
        heads, dim = then.heads + then.kv_heads, then.dim
        for head in range(heads if then.q_norm else 0):
            own, weight = y + 4 * head * dim, then.q_norm if head < then.heads else then.k_norm
            rms_row(own, own, dim, weight, then.eps, np.float32(0.0))
        rope_row(y, dim, heads, dim, then.cos + 4 * row * dim, then.sin + 4 * row * dim)
