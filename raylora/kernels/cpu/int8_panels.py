"""Panels of int8 weights, which multiply activations that are rounded to int8 as they come.

Each GROUP of a row's inputs has a scale of its own, on both sides, so an outlier costs only its
own group precision, and no row's rounding depends on another's. A group's products are summed
exactly, as integers.
"""

from functools import cache, partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from llvmlite import binding, ir
from numba import types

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
    primitive,
)
from raylora.kernels.cpu.threads import emitted, kernel
from raylora.kernels.cpu.tiles import LINE_FLOATS, PANEL, pitch

HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES

# A row has two vectors of integer sums and two of floats.
_TILE_ROWS = 6 if LANES == 16 else 3
_PREFETCH_EVERY = 4
_LARGEST = 127
# VNNI takes one side unsigned, so weights are stored with this added.
_OFFSET = 128
# A row's group is its int8 inputs, their scale, and an int32 that takes _OFFSET back.
_ROW_GROUP_BYTES = GROUP + 8
# A panel's group is uint8 [GROUP / 4, PANEL, 4], and then its columns' scales.
_SCALES_AT = GROUP * PANEL
_PANEL_GROUP_BYTES = _SCALES_AT + 4 * PANEL
_WORD = WORDS.element
# The bits of 2^-100, so that a group of zeros has a scale to divide by.
_LEAST_PEAK = WORDS([27 << 23] * LANES)
# Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
_ROUNDER = VECTOR([12582912.0] * LANES)


