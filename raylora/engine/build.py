"""Builds an engine from its settings."""

import os
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from raylora.adapters.adapter import Adapter
from raylora.adapters.build import BaseWeights, judge_adapter, load_adapter
from raylora.adapters.cache.host import HostCache
from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.adapters.sources.base_model import model_stamps
from raylora.adapters.sources.live import LiveAdapters
from raylora.config import EngineConfig
from raylora.engine.device import (
    check_room_for_steps,
    choose_device,
    choose_dtype,
    choose_threads,
    free_bytes,
    give_back_memory,
    measure_card,
    measure_host,
    refusing_what_does_not_fit,
)
from raylora.engine.engine import Engine
from raylora.engine.execution.graphs import GraphRunner, checked_graphs
from raylora.engine.execution.invariance import invariance_fault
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
from raylora.engine.workers import Workers
from raylora.errors import AdapterError, ConfigError, some_of
from raylora.kernels.interface import Kernels
from raylora.kernels.openmp import dismiss_team
from raylora.kernels.operands import BASE_SLOT, KernelUse
from raylora.kernels.reference import ReferenceKernels
from raylora.kernels.select import (
    is_checked,
    kernels_are_sound,
    passes_start_up_check,
    select_kernels,
)
from raylora.kernels.transfer import lasting_stream
from raylora.model.description import ModelDescription, describe
from raylora.model.heads.lookup import Heads
from raylora.model.loading import eos_token_ids
from raylora.model.packed import PackedModel
from raylora.model.rope import RopeRule, rope_rule
from raylora.model.step import Spans
from raylora.text.prompt_processor import PromptProcessor


@dataclass(frozen=True)
class Blueprint:
    """What start-up found and decided. It holds no device memory, and can build the rest again."""

    config: EngineConfig
    # As it was before the weights were read, and after.
    described: ModelDescription
    loaded: ModelDescription
    checkpoint: dict[str, tuple[int, int]]
    processor: PromptProcessor
    sizes: Sizes
    dtype: torch.dtype
    threads: int
    # Start-up's checks may have ruled these out.
    has_own_kernels: bool
    has_graphs: bool

    def workers(self, model: PackedModel, heads: Heads, graphs: GraphRunner | None) -> Workers:
        config, sizes, device = self.config, self.sizes, model.kernels.device
        scheduler = _scheduler(config, sizes, rope_rule(self.described), heads, graphs is not None)
        runner = Runner(model, heads, graphs, config.logprobs_mode)
        loop = EngineLoop(scheduler, runner, sizes.num_scheduler_steps, self.threads)
        prepare = Preparer(config, model.description, heads, self.processor, sizes.max_model_len)
        stream = lasting_stream(device, "adapters") if device.type == "cuda" else None
        adapters = HostCache(
            partial(self._load, heads, prepare, model.base_tensor, stream),
            sizes.lora_host_bytes,
            config.max_cpu_loras,
            config.adapter_refresh_seconds,
        )
        sources = AdapterSources(config.lora_cache_dir, config.lora_disk_bytes)
        dismiss_team()
        return Workers(loop, Intake(prepare, sources, adapters, loop), adapters)

    def rebuild(self) -> Workers:
        """With the sizes of start-up, so that every request that ran then runs the same now."""
        self.check_checkpoint()
        config, kernels = self.config, choose_kernels(self.config, self.described)
        if not self.has_own_kernels:
            kernels = ReferenceKernels(kernels.device, kernels.dtype)
        # A capture cannot use or free what the allocator has cached, a trainer's included.
        empty_cache = give_back_memory if kernels.device.type == "cuda" else lambda: None
        try:
            empty_cache()
            model = _new_model(config, self.described, kernels)
            _layers_run(model, self.sizes.block_size * config.task.generates)
            heads = Heads(model)
            empty_cache()
            _allocate(model, self.sizes)
            graphs = checked_graphs(model, self.sizes) if self.has_graphs else None
            check_room_for_steps(model, self.sizes)
        except torch.OutOfMemoryError as error:
            raise ConfigError(f"the memory that it gave back is still taken ({error})") from None
        return self.workers(model, heads, graphs)

    def check_checkpoint(self) -> None:
        folder = self.described.source
        now = model_stamps(folder)
        if changed := [path for path, stamp in self.checkpoint.items() if now.get(path) != stamp]:
            raise ConfigError(
                f"waking reads the model again, and {some_of(changed)} in {folder} has changed or "
                "gone since start-up; put it back as it was, or make a new engine"
            )

    def judge(self) -> HostCache:
        """While asleep, it loads an adapter as far as that can be done without the base."""
        heads, sizes = Heads(self.loaded), self.sizes
        prepare = Preparer(self.config, self.loaded, heads, self.processor, sizes.max_model_len)
        load = partial(self._load, heads, prepare, None, None)
        return HostCache(load, sizes.lora_host_bytes, None)

    def _load(
        self,
        heads: Heads,
        prepare: Preparer,
        base: BaseWeights | None,
        stream: torch.cuda.Stream | None,
        files: AdapterFiles,
    ) -> Adapter:
        """Whatever reads the base's weights on a GPU runs on `stream`, beside the steps."""
        sizes, layout, max_rank = self.sizes, self.loaded.layout, self.config.max_lora_rank
        try:
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                if base is None:
                    adapter = judge_adapter(files, layout, self.dtype, max_rank)
                else:
                    adapter = load_adapter(files, layout, base, self.dtype, max_rank)
            if adapter.weights.nbytes > sizes.lora_device_bytes:
                raise AdapterError(
                    f"it takes {adapter.weights.nbytes:,} bytes, and the device has "
                    f"{sizes.lora_device_bytes:,} for all adapters; raise lora_device_bytes"
                )
            adapter = prepare.with_tokenizer(adapter, sizes.lora_host_bytes)
            heads.of(adapter)  # A head that cannot run is refused with its adapter.
            return adapter
        finally:
            dismiss_team()


