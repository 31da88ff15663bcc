"""Attention over packed spans, for transformers' attention modules to call."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn
from transformers import AttentionInterface

from raylora.errors import ConfigError
from raylora.kernels.interface import Kernels, LinearCall
from raylora.kernels.operands import AttentionOptions, AttentionShape, RelativeBias, Rotary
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
    rotary: Literal["plain", "normed"] | None = None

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
        (cache, plan), images = self._cache_and_plan(), self.context.step.images
        out = self.kernels.attention(q, k, v, cache, plan, options, sinks, bias)
        again = images and images.both_ways
        if images and again and options.causal and (options.window or again.in_all_layers):
            qkv = q[again.rows], k[again.rows], v[again.rows]
            seen = self.kernels.attention(*qkv, cache, again.plans[self.shape], both_ways(options))
            out[images.rows] = seen[again.kept]
        return out

    def rotating(self, qkv: LinearCall, rotary: Rotary, options: AttentionOptions) -> torch.Tensor:
        heads, kv_heads, dim = self.shape
        if qkv.site.widths != (heads * dim, kv_heads * dim, kv_heads * dim):
            raise ConfigError(f"this model's q, k and v have {qkv.site.widths}, not {self.shape}")
        self.options, self.rotary = options, "plain" if rotary.q_norm is None else "normed"
        cache, plan = self._cache_and_plan()
        return self.kernels.rotary_attention(qkv, self.shape, rotary, cache, plan, options)

    def _cache_and_plan(self) -> tuple[Any, Any]:
        step = self.context.step
        return (self.source or self).cache if step.paged else None, step.attention[self.shape]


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
        return self.o_proj(self.heads(hidden_states, position_embeddings, others)[None]), None

    def heads(
        self, x: torch.Tensor, angles: tuple[torch.Tensor, torch.Tensor], others: Mapping[str, Any]
    ) -> torch.Tensor:
        """[1, tokens, hidden] -> [tokens, heads * dim], which `o_proj` reads."""
        refuse_unknown(others, self.options.causal)
        rotary, q_norm, k_norm = Rotary(angles[0][0], angles[1][0]), self.q_norm, self.k_norm
        patches, norms = self.qkv.context.step.patches, []
        if q_norm is not None and k_norm is not None:
            norms = [q_norm.name, k_norm.name]
            rotary = Rotary(*rotary[:2], q_norm.base["weight"], k_norm.base["weight"], q_norm.eps)
        if patches and not patches.keys().isdisjoint([*self.qkv.columns, *norms]):
            return self._module_by_module(x, rotary).flatten(1)
        return self.attend.rotating(self.qkv.call(x[0]), rotary, self.options).flatten(1)

    def _module_by_module(self, x: torch.Tensor, rotary: Rotary) -> torch.Tensor:
        heads, kv_heads, dim = self.attend.shape
        qkv = self.qkv(x).view(x.shape[1], -1, dim)
        q, k, v = qkv.split_with_sizes((heads, kv_heads, kv_heads), dim=1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q[None])[0], self.k_norm(k[None])[0]
        for each in (q, k):
            self.attend.kernels.rope(each, rotary.cos, rotary.sin)
        return self.attend(q, k, v, self.options)


class BertAttention(nn.Module):
    """BERT's self-attention with one matmul, in place of three calls and a dozen views."""

    def __init__(self, qkv: LoRALinear, attend: LayerAttention, options: AttentionOptions) -> None:
        super().__init__()
        self.qkv = qkv
        self.attend = attend
        self.options = options

    def forward(self, hidden_states: torch.Tensor, **others: Any) -> tuple[torch.Tensor, None]:
        refuse_unknown(others, self.options.causal)
        heads, _, dim = self.attend.shape
        q, k, v = self.qkv(hidden_states).view(-1, 3, heads, dim).unbind(1)
        return self.attend(q, k, v, self.options).view(1, -1, heads * dim), None


def both_ways(options: AttentionOptions) -> AttentionOptions:
    return replace(options, causal=False, open_ahead=True)


def options_of(module: Any, query: str) -> AttentionOptions:
    """What Llama's or BERT's kind of module asks of attention, learnt by running it on one token.

    What stands in for it never runs transformers' code, and so would miss an argument that it adds.
    """
    asked = []

    def record(q: torch.Tensor, k: Any, v: Any, options: AttentionOptions, sinks: Any) -> Any:
        refuse_unknown({"s_aux": sinks}, options.causal)
        asked.append(options)
        return q

    module.packed_attention = record
    linear, named = getattr(module, query), {}
    hidden = linear.weight.new_zeros(1, 1, linear.in_features)
    if query == "q_proj":
        named["position_embeddings"] = (hidden.new_zeros(1, 1, module.head_dim),) * 2
    module(hidden_states=hidden, attention_mask=None, **named)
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
    refuse_unknown({**others, "attention_mask": attention_mask}, module.is_causal)
    options = AttentionOptions(scaling, module.is_causal, sliding_window or 0, softcap or 0.0)
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return module.packed_attention(q, k, v, options, s_aux)[None], None


def refuse_unknown(arguments: Mapping[str, Any], causal: bool) -> None:
    for name, given in arguments.items():
        if not (given is None or name in _INERT or (name == "is_causal" and given is causal)):
            raise ConfigError(f"this model's attention needs {name!r}, which raylora lacks")


AttentionInterface.register(ATTENTION_NAME, _attention_function)
