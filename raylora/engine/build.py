"""Builds an engine from its settings."""

from contextlib import nullcontext
from functools import partial

import torch

from raylora.adapters.adapter import Adapter
from raylora.adapters.build import load_adapter
from raylora.adapters.cache.host import HostCache
from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.adapters.sources.live import LiveAdapters
from raylora.config import EngineConfig
from raylora.engine.device import (
    choose_device,
    choose_dtype,
    choose_threads,
    free_bytes,
    measure_card,
    measure_host,
    refusing_what_does_not_fit,
)
from raylora.engine.engine import Engine
from raylora.engine.execution.graphs import checked_graphs
from raylora.engine.execution.runner import Runner
from raylora.engine.intake import Intake
from raylora.engine.loop import EngineLoop
from raylora.engine.prepare import Preparer
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.generation import GenerationScheduler
from raylora.engine.scheduling.limits import StepLimits
from raylora.engine.scheduling.pooling import PoolingScheduler
from raylora.engine.scheduling.prefixes import SharedPrefixes
from raylora.engine.scheduling.scheduler import Scheduler
from raylora.engine.scheduling.slots import AdapterSlots, SharedArena
from raylora.engine.scheduling.states import StateManager
from raylora.engine.sizing import (
    DEFAULT_BLOCK_SIZE,
    Sizes,
    check_weights_fit,
    choose_sizes,
    log_sizes,
)
from raylora.errors import AdapterError
from raylora.kernels.interface import Kernels
from raylora.kernels.openmp import dismiss_team
from raylora.kernels.operands import BASE_SLOT, KernelUse
from raylora.kernels.reference import ReferenceKernels
from raylora.kernels.select import is_checked, kernels_are_sound, select_kernels
from raylora.kernels.transfer import side_stream
from raylora.model.description import ModelDescription, describe
from raylora.model.heads.lookup import Heads
from raylora.model.loading import eos_token_ids
from raylora.model.packed import PackedModel
from raylora.model.rope import RopeRule, rope_rule
from raylora.model.step import Spans
from raylora.text.prompt_processor import PromptProcessor


def build_engine(config: EngineConfig, live: LiveAdapters | None = None) -> Engine:
    description = _describe(config)
    rope = rope_rule(description)
    kernels = choose_kernels(config, description)
    processor = PromptProcessor.load(
        fetch_model(config.tokenizer or description.source, config.lora_cache_dir, weights=False),
        None if config.tokenizer else config.revision,
        config.trust_remote_code,
        eos_token_ids(description),
    )
    with refusing_what_does_not_fit(config.model):
        model = _checked_model(config, description, kernels)
        heads = Heads(model)
        sizes = _allocate(config, model, heads)
        graphs = None if config.enforce_eager else checked_graphs(model, sizes)

    scheduler = _scheduler(config, sizes, rope, heads, graphs is not None)
    runner = Runner(model, heads, graphs, config.logprobs_mode)
    loop = EngineLoop(scheduler, runner, sizes.num_scheduler_steps, choose_threads(config))
    prepare = Preparer(config, model.description, heads, processor, sizes.max_model_len)
    stream = side_stream(kernels.device) if kernels.device.type == "cuda" else None
    adapters = HostCache(
        partial(_load, model, stream, prepare, sizes, config.max_lora_rank),
        sizes.lora_host_bytes,
        config.max_cpu_loras,
        config.adapter_refresh_seconds,
    )
    sources = AdapterSources(config.lora_cache_dir, config.lora_disk_bytes)
    dismiss_team()
    intake = Intake(prepare, sources, adapters, loop)
    folder, multimodal = description.source, bool(description.layout.towers)
    parts = loop, intake, adapters, live or LiveAdapters()
    return Engine(config, sizes, *parts, folder, processor.tokenizer, multimodal)


def choose_kernels(config: EngineConfig, description: ModelDescription) -> Kernels:
    device = choose_device(config)
    dtype = choose_dtype(config, description, device)
    return select_kernels(config.kernel_backend, device, dtype, config.quantization)


def _describe(config: EngineConfig) -> ModelDescription:
    fetch = partial(fetch_model, config.model, config.lora_cache_dir, revision=config.revision)
    # A model that we cannot run is refused before its weights are downloaded.
    settings = config.task, config.revision, config.quantization
    description = describe(fetch(weights=False), *settings)
    source = fetch()
    return description if source == config.model else describe(source, *settings)


