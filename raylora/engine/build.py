"""Builds an engine from its settings."""

import os
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from raylora.adapters.adapter import Adapter
from raylora.adapters.build import judge_adapter, load_adapter
from raylora.adapters.cache.host import HostCache
from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.adapters.sources.base_model import model_stamps
from raylora.adapters.sources.live import LiveAdapters
from raylora.config import EngineConfig
from raylora.engine.device import (
    check_devices,
    choose_device,
    choose_dtype,
    choose_threads,
    give_back_memory,
    refusing_what_does_not_fit,
)
from raylora.engine.engine import Engine
from raylora.engine.execution.runner import Runner
from raylora.engine.images import Images
from raylora.engine.intake import Intake
from raylora.engine.loop import EngineLoop
from raylora.engine.parallel.follower import Follower
from raylora.engine.parallel.leader import LeadRunner, Shards, cut_adapter, unload_others
from raylora.engine.parallel.ranks import Ranks
from raylora.engine.prepare import Preparer
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.generation import GenerationScheduler
from raylora.engine.scheduling.limits import StepLimits
from raylora.engine.scheduling.pooling import PoolingScheduler
from raylora.engine.scheduling.prefixes import SharedPrefixes
from raylora.engine.scheduling.scheduler import Scheduler
from raylora.engine.scheduling.slots import AdapterSlots, SharedArena
from raylora.engine.scheduling.states import StateManager
from raylora.engine.sizing import Sizes
from raylora.engine.start_up import Decisions, Loaded, describe_rank, load_model
from raylora.engine.workers import Workers
from raylora.errors import AdapterError, ConfigError, EngineDeadError, RankError, some_of
from raylora.kernels.openmp import dismiss_team
from raylora.kernels.transfer import OnStream, beside_the_steps
from raylora.model.description import ModelDescription
from raylora.model.heads.lookup import Heads
from raylora.model.loading import eos_token_ids
from raylora.model.packed import PackedModel
from raylora.model.rope import RopeRule, rope_rule
from raylora.model.sharding.group import ALONE
from raylora.model.tower import Tower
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
    decided: Decisions
    dtype: torch.dtype
    threads: int
    ranks: Ranks | None

    @property
    def sizes(self) -> Sizes:
        return self.decided.sizes

    def workers(self, loaded: Loaded) -> Workers:
        (model, heads, graphs, _), config, sizes = loaded, self.config, self.sizes
        scheduler = _scheduler(config, sizes, rope_rule(self.described), heads, graphs is not None)
        parts, shards = (model, heads, graphs, config.logprobs_mode), None
        if self.ranks is None:
            runner = Runner(*parts)
        else:
            runner = LeadRunner(self.ranks, shards := Shards(model, self.ranks), *parts)
        loop = EngineLoop(scheduler, runner, sizes.num_scheduler_steps, self.threads)
        load_tower = partial(self._tower, model.kernels.device)
        images = Images(config, self.loaded, self.processor, loop, load_tower)
        prepare = Preparer(config, self.loaded, heads, self.processor, sizes.max_model_len, images)
        adapters = HostCache(
            partial(
                self._load, heads, prepare, shards or model, beside_the_steps(model.kernels.device)
            ),
            sizes.lora_host_bytes,
            config.max_cpu_loras,
            config.adapter_refresh_seconds,
        )
        has_tower = self.loaded.vision is not None
        sources = AdapterSources(config.lora_cache_dir, config.lora_disk_bytes, has_tower)
        dismiss_team()
        return Workers(loop, Intake(prepare, sources, adapters, loop), adapters, images)

    def rebuild(self) -> Workers:
        self.check_checkpoint()
        try:
            loaded = _load_ranks(
                self.config, self.described, self.threads, self.ranks, self.decided
            )
        except torch.OutOfMemoryError as error:
            raise ConfigError(f"the memory that it gave back is still taken ({error})") from None
        return self.workers(loaded)

    def give_back_memory(self) -> None:
        """On every rank."""
        if self.ranks is not None:
            unload_others(self.ranks)
        give_back_memory()

    def check_checkpoint(self, reader: str = "waking") -> None:
        folder = self.described.source
        now = model_stamps(folder)
        if changed := [path for path, stamp in self.checkpoint.items() if now.get(path) != stamp]:
            raise ConfigError(
                f"{reader} reads the model again, and {some_of(changed)} in {folder} has changed "
                "or gone since start-up; put it back as it was, or make a new engine"
            )

    def judge(self) -> HostCache:
        """While asleep, it loads an adapter as far as that can be done without the base."""
        heads, sizes = Heads(self.loaded), self.sizes
        prepare = Preparer(self.config, self.loaded, heads, self.processor, sizes.max_model_len)
        load = partial(self._load, heads, prepare, None, nullcontext)
        return HostCache(load, sizes.lora_host_bytes, None)

    def _tower(self, device: torch.device) -> Tower:
        self.check_checkpoint("the first image")
        return Tower(self.described, self.dtype, device)

    def _load(
        self,
        heads: Heads,
        prepare: Preparer,
        base: PackedModel | Shards | None,
        on_stream: OnStream,
        files: AdapterFiles,
    ) -> Adapter:
        sizes, layout, max_rank = self.sizes, self.loaded.layout, self.config.max_lora_rank
        try:
            with on_stream():
                if base is None:
                    adapter = judge_adapter(files, layout, self.dtype, max_rank)
                else:
                    lengths = base.row_lengths if isinstance(base, Shards) else None
                    settings = self.dtype, max_rank, lengths
                    adapter = load_adapter(files, layout, base.base_tensor, *settings)
            adapter, *others = cut_adapter(adapter, self.loaded)
            if adapter.weights.nbytes > sizes.lora_device_bytes:
                raise AdapterError(
                    f"it takes {adapter.weights.nbytes:,} bytes, and the device has "
                    f"{sizes.lora_device_bytes:,} for all adapters; raise lora_device_bytes"
                )
            adapter = prepare.with_tokenizer(adapter, sizes.lora_host_bytes)
            heads.of(adapter)  # A head that cannot run is refused with its adapter.
            if isinstance(base, Shards):
                base.hand_out(adapter, others)
            return adapter
        finally:
            dismiss_team()


