"""LFM2's short convolution."""

from typing import Any

import torch
from torch import nn

from raylora.kernels.operands import ConvSizes
from raylora.model.families.entry import Family, LayerFactory, OwnModule, usual_tp_plan
from raylora.model.recurrent import CausalConv, conv_sizes
from raylora.model.sharding.cuts import Cutter, ModuleCuts


def _states(base: Any) -> tuple[ConvSizes]:
    return (conv_sizes(base.conv, silu=False),)


def _cuts(base: Any, cutter: Cutter) -> ModuleCuts:
    own = cutter.features(base.conv.out_channels, "channels in a convolution")
    cuts = {"in_proj": own.then(own).then(own), "out_proj": own.as_inputs()}
    cuts |= {f"conv.{name}": own for name, _ in base.conv.named_parameters()}
    return ModuleCuts(cuts, {"conv.out_channels": own})


class ShortConv(nn.Module):
    def __init__(self, name: str, base: Any, layers: LayerFactory) -> None:
        super().__init__()
        state = layers.state(*_states(base))
        self.conv = CausalConv(base.conv, state, layers.kernels, layers.context)
        self.in_proj = layers.linear([f"{name}.in_proj"])
        self.out_proj = layers.linear([f"{name}.out_proj"])

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        gate_in, gate_out, x = self.in_proj(hidden_states[0]).chunk(3, dim=1)
        return self.out_proj(self.conv(gate_in * x).mul_(gate_out))[None]


LFM2 = Family(
    gate_up=("w1", "w3"),
    down="w2",
    activation="silu",
    own_modules={"ShortConv": OwnModule(ShortConv, _states, cuts=_cuts)},
    tp_plan=usual_tp_plan("out_proj", "feed_forward.w1", "feed_forward.w3", "feed_forward.w2"),
)
