"""Chooses the device, the number type, the kernels and the way that steps are launched."""

import torch

from raylora.config import EngineConfig
from raylora.engine.execution.forward import EagerForward, Forward
from raylora.engine.execution.graphs import GraphForward
from raylora.engine.execution.self_check import replay_fault
from raylora.engine.sizing import DEFAULT_BLOCK_SIZE, Sizes
from raylora.errors import ConfigError
from raylora.kernels.interface import Kernels, LayerSizes
from raylora.kernels.select import is_checked, passes_start_up_check, select_kernels
from raylora.model.description import ModelDescription
from raylora.model.packed import PackedModel
from raylora.outputs import EngineStats


def choose_kernels(config: EngineConfig, description: ModelDescription) -> Kernels:
    device = _device(config)
    block_size = (config.block_size or DEFAULT_BLOCK_SIZE) * (config.task.generates)
    layers = [
        LayerSizes(description.config.hidden_size, shape, description.family.decoder, block_size)
        for shape in description.attention_shapes
    ]
    return select_kernels(
        config.kernel_backend, device, _dtype(config, description, device), layers
    )


def choose_forward(
    config: EngineConfig, model: PackedModel, sizes: Sizes, stats: EngineStats
) -> Forward:
    eager = EagerForward(model)
    if not sizes.blocks or not model.description.family.capturable or config.enforce_eager:
        return eager
    max_blocks = -(-sizes.max_model_len // sizes.block_size)
    graphs = model.kernels.new_graphs(
        model.bank, model.description.attention_shapes, 4, sizes.max_num_seqs, max_blocks
    )
    if graphs is None:
        return eager
    # The check's own replay is left out of the engine's counts.
    forward = GraphForward(model, graphs, EngineStats())

    def check() -> str | None:
        forward.capture()
        return replay_fault(forward, model, sizes)

    if is_checked(model.kernels.device) and not passes_start_up_check(
        "CUDA graphs", check, "Every step will be launched eagerly"
    ):
        return eager
    forward.stats = stats
    return forward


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
