"""The kernel interface on Triton. The base model's dense matrix products are left to torch."""

from functools import partial

import torch
import torch.nn.functional as F

from raylora.errors import ConfigError
from raylora.kernels.interface import Draw
from raylora.kernels.operands import (
    AttentionOptions,
    AttentionShape,
    GraphLimits,
    RelativeBias,
    Segments,
    Sequences,
    Site,
)
from raylora.kernels.triton.attention import (
    AttentionPlan,
    PagedCache,
    cut_spans,
    launch_attention,
    launch_write_kv,
)
from raylora.kernels.triton.bank import ArenaBank
from raylora.kernels.triton.conv import launch_conv
from raylora.kernels.triton.delta_rule import launch_delta_rule
from raylora.kernels.triton.experts import Experts, launch_combine
from raylora.kernels.triton.fused import FusedKernels, TritonWeight
from raylora.kernels.triton.graphs import StepGraphs
from raylora.kernels.triton.launch import launcher
from raylora.kernels.triton.lora import LoRAPlan, launch_lora, plan_lora
from raylora.kernels.triton.pointwise import PointwiseKernels
from raylora.kernels.triton.routing import Routing, route
from raylora.kernels.triton.sampling import launch_sample
from raylora.kernels.triton.states import StatePlan, cut_states
from raylora.kernels.triton.upload import upload
from raylora.kernels.unfused import UnfusedKernels


class UnfusedTritonKernels(PointwiseKernels, UnfusedKernels):
    name = "triton"
    # On a CPU too, so that the interpreter tests the GPU's way.
    runs_ahead = True

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        if self.device.type == "cpu" and dtype == torch.bfloat16:
            raise ConfigError(
                "kernel_backend='triton' on a CPU runs under Triton's interpreter, which cannot "
                "multiply in bfloat16; use dtype='float32' or 'float16'"
            )
        self.launch = launcher(self.device)
        self.draw: Draw | None = partial(launch_sample, launcher(self.device))

    def new_bank(self, slots: int, slices: int, budget_bytes: int) -> ArenaBank:
        return ArenaBank(slots, slices, budget_bytes, self.device, self.dtype)

    def new_cache(self, shape: AttentionShape, blocks: int, block_size: int) -> PagedCache:
        size = (blocks * block_size, shape.kv_heads, shape.head_dim)
        keys = torch.empty(size, dtype=self.dtype, device=self.device)
        return PagedCache(keys, torch.empty_like(keys), block_size, block_size)

    def new_graphs(self, bank: ArenaBank, limits: GraphLimits) -> StepGraphs:
        return StepGraphs(bank, limits, self.invariant is not None)

    def pack_experts(self, weight: torch.Tensor) -> Experts:
        return Experts(weight.to(self.device, self.dtype).contiguous(), self)

    def plan_lora(self, segments: Segments, bank: ArenaBank) -> LoRAPlan:
        return plan_lora(segments, bank, self.invariant is not None)

    def plan_attention(self, sequences: Sequences, shape: AttentionShape) -> AttentionPlan:
        tables = cut_spans(sequences, shape, self.invariant is not None)
        return AttentionPlan(*upload(tables, self.device))

    def plan_states(self, sequences: Sequences) -> StatePlan:
        return StatePlan(*upload(cut_states(sequences), self.device))

    def route(self, expert_ids: torch.Tensor, experts: int, plan: LoRAPlan) -> Routing:
        return route(self.launch, expert_ids, experts, plan)

    def combine(self, y: torch.Tensor, weights: torch.Tensor, routing: Routing) -> torch.Tensor:
        return launch_combine(self.launch, y, weights, routing)

    def add_lora(self, y: torch.Tensor, x: torch.Tensor, site: Site, plan: LoRAPlan) -> None:
        launch_lora(self.launch, x, y, site, plan)

    def attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cache: PagedCache | None,
        plan: AttentionPlan,
        options: AttentionOptions,
        sinks: torch.Tensor | None = None,
        bias: RelativeBias | None = None,
    ) -> torch.Tensor:
        if cache is not None:
            launch_write_kv(self.launch, k, v, cache, plan)
        aligned = self.invariant is not None
        return launch_attention(self.launch, q, k, v, cache, plan, options, sinks, bias, aligned)

    def causal_conv(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        silu: bool,
        states: torch.Tensor | None,
        plan: StatePlan,
    ) -> torch.Tensor:
        return launch_conv(self.launch, x, weight, bias, silu, states, plan)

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
        recurrent = self.invariant is not None
        return launch_delta_rule(self.launch, q, k, v, a, b, gates, states, plan, recurrent)

    def gelu(self, x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x)


class TritonKernels(FusedKernels, UnfusedTritonKernels):
    def pack(self, weight: torch.Tensor) -> TritonWeight:
        return TritonWeight(weight.to(self.device, self.dtype).contiguous(), self)
