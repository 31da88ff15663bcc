"""Starts a kernel: compiled on a GPU, interpreted on a CPU."""

from typing import Any, Protocol

import torch

Grid = tuple[int, ...]

# Triton 3.9 warns unless this is chosen, since its default is about to change.
COMPILER_OPTIONS = {"enable_fp_fusion": True}


class Launch(Protocol):
    """Every kernel starts through one of these. `named` may hold `num_warps` and `num_stages`."""

    def __call__(self, kernel: Any, grid: Grid, *args: Any, **named: Any) -> None: ...


def launcher(device: torch.device) -> Launch:
    if device.type != "cuda":
        from raylora.kernels.triton.interpreter import interpret

        return interpret

    def launch(kernel: Any, grid: Grid, *args: Any, **named: Any) -> None:
        # Triton launches on the calling thread's current device, wherever the tensors are.
        with torch.cuda.device(device):
            kernel[grid](*args, **named, **COMPILER_OPTIONS)

    return launch


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()


def stride(tensor: torch.Tensor, axis: int) -> int:
    """Torch reports any stride for an axis of one entry, and Triton would compile for each."""
    return tensor.stride(axis) if tensor.shape[axis] > 1 else 0


def strides(*tensors: torch.Tensor) -> list[int]:
    """Each tensor's token stride and head stride."""
    return [stride(tensor, axis) for tensor in tensors for axis in (0, 1)]