def build_engine(config: EngineConfig, live: LiveAdapters) -> tuple[Engine, Blueprint]:
    description = _describe(config)
    rope_rule(description)  # One that we lack is refused before the weights are read.
    checkpoint = model_stamps(description.source)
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
        sizes = _choose_sizes(config, model, heads)
        _allocate(model, sizes)
        graphs = None if config.enforce_eager else checked_graphs(model, sizes)

    # A trainer may change its working folder.
    folder = os.path.abspath(description.source)
    blueprint = Blueprint(
        config,
        replace(description, source=folder),
        replace(model.description, source=folder),
        checkpoint,
        processor,
        sizes,
        kernels.dtype,
        choose_threads(config),
        has_own_kernels=model.kernels is kernels,
        has_graphs=graphs is not None,
    )
    workers, multimodal = blueprint.workers(model, heads, graphs), bool(description.layout.towers)
    return Engine(config, sizes, workers, live, folder, processor, multimodal), blueprint


def choose_kernels(config: EngineConfig, description: ModelDescription) -> Kernels:
    device = choose_device(config)
    dtype = choose_dtype(config, description, device)
    settings = config.quantization, config.batch_invariant
    return select_kernels(config.kernel_backend, device, dtype, *settings)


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
    """On these kernels if they are sound."""
    block_size = config.block_size or DEFAULT_BLOCK_SIZE
    generates, device = config.task.generates, kernels.device
    if device.type == "cuda":
        check_weights_fit(description, kernels.dtype, free_bytes(device))
    model = _new_model(config, description, kernels)
    layers_run = partial(_layers_run, model, block_size * generates)
    if kernels.name != "triton" or not is_checked(device):
        layers_run()
    elif not kernels_are_sound(kernels, layers_run):
        del model, layers_run  # The card may not hold two.
        return _checked_model(config, description, ReferenceKernels(device, kernels.dtype))
    if config.batch_invariant and (kernels.name != "triton" or is_checked(device)):
        check = partial(invariance_fault, model, block_size * generates)
        passes_start_up_check("batch invariance", check, device, fallback=None)
    return model


def _new_model(
    config: EngineConfig, description: ModelDescription, kernels: Kernels
) -> PackedModel:
    """With just enough memory for trial steps."""
    model = PackedModel(description, kernels)
    model.allocate(1, 0, int(config.task.generates), config.block_size or DEFAULT_BLOCK_SIZE)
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


def _choose_sizes(config: EngineConfig, model: PackedModel, heads: Heads) -> Sizes:
    memory = measure_host(config), measure_card(model), model.can_share_arena
    shares = _shares_prefixes(config, model, heads)
    sizes = choose_sizes(config, model.description, model.kernels.dtype, *memory, shares)
    log_sizes(config, model.description, sizes)
    return sizes


def _allocate(model: PackedModel, sizes: Sizes) -> None:
    if sizes.borrowed_blocks:
        model.allocate_shared(sizes.slots, sizes.arena_bytes, sizes.block_size, sizes.states)
    else:
        caches = sizes.blocks, sizes.block_size, sizes.states
        model.allocate(sizes.slots, sizes.lora_device_bytes, *caches)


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