class Int8Panels:
    def layout(self, depth: int) -> Layout:
        groups, (tile, convert) = -(-depth // GROUP), _kernels()
        sizes = (_ROW_GROUP_BYTES, _PANEL_GROUP_BYTES, groups * _PANEL_GROUP_BYTES)
        stride = 4 * pitch(groups * _ROW_GROUP_BYTES // 4)
        most_pace = 4 * LINE_FLOATS // _PREFETCH_EVERY
        return Layout(tile.address, _TILE_ROWS, most_pace, convert.address, *sizes, stride)

    def write(self, panels: torch.Tensor, weights: torch.Tensor) -> None:
        values, scales = _by_column(panels)
        groups = F.pad(weights.float(), (0, -weights.shape[2] % GROUP)).unflatten(2, (-1, GROUP))
        scales.copy_(groups.abs().amax(dim=3) / _LARGEST)
        rounded = (groups / scales[..., None]).nan_to_num_(0).round_().clamp_(-_LARGEST, _LARGEST)
        values.copy_(rounded.add_(_OFFSET).unflatten(3, (-1, 4)))

    def rows(self, panels: torch.Tensor, indices: torch.Tensor, depth: int) -> torch.Tensor:
        values, scales = (part[indices // PANEL, indices % PANEL] for part in _by_column(panels))
        rows = values.flatten(2).float().sub_(_OFFSET).mul_(scales[..., None])
        return rows.flatten(1)[:, :depth].contiguous()


def _by_column(panels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views as uint8 [panels, PANEL, groups, GROUP / 4, 4] and float32 [panels, PANEL, groups]."""
    groups = panels.unflatten(1, (-1, _PANEL_GROUP_BYTES))
    values = groups[..., :_SCALES_AT].unflatten(2, (-1, PANEL, 4)).permute(0, 3, 1, 2, 4)
    return values, groups[..., _SCALES_AT:].view(torch.float32).mT


def _dot(emit: Emitter, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Adds to each 32-bit lane the four products of its bytes."""
    builder = emit.builder
    if HAS_VNNI:
        # Written out, since the intrinsic's types differ among LLVM's versions.
        prefix, kind = ("", "v") if LANES == 16 else ("{vex} ", "x")
        shape, text = ir.FunctionType(WORDS, [WORDS] * 3), f"{prefix}vpdpbusd $3, $2, $0"
        constraints = f"={kind},0,{kind},{kind},~{{memory}}"
        return builder.asm(shape, text, constraints, [sums, unsigned, signed], side_effect=True)
    shorts, wide = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(_WORD, 2 * LANES)
    eight = shorts([8] * 2 * LANES)
    unsigned, signed = builder.bitcast(unsigned, shorts), builder.bitcast(signed, shorts)
    # The high bytes, and then the low ones. On x86 each round is one pmaddwd.
    for a, b in ((unsigned, signed), (builder.shl(unsigned, eight), builder.shl(signed, eight))):
        a, b = builder.lshr(a, eight), builder.ashr(b, eight)
        products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
        halves = (emit.pick(products, products, list(range(i, 2 * LANES, 2))) for i in range(2))
        sums = builder.add(sums, builder.add(*halves))
    return emit.settle(sums)


def _step(emit: Emitter, call: TileCall, group: Any, sums: list[Any]) -> list[Any]:
    builder = emit.builder
    w = builder.add(call.w, builder.mul(group, INT(_PANEL_GROUP_BYTES)))
    offset = builder.mul(group, INT(_ROW_GROUP_BYTES))
    xs = [builder.add(x, offset) for x in call.x_rows(emit, len(sums) // 2)]
    totals = [emit.splat(emit.read(x, GROUP + 4, _WORD)) for x in xs for _ in range(2)]

    for k in range(0, GROUP, 4):
        if k % _PREFETCH_EVERY == 0:
            call.prefetch(emit, builder.add(builder.mul(group, INT(GROUP)), INT(k)))
        ws = [emit.read(w, k * PANEL + 4 * LANES * v, WORDS) for v in range(2)]
        for row, x in enumerate(xs):
            inputs = emit.splat(emit.read(x, k, _WORD))
            for v in range(2):
                totals[2 * row + v] = _dot(emit, totals[2 * row + v], ws[v], inputs)
    scales, updated = [emit.read(w, _SCALES_AT + 4 * LANES * v, VECTOR) for v in range(2)], []
    for index, (total, before) in enumerate(zip(totals, sums, strict=True)):
        scaled = builder.fmul(builder.sitofp(total, VECTOR), scales[index % 2])
        factor = emit.splat(emit.read(xs[index // 2], GROUP, FLOAT))
        updated.append(emit.settle(emit.multiply_add(scaled, factor, before)))
    return updated


@primitive(types.void(types.int64, types.int64, types.int64))
def _round_group(builder: Any, target: Any, source: Any, count: Any) -> None:
    """From `count` floats, or GROUP if that is less. NaN or infinity spreads through the scale."""
    emit, starts = Emitter(builder), range(0, GROUP, LANES)
    masks = [emit.mask(builder.sub(count, INT(i))) for i in starts]
    values = [emit.load(emit.pointer(source, i), m) for i, m in zip(starts, masks, strict=True)]
    # As integers, sizes keep their order, and NaN is the largest.
    sizes = [builder.and_(builder.bitcast(v, WORDS), WORDS([0x7FFFFFFF] * LANES)) for v in values]
    peak = reduce(partial(emit.call, f"llvm.umax.v{LANES}i32", WORDS), sizes, _LEAST_PEAK)
    peak = builder.bitcast(emit.call(f"llvm.vector.reduce.umax.v{LANES}i32", _WORD, peak), FLOAT)
    factor, total = emit.splat(builder.fdiv(FLOAT(_LARGEST), peak)), WORDS(None)

    def write(offset: int, value: Any) -> None:
        pointer = emit.pointer(target, offset, ir.IntType(8))
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)

    for start, value in zip(starts, values, strict=True):
        shifted = emit.multiply_add(value, factor, _ROUNDER)
        rounded = builder.sub(*(builder.bitcast(v, WORDS) for v in (shifted, _ROUNDER)))
        write(start, builder.trunc(rounded, ir.VectorType(ir.IntType(8), LANES)))
        total = builder.add(total, rounded)
    total = emit.call(f"llvm.vector.reduce.add.v{LANES}i32", _WORD, total)
    write(GROUP, builder.fmul(peak, FLOAT(1 / _LARGEST)))
    write(GROUP + 4, builder.mul(total, _WORD(-_OFFSET)))


def round_row(fields: int) -> None:
    target, source, depth = integers(fields)[0], integers(fields)[1], integers(fields)[2]
    for k in range(0, depth, GROUP):
        _round_group(target + k // GROUP * _ROW_GROUP_BYTES, source + 4 * k, depth - k)


@cache
def _kernels() -> tuple[Any, Any]:
    binding.initialize_native_asmparser()
    return emitted("int8_tile", partial(emit_tile, _TILE_ROWS, GROUP, _step)), kernel(round_row)
