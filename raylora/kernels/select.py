"""Picks the kernels for a device, and falls back on plain torch where they cannot be trusted."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch

from raylora.errors import ConfigError
from raylora.kernels.interface import Kernels, LayerSizes
from raylora.kernels.reference import ReferenceKernels

logger = logging.getLogger("raylora")

# Where the Triton backend is checked at start-up. The interpreter is slow, and CI covers it.
CHECKED_DEVICES: tuple[str, ...] = ("cuda",)


def select_kernels(
    backend: str, device: torch.device, dtype: torch.dtype, layers: Sequence[LayerSizes]
) -> Kernels:
    """`layers` are the model's distinct layers, at whose sizes a GPU's kernels are checked."""
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        return _triton_kernels(device, dtype, layers)
    if device.type != "cpu":
        raise ConfigError(f"kernel_backend='cpu' cannot run on {device}; set device='cpu'")
    if dtype != torch.float32 or find_spec("numba") is None:
        logger.warning("the fast CPU kernels need float32 and numba; using slower plain torch")
        return ReferenceKernels(device, dtype)
    from raylora.kernels.cpu.backend import CPUKernels

    return CPUKernels()


def passes_start_up_check(what: str, check: Callable[[], str | None], fallback: str) -> bool:
    """`check` returns what is wrong, or None. A failure is logged, with the `fallback` taken."""
    try:
        fault = check()
    except Exception as error:  # Triton, ptxas and the C compiler each fail in their own way.
        fault = f"{type(error).__name__}: {error}"
    if fault is not None:
        logger.error(
            "START-UP CHECK FAILED for raylora's %s (torch %s): %s. %s, which is correct but much "
            "slower.",
            *(what, torch.__version__, fault, fallback),
        )
    return fault is None


def is_checked(device: torch.device) -> bool:
    return device.type in CHECKED_DEVICES


def _triton_kernels(
    device: torch.device, dtype: torch.dtype, layers: Sequence[LayerSizes]
) -> Kernels:
    if find_spec("triton") is None:
        raise ConfigError("the triton kernel backend needs the triton package")
    from raylora.kernels.self_check import kernel_fault
    from raylora.kernels.triton.backend import TritonKernels

    kernels = TritonKernels(device, dtype)
    sound = not is_checked(device) or all(
        passes_start_up_check(
            "Triton kernels",
            partial(kernel_fault, kernels, layer),
            "The engine will run on plain torch",
        )
        for layer in layers
    )
    return kernels if sound else ReferenceKernels(device, dtype)
