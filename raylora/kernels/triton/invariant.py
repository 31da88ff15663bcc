"""The Triton backend with one way to compute each thing, whatever a step holds."""

import torch

from raylora.kernels.interface import DenseWeight
from raylora.kernels.operands import Site
from raylora.kernels.triton.backend import UnfusedTritonKernels
from raylora.kernels.triton.lora import LoRAPlan
from raylora.kernels.triton.reductions import TritonReductions, launch_matmul


class InvariantWeight(DenseWeight):
    def linear(
        self, x: torch.Tensor, bias: torch.Tensor | None, site: Site, plan: LoRAPlan
    ) -> torch.Tensor:
        assert isinstance(self.kernels, InvariantTritonKernels)
        y = launch_matmul(self.kernels.launch, x[None], self.weight[None], bias)[0]
        self.kernels.add_lora(y, x, site, plan)
        return y


class InvariantTritonKernels(UnfusedTritonKernels, TritonReductions):
    """Nothing is fused: that rounds less often, and a neighbour's adapter may rule it out."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.invariant = self

    def pack(self, weight: torch.Tensor) -> InvariantWeight:
        return InvariantWeight(weight.to(self.device, self.dtype).contiguous(), self)
