"""The compound operations, made of the simple ones. A backend overrides those that it fuses."""

from typing import Any

import torch
import torch.nn.functional as F

from raylora.kernels.interface import Draw, Kernels, LinearCall, Reductions
from raylora.kernels.operands import Activation, AttentionOptions, AttentionShape, Rotary


class UnfusedKernels:
    draw: Draw | None = None
    invariant: Reductions | None = None

    def gated_linear(self: Kernels, call: LinearCall, activation: Activation) -> torch.Tensor:
        return self.act_and_mul(call.run(), activation)

    def gelu_linear(self: Kernels, call: LinearCall) -> torch.Tensor:
        return self.gelu(call.run())

    def linear_add(self, call: LinearCall, residual: torch.Tensor) -> torch.Tensor:
        return call.run().add_(residual)

    def layer_norm(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float
    ) -> torch.Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def rotary_attention(
        self: Kernels,
        call: LinearCall,
        shape: AttentionShape,
        rotary: Rotary,
        cache: Any,
        plan: Any,
        options: AttentionOptions,
    ) -> torch.Tensor:
        heads, kv_heads, dim = shape
        qkv = call.run().view(len(call.x), -1, dim)
        q, k, v = qkv.split_with_sizes((heads, kv_heads, kv_heads), dim=1)
        if rotary.q_norm is None or rotary.k_norm is None:
            self.rope(qkv[:, :-kv_heads], rotary.cos, rotary.sin)
        else:
            q, k = (
                self.rms_norm(x.reshape(-1, dim), weight, rotary.eps, 0.0).view(x.shape)
                for x, weight in ((q, rotary.q_norm), (k, rotary.k_norm))
            )
            self.rope(q, rotary.cos, rotary.sin)
            self.rope(k, rotary.cos, rotary.sin)
        return self.attention(q, k, v, cache, plan, options)
