"""The CPU implementation of `Kernels`: it checks tensors and launches the compiled kernels.

Importing a kernel's module compiles it, so those that few models need are imported when first used.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F

from raylora.kernels.cpu import attention, epilogues, pointwise
from raylora.kernels.cpu.bank import InPlaceBank
from raylora.kernels.cpu.epilogues import Epilogue
from raylora.kernels.cpu.float_panels import narrowest_floats
from raylora.kernels.cpu.int8_panels import Int8Panels
from raylora.kernels.cpu.memory import HugePageSlabs
from raylora.kernels.cpu.panels import Format
from raylora.kernels.cpu.plans import AttentionPlan, LoRAPlan, cut_spans, tile_rows
from raylora.kernels.cpu.routing import Routing, sort_pairs
from raylora.kernels.cpu.spans import StatePlan
from raylora.kernels.cpu.tiles import PANEL
from raylora.kernels.cpu.weights import PanelExperts, PanelWeight, launch_linear
from raylora.kernels.cpu.workspace import Workspace, empty, require_floats, threads_for
from raylora.kernels.interface import LinearCall
from raylora.kernels.operands import (
    Activation,
    AttentionOptions,
    AttentionShape,
    RelativeBias,
    Rotary,
    Segments,
    Sequences,
    Site,
)
from raylora.kernels.unfused import UnfusedKernels
from raylora.kernels.unrounded import Unrounded

_GELU = 2 * math.sqrt(2 / math.pi)
_GATES = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU, _GELU * 0.044715)}


class CPUKernels(UnfusedKernels):
    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    runs_ahead = False

    def __init__(self, openmp: bool = True, int8: bool = False, invariant: bool = False) -> None:
        self._int8 = int8
        self._work = Workspace(openmp)
        self._slabs = HugePageSlabs()
        if invariant:
            from raylora.kernels.cpu.reductions import CPUReductions

            self.invariant = CPUReductions(self._work)

    def new_bank(self, slots: int, slices: int, budget_bytes: int) -> InPlaceBank:
        return InPlaceBank()

    def new_cache(
        self, shape: AttentionShape, blocks: int, block_size: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Left uninitialised, so that a block takes memory only once it is used.
        keys = empty(blocks, shape.kv_heads, shape.head_dim, block_size)
        return keys, empty(blocks, shape.kv_heads, block_size, shape.head_dim)

    def new_graphs(self, *_: object) -> None:
        return None

    def pack(self, weight: torch.Tensor) -> PanelWeight:
        plain = weight.as_subclass(torch.Tensor)
        return PanelWeight(plain, self._format(weight[None]), self._slabs, self._work)

    def pack_experts(self, weight: torch.Tensor) -> PanelExperts:
        return PanelExperts(weight, self._format(weight), self._slabs, self._work)

    def _format(self, weights: torch.Tensor) -> Format:
        rounds = self._int8 and not isinstance(weights, Unrounded)
        return Int8Panels() if rounds else narrowest_floats(weights)

    def plan_lora(self, segments: Segments, bank: InPlaceBank) -> LoRAPlan:
        return tile_rows(segments, bank)

    def plan_attention(self, sequences: Sequences, shape: AttentionShape) -> AttentionPlan:
        return cut_spans(sequences)

    def plan_states(self, sequences: Sequences) -> StatePlan:
        return StatePlan(sequences)

    def route(self, expert_ids: torch.Tensor, experts: int, plan: LoRAPlan) -> Routing:
        return sort_pairs(expert_ids.numpy(), experts, plan.tables, plan.max_rank)

    def combine(self, y: torch.Tensor, weights: torch.Tensor, routing: Routing) -> torch.Tensor:
        return F.embedding_bag(routing.places, y, mode="sum", per_sample_weights=weights.float())

    def add_lora(self, y: torch.Tensor, x: torch.Tensor, site: Site, plan: LoRAPlan) -> None:
        launch_linear(self._work, y.data_ptr(), x, (y.shape[1], x.shape[1]), site, plan)

    def gated_linear(self, call: LinearCall, activation: Activation) -> torch.Tensor:
        out = self._work.output(call.plan.rows, sum(call.site.widths) // 2)
        self._unseen(call, Epilogue(epilogues.GATE, out.data_ptr(), *_GATES[activation]))
        return out

    def gelu_linear(self, call: LinearCall) -> torch.Tensor:
        assert isinstance(call.weight, PanelWeight)
        return call.weight.linear(*call[1:], Epilogue(epilogues.GELU))

    def linear_add(self, call: LinearCall, residual: torch.Tensor) -> torch.Tensor:
        fits = residual.shape == (call.plan.rows, sum(call.site.widths))
        if not (fits and residual.dtype == torch.float32 and residual.is_contiguous()):
            raise ValueError(f"linear_add cannot add {residual.dtype} {residual.shape}")
        self._unseen(call, Epilogue(epilogues.ADD, residual.data_ptr()))
        return residual

    def _unseen(self, call: LinearCall, epilogue: Epilogue) -> int:
        """Runs a linear whose output needs no tensor, and gives its address."""
        weight, x, bias, site, plan = call
        assert isinstance(weight, PanelWeight)
        y = self._work.unseen_for(plan.rows * weight.width)
        weight.linear_into(y, x, bias, site, plan, epilogue)
        return y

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
        if not q.stride(2) == k.stride(2) == v.stride(2) == 1:
            raise ValueError("attention needs contiguous heads")
        relative: tuple[int, ...] = (0,) * 7
        if bias is not None:
            buckets, reach = bias.buckets.long().contiguous(), len(bias.buckets) // 2
            if cache is not None or reach < plan.longest - 1:
                raise ValueError("a relative bias needs no cache, and a bucket for every distance")
            require_floats("attention", bias.by_query, bias.by_key)
            by_key = (0, 0, 0) if bias.by_key is None else _strided(bias.by_key)
            relative = (buckets[reach:].data_ptr(), *_strided(bias.by_query), *by_key)
        if sinks is not None:
            sinks = sinks.float().contiguous()
        qkv, sizes = (*_strided(q), *_strided(k), *_strided(v)), (tokens, heads, kv_heads, dim)
        terms = (0 if sinks is None else sinks.data_ptr(), *relative)
        return self._attend(qkv, sizes, cache, plan, options, terms)

    def rotary_attention(
        self,
        call: LinearCall,
        shape: AttentionShape,
        rotary: Rotary,
        cache: tuple[torch.Tensor, torch.Tensor] | None,
        plan: AttentionPlan,
        options: AttentionOptions,
    ) -> torch.Tensor:
        (heads, kv_heads, dim), (cos, sin, q_norm, k_norm, eps) = shape, rotary
        tokens, width, norms = plan.tokens, (heads + 2 * kv_heads) * dim, (0, 0)
        fits = sum(call.site.widths) == width and call.plan.rows == tokens
        if not fits or cos.shape != (tokens, dim) or not cos.is_contiguous():
            raise ValueError(f"rope cannot turn {tokens} tokens of {shape} by {cos.shape}")
        if q_norm is not None and k_norm is not None:
            norms = (q_norm.data_ptr(), k_norm.data_ptr())
        angles = (cos.data_ptr(), sin.data_ptr())
        q = self._unseen(call, Epilogue(epilogues.ROTATE, 0, 0, 0, *shape, *angles, *norms, eps))
        k = q + 4 * heads * dim
        qkv = (q, width, dim, k, width, dim, k + 4 * kv_heads * dim, width, dim)
        return self._attend(qkv, (tokens, *shape), cache, plan, options, (0,) * 8)

    def _attend(
        self,
        qkv: tuple[int, ...],
        sizes: tuple[int, int, int, int],
        cache: tuple[torch.Tensor, torch.Tensor] | None,
        plan: AttentionPlan,
        options: AttentionOptions,
        terms: tuple[int, ...],
    ) -> torch.Tensor:
        """`qkv`, `sizes` and `terms` are runs of the fields of `AttentionCall`."""
        (tokens, heads, kv_heads, dim), work = sizes, self._work
        if tokens != plan.tokens:
            raise ValueError(f"attention was given {tokens} tokens, and {plan.tokens} were planned")
        threads, out, paged = torch.get_num_threads(), work.output(tokens, heads, dim), (0, 0, 0, 0)
        if cache is not None:
            size = cache[0].shape[3]
            paged = (cache[0].data_ptr(), cache[1].data_ptr(), size, plan.locate(size))
        floats = attention.scratch_floats(plan.longest, heads // kv_heads, dim, cache is not None)
        fields = (
            *(out.data_ptr(), *qkv, *sizes, *paged, *plan.tasks),
            work.zeros_for(plan.longest + dim + 2 * PANEL),
            *work.scratch_for(threads, floats),
            *(options.scale, options.causal, options.window, options.window_ahead, options.softcap),
            *terms,
        )
        call = attention.AttentionCall._make(fields)
        if cache is None:
            work.run(attention.paged_attention, threads, call)
        else:
            work.run(attention.write_kv, threads if tokens * kv_heads > 16 else 1, call)
            work.again(attention.paged_attention, threads)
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
        require_floats("causal_conv", x, weight, bias)
        if weight.shape != (taps, channels) or not weight.is_contiguous():
            raise ValueError(f"causal_conv needs a contiguous weight of [taps, {channels}]")
        y, threads = self._work.output(tokens, channels), threads_for(x.numel())
        call = conv.ConvCall(
            *(y.data_ptr(), x.data_ptr(), x.stride(0), weight.data_ptr()),
            self._work.zeros_for(channels) if bias is None else bias.data_ptr(),
            *(channels, taps, silu, *plan.locate(tokens, states, taps - 1, channels)),
            *self._work.scratch_for(threads, taps * conv.TASK_CHANNELS),
        )
        self._work.run(conv.causal_conv, threads, call)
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
        require_floats("gated_delta_rule", q, k, v, a, b, gates)
        out, threads = self._work.output(*v.shape), threads_for(v.numel() * dk)
        call = delta_rule.DeltaRuleCall(
            *(out.data_ptr(), *_strided(q), *_strided(k), *_strided(v)),
            *(a.data_ptr(), a.stride(0), b.data_ptr(), b.stride(0), gates.data_ptr()),
            *(k_heads, heads, dk, dv, *plan.locate(tokens, states, heads, dk * dv)),
            *self._work.scratch_for(threads, delta_rule.scratch_floats(dk, dv)),
        )
        self._work.run(delta_rule.gated_delta_rule, threads, call)
        return out

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float
    ) -> torch.Tensor:
        y = self._work.output(*x.shape)
        self._by_rows(pointwise.rms_norm, y, x, weight=weight.data_ptr(), eps=eps, offset=offset)
        return y

    def layer_norm(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float
    ) -> torch.Tensor:
        x = x if x.stride(1) == 1 else x.contiguous()
        require_floats("layer_norm", x, weight, bias)
        y = self._work.output(*x.shape)
        shift = self._work.zeros_for(x.shape[1]) if bias is None else bias.data_ptr()
        self._by_rows(pointwise.layer_norm, y, x, weight=weight.data_ptr(), bias=shift, eps=eps)
        return y

    def act_and_mul(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        y, gate = self._work.output(x.shape[0], x.shape[1] // 2), _GATES[activation]
        self._by_rows(pointwise.act_and_mul, y, x, linear=gate[0], cubic=gate[1])
        return y

    def gelu(self, x: torch.Tensor) -> torch.Tensor:
        # torch's compiles and keeps code for each new row count, which adds up to 300 MB.
        require_floats("gelu", x)
        self._by_rows(pointwise.gelu, x, x)
        return x

    def rope(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        tokens, heads, dim = x.shape
        if cos.shape != (tokens, dim) or not cos.is_contiguous():
            raise ValueError(f"rope cannot turn {x.shape} by {cos.shape}")
        call = pointwise.RopeCall(*_strided(x), cos.data_ptr(), sin.data_ptr(), tokens, heads, dim)
        self._work.run(pointwise.rope, threads_for(x.numel()), call)

    def _by_rows(self, kernel: Any, y: torch.Tensor, x: torch.Tensor, **own: Any) -> None:
        rows, width = y.shape
        call = pointwise.RowsCall(y.data_ptr(), x.data_ptr(), x.stride(0), rows, width, **own)
        self._work.run(kernel, threads_for(rows * width), call)


def _strided(heads: torch.Tensor) -> tuple[int, int, int]:
    return heads.data_ptr(), heads.stride(0), heads.stride(1)
