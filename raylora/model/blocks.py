"""Parts of a block that hand a linear layer and what reads it to the kernels as one operation.

Rows whose adapter replaces one of those modules whole take the modules one by one.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from raylora.kernels.invariant_ops import kernels_only
from raylora.kernels.operands import Activation
from raylora.model.attention import PlainAttention, refuse_unknown
from raylora.model.layers import LoRALinear


class GatedMLP(nn.Module):
    def __init__(self, gate_up: LoRALinear, down: LoRALinear, activation: Activation) -> None:
        super().__init__()
        self.gate_up = gate_up
        self.down = down
        self.activation = activation

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.gated(x)).view(x.shape)

    def gated(self, x: torch.Tensor) -> torch.Tensor:
        linear, rows = self.gate_up, x.reshape(-1, x.shape[-1])
        if linear.is_patched:
            return linear.kernels.act_and_mul(linear(rows), self.activation)
        return linear.kernels.gated_linear(linear.call(rows), self.activation)


class PreNormBlock(nn.Module):
    """Llama's decoder layer."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.input_layernorm = base.input_layernorm
        self.self_attn: PlainAttention = base.self_attn
        self.post_attention_layernorm = base.post_attention_layernorm
        self.mlp = base.mlp
        self._refuse_added_arguments(base)

    def _refuse_added_arguments(self, base: Any) -> None:
        """transformers' layer never runs again, so see once what it adds for attention."""

        def attention(hidden_states: Any, position_embeddings: Any, **others: Any) -> Any:
            refuse_unknown(others, self.self_attn.options.causal)
            return hidden_states, None

        base.input_layernorm = base.post_attention_layernorm = base.mlp = nn.Identity()
        del base.self_attn
        base.self_attn = attention
        base(torch.zeros(1, 1, 1), position_embeddings=None)

    def forward(
        self, hidden_states: torch.Tensor, position_embeddings: Any, **others: Any
    ) -> torch.Tensor:
        attention, mlp = self.self_attn, self.mlp
        qkv = attention.qkv
        with nullcontext() if qkv.context.step.patches else kernels_only(qkv.kernels):
            normed = self.input_layernorm(hidden_states)
            heads = attention.heads(normed, position_embeddings, others)
            hidden_states = attention.o_proj.added_to(hidden_states, heads)
            normed = self.post_attention_layernorm(hidden_states)
            if isinstance(mlp, GatedMLP):
                return mlp.down.added_to(hidden_states, mlp.gated(normed))
        return hidden_states + mlp(normed)


class Intermediate(nn.Module):
    """BERT's: a linear layer, then GELU."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.dense: LoRALinear = base.dense

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dense, rows = self.dense, x.reshape(-1, x.shape[-1])
        if dense.is_patched:
            return dense.kernels.gelu(dense(rows)).view(*x.shape[:-1], -1)
        return dense.kernels.gelu_linear(dense.call(rows)).view(*x.shape[:-1], -1)


class PostNormOutput(nn.Module):
    """BERT's: a linear layer, the residual, then a layer norm."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.dense: LoRALinear = base.dense
        self.LayerNorm = base.LayerNorm

    def forward(self, hidden_states: torch.Tensor, input_tensor: torch.Tensor) -> torch.Tensor:
        return self.LayerNorm(self.dense.added_to(input_tensor, hidden_states))
