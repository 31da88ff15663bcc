"""The CPU implementation of `Kernels`: plans, buffers and launches for the compiled kernels.

Importing a kernel's module compiles it, so those that few models need are imported when first used.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from raylora.kernels.cpu import attention, linear, pointwise
from raylora.kernels.cpu.bank import InPlaceBank
from raylora.kernels.cpu.memory import ActivationPool, HugePageSlabs
from raylora.kernels.cpu.routing import Routing, sort_pairs
from raylora.kernels.cpu.spans import StatePlan
from raylora.kernels.cpu.threads import Team
from raylora.kernels.cpu.tiles import DOT_COLUMNS, PANEL, pitch
from raylora.kernels.interface import (
    BASE_SLOT,
    Activation,
    AttentionOptions,
    AttentionShape,
    RelativeBias,
    Segments,
    Sequences,
    Site,
)
from raylora.kernels.tiling import cut, spread

# Below this many floats, waking other threads costs more than it saves.
_THREADED_FLOATS = 1 << 14
# Query tokens in one attention task. Without a cache each task transposes the keys anew.
_PIECE_TOKENS = {True: 64, False: 512}
_GELU = 2 * math.sqrt(2 / math.pi)
_GATES = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU, _GELU * 0.044715)}

# The kernels write float32 through raw addresses, and any thread may change torch's default type.
_empty = partial(torch.empty, dtype=torch.float32, device="cpu")
_zeros = partial(torch.zeros, dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class LoRAPlan:
    rows: int
    tiles: torch.Tensor
    count: int
    max_rank: int

    @cached_property
    def tables(self) -> np.ndarray:
        """For each row, the address of its adapter's table, or 0."""
        first_rows, rows, addresses = self.tiles.numpy().T
        tiles, within = spread(rows)
        tables = np.zeros(self.rows, np.int64)
        tables[first_rows[tiles] + within] = addresses[tiles]
        return tables


@dataclass(frozen=True)
class AttentionPlan:
    pieces: torch.Tensor
    longest: int
    # Each token's span and position, and the block tables that `pieces` points into.
    spans: np.ndarray
    positions: np.ndarray
    block_tables: np.ndarray | None
    places: dict[int, torch.Tensor]


