"""Qwen3.5's linear attention: a short convolution, then the gated delta rule."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from raylora.kernels.operands import ConvSizes, DeltaRuleSizes
from raylora.model.families.entry import Family, LayerFactory, OwnModule
from raylora.model.layers import adopt
from raylora.model.recurrent import CausalConv, conv_sizes
from raylora.model.sharding.cuts import Cutter, ModuleCuts


def _states(base: Any) -> tuple[ConvSizes, DeltaRuleSizes]:
    rule = DeltaRuleSizes(base.num_k_heads, base.num_v_heads, base.head_k_dim, base.head_v_dim)
    return conv_sizes(base.conv1d, silu=True), rule


def _cuts(base: Any, cutter: Cutter) -> ModuleCuts:
    heads, k_heads = cutter.heads(base.num_v_heads, base.num_k_heads, "linear-attention heads")
    keys, values = k_heads.times(base.head_k_dim), heads.times(base.head_v_dim)
    channels = keys.then(keys).then(values)
    cuts = {"in_proj_z": values, "out_proj": values.as_inputs()}
    cuts |= dict.fromkeys(("in_proj_qkv", "conv1d.weight"), channels)
    cuts |= dict.fromkeys(("in_proj_b", "in_proj_a", "A_log", "dt_bias"), heads)
    counts = {"num_v_heads": heads, "num_k_heads": k_heads, "conv1d.out_channels": channels}
    return ModuleCuts(cuts, counts)


class GatedDeltaNet(nn.Module):
    def __init__(self, name: str, base: Any, layers: LayerFactory) -> None:
        super().__init__()
        self.kernels, self.context = layers.kernels, layers.context
        conv, self.sizes = _states(base)
        self.conv = CausalConv(base.conv1d, layers.state(conv), self.kernels, self.context)
        self.state = layers.state(self.sizes)
        self.gates = adopt(torch.stack([base.A_log, base.dt_bias]), self.kernels).float()
        self.in_proj = layers.linear([f"{name}.in_proj_{part}" for part in ("qkv", "z", "b", "a")])
        self.norm = base.norm
        self.out_proj = layers.linear([f"{name}.out_proj"])

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        k_heads, heads, dk, dv = self.sizes
        qkv, z, b, a = self.in_proj(hidden_states[0]).split(self.in_proj.site.widths, dim=1)
        q, k, v = self.conv(qkv).split((k_heads * dk, k_heads * dk, heads * dv), dim=1)
        q, k, v = q.unflatten(1, (-1, dk)), k.unflatten(1, (-1, dk)), v.unflatten(1, (-1, dv))
        states, plan = self.state.tensor, self.context.step.states
        read = self.kernels.gated_delta_rule(q, k, v, a, b, self.gates, states, plan)
        return self.out_proj(self.norm(read[None]).flatten(2).mul_(F.silu(z)))


QWEN3_5 = Family(
    norm_offset=1.0,
    norms_without_offset=("linear_attn.norm",),
    own_modules={"GatedDeltaNet": OwnModule(GatedDeltaNet, _states, cuts=_cuts)},
    requires={"hidden_act": "silu"},
)
