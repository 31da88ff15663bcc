"""Attention over packed spans, for transformers' attention modules to call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from raylora.errors import ConfigError
from raylora.kernels.interface import AttentionOptions, AttentionShape, Kernels, RelativeBias
from raylora.model.layers import LoRALinear
from raylora.model.step import ForwardContext

ATTENTION_NAME = "raylora"

# Arguments that models pass along and that have no bearing on the result.
_INERT = {"dropout", "position_ids", "cache_position", "use_cache", "deterministic"}


class LayerAttention:
    """One layer's attention. It says what it caches, and holds that cache."""

    # What the model last asked of it.
    options: AttentionOptions
    has_sinks = has_bias = False

    def __init__(
        self,
        shape: AttentionShape,
        source: "LayerAttention | None",
        kernels: Kernels,
        context: ForwardContext,
    ) -> None:
        """With a `source`, the model hands it that layer's keys and values, and it has no cache."""
        self.shape = shape
        self.source = source
        self.kernels = kernels
        self.context = context
        self.cache: Any = None

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self.cache = self.kernels.new_cache(self.shape, blocks, block_size)

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        options: AttentionOptions,
        sinks: torch.Tensor | None = None,
        bias: RelativeBias | None = None,
    ) -> torch.Tensor:
        # The kernels write through raw addresses, into a cache that was sized by `shape`.
        if (q.shape[1], *k.shape[1:]) != self.shape:
            raise ConfigError(f"this model's attention has keys of {k.shape}, not {self.shape}")
        self.options, self.has_sinks, self.has_bias = options, sinks is not None, bias is not None
        plan, cache = self.context.step.attention[self.shape], (self.source or self).cache
        return self.kernels.attention(q, k, v, cache, plan, options, sinks, bias)


class PlainAttention(nn.Module):
    """Llama-style attention with one matmul and in-place RoPE, in place of a dozen small ops."""

    def __init__(
        self, base: Any, qkv: LoRALinear, attend: LayerAttention, options: AttentionOptions
    ) -> None:
        super().__init__()
        self.qkv = qkv
        self.o_proj = base.o_proj
        self.q_norm = getattr(base, "q_norm", None)
        self.k_norm = getattr(base, "k_norm", None)
        self.attend = attend
        self.options = options

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        **others: Any,
    ) -> tuple[torch.Tensor, None]:
        _refuse_unknown(others, self.options.causal)
        tokens, (heads, kv_heads, dim) = hidden_states.shape[1], self.attend.shape
        cos, sin = position_embeddings[0][0], position_embeddings[1][0]
        rope = self.attend.kernels.rope
        qkv = self.qkv(hidden_states).view(tokens, -1, dim)
        q, k, v = qkv.split_with_sizes((heads, kv_heads, kv_heads), dim=1)
        if self.q_norm is None or self.k_norm is None:
            rope(qkv[:, :-kv_heads], cos, sin)
        else:
            q, k = self.q_norm(q[None])[0], self.k_norm(k[None])[0]
            rope(q, cos, sin)
            rope(k, cos, sin)
        return self.o_proj(self.attend(q, k, v, self.options).view(1, tokens, -1)), None


def options_of(module: Any) -> AttentionOptions:
    """What a Llama-style module asks of attention, learnt by running it on one token.

    `PlainAttention` never runs transformers' code, and so would miss an argument that it adds.
    """
    asked = []

    def record(q: torch.Tensor, k: Any, v: Any, options: AttentionOptions, sinks: Any) -> Any:
        _refuse_unknown({"s_aux": sinks}, options.causal)
        asked.append(options)
        return q

    module.packed_attention = record
    hidden = module.q_proj.weight.new_zeros(1, 1, module.q_proj.in_features)
    angles = hidden.new_zeros(1, 1, module.head_dim)
    module(hidden_states=hidden, position_embeddings=(angles, angles), attention_mask=None)
    return asked[0]


def _attention_function(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    _refuse_unknown({**others, "attention_mask": attention_mask}, module.is_causal)
    options = AttentionOptions(scaling, module.is_causal, sliding_window or 0, softcap or 0.0)
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return module.packed_attention(q, k, v, options, s_aux)[None], None


def _refuse_unknown(arguments: Mapping[str, Any], causal: bool) -> None:
    for name, given in arguments.items():
        if not (given is None or name in _INERT or (name == "is_causal" and given is causal)):
            raise ConfigError(f"this model's attention needs {name!r}, which raylora lacks")


AttentionInterface.register(ATTENTION_NAME, _attention_function)
