"""Layers that carry a state from one token to the next, for each sequence apart."""

import math
from typing import Any

import torch

from raylora.kernels.interface import Kernels
from raylora.kernels.operands import ConvSizes, DeltaRuleSizes
from raylora.model.layers import adopt
from raylora.model.step import ForwardContext

RecurrentSizes = ConvSizes | DeltaRuleSizes


class State:
    """One layer's states, which `Spans.states` indexes. Pooling keeps none."""

    def __init__(self, sizes: RecurrentSizes, kernels: Kernels) -> None:
        self.sizes = sizes
        self._kernels = kernels
        self.tensor: torch.Tensor | None = None

    def allocate(self, count: int) -> None:
        shape, dtype = _form(self.sizes, self._kernels.dtype)
        self.tensor = torch.empty((count, *shape), dtype=dtype, device=self._kernels.device)


def state_bytes(sizes: RecurrentSizes, dtype: torch.dtype) -> int:
    shape, dtype = _form(sizes, dtype)
    return math.prod(shape) * dtype.itemsize


def _form(sizes: RecurrentSizes, dtype: torch.dtype) -> tuple[tuple[int, int], torch.dtype]:
    if isinstance(sizes, ConvSizes):
        return (sizes.taps - 1, sizes.channels), dtype
    return (sizes.heads, sizes.dk * sizes.dv), torch.float32


def conv_sizes(conv: Any, silu: bool) -> ConvSizes:
    return ConvSizes(conv.out_channels, conv.kernel_size[0], conv.bias is not None, silu)


class CausalConv:
    """A depthwise `nn.Conv1d` over [tokens, channels]."""

    def __init__(self, base: Any, state: State, kernels: Kernels, context: ForwardContext) -> None:
        assert isinstance(state.sizes, ConvSizes)
        self._weight = adopt(base.weight[:, 0].T, kernels).contiguous()
        self._bias = None if base.bias is None else adopt(base.bias, kernels)
        self._silu = state.sizes.silu
        self._state = state
        self._kernels = kernels
        self._context = context

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        states, plan = self._state.tensor, self._context.step.states
        return self._kernels.causal_conv(x, self._weight, self._bias, self._silu, states, plan)
