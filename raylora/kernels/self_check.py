"""The start-up check for a GPU: each kernel against plain torch.

A card, a driver or a compiler that raylora has never met must not give wrong rows silently.
Running the check also compiles the kernels before the first row.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch

from raylora.kernels.interface import Kernels, LinearCall
from raylora.kernels.operands import (
    ABSENT,
    BANK_ALIGNMENT,
    BASE_SLOT,
    NO_STATE,
    Column,
    ConvSizes,
    DeltaRuleSizes,
    ExpertsSizes,
    KernelUse,
    LayerSizes,
    RelativeBias,
    Rotary,
    Segments,
    Sequences,
    Site,
)
from raylora.kernels.reference import ReferenceKernels, difference
from raylora.kernels.triton.attention import MIN_SPLIT_KEYS
from raylora.kernels.triton.lora import MAX_SHORT_ROWS
from raylora.kernels.triton.routing import BLOCK_PAIRS, SHORT_ROWS
from raylora.kernels.triton.states import CHUNK

# The reference would take gigabytes to reach past a longer window.
_LONGEST_WINDOW = 8192
# Real experts would take gigabytes too. Fewer and narrower ones compile to the same kernels.
_MOST_EXPERTS = 16
_EXPERT_WIDTH = 256
_BIAS_BUCKETS = 32
_STATES = 5

Results = Iterator[tuple[str, torch.Tensor]]


def kernel_fault(kernels: Kernels, use: KernelUse) -> str | None:
    """The kernels of this use against the reference in float32: what is wrong, or None."""
    reference = ReferenceKernels(kernels.device, torch.float32)
    actual, expected = (_Probe(each, kernels.dtype).results(use) for each in (kernels, reference))
    with torch.inference_mode():
        for (name, result), (_, wanted) in zip(actual, expected, strict=True):
            if fault := difference(name, result, wanted, kernels.dtype):
                return fault
    return None


class _Probe:
    """Runs one backend on seeded inputs that `precision` holds exactly."""

    def __init__(self, kernels: Kernels, precision: torch.dtype) -> None:
        self._kernels = kernels
        self._precision = precision
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def results(self, use: KernelUse) -> Results:
        if isinstance(use, ConvSizes):
            yield from self._conv(use)
        elif isinstance(use, DeltaRuleSizes):
            yield from self._delta_rule(use)
        elif isinstance(use, ExpertsSizes):
            yield from self._experts(use)
        else:
            yield from self._lora(use)
            yield from self._attention(use)
            yield from self._pointwise(use)
            yield from self._fused(use)

    def _noise(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> torch.Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._kernels.device)
        return (values * scale + mean).to(self._precision).to(self._kernels.dtype)

    def _bank(self, depth: int, widths: Sequence[int], experts: int = 0) -> Any:
        """Two adapters of three slices. Each slice reads its own stretch of one block of noise."""
        kernels, ranks = self._kernels, np.array([[24, 24, 24], [3, 0, 16]])
        size = 24 * max(depth, *widths) * max(experts, 1) + 16 * 3 * len(Column)
        room = size * kernels.dtype.itemsize + -size * kernels.dtype.itemsize % BANK_ALIGNMENT
        bank = kernels.new_bank(2, 3, 2 * room)
        for slot in range(2):
            table = 16 * np.arange(3 * len(Column), dtype=np.int64).reshape(3, -1)
            table[:, Column.RANK] = ranks[slot]
            if slot == 0 or experts:
                table[:, Column.GAIN :] = ABSENT
            bank.place(
                slot, slot * room, self._noise(size, scale=(24 * depth) ** -0.25).cpu(), table
            )
        return bank

    def _lora(self, layer: LayerSizes) -> Results:
        kernels, (depth, (heads, kv_heads, dim), *_) = self._kernels, layer
        widths = (heads * dim, kv_heads * dim, kv_heads * dim)
        bank = self._bank(depth, widths)
        packed = kernels.pack(self._noise(sum(widths), depth, scale=depth**-0.5))
        for longest in (17, MAX_SHORT_ROWS):
            segments = Segments(_ints(1, 2, longest), _ints(0, BASE_SLOT, 1))
            x, plan = self._noise(3 + longest, depth), kernels.plan_lora(segments, bank)
            yield f"LoRA over {len(x)} rows", packed.linear(x, None, Site(0, widths), plan)

    def _fused(self, layer: LayerSizes) -> Results:
        kernels, width = self._kernels, layer.hidden_size
        heads, kv_heads, dim = shape = layer.attention
        bank = self._bank(width, (width, heads * dim))

        def call(plan: Any, rows: int, *widths: int) -> LinearCall:
            packed = kernels.pack(self._noise(sum(widths), width, scale=width**-0.5))
            return LinearCall(packed, self._noise(rows, width), None, Site(0, widths), plan)

        for longest in (17, MAX_SHORT_ROWS):
            segments = Segments(_ints(1, 2, longest), _ints(0, BASE_SLOT, 1))
            step, rows = kernels.plan_lora(segments, bank), 3 + longest
            added = kernels.linear_add(call(step, rows, width), self._noise(rows, width))
            yield f"LoRA and the residual over {rows} rows", added
            if not layer.decoder:
                yield (
                    f"LoRA and GELU over {rows} rows",
                    kernels.gelu_linear(call(step, rows, width)),
                )
                continue
            gated = kernels.gated_linear(call(step, rows, width, width), "silu")
            yield f"LoRA and gating over {rows} rows", gated
            if layer.rotary is None:
                continue
            blocks = rows // max(layer.block_size, 1) + 1
            cache = kernels.new_cache(shape, blocks, layer.block_size) if layer.block_size else None
            table = None if cache is None else np.arange(blocks, dtype=np.int32)[None, ::-1].copy()
            plan = kernels.plan_attention(Sequences(_ints(rows), _ints(0), table), shape)
            norms = self._noise(2, dim, scale=0.2, mean=1.0) if layer.rotary == "normed" else ()
            rotary = Rotary(*self._noise(2, rows, dim, scale=0.5), *norms)
            qkv = call(step, rows, heads * dim, kv_heads * dim, kv_heads * dim)
            out = kernels.rotary_attention(qkv, shape, rotary, cache, plan, layer.options)
            yield f"LoRA, RoPE and attention over {rows} rows", out

    def _attention(self, layer: LayerSizes) -> Results:
        kernels, options = self._kernels, layer.options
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
        # About as heavy as all the keys of a long context together.
        sinks = self._noise(heads, mean=5.0) if layer.has_sinks else None
        for spread, (name, sequences) in product(spreads, steps.items()):
            scale = (spread / options.scale / dim**0.5) ** 0.5
            rows = int(sequences.query_lens.sum())
            fused = self._noise(rows, heads + 2 * kv_heads, dim, scale=scale)
            q, k, v = fused.split([heads, kv_heads, kv_heads], dim=1)
            plan = kernels.plan_attention(sequences, layer.attention)
            for bias in self._biases(rows, heads) if layer.has_bias else (None,):
                yield name, kernels.attention(q, k, v, cache, plan, options, sinks, bias)

    def _biases(self, rows: int, heads: int) -> tuple[RelativeBias, RelativeBias]:
        """One table that all tokens share, and then tables by query and by key."""
        distances = torch.arange(2 * rows - 1, dtype=torch.int32, device=self._kernels.device)
        buckets = distances % _BIAS_BUCKETS
        by_query, by_key = self._noise(2, rows, heads, _BIAS_BUCKETS)
        shared = by_query[0].expand_as(by_query)
        return RelativeBias(buckets, shared, None), RelativeBias(buckets, by_query, by_key)

    def _state_steps(self) -> Iterator[tuple[str, int, Any]]:
        """Prompts that leave states and snapshots, then spans that go on from each of those."""
        # Each span is its length, then its `StateColumn`s.
        decoding = [(1, index, index, NO_STATE, 0) for index in range(_STATES)]
        steps = {
            "prefill": [(2 * CHUNK + 5, NO_STATE, 0, 1, CHUNK + 3), (2, NO_STATE, 2, NO_STATE, 0)],
            "a mixed step": [(3, 1, 3, NO_STATE, 0), (1, 0, 0, 4, 1)],
            "decoding": decoding,
            "further decoding": decoding,
        }
        for name, spans in steps.items():
            table = np.array(spans, np.int32)
            sequences = Sequences(table[:, 0], 0 * table[:, 0], None, states=table[:, 1:])
            yield name, int(table[:, 0].sum()), self._kernels.plan_states(sequences)

    def _conv(self, sizes: ConvSizes) -> Results:
        channels, taps, has_bias, silu = sizes
        weight, bias = self._noise(taps, channels), self._noise(channels) if has_bias else None
        states = weight.new_full((_STATES, taps - 1, channels), torch.nan)
        for name, rows, plan in self._state_steps():
            x = self._noise(rows, channels)
            y = self._kernels.causal_conv(x, weight, bias, silu, states, plan)
            yield f"the convolution in {name}", y

    def _delta_rule(self, sizes: DeltaRuleSizes) -> Results:
        k_heads, heads, dk, dv = sizes
        # A slow decay, so that a wrong state still shows many tokens later.
        gates = self._noise(2, heads, scale=0.5, mean=-2.0).float()
        states = gates.new_full((_STATES, heads, dk * dv), torch.nan)
        for name, rows, plan in self._state_steps():
            # Off centre: a query at right angles to its key would leave only rounding errors.
            q, k = self._noise(2, rows, k_heads, dk, mean=1.0)
            v, (a, b) = self._noise(rows, heads, dv), self._noise(2, rows, heads)
            y = self._kernels.gated_delta_rule(q, k, v, a, b, gates, states, plan)
            yield f"the delta rule in {name}", y

    def _experts(self, sizes: ExpertsSizes) -> Results:
        kernels, top_k = self._kernels, sizes.top_k
        experts = min(sizes.experts, max(_MOST_EXPERTS, top_k))
        hidden, inner = (
            min(size, _EXPERT_WIDTH + size % _EXPERT_WIDTH)
            for size in (sizes.hidden_size, sizes.inner_size)
        )
        bank = self._bank(hidden, (2 * inner,), experts)
        up = kernels.pack_experts(self._noise(experts, 2 * inner, hidden, scale=hidden**-0.5))
        down = kernels.pack_experts(self._noise(experts, hidden, inner, scale=inner**-0.5))
        up_bias, down_bias = (
            self._noise(experts, width) if sizes.has_bias else None for width in (2 * inner, hidden)
        )
        for longest in (2, max(BLOCK_PAIRS, SHORT_ROWS * experts) // top_k):
            rows, segments = 3 + longest, Segments(_ints(1, 2, longest), _ints(0, BASE_SLOT, 1))
            ids = self._noise(rows, experts).argsort(dim=1, stable=True)[:, :top_k]
            routing = kernels.route(ids, experts, kernels.plan_lora(segments, bank))
            y = up.linear(self._noise(rows, hidden), up_bias, 0, routing, by_token=True)
            y = down.linear(y[:, :inner] + y[:, inner:], down_bias, 1, routing, by_token=False)
            y = kernels.combine(y, self._noise(rows, top_k), routing)
            yield f"a layer of experts over {rows} rows", y

    def _pointwise(self, layer: LayerSizes) -> Results:
        kernels, width, shape = self._kernels, layer.hidden_size, layer.attention
        if not layer.decoder:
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
