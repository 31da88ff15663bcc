"""The base's matmul by torch, with an adapter's shrink beside it and its expand in what follows."""

from typing import Any

import torch
import torch.nn.functional as F

from raylora.kernels.interface import DenseWeight, LinearCall
from raylora.kernels.operands import Activation, AttentionOptions, AttentionShape, Rotary, Site
from raylora.kernels.triton.attention import AttentionPlan, PagedCache, launch_attention
from raylora.kernels.triton.fused_kernels import lora_expand_act_and_mul, lora_expand_rope_write_kv
from raylora.kernels.triton.launch import ceil_div, power_of_two_from
from raylora.kernels.triton.lora import LoRAPlan, Update
from raylora.kernels.triton.lora_kernels import MAX_PARTS
from raylora.kernels.triton.pointwise import PointwiseKernels


class TritonWeight(DenseWeight):
    def linear(
        self, x: torch.Tensor, bias: torch.Tensor | None, site: Site, plan: LoRAPlan
    ) -> torch.Tensor:
        if len(site.widths) > MAX_PARTS or not plan.changes(site):
            return super().linear(x, bias, site, plan)
        kernels: Any = self.kernels
        y, update = kernels.multiply(LinearCall(self, x, bias, site, plan))
        update.expand(y)
        return y


class FusedKernels(PointwiseKernels):
    def multiply(self, call: LinearCall) -> tuple[torch.Tensor, Update]:
        """The base's output, and the update that it still lacks."""
        update, beside = Update(self.launch, call.x, call.site, call.plan), call.plan.beside
        if beside is None or not call.plan.changes(call.site):
            update.shrink()
            return F.linear(call.x, _dense(call), call.bias), update
        steps = torch.cuda.current_stream(beside.device)
        beside.wait_stream(steps)
        y = F.linear(call.x, _dense(call), call.bias)
        with torch.cuda.stream(beside):
            update.shrink()
        steps.wait_stream(beside)
        return y, update

    def gated_linear(self, call: LinearCall, activation: Activation) -> torch.Tensor:
        if not call.plan.changes(call.site):
            return self.act_and_mul(call.run(), activation)
        y, update = self.multiply(call)
        out = y.new_empty(len(y), y.shape[1] // 2)
        width, block_n = out.shape[1], update.columns // 2
        arguments = (out, width, call.site.widths[0])
        blocks, gelu = ceil_div(width, block_n), activation == "gelu_tanh"
        update.run(lora_expand_act_and_mul, blocks, y, *arguments, GELU=gelu, BLOCK_N=block_n)
        return out

    def gelu_linear(self, call: LinearCall) -> torch.Tensor:
        if not call.plan.changes(call.site):
            return F.gelu(call.run())
        y, update = self.multiply(call)
        update.expand(y, gelu=True)
        return y

    def linear_add(self, call: LinearCall, residual: torch.Tensor) -> torch.Tensor:
        if call.bias is None and not call.plan.changes(call.site):
            return residual.addmm_(call.x, _dense(call).T)
        y, update = self.multiply(call)
        update.expand(y, residual)
        return y

    def rotary_attention(
        self,
        call: LinearCall,
        shape: AttentionShape,
        rotary: Rotary,
        cache: PagedCache | None,
        plan: AttentionPlan,
        options: AttentionOptions,
    ) -> torch.Tensor:
        heads, kv_heads, dim = shape
        y, update = self.multiply(call)
        pages = (None, None) if cache is None else (cache.keys, cache.values)
        update.run(
            lora_expand_rope_write_kv,
            heads + 2 * kv_heads,
            y,
            *(*rotary[:4], float(rotary.eps), *pages, plan.tokens, plan.block_tables),
            *(0 if cache is None else cache.page_rows, heads, kv_heads),
            HALF=dim // 2,
            PAGE=0 if cache is None else cache.block_size,
            BLOCK_N=max(16, power_of_two_from(dim // 2)),
        )
        q, k, v = y.view(len(y), -1, dim).split_with_sizes((heads, kv_heads, kv_heads), dim=1)
        return launch_attention(self.launch, q, k, v, cache, plan, options, None, None)


def _dense(call: LinearCall) -> torch.Tensor:
    assert isinstance(call.weight, DenseWeight)
    return call.weight.weight
