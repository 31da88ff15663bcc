"""The start-up check for a GPU: each kernel against plain torch.

A card, a driver or a compiler that raylora has never met must not give wrong rows silently.
Running the check also compiles the kernels before the first row.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch

from raylora.kernels.interface import (
    ABSENT,
    BANK_ALIGNMENT,
    BASE_SLOT,
    Column,
    Kernels,
    LayerSizes,
    Segments,
    Sequences,
    Site,
)
from raylora.kernels.reference import ReferenceKernels, difference
from raylora.kernels.triton.attention import MIN_SPLIT_KEYS
from raylora.kernels.triton.lora import MAX_SHORT_ROWS

# The reference would take gigabytes to reach past a longer window.
_LONGEST_WINDOW = 8192

Results = Iterator[tuple[str, torch.Tensor]]


def kernel_fault(kernels: Kernels, layer: LayerSizes) -> str | None:
    """Every kernel, at these sizes, against the reference in float32: what is wrong, or None."""
    reference = ReferenceKernels(kernels.device, torch.float32)
    actual, expected = (
        _Probe(each, kernels.dtype, layer).results() for each in (kernels, reference)
    )
    with torch.inference_mode():
        for (name, result), (_, wanted) in zip(actual, expected, strict=True):
            if fault := difference(name, result, wanted, kernels.dtype):
                return fault
    return None


class _Probe:
    """Runs one backend on seeded inputs that `precision` holds exactly."""

    def __init__(self, kernels: Kernels, precision: torch.dtype, layer: LayerSizes) -> None:
        self._kernels = kernels
        self._precision = precision
        self._layer = layer
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def results(self) -> Results:
        yield from self._lora()
        yield from self._attention()
        yield from self._pointwise()

    def _noise(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._kernels.device)
        return (values * scale).to(self._precision).to(self._kernels.dtype)

    def _lora(self) -> Results:
        kernels, (depth, (heads, kv_heads, dim), *_) = self._kernels, self._layer
        widths = (heads * dim, kv_heads * dim, kv_heads * dim)
        # Each slice of each adapter reads its own stretch of one block of noise.
        ranks = np.array([[24, 24, 24], [3, 0, 16]])
        size = 24 * max(depth, *widths) + 16 * 3 * len(Column)
        room = size * kernels.dtype.itemsize + -size * kernels.dtype.itemsize % BANK_ALIGNMENT
        bank = kernels.new_bank(2, 3, 2 * room)
        for slot in range(2):
            table = 16 * np.arange(3 * len(Column), dtype=np.int64).reshape(3, -1)
            table[:, Column.RANK] = ranks[slot]
            if slot == 0:
                table[:, Column.GAIN :] = ABSENT
            bank.place(
                slot, slot * room, self._noise(size, scale=(24 * depth) ** -0.25).cpu(), table
            )
        packed = kernels.pack(self._noise(sum(widths), depth, scale=depth**-0.5))
        for longest in (17, MAX_SHORT_ROWS):
            segments = Segments(_ints(1, 2, longest), _ints(0, BASE_SLOT, 1))
            x, plan = self._noise(3 + longest, depth), kernels.plan_lora(segments, bank)
            yield f"LoRA over {len(x)} rows", packed.linear(x, None, Site(0, widths), plan)

    def _attention(self) -> Results:
        kernels, layer, options = self._kernels, self._layer, self._layer.options
        heads, kv_heads, dim = layer.attention
        # Well past the window, and long enough for decoding to split it.
        beyond = 2 * MIN_SPLIT_KEYS + 3 if layer.block_size else 70
        prompts = _ints(1, options.window * (options.window <= _LONGEST_WINDOW) + beyond)
        steps = {"attention": Sequences(prompts, _ints(0, 0), None)}
        cache = None
        if layer.block_size:
            blocks = int(prompts[1]) // layer.block_size + 1
            cache = kernels.new_cache(layer.attention, 2 * blocks, layer.block_size)
            tables = np.arange(2 * blocks, dtype=np.int32)[::-1].reshape(2, -1).copy()
            steps = {
                "prefill attention": Sequences(prompts, _ints(0, 0), tables),
                "decode attention": Sequences(_ints(1, 1), prompts, tables),
            }
        # Scores that are small make every key count. Only large ones show a softcap.
        spreads = (1.0, options.softcap / 2) if options.softcap else (1.0,)
        for spread, (name, sequences) in product(spreads, steps.items()):
            scale = (spread / options.scale / dim**0.5) ** 0.5
            rows = int(sequences.query_lens.sum())
            fused = self._noise(rows, heads + 2 * kv_heads, dim, scale=scale)
            q, k, v = fused.split([heads, kv_heads, kv_heads], dim=1)
            plan = kernels.plan_attention(sequences, layer.attention)
            yield name, kernels.attention(q, k, v, cache, plan, options)

    def _pointwise(self) -> Results:
        kernels, (width, shape, _, decoder, _) = self._kernels, self._layer
        if not decoder:
            return
        dim = shape.head_dim
        yield "RMS norm", kernels.rms_norm(self._noise(5, width), self._noise(width), 1e-5, 1.0)
        yield "SiLU gating", kernels.act_and_mul(self._noise(5, 2 * width), "silu")
        yield "GELU gating", kernels.act_and_mul(self._noise(5, 2 * width), "gelu_tanh")
        heads = self._noise(5, shape.heads, dim)
        kernels.rope(heads, self._noise(5, dim), self._noise(5, dim))
        yield "RoPE", heads


def _ints(*values: int) -> np.ndarray:
    return np.array(values, np.int32)