class CPUKernels:
    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    runs_ahead = False

    def __init__(self, openmp: bool = True) -> None:
        self._team = Team(openmp)
        self._slabs = HugePageSlabs()
        self._output = ActivationPool().empty
        self._scratch = _empty(0)
        self._zeros = _zeros(0)

    def new_bank(self, slots: int, slices: int, budget_bytes: int) -> InPlaceBank:
        return InPlaceBank()

    def new_cache(
        self, shape: AttentionShape, blocks: int, block_size: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Left uninitialised, so that a block takes memory only once it is used.
        keys = _empty(blocks, shape.kv_heads, shape.head_dim, block_size)
        return keys, _empty(blocks, shape.kv_heads, block_size, shape.head_dim)

    def new_graphs(self, *_: object) -> None:
        return None

    def pack(self, weight: torch.Tensor) -> "PanelWeight":
        return PanelWeight(self._panels(weight[None])[0], len(weight), self)

    def pack_experts(self, weight: torch.Tensor) -> "PanelExperts":
        return PanelExperts(self._panels(weight), weight.shape[1], self)

    def plan_lora(self, segments: Segments, bank: InPlaceBank) -> LoRAPlan:
        lengths = segments.lengths.astype(np.int64)
        adapted = segments.slots != BASE_SLOT
        tables = np.array(
            [bank.tables[slot].ctypes.data for slot in segments.slots[adapted]], np.int64
        )
        runs, starts, rows = cut(lengths[adapted], linear.LORA_TILE_ROWS)
        first_rows = (np.cumsum(lengths) - lengths)[adapted][runs] + starts
        tiles = np.stack([first_rows, rows, tables[runs]], axis=1)
        return LoRAPlan(int(lengths.sum()), torch.from_numpy(tiles), len(tiles), bank.max_rank)

    def plan_attention(self, sequences: Sequences, shape: AttentionShape) -> AttentionPlan:
        lengths, cached = sequences.query_lens.astype(np.int64), sequences.cached_lens
        paged = sequences.block_tables is not None
        tables, addresses = None, np.zeros(len(lengths), np.int64)
        if sequences.block_tables is not None:
            tables = np.ascontiguousarray(sequences.block_tables, np.int64)
            addresses += tables.ctypes.data + np.arange(len(lengths)) * tables.shape[1] * 8
        runs, starts, rows = cut(lengths, _PIECE_TOKENS[paged])
        first_rows, totals = np.cumsum(lengths) - lengths, lengths + cached
        place, seen = (first_rows[runs] + starts, rows, cached[runs] + starts), totals[runs]
        pieces = np.stack([*place, seen, addresses[runs]], axis=1)
        pieces = pieces[np.argsort(-rows * seen, kind="stable")]
        spans = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(len(spans)) + (cached - first_rows)[spans]
        table = torch.from_numpy(np.ascontiguousarray(pieces))
        return AttentionPlan(table, int(totals.max()), spans, positions, tables, {})

    def plan_states(self, sequences: Sequences) -> StatePlan:
        return StatePlan(sequences)

    def route(self, expert_ids: torch.Tensor, experts: int, plan: LoRAPlan) -> Routing:
        return sort_pairs(expert_ids.numpy(), experts, plan.tables, plan.max_rank)

    def combine(self, y: torch.Tensor, weights: torch.Tensor, routing: Routing) -> torch.Tensor:
        return F.embedding_bag(routing.places, y, mode="sum", per_sample_weights=weights.float())

    def add_lora(self, y: torch.Tensor, x: torch.Tensor, site: Site, plan: LoRAPlan) -> None:
        self._add_lora(self._linear_call(y, x, 0, 0, site, plan))

    def attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cache: tuple[torch.Tensor, torch.Tensor] | None,
        plan: AttentionPlan,
        options: AttentionOptions,
        sinks: torch.Tensor | None = None,
        bias: RelativeBias | None = None,
    ) -> torch.Tensor:
        (tokens, heads, dim), kv_heads = q.shape, k.shape[1]
        if not q.stride(2) == k.stride(2) == v.stride(2) == 1 or tokens != len(plan.spans):
            raise ValueError("attention needs contiguous heads, and as many tokens as planned")
        threads, out, paged = torch.get_num_threads(), self._output(*q.shape), (0, 0, 0, 0)
        if cache is not None:
            size = cache[0].shape[3]
            paged = (cache[0].data_ptr(), cache[1].data_ptr(), size, self._places(plan, size))
        floats = attention.scratch_floats(plan.longest, heads // kv_heads, dim, cache is not None)
        relative: tuple[int, ...] = (0,) * 7
        if bias is not None:
            buckets, reach = bias.buckets.long().contiguous(), len(bias.buckets) // 2
            if cache is not None or reach < plan.longest - 1:
                raise ValueError("a relative bias needs no cache, and a bucket for every distance")
            _require_floats("attention", bias.by_query, bias.by_key)
            by_key = (0, 0, 0) if bias.by_key is None else _strided(bias.by_key)
            relative = (buckets[reach:].data_ptr(), *_strided(bias.by_query), *by_key)
        if sinks is not None:
            sinks = sinks.float().contiguous()
        call = attention.AttentionCall(
            *(out.data_ptr(), *_strided(q), *_strided(k), *_strided(v)),
            *(tokens, heads, kv_heads, dim, *paged, plan.pieces.data_ptr(), plan.pieces.shape[0]),
            self._zeros_for(plan.longest + dim + 2 * PANEL),
            *self._scratch_for(threads, floats),
            options.scale,
            options.causal,
            options.window,
            options.softcap,
            0 if sinks is None else sinks.data_ptr(),
            *relative,
        )
        if cache is not None:
            self._team.run(attention.write_kv, threads if tokens > 32 else 1, call)
        self._team.run(attention.paged_attention, threads, call)
        return out

    def causal_conv(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        silu: bool,
        states: torch.Tensor | None,
        plan: StatePlan,
    ) -> torch.Tensor:
        from raylora.kernels.cpu import conv

        (tokens, channels), taps = x.shape, len(weight)
        _require_floats("causal_conv", x, weight, bias)
        if weight.shape != (taps, channels) or not weight.is_contiguous():
            raise ValueError(f"causal_conv needs a contiguous weight of [taps, {channels}]")
        y, threads = self._output(tokens, channels), _threads_for(x.numel())
        call = conv.ConvCall(
            *(y.data_ptr(), x.data_ptr(), x.stride(0), weight.data_ptr()),
            self._zeros_for(channels) if bias is None else bias.data_ptr(),
            *(channels, taps, silu, *plan.locate(tokens, states, taps - 1, channels)),
            *self._scratch_for(threads, taps * conv.TASK_CHANNELS),
        )
        self._team.run(conv.causal_conv, threads, call)
        return y

    def gated_delta_rule(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        gates: torch.Tensor,
        states: torch.Tensor | None,
        plan: StatePlan,
    ) -> torch.Tensor:
        from raylora.kernels.cpu import delta_rule

        (tokens, heads, dv), (_, k_heads, dk), gates = v.shape, k.shape, gates.contiguous()
        _require_floats("gated_delta_rule", q, k, v, a, b, gates)
        out, threads = self._output(*v.shape), _threads_for(v.numel() * dk)
        call = delta_rule.DeltaRuleCall(
            *(out.data_ptr(), *_strided(q), *_strided(k), *_strided(v)),
            *(a.data_ptr(), a.stride(0), b.data_ptr(), b.stride(0), gates.data_ptr()),
            *(k_heads, heads, dk, dv, *plan.locate(tokens, states, heads, dk * dv)),
            *self._scratch_for(threads, delta_rule.scratch_floats(dk, dv)),
        )
        self._team.run(delta_rule.gated_delta_rule, threads, call)
        return out

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float
    ) -> torch.Tensor:
        y = self._output(*x.shape)
        self._by_rows(pointwise.rms_norm, y, x, weight=weight.data_ptr(), eps=eps, offset=offset)
        return y

    def act_and_mul(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        y, (linear, cubic) = self._output(x.shape[0], x.shape[1] // 2), _GATES[activation]
        self._by_rows(pointwise.act_and_mul, y, x, linear=linear, cubic=cubic)
        return y

    def gelu(self, x: torch.Tensor) -> torch.Tensor:
        # torch's compiles and keeps code for each new row count, which adds up to 300 MB.
        _require_floats("gelu", x)
        self._by_rows(pointwise.gelu, x, x)
        return x

    def rope(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        tokens, heads, dim = x.shape
        if cos.shape != (tokens, dim) or not cos.is_contiguous():
            raise ValueError(f"rope cannot turn {x.shape} by {cos.shape}")
        call = pointwise.RopeCall(*_strided(x), cos.data_ptr(), sin.data_ptr(), tokens, heads, dim)
        self._team.run(pointwise.rope, _threads_for(x.numel()), call)

    def _panels(self, weights: torch.Tensor) -> torch.Tensor:
        """[count, out, in] -> [count, panels, in, PANEL], converted as it is copied."""
        count, width, depth = weights.shape
        whole, shape = width // PANEL, (count, -(-width // PANEL), depth, PANEL)
        panels = self._slabs.zeros(math.prod(shape)).view(shape)
        panels[:, :whole] = weights[:, : whole * PANEL].unflatten(1, (whole, PANEL)).mT
        panels[:, whole:, :, : width % PANEL] = weights[:, None, whole * PANEL :].mT
        return panels

    def _add_lora(self, call: linear.LinearCall) -> None:
        if call.tile_count:
            threads = torch.get_num_threads() if call.tile_count > 1 else 1
            self._team.run(linear.adapters_by_tiles, threads, call)

    def _linear_call(
        self, y: torch.Tensor, x: torch.Tensor, weight: int, bias: int, site: Site, plan: LoRAPlan
    ) -> linear.LinearCall:
        (rows, depth), width = x.shape, y.shape[1]
        if x.dtype != torch.float32 or rows != plan.rows or x.stride(1) != 1:
            raise ValueError(f"linear cannot read {x.dtype} {x.shape} with strides {x.stride()}")
        x_pitch, copied = linear.block_copy(rows, depth, x.stride(0))
        floats = max(copied, linear.LORA_TILE_ROWS * (plan.max_rank + DOT_COLUMNS))
        return linear.LinearCall(
            *(y.data_ptr(), x.data_ptr(), x.stride(0), x_pitch, weight, bias),
            *(rows, width, depth, plan.tiles.data_ptr(), plan.count),
            *self._scratch_for(torch.get_num_threads(), floats),
            *(site.first_slice, len(site.widths), _widths(site.widths).data_ptr()),
        )

    def _by_rows(self, kernel: Any, y: torch.Tensor, x: torch.Tensor, **own: Any) -> None:
        rows, width = y.shape
        call = pointwise.RowsCall(y.data_ptr(), x.data_ptr(), x.stride(0), rows, width, **own)
        self._team.run(kernel, _threads_for(rows * width), call)

    def _places(self, plan: AttentionPlan, block_size: int) -> int:
        if block_size not in plan.places:
            assert plan.block_tables is not None
            blocks, within = np.divmod(plan.positions, block_size)
            places = plan.block_tables[plan.spans, blocks] * block_size + within
            plan.places[block_size] = torch.from_numpy(places)
        return plan.places[block_size].data_ptr()

    def _scratch_for(self, threads: int, floats: int) -> tuple[int, int]:
        """The address of the threads' scratch space, and the bytes that each one has."""
        floats = -(-floats // 16) * 16
        if self._scratch.shape[0] < threads * floats:
            self._scratch = _empty(2 * threads * floats)
        return self._scratch.data_ptr(), 4 * floats

    def _zeros_for(self, floats: int) -> int:
        if self._zeros.shape[0] < floats:
            self._zeros = _zeros(2 * floats)
        return self._zeros.data_ptr()


class PanelWeight(NamedTuple):
    # [panels, in, PANEL]: what one tile reads is contiguous.
    panels: torch.Tensor
    width: int
    kernels: CPUKernels

    def linear(
        self, x: torch.Tensor, bias: torch.Tensor | None, site: Site, plan: LoRAPlan
    ) -> torch.Tensor:
        kernels, threads, (rows, depth) = self.kernels, torch.get_num_threads(), x.shape
        if depth != self.panels.shape[1]:
            raise ValueError(f"linear cannot multiply {x.shape} by {self.panels.shape[1]} inputs")
        y = kernels._output(rows, self.width)
        bias_at = kernels._zeros_for(self.width) if bias is None else bias.data_ptr()
        call = kernels._linear_call(y, x, self.panels.data_ptr(), bias_at, site, plan)
        if rows >= threads * linear.ROWS_WORTH_A_THREAD:
            kernels._team.run(linear.linear_by_rows, threads, call)
        else:
            kernels._team.run(linear.base_by_panels, threads, call)
            kernels._add_lora(call)
        return y

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self.panels[indices // PANEL, :, indices % PANEL].contiguous()


class PanelExperts(NamedTuple):
    # [experts, panels, in, PANEL]
    panels: torch.Tensor
    width: int
    kernels: CPUKernels

    def linear(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        index: int,
        routing: Routing,
        by_token: bool,
    ) -> torch.Tensor:
        from raylora.kernels.cpu import experts

        kernels, threads, pieces = self.kernels, torch.get_num_threads(), len(routing.pieces)
        count, panels, depth, _ = self.panels.shape
        _require_floats("linear", x, bias)
        rows = len(routing.places if by_token else routing.pairs)
        if x.shape != (rows, depth) or routing.experts != count:
            raise ValueError(f"linear needs [{rows}, {depth}], routed among {count} experts")
        y = kernels._output(len(routing.pairs), self.width)
        biases = (
            (kernels._zeros_for(self.width), 0)
            if bias is None
            else (bias.data_ptr(), bias.stride(0))
        )
        # With fewer pieces than threads, several threads share each one.
        parts = min(panels, -(-threads // max(1, pieces)))
        floats = experts.scratch_floats(routing.longest, depth, routing.max_rank)
        call = experts.ExpertsCall(
            *(y.data_ptr(), x.data_ptr(), x.stride(0), by_token, self.panels.data_ptr(), *biases),
            *(self.width, depth, pitch(depth), index),
            *(routing.pairs.data_ptr(), routing.pieces.data_ptr(), pieces, routing.longest),
            *(parts, *kernels._scratch_for(threads, floats)),
        )
        kernels._team.run(experts.experts_linear, threads, call)
        return y


def _threads_for(floats: int) -> int:
    return torch.get_num_threads() if floats >= _THREADED_FLOATS else 1


def _require_floats(name: str, *tensors: torch.Tensor | None) -> None:
    for x in tensors:
        if x is not None and (x.dtype != torch.float32 or (x.stride(-1) != 1 and x.shape[-1] > 1)):
            raise ValueError(f"{name} cannot read {x.dtype} with strides {x.stride()}")


def _strided(heads: torch.Tensor) -> tuple[int, int, int]:
    return heads.data_ptr(), heads.stride(0), heads.stride(1)


@cache
def _widths(widths: tuple[int, ...]) -> torch.Tensor:
    """Kept for good, since a kernel is given its address."""
    return torch.tensor(widths, dtype=torch.int64, device="cpu")
