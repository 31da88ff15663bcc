"""Panels of floats. 16-bit ones are widened as they are read, which is exact."""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils

from raylora.kernels.cpu.panels import GROUP, Layout, TileCall, emit_tile
from raylora.kernels.cpu.simd import (
    FEATURES,
    FLOAT,
    INT,
    LANES,
    VECTOR,
    WORDS,
    Emitter,
    integers,
    prefetch,
    shorts,
)
from raylora.kernels.cpu.threads import emitted, kernel
from raylora.kernels.cpu.tiles import LINE_FLOATS, PANEL, TILE_ROWS, pitch

# Without F16C, LLVM would call a library for each float16.
_NARROW_TYPES = (torch.bfloat16, torch.float16) if "f16c" in FEATURES else (torch.bfloat16,)
_GATHER_LEAD = 32
_COMPARED_AT_ONCE = 1 << 20


class FloatPanels(NamedTuple):
    """A panel is [in, PANEL]. In bfloat16, columns i and LANES + i share a 32-bit word."""

    dtype: torch.dtype

    def layout(self, depth: int) -> Layout:
        line = PANEL * self.dtype.itemsize
        sizes = (4 * GROUP, GROUP * line, depth * line, 4 * pitch(depth))
        tile, *widening = (each.address for each in _kernels(self.dtype))
        return Layout(tile, TILE_ROWS, 4 * LINE_FLOATS, 0, *sizes, *widening)

    def write(self, panels: torch.Tensor, weights: torch.Tensor) -> None:
        self._by_column(panels).copy_(weights.unflatten(1, (2, LANES)))

    def rows(self, panels: torch.Tensor, indices: torch.Tensor, depth: int) -> torch.Tensor:
        # A row has one element in each of its panel's lines, and torch would wait for each.
        columns = self._by_column(panels)
        wanted = indices.numpy()
        place = np.unravel_index(wanted, columns.shape[:3])  # It refuses one out of bounds.
        starts = np.dot(columns.stride()[:3], place) * self.dtype.itemsize + panels.data_ptr()
        rows = torch.empty(len(wanted), depth, dtype=self.dtype, device="cpu")
        call = (rows.data_ptr(), starts.ctypes.data, len(wanted), depth, self.dtype.itemsize // 2)
        fields = np.array(call, np.int64)
        _gather.ctypes(fields.ctypes.data)
        return rows.float()

    def _by_column(self, panels: torch.Tensor) -> torch.Tensor:
        """A view as [panels, 2, LANES, in]."""
        if self.dtype == torch.bfloat16:
            return panels.view(self.dtype).unflatten(1, (-1, LANES, 2)).permute(0, 3, 2, 1)
        return panels.view(self.dtype).unflatten(1, (-1, 2, LANES)).permute(0, 2, 3, 1)


@kernel
def _gather(fields: int) -> None:
    """Copies columns of panels, from their addresses, to rows. An element is 1 or 2 shorts."""
    given = integers(fields)
    target, starts, depth, size = shorts(given[0]), integers(given[1]), given[3], given[4]
    for row in range(given[2]):
        for k in range(depth):
            prefetch(starts[row] + 2 * size * PANEL * (k + _GATHER_LEAD))
            for i in range(size):
                target[(row * depth + k) * size + i] = shorts(starts[row])[k * size * PANEL + i]


def narrowest_floats(weights: torch.Tensor) -> FloatPanels:
    """The smallest that holds [count, out, in] exactly, whatever type it was loaded in."""
    if weights.dtype in _NARROW_TYPES:
        return FloatPanels(weights.dtype)
    rows = max(1, _COMPARED_AT_ONCE // weights.shape[2])
    for dtype in _NARROW_TYPES:
        pieces = (piece for weight in weights for piece in weight.split(rows))
        if all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in pieces):
            return FloatPanels(dtype)
    return FloatPanels(torch.float32)


def _widened(emit: Emitter, dtype: torch.dtype, w: Any, k: Any) -> list[Any]:
    """The two vectors of a panel's line `k`."""
    builder, size = emit.builder, LANES * dtype.itemsize
    line = builder.add(w, builder.mul(k, INT(2 * size)))
    if dtype == torch.float32:
        return [emit.read(line, v * size, VECTOR) for v in range(2)]
    if dtype == torch.float16:
        halves = ir.VectorType(ir.HalfType(), LANES)
        return [builder.fpext(emit.read(line, v * size, halves), VECTOR) for v in range(2)]
    pairs = emit.read(line, 0, WORDS)
    low = builder.shl(pairs, WORDS([16] * LANES))
    high = builder.and_(pairs, WORDS([-1 << 16] * LANES))
    return [builder.bitcast(low, VECTOR), builder.bitcast(high, VECTOR)]


def _step(dtype: torch.dtype, emit: Emitter, call: TileCall, k: Any, sums: list[Any]) -> list[Any]:
    call.prefetch(emit, k)
    ws, updated = _widened(emit, dtype, call.w, k), []
    for row, x in enumerate(call.x_rows(emit, len(sums) // 2)):
        factor = emit.splat(emit.builder.load(emit.pointer(x, k, FLOAT)))
        pairs = zip(ws, sums[2 * row :], strict=False)
        updated += [emit.settle(emit.multiply_add(factor, *pair)) for pair in pairs]
    return updated


def _widen(dtype: torch.dtype, builder: Any, fields: Any) -> None:
    emit = Emitter(builder)
    target, w, depth = (emit.read(fields, 8 * i, INT) for i in range(3))
    with cgutils.for_range(builder, depth) as loop:
        line = emit.pointer(target, builder.mul(loop.index, INT(PANEL)))
        for v, value in enumerate(_widened(emit, dtype, w, loop.index)):
            emit.store(value, emit.pointer(line, v * LANES))


@cache
def _kernels(dtype: torch.dtype) -> tuple[Any, ...]:
    """The tile; and for a 16-bit type, `Layout.widen` and `Layout.wide_tile`."""
    name = str(dtype).removeprefix("torch.")
    tile = emitted(f"{name}_tile", partial(emit_tile, TILE_ROWS, 1, partial(_step, dtype)))
    if dtype == torch.float32:
        return (tile,)
    return tile, emitted(f"widen_{name}", partial(_widen, dtype)), *_kernels(torch.float32)
