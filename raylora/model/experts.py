"""A mixture of experts, and its router, under every row's adapter."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from raylora.adapters.layout import EXPERT_PARAMETERS
from raylora.kernels.interface import Kernels
from raylora.kernels.operands import Activation, ExpertsSizes
from raylora.model.layers import LoRALinear, adopt
from raylora.model.step import ForwardContext


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("TopKRouter")


class Experts(nn.Module):
    # As it last ran.
    sizes: ExpertsSizes

    def __init__(
        self,
        base: Any,
        first_slice: int,
        activation: Activation | None,
        kernels: Kernels,
        context: ForwardContext,
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.context = context
        self.count: int = base.num_experts
        self.has_bias: bool = base.has_bias
        self.first_slice = first_slice
        self.gate_up, self.down = (self._pack(base, name) for name in EXPERT_PARAMETERS)
        self.gate: Callable[[torch.Tensor], torch.Tensor]
        if activation and base.is_concatenated:
            self.gate = partial(kernels.act_and_mul, activation=activation)
        else:  # Its own gating, without the module and so without its weights.
            numbers = {
                key: value for key, value in vars(base).items() if isinstance(value, float | int)
            }
            settings = SimpleNamespace(**numbers, act_fn=getattr(base, "act_fn", None))
            self.gate = partial(type(base)._apply_gate, settings)

    def _pack(self, base: Any, name: str) -> Callable[..., torch.Tensor]:
        weight = getattr(base, name).data
        packed = self.kernels.pack_experts(weight.mT if base.is_transposed else weight)
        if (bias := getattr(base, f"{name}_bias", None)) is not None:
            bias = adopt(bias, self.kernels)
        return partial(
            packed.linear, bias=bias, index=self.first_slice + EXPERT_PARAMETERS.index(name)
        )

    def forward(
        self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        routing = self.kernels.route(expert_ids, self.count, self.context.step.lora)
        inner = self.gate(self.gate_up(x, routing=routing, by_token=True))
        self.sizes = ExpertsSizes(
            self.count, weights.shape[1], x.shape[1], inner.shape[1], self.has_bias
        )
        y = self.down(inner, routing=routing, by_token=False)
        return self.context.group.all_reduce(self.kernels.combine(y, weights, routing))


class RouterWeight:
    """A router passes its bare weight to `F.linear`. In its place, this runs each row's adapter."""

    def __init__(self, linear: LoRALinear) -> None:
        self.linear = linear

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        # The linear has the router's bias already.
        return args[1].linear(args[0]) if function is F.linear else NotImplemented