def build_engine(config: EngineConfig, live: LiveAdapters) -> tuple[Engine, Blueprint]:
    check_devices(config)
    description = _describe(config)
    rope_rule(description)  # One that we lack is refused before the weights are read.
    checkpoint = model_stamps(description.source)
    # A trainer may change its working folder.
    folder, threads = os.path.abspath(description.source), choose_threads(config)
    description = replace(description, source=folder)
    with ExitStack() as unless_built:
        ranks = None
        if (size := config.tensor_parallel_size) > 1:
            ranks = unless_built.enter_context(closing(Ranks(size, choose_device(config))))
        processor = PromptProcessor.load(
            fetch_model(config.tokenizer or folder, config.lora_cache_dir, weights=False),
            None if config.tokenizer else config.revision,
            config.trust_remote_code,
            eos_token_ids(description),
        )
        try:
            with refusing_what_does_not_fit(config.model):
                loaded = _load_ranks(config, description, threads, ranks, None)
        except RankError as error:
            raise EngineDeadError(f"the engine could not start: {error}") from error
        found = checkpoint, processor, loaded.decided, loaded.model.kernels.dtype, threads, ranks
        blueprint = Blueprint(config, description, loaded.model.description, *found)
        parts = blueprint.sizes, blueprint.workers(loaded), live, folder, processor
        engine = Engine(config, *parts, bool(description.layout.towers), ranks)
        unless_built.pop_all()
    return engine, blueprint


def _describe(config: EngineConfig) -> ModelDescription:
    fetch = partial(fetch_model, config.model, config.lora_cache_dir, revision=config.revision)
    # A model that we cannot run is refused before its weights are downloaded.
    description = describe_rank(config, fetch(weights=False))
    source = fetch()
    return description if source == config.model else describe_rank(config, source)


def _load_ranks(
    config: EngineConfig,
    description: ModelDescription,
    threads: int,
    ranks: Ranks | None,
    decided: Decisions | None,
) -> Loaded:
    if ranks is None:
        return load_model(config, description, ALONE, decided)
    # What this process would choose, so that the others cannot choose otherwise.
    dtype = choose_dtype(config, description, choose_device(config))
    same = replace(config, num_threads=threads, dtype=str(dtype).removeprefix("torch."))
    ranks.group.configure(same)
    with ranks.doing("loading", Follower.load, same, description.source, decided):
        return load_model(config, description, ranks.group, decided)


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
