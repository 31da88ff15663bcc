"""Chooses the device, the number type, the kernels and the way that steps are launched."""

import logging
from importlib.util import find_spec

import torch

from raylora.config import EngineConfig
from raylora.engine.execution.forward import EagerForward, Forward
from raylora.engine.sizing import DEFAULT_BLOCK_SIZE, Sizes
from raylora.errors import ConfigError
from raylora.kernels.interface import Kernels
from raylora.kernels.reference import ReferenceKernels
from raylora.model.description import ModelDescription
from raylora.model.packed import PackedModel
from raylora.outputs import EngineStats

logger = logging.getLogger("raylora")

# Where the Triton backend is checked at start-up. The interpreter is slow, and CI covers it.
CHECKED_DEVICES: tuple[str, ...] = ("cuda",)


def choose_kernels(config: EngineConfig, description: ModelDescription) -> Kernels:
    device = _device(config)
    dtype = _dtype(config, description, device)
    backend = config.kernel_backend
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        return _triton_kernels(config, description, device, dtype)
    if device.type != "cpu":
        raise ConfigError(f"kernel_backend='cpu' cannot run on {device}; set device='cpu'")
    if dtype != torch.float32 or find_spec("numba") is None:
        logger.warning("the fast CPU kernels need float32 and numba; using slower plain torch")
        return ReferenceKernels(device, dtype)
    from raylora.kernels.cpu.backend import CPUKernels

    return CPUKernels()


def choose_forward(
    config: EngineConfig, model: PackedModel, sizes: Sizes, stats: EngineStats
) -> Forward:
    generates = config.task_type == "generate" and model.description.family.capturable
    if model.kernels.name != "triton" or not generates or config.enforce_eager:
        return EagerForward(model)
    from raylora.engine.execution.graphs import GraphForward
    from raylora.engine.execution.self_check import replay_fault

    max_blocks = -(-sizes.max_model_len // sizes.block_size)
    if model.kernels.device.type not in CHECKED_DEVICES:
        return GraphForward(model, sizes.max_num_seqs, max_blocks, stats)
    try:
        # The check's own replay is left out of the engine's counts.
        graphs = GraphForward(model, sizes.max_num_seqs, max_blocks, EngineStats())
        fault = replay_fault(graphs, model, sizes)
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    if fault is not None:
        _report("CUDA graphs", fault, "Every step will be launched eagerly")
        return EagerForward(model)
    graphs.stats = stats
    return graphs


def _triton_kernels(
    config: EngineConfig, description: ModelDescription, device: torch.device, dtype: torch.dtype
) -> Kernels:
    if find_spec("triton") is None:
        raise ConfigError("the triton kernel backend needs the triton package")
    from raylora.engine.execution.self_check import kernel_fault
    from raylora.kernels.triton.backend import TritonKernels

    kernels = TritonKernels(device, dtype)
    if device.type not in CHECKED_DEVICES:
        return kernels
    try:
        fault = kernel_fault(kernels, description, config.block_size or DEFAULT_BLOCK_SIZE)
    except Exception as error:  # Triton, ptxas and the C compiler each fail in their own way.
        fault = f"{type(error).__name__}: {error}"
    if fault is not None:
        _report("Triton kernels", fault, "The engine will run on plain torch")
        return ReferenceKernels(device, dtype)
    return kernels


def _report(what: str, fault: str, remedy: str) -> None:
    logger.error(
        "START-UP CHECK FAILED for raylora's %s (torch %s): %s. %s, which is correct but much "
        "slower.",
        *(what, torch.__version__, fault, remedy),
    )


def _device(config: EngineConfig) -> torch.device:
    name = config.device
    if name == "auto":
        name = "cuda" if config.kernel_backend != "cpu" and torch.cuda.is_available() else "cpu"
    if name.startswith("cpu"):
        return torch.device("cpu")
    index = name.partition(":")[2] or "0"
    if not index.isdigit() or int(index) >= torch.cuda.device_count():
        raise ConfigError(f"device is {name!r}, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index))


def _dtype(
    config: EngineConfig, description: ModelDescription, device: torch.device
) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    return (
        torch.bfloat16
        if has_bfloat16 and description.config.dtype != torch.float16
        else torch.float16
    )
