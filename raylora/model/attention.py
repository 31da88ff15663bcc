"""Attention over packed spans, for transformers' attention modules to call."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from raylora.errors import ConfigError
from raylora.kernels.interface import AttentionOptions, Kernels
from raylora.model.layers import LoRALinear
from raylora.model.step import ForwardContext

ATTENTION_NAME = "raylora"

# Arguments that models pass along and that have no bearing on the result.
_INERT = {"dropout", "position_ids", "cache_position", "use_cache", "deterministic"}


class LayerAttention:
    """One layer's way to the step's tables and to its own KV cache."""

    def __init__(self, kernels: Kernels, context: ForwardContext) -> None:
        self.kernels = kernels
        self.context = context
        self.cache: Any = None

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        return self.kernels.attention(q, k, v, self.cache, self.context.step.attention, options)


class PlainAttention(nn.Module):
    """Llama-style attention with one matmul and in-place RoPE, in place of a dozen small ops."""

    def __init__(self, base: Any, qkv: LoRALinear, attend: LayerAttention) -> None:
        super().__init__()
        self.qkv = qkv
        self.o_proj = base.o_proj
        self.q_norm = getattr(base, "q_norm", None)
        self.k_norm = getattr(base, "k_norm", None)
        self.attend = attend
        self.head_dim: int = base.head_dim
        self.head_counts = [width // base.head_dim for width in qkv.site.widths]
        window = getattr(base, "sliding_window", None)
        if base.config.model_type == "mistral":
            window = base.config.sliding_window
        self.options = AttentionOptions(base.scaling, causal=True, window=window or 0, softcap=0.0)

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        **_: Any,
    ) -> tuple[torch.Tensor, None]:
        tokens = hidden_states.shape[1]
        cos, sin = position_embeddings[0][0], position_embeddings[1][0]
        rope = self.attend.kernels.rope
        heads = self.qkv(hidden_states).view(tokens, -1, self.head_dim)
        q, k, v = heads.split_with_sizes(self.head_counts, dim=1)
        if self.q_norm is None or self.k_norm is None:
            rope(heads[:, : -self.head_counts[2]], cos, sin)
        else:
            q, k = self.q_norm(q[None])[0], self.k_norm(k[None])[0]
            rope(q, cos, sin)
            rope(k, cos, sin)
        return self.o_proj(self.attend(q, k, v, self.options).view(1, tokens, -1)), None


def _attention_function(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    others["attention_mask"] = attention_mask
    for name, given in others.items():
        if name not in _INERT and given is not None and given is not False:
            raise ConfigError(f"this model's attention needs {name!r}, which raylora lacks")
    options = AttentionOptions(scaling, module.is_causal, sliding_window or 0, softcap or 0.0)
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return module.packed_attention(q, k, v, options)[None], None


AttentionInterface.register(ATTENTION_NAME, _attention_function)
