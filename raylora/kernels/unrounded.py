"""How a model tells `Kernels.pack` which weights int8 must leave as they are."""

import torch


class Unrounded(torch.Tensor):
    """A weight that is packed exactly under any quantization."""
