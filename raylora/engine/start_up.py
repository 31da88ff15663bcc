"""Puts a model on its device, with its caches and graphs. Every rank of an engine runs this."""

from functools import partial
from typing import NamedTuple

import torch

from raylora.config import EngineConfig
from raylora.engine.device import (
    check_room_for_steps,
    choose_device,
    choose_dtype,
    free_bytes,
    give_back_memory,
    measure_card,
    measure_host,
)
from raylora.engine.execution.graphs import GraphRunner, checked_graphs
from raylora.engine.execution.invariance import invariance_fault
from raylora.engine.sizing import (
    DEFAULT_BLOCK_SIZE,
    Sizes,
    check_weights_fit,
    choose_sizes,
    log_sizes,
)
from raylora.kernels.interface import Kernels
from raylora.kernels.operands import BASE_SLOT, KernelUse
from raylora.kernels.reference import ReferenceKernels
from raylora.kernels.select import (
    is_checked,
    kernels_are_sound,
    passes_start_up_check,
    select_kernels,
)
from raylora.model.description import ModelDescription, describe
from raylora.model.heads.lookup import Heads
from raylora.model.packed import PackedModel
from raylora.model.sharding.group import Group
from raylora.model.step import Spans


class Decisions(NamedTuple):
    """What the first start-up found. They are the same on every rank."""

    sizes: Sizes
    # Its checks may have ruled these out.
    has_own_kernels: bool
    has_graphs: bool


class Loaded(NamedTuple):
    model: PackedModel
    heads: Heads
    graphs: GraphRunner | None
    decided: Decisions


def describe_rank(config: EngineConfig, folder: str, rank: int = 0) -> ModelDescription:
    settings = config.task, config.revision, config.quantization, config.tensor_parallel_size
    return describe(folder, *settings, rank)


def choose_kernels(config: EngineConfig, description: ModelDescription) -> Kernels:
    device = choose_device(config)
    dtype = choose_dtype(config, description, device)
    settings = config.quantization, config.batch_invariant
    return select_kernels(config.kernel_backend, device, dtype, *settings)


def load_model(
    config: EngineConfig, description: ModelDescription, group: Group, decided: Decisions | None
) -> Loaded:
    """With earlier decisions, every request that ran then runs the same now."""
    kernels = choose_kernels(config, description)
    if decided is not None:
        return _load_again(config, description, kernels, group, decided)
    model = _checked_model(config, description, kernels, group)
    heads = Heads(model)
    sizes = _choose_sizes(config, model, heads)
    _allocate(model, sizes)
    graphs = None if config.enforce_eager else checked_graphs(model, sizes)
    decided = Decisions(sizes, model.kernels is kernels, graphs is not None)
    return Loaded(model, heads, graphs, decided)


def _load_again(
    config: EngineConfig,
    description: ModelDescription,
    kernels: Kernels,
    group: Group,
    decided: Decisions,
) -> Loaded:
    sizes = decided.sizes
    if not decided.has_own_kernels:
        kernels = ReferenceKernels(kernels.device, kernels.dtype)
    # A capture cannot use or free what the allocator has cached, a trainer's included.
    empty_cache = give_back_memory if kernels.device.type == "cuda" else lambda: None
    empty_cache()
    model = _new_model(config, description, kernels, group)
    _layers_run(model, sizes.block_size * config.task.generates)
    heads = Heads(model)
    empty_cache()
    _allocate(model, sizes)
    graphs = checked_graphs(model, sizes) if decided.has_graphs else None
    check_room_for_steps(model, sizes)
    return Loaded(model, heads, graphs, decided)


def _checked_model(
    config: EngineConfig, description: ModelDescription, kernels: Kernels, group: Group
) -> PackedModel:
    """On these kernels if they are sound."""
    block_size = config.block_size or DEFAULT_BLOCK_SIZE
    generates, device = config.task.generates, kernels.device
    if device.type == "cuda":
        check_weights_fit(description, kernels.dtype, free_bytes(device))
    model = _new_model(config, description, kernels, group)
    layers_run = partial(_layers_run, model, block_size * generates)
    if kernels.name != "triton" or not is_checked(device):
        layers_run()
    elif not kernels_are_sound(kernels, layers_run, group.jointly):
        del model, layers_run  # The card may not hold two.
        return _checked_model(config, description, ReferenceKernels(device, kernels.dtype), group)
    if config.batch_invariant and (kernels.name != "triton" or is_checked(device)):
        check = group.jointly(partial(invariance_fault, model, block_size * generates))
        passes_start_up_check("batch invariance", check, device, fallback=None)
    return model


def _new_model(
    config: EngineConfig, description: ModelDescription, kernels: Kernels, group: Group
) -> PackedModel:
    """With just enough memory for trial steps."""
    model = PackedModel(description, kernels, group)
    model.allocate(1, 0, int(config.task.generates), config.block_size or DEFAULT_BLOCK_SIZE)
    group.connect()  # Only now, so that rank 0 loads while the others start.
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
    """Rank 0's, for the fullest card. No other rank's shard or KV block is larger."""
    everyones = model.group.everyones
    memory = measure_host(config), measure_card(model), all(everyones(model.can_share_arena))
    shares = _shares_prefixes(config, model, heads)
    own = choose_sizes(config, model.description, model.kernels.dtype, *memory, shares)
    log_sizes(config, model.description, sizes := everyones(own)[0])
    return sizes


def _allocate(model: PackedModel, sizes: Sizes) -> None:
    if sizes.borrowed_blocks:
        model.allocate_shared(sizes.slots, sizes.arena_bytes, sizes.block_size, sizes.states)
    else:
        caches = sizes.blocks, sizes.block_size, sizes.states
        model.allocate(sizes.slots, sizes.lora_device_bytes, *caches)
