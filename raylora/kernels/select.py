"""Picks the kernels for a device, and falls back on plain torch where they cannot be trusted."""

import logging
from collections.abc import Callable, Iterable
from importlib.util import find_spec

import torch

from raylora.errors import ConfigError, RankError
from raylora.kernels.interface import Kernels
from raylora.kernels.operands import KernelUse
from raylora.kernels.reference import ReferenceKernels
from raylora.vllm_arguments import INT8, refusal

logger = logging.getLogger("raylora")

# Where the Triton backend is checked at start-up. The interpreter is slow, and CI covers it.
CHECKED_DEVICES: tuple[str, ...] = ("cuda",)
# Returns what is wrong, or None.
Check = Callable[[], str | None]


def select_kernels(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    quantization: str | None = None,
    invariant: bool = False,
) -> Kernels:
    if quantization == INT8:
        return _int8_kernels(backend, device, dtype, invariant)
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        if find_spec("triton") is None:
            raise ConfigError("the triton kernel backend needs the triton package")
        from raylora.kernels.triton.backend import TritonKernels
        from raylora.kernels.triton.invariant import InvariantTritonKernels

        return (InvariantTritonKernels if invariant else TritonKernels)(device, dtype)
    if device.type != "cpu":
        raise ConfigError(f"kernel_backend='cpu' cannot run on {device}; set device='cpu'")
    if invariant and find_spec("numba") is None:
        raise refusal("batch_invariant=True", "on a CPU it needs the numba package; install that")
    if dtype != torch.float32 or find_spec("numba") is None:
        logger.warning("the fast CPU kernels need float32 and numba; using slower plain torch")
        plain = ReferenceKernels(device, dtype)
        if invariant:
            from raylora.kernels.cpu.reductions import CPUReductions

            plain.invariant = CPUReductions()
        return plain
    from raylora.kernels.cpu.backend import CPUKernels

    return CPUKernels(invariant=invariant)


def _int8_kernels(
    backend: str, device: torch.device, dtype: torch.dtype, invariant: bool
) -> Kernels:
    needs = {
        "runs on a CPU only; set device='cpu'": device.type == "cpu",
        "is not in the triton backend; set kernel_backend='cpu'": backend != "triton",
        "keeps activations and adapters in float32; set dtype='float32'": dtype == torch.float32,
        "needs the numba package; install that": find_spec("numba") is not None,
    }
    for need, is_met in needs.items():
        if not is_met:
            raise refusal(f"quantization={INT8!r}", f"it {need}, or leave quantization unset")
    from raylora.kernels.cpu.backend import CPUKernels
    from raylora.kernels.cpu.int8_panels import HAS_VNNI

    if not HAS_VNNI:
        logger.warning(
            "this CPU has no VNNI instructions, so quantization='int8' saves memory, and may be no "
            "faster than float32"
        )
    return CPUKernels(int8=True, invariant=invariant)


def is_checked(device: torch.device) -> bool:
    return device.type in CHECKED_DEVICES


def kernels_are_sound(
    kernels: Kernels, uses: Callable[[], Iterable[KernelUse]], jointly: Callable[[Check], Check]
) -> bool:
    """`uses` runs the model, which may itself fail, and gives its distinct uses of the kernels."""
    from raylora.kernels.self_check import kernel_fault

    def check() -> str | None:
        return next(filter(None, (kernel_fault(kernels, use) for use in uses())), None)

    # On a GPU, plain torch is batch-invariant only by way of the kernels that have just failed.
    fallback = "The engine will run on plain torch" if kernels.invariant is None else None
    return passes_start_up_check("Triton kernels", jointly(check), kernels.device, fallback)


def passes_start_up_check(
    what: str, check: Check, device: torch.device, fallback: str | None
) -> bool:
    """A failure is logged, with the `fallback` taken.

    With no fallback that would keep batch invariance, it is an error.
    """
    try:
        fault = check()
    except (ConfigError, RankError, torch.OutOfMemoryError):  # No fallback would do better.
        raise
    except Exception as error:  # Triton, ptxas and the C compiler each fail in their own way.
        fault = f"{type(error).__name__}: {error}"
    if fault is None:
        return True
    failed = f"START-UP CHECK FAILED for raylora's {what} (torch {torch.__version__}): {fault}"
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError as error:  # After an illegal address, every later CUDA call fails.
        raise ConfigError(
            f"{failed}. That has spoilt this process's CUDA context, so no fallback can run. Start "
            "a new process with other versions of torch and Triton, with device='cpu', or, if it "
            "was the graphs that failed, with enforce_eager=True"
        ) from error
    if fallback is None:
        raise refusal("batch_invariant=True", f"{failed}; leave it unset")
    logger.warning("%s. %s, which is correct but much slower.", failed, fallback)
    return False
