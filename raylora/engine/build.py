"""Builds an engine's parts from its settings."""

from dataclasses import dataclass
from functools import partial

import torch

from raylora.adapters.adapter import BASE, Adapter
from raylora.adapters.build import load_adapter
from raylora.adapters.cache.host import HostCache
from raylora.adapters.files import AdapterFiles
from raylora.adapters.pool import AdapterPool
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.config import EngineConfig
from raylora.engine.backend import choose_forward, choose_kernels
from raylora.engine.execution.forward import EagerForward
from raylora.engine.execution.runner import GenerationRunner, PoolingRunner, Runner
from raylora.engine.intake import Intake
from raylora.engine.loop import EngineLoop
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.scheduler import Scheduler, StepLimits
from raylora.engine.sizing import Sizes, choose_sizes
from raylora.errors import AdapterError
from raylora.kernels.openmp import dismiss_team
from raylora.model.description import describe
from raylora.model.heads.pooling import ClassifierHead, EmbeddingHead, PoolingHead
from raylora.model.loading import eos_token_ids
from raylora.model.packed import PackedModel
from raylora.model.rope import rope_rule
from raylora.model.step import Span
from raylora.outputs import EngineStats
from raylora.text.prompt_processor import PromptProcessor


@dataclass(frozen=True)
class Parts:
    sizes: Sizes
    model: PackedModel
    adapters: HostCache
    scheduler: Scheduler
    core: EngineLoop
    intake: Intake


def assemble(config: EngineConfig, stats: EngineStats) -> Parts:
    source = fetch_model(config.model, config.lora_cache_dir)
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
    pool = AdapterPool(model.bank, sizes.slots)
    _try_one_token(model, pool)
    forward = choose_forward(config, model, sizes, stats)

    generates = config.task.generates
    limits = StepLimits(
        sizes.max_num_seqs,
        sizes.max_num_batched_tokens,
        generates and config.enable_chunked_prefill,
    )
    blocks = (
        BlockManager(sizes.blocks, sizes.block_size, sizes.max_idle_blocks) if generates else None
    )
    scheduler = Scheduler(limits, pool, blocks, rope, stats)
    head: PoolingHead | None = None
    runner: Runner
    ahead = kernels.runs_ahead
    if generates:
        runner = GenerationRunner(
            model, forward, scheduler, sizes.num_scheduler_steps, ahead, stats
        )
    else:
        head = EmbeddingHead(model) if config.task.head == "embedding" else ClassifierHead(model)
        runner = PoolingRunner(forward, head, scheduler, ahead, stats)

    core = EngineLoop(scheduler, runner, stats)
    adapters = HostCache(
        AdapterSources(config.lora_cache_dir, config.lora_disk_bytes),
        partial(_load, model, sizes, config.max_lora_rank),
        sizes.lora_host_bytes,
        config.max_cpu_loras,
    )
    intake = Intake(config, model, head, processor, adapters, core, sizes.max_model_len)
    return Parts(sizes, model, adapters, scheduler, core, intake)


def _load(model: PackedModel, sizes: Sizes, max_rank: int | None, files: AdapterFiles) -> Adapter:
    try:
        dtype = model.kernels.dtype
        adapter = load_adapter(files, model.layout, model.base_tensor, dtype, max_rank)
    finally:
        dismiss_team()
    if adapter.weights.nbytes > sizes.lora_device_bytes:
        raise AdapterError(
            f"adapter {files.location} takes {adapter.weights.nbytes:,} bytes, and the device has "
            f"{sizes.lora_device_bytes:,} for all adapters; raise lora_device_bytes"
        )
    return adapter


def _try_one_token(model: PackedModel, pool: AdapterPool) -> None:
    """A model that asks for something we lack is refused now, and not at its first row."""
    lease = pool.acquire(BASE)
    assert lease is not None
    with torch.inference_mode():
        EagerForward(model).hidden(
            [Span(lease, [0], blocks=[0] if model.attentions[0].cache else [])], None
        )
    pool.release(lease)
