"""Builds an engine from its settings."""

from functools import partial

import torch

from raylora.adapters.adapter import Adapter
from raylora.adapters.build import load_adapter
from raylora.adapters.cache.host import HostCache
from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.config import EngineConfig
from raylora.engine.engine import Engine
from raylora.engine.execution.graphs import checked_graphs
from raylora.engine.execution.runner import Runner
from raylora.engine.intake import Intake, Preparer
from raylora.engine.loop import EngineLoop
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.limits import StepLimits
from raylora.engine.scheduling.scheduler import Scheduler
from raylora.engine.scheduling.slots import AdapterSlots
from raylora.engine.sizing import DEFAULT_BLOCK_SIZE, Sizes, choose_sizes, choose_threads
from raylora.errors import AdapterError, ConfigError
from raylora.kernels.interface import BASE_SLOT, Kernels, LayerSizes
from raylora.kernels.openmp import dismiss_team
from raylora.kernels.select import select_kernels
from raylora.model.description import ModelDescription, describe
from raylora.model.heads.lookup import Heads
from raylora.model.loading import eos_token_ids
from raylora.model.packed import PackedModel
from raylora.model.rope import rope_rule
from raylora.model.step import Spans
from raylora.text.prompt_processor import PromptProcessor


def build_engine(config: EngineConfig) -> Engine:
    source, generates = fetch_model(config.model, config.lora_cache_dir), config.task.generates
    description = describe(source, config.task, config.revision, config.trust_remote_code)
    rope = rope_rule(description)
    kernels = choose_kernels(config, description)
    processor = PromptProcessor.load(
        fetch_model(config.tokenizer or source, config.lora_cache_dir, weights=False),
        None if config.tokenizer else config.revision,
        config.trust_remote_code,
        eos_token_ids(description),
    )
    model = PackedModel(description, kernels)
    sizes = choose_sizes(config, model)
    model.allocate(sizes.slots, sizes.lora_device_bytes, sizes.blocks, sizes.block_size)
    # A model that asks for something we lack is refused now, and not at its first row.
    with torch.inference_mode():
        model.forward(Spans.alike([BASE_SLOT], [0], 0, paged=generates))
    heads = Heads(model)
    graphs = checked_graphs(model, sizes) if generates and not config.enforce_eager else None

    chunked = generates and config.enable_chunked_prefill
    scheduler = Scheduler(
        StepLimits(sizes.max_num_seqs, sizes.max_num_batched_tokens, chunked),
        AdapterSlots(sizes.slots, sizes.lora_device_bytes),
        BlockManager(sizes.blocks, sizes.block_size, sizes.max_idle_blocks) if generates else None,
        rope,
    )
    runner = Runner(model, heads, graphs)
    loop = EngineLoop(scheduler, runner, sizes.num_scheduler_steps, choose_threads(config))
    adapters = HostCache(
        partial(_load, model, sizes, config.max_lora_rank),
        sizes.lora_host_bytes,
        config.max_cpu_loras,
    )
    prepare = Preparer(config, model.description, heads, processor, sizes.max_model_len)
    sources = AdapterSources(config.lora_cache_dir, config.lora_disk_bytes)
    dismiss_team()
    return Engine(config, sizes, loop, Intake(prepare, sources, adapters, loop), adapters)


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


def _load(model: PackedModel, sizes: Sizes, max_rank: int | None, files: AdapterFiles) -> Adapter:
    try:
        dtype = model.kernels.dtype
        adapter = load_adapter(files, model.layout, model.base_tensor, dtype, max_rank)
    finally:
        dismiss_team()
    if adapter.weights.nbytes > sizes.lora_device_bytes:
        raise AdapterError(
            f"it takes {adapter.weights.nbytes:,} bytes, and the device has "
            f"{sizes.lora_device_bytes:,} for all adapters; raise lora_device_bytes"
        )
    return adapter