def _checked_model(
    config: EngineConfig, description: ModelDescription, kernels: Kernels
) -> PackedModel:
    """On these kernels if they are sound, and with just enough memory for trial steps."""
    block_size = config.block_size or DEFAULT_BLOCK_SIZE
    generates, device = config.task.generates, kernels.device
    if device.type == "cuda":
        check_weights_fit(description, kernels.dtype, free_bytes(device))
    model = PackedModel(description, kernels)
    model.allocate(1, 0, int(generates), block_size)
    layers_run = partial(_layers_run, model, block_size * generates)
    if kernels.name != "triton" or not is_checked(device):
        layers_run()
    elif not kernels_are_sound(kernels, layers_run):
        del model, layers_run  # The card may not hold two.
        return _checked_model(config, description, ReferenceKernels(device, kernels.dtype))
    return model


def _layers_run(model: PackedModel, block_size: int) -> list[KernelUse]:
    """Runs one token. A model that asks for what we lack is refused now, not at its first row."""
    with torch.inference_mode():
        model.forward(Spans.alike([BASE_SLOT], [0], 0, paged=block_size > 0))
    return model.layers.kernel_uses(block_size)


def _shares_prefixes(config: EngineConfig, model: PackedModel, heads: Heads) -> bool:
    """Whether KV is all that a pooled prompt needs of its prefix. The model must have run."""
    if config.task.generates or not config.enable_prefix_caching or model.description.states:
        return False
    layers = model.layers.attentions.values()
    return heads.base.reads_last_token and all(layer.options.causal for layer in layers)


def _allocate(config: EngineConfig, model: PackedModel, heads: Heads) -> Sizes:
    memory = measure_host(config), measure_card(model), model.can_share_arena
    shares = _shares_prefixes(config, model, heads)
    sizes = choose_sizes(config, model.description, model.kernels.dtype, *memory, shares)
    log_sizes(config, model.description, sizes)
    if sizes.borrowed_blocks:
        model.allocate_shared(sizes.slots, sizes.arena_bytes, sizes.block_size, sizes.states)
    else:
        caches = sizes.blocks, sizes.block_size, sizes.states
        model.allocate(sizes.slots, sizes.lora_device_bytes, *caches)
    return sizes


def _scheduler(
    config: EngineConfig, sizes: Sizes, rope: RopeRule, heads: Heads, has_graphs: bool
) -> Scheduler:
    chunked = config.task.generates and config.enable_chunked_prefill
    count = sizes.blocks + sizes.borrowed_blocks
    blocks = BlockManager(count, sizes.block_size, sizes.max_idle_blocks)
    shared = None
    if sizes.borrowed_blocks:
        shared = SharedArena(sizes.arena_bytes, sizes.block_bytes, blocks.shrink)
    in_order = config.scheduling_policy == "fcfs"
    limits = StepLimits(sizes.max_num_seqs, sizes.max_num_batched_tokens, chunked, in_order)
    slots = AdapterSlots(sizes.slots, sizes.lora_device_bytes, shared)
    if not config.task.generates:
        prefixes = SharedPrefixes(blocks, heads.of, pages_all=has_graphs) if count else None
        return PoolingScheduler(limits, slots, prefixes, rope)
    states = StateManager(sizes.max_num_seqs, sizes.states, sizes.block_size)
    return GenerationScheduler(limits, slots, blocks, rope, states if sizes.states else None)


def _load(
    model: PackedModel,
    stream: torch.cuda.Stream | None,
    prepare: Preparer,
    sizes: Sizes,
    max_rank: int | None,
    files: AdapterFiles,
) -> Adapter:
    """Whatever reads the base's weights on a GPU runs on `stream`, beside the steps."""
    try:
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            dtype = model.kernels.dtype
            adapter = load_adapter(files, model.layout, model.base_tensor, dtype, max_rank)
    finally:
        dismiss_team()
    if adapter.weights.nbytes > sizes.lora_device_bytes:
        raise AdapterError(
            f"it takes {adapter.weights.nbytes:,} bytes, and the device has "
            f"{sizes.lora_device_bytes:,} for all adapters; raise lora_device_bytes"
        )
    return prepare.with_tokenizer(adapter, sizes.lora_host_bytes)
