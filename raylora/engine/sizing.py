"""Fills in every setting that the user left open. It reads no device, only descriptions."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from raylora.adapters.layout import LM_HEAD
from raylora.config import EngineConfig
from raylora.errors import ConfigError
from raylora.kernels.operands import BANK_ALIGNMENT
from raylora.model.description import ModelDescription
from raylora.model.recurrent import state_bytes

logger = logging.getLogger("raylora")

DEFAULT_BLOCK_SIZE = 16

_MIB = 1 << 20
_GPU_UTILIZATION = 0.9
_CPU_UTILIZATION = 0.6
# On CPU, the KV cache grows past this for running sequences, and never to keep finished prompts.
_CPU_IDLE_KV_BYTES = 128 * _MIB
_CPU_SNAPSHOT_BYTES = 256 * _MIB
# Where pooling has a KV cache, it holds the tokens of this many steps.
_POOLING_CACHE_STEPS = 4
_SNAPSHOTS = range(4, 1024)
# For what a trial step does not show: graphs, LoRA's scratch and the libraries' own memory.
_UNMEASURED_BYTES = 512 * _MIB
# A card takes the largest of these steps that needs at most a quarter of its spare memory.
_GPU_STEP_TOKENS = (8192, 4096, 2048)
# No row waits on a pooling step for its next token, and a larger one hides more of the host's work.
_GPU_POOLING_STEP_TOKENS = (32768, 16384, *_GPU_STEP_TOKENS)
# Room for adapters is reckoned in those of this rank, unless `max_lora_rank` says otherwise.
_PLANNED_RANK = 64
_LEAST_RANK = 16

SMALLER_MODEL = (
    "use a larger or emptier GPU, more of them (tensor_parallel_size), a smaller model, or "
    "device='cpu'"
)


class Host(NamedTuple):
    available_bytes: int
    # Of the node's cores, the engine's.
    core_share: float
    gpus: int


class Card(NamedTuple):
    """A GPU, once the base's weights are on it."""

    total_bytes: int
    free_bytes: int
    # By this process.
    held_bytes: int
    # (tokens, sequences) -> the peak of such a step, on top of what is held.
    step_bytes: Callable[[int, int], int]


@dataclass(frozen=True)
class Sizes:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_queued_requests: int
    num_scheduler_steps: int
    block_size: int
    block_bytes: int
    # What the KV cache always has. 0 for pooling, unless its prompts can share a prefix.
    blocks: int
    # What it also has, in the adapters' room, until adapters need that.
    borrowed_blocks: int
    max_idle_blocks: int
    # Recurrent states: one for each sequence, and the rest for snapshots. 0 unless it is a hybrid.
    states: int
    slots: int
    lora_device_bytes: int
    lora_host_bytes: int

    @property
    def arena_bytes(self) -> int:
        """A KV cache that borrows lies in the arena, before the adapters' room."""
        cache = self.blocks * self.block_bytes if self.borrowed_blocks else 0
        return cache + -cache % BANK_ALIGNMENT + self.lora_device_bytes


def choose_sizes(
    config: EngineConfig,
    model: ModelDescription,
    dtype: torch.dtype,
    host: Host,
    card: Card | None,
    can_borrow: bool,
    shares_prefixes: bool = False,
) -> Sizes:
    """`card` is None on CPU. `can_borrow` says whether the KV cache may lie in the arena.

    `shares_prefixes` says whether a task that pools has a use for one. `lora_host_bytes` is for all
    the ranks together, and every other size is for each.
    """
    ranks = config.tensor_parallel_size
    generates, block_size = config.task.generates, config.block_size or DEFAULT_BLOCK_SIZE
    max_len = config.max_model_len or model.max_positions
    if max_len > model.max_positions:
        raise ConfigError(
            f"max_model_len is {max_len}, but {model.layout.name} has {model.max_positions} "
            "positions"
        )
    cached = (shape for name, shape in model.attention.items() if name not in model.kv_sources)
    per_token = sum(2 * shape.kv_heads * shape.head_dim for shape in cached)
    block_bytes = block_size * max(per_token, 1) * dtype.itemsize
    least_blocks = config.num_gpu_blocks_override or -(-(config.max_model_len or 2) // block_size)
    least_cache = least_blocks * block_bytes if generates else 0

    if card is None:
        # A narrow model's step takes more tokens, or its fixed cost would be most of it.
        pooled = 1024 * min(8, max(1, 768 // model.config.hidden_size))
        tokens = config.max_num_batched_tokens or (512 if generates else pooled)
        seats = min(tokens, config.max_num_seqs or (128 if generates else 1024))
        # Other actors on the node have its other cores, and so get as much of its memory.
        share = config.gpu_memory_utilization or _CPU_UTILIZATION * host.core_share
        budget = int(host.available_bytes * share) // ranks
        host_bytes = budget // 4 * ranks
        lora_bytes = config.lora_device_bytes or _aligned(max(budget // 4, _MIB))
        budget -= (config.lora_host_bytes or host_bytes) // ranks
    else:
        share = config.gpu_memory_utilization or _GPU_UTILIZATION
        allowed = int(card.total_bytes * share) - card.held_bytes
        spare = min(card.free_bytes, allowed) - _UNMEASURED_BYTES
        if config.max_images and (tower := model.layout.vision):  # The first image loads it.
            spare -= sum(map(math.prod, tower.parameters.values())) * dtype.itemsize
        tokens, seats, step_bytes = _gpu_step(config, card, spare, max_len)
        budget = spare - step_bytes
        # The longest prompts may then need whatever memory is left.
        shares_prefixes &= step_bytes < spare // 2
        lora_bytes = config.lora_device_bytes or _lora_bytes(
            config, model, dtype, budget, least_cache
        )
        if step_bytes + lora_bytes + least_cache > card.free_bytes:
            raise ConfigError(
                f"the GPU has {_gib(card.free_bytes)} free beside {model.layout.name}, and needs "
                f"{_gib(step_bytes)} for a step, {_gib(lora_bytes)} for adapters and "
                f"{_gib(least_cache)} for the KV cache; lower max_num_batched_tokens, "
                f"lora_device_bytes, max_model_len or num_gpu_blocks_override, or {SMALLER_MODEL}"
            )
        # The node's host memory is divided as its GPUs are.
        of_node = min(1.0, share / _GPU_UTILIZATION) * min(1.0, ranks / host.gpus)
        host_bytes = int(host.available_bytes * _CPU_UTILIZATION * of_node)

    blocks = borrowed = states = 0
    if generates and model.states:
        each = sum(state_bytes(sizes, dtype) for sizes in model.states)
        seats, states = _states(config, budget - lora_bytes - least_cache, each, seats, card)
        budget -= states * each
    if generates:
        most_needed = seats * -(-max_len // block_size)
        fitting = max(budget - lora_bytes, 0) // block_bytes
        blocks = config.num_gpu_blocks_override or min(most_needed, fitting)
        if blocks * block_size < (config.max_model_len or 2):
            raise ConfigError(
                f"the KV cache has room for {blocks * block_size} tokens, too few for "
                f"max_model_len={max_len}; lower that, lora_device_bytes or "
                f"max_num_batched_tokens, or raise gpu_memory_utilization (it is {share:.2g}) or "
                "num_gpu_blocks_override"
            )
        max_len = min(max_len, blocks * block_size)
        if can_borrow and not (config.lora_device_bytes or config.num_gpu_blocks_override):
            borrowed = min(most_needed - blocks, lora_bytes // block_bytes)
    elif shares_prefixes:
        blocks = _pooling_blocks(config, max(budget - lora_bytes, 0) // block_bytes, tokens)
    max_idle = blocks + borrowed if card else _CPU_IDLE_KV_BYTES // block_bytes
    return Sizes(
        max_model_len=max_len,
        max_num_seqs=seats,
        max_num_batched_tokens=tokens,
        max_queued_requests=config.max_queued_requests or 64 * seats,
        num_scheduler_steps=config.num_scheduler_steps or (8 if card else 1),
        block_size=block_size,
        block_bytes=block_bytes,
        blocks=blocks,
        borrowed_blocks=borrowed,
        max_idle_blocks=max_idle,
        states=states,
        slots=config.max_loras or 2 * seats,
        lora_device_bytes=lora_bytes,
        lora_host_bytes=config.lora_host_bytes or max(host_bytes, _MIB),
    )


def log_sizes(config: EngineConfig, model: ModelDescription, sizes: Sizes) -> None:
    logger.info(
        f"max_model_len={sizes.max_model_len}, max_num_seqs={sizes.max_num_seqs}, "
        f"max_num_batched_tokens={sizes.max_num_batched_tokens}; the KV cache holds "
        f"{sizes.blocks * sizes.block_size:,} tokens, and "
        f"{sizes.borrowed_blocks * sizes.block_size:,} more until adapters need the room; adapters "
        f"may take {_gib(sizes.lora_device_bytes)} on the device and "
        f"{_gib(sizes.lora_host_bytes)} on the host"
    )
    if sizes.max_model_len < (config.max_model_len or model.max_positions):
        logger.warning(
            f"max_model_len is {sizes.max_model_len:,} and not the model's "
            f"{model.max_positions:,}, because the KV cache holds no more: a longer prompt is "
            "refused, and an answer is cut off there. Set max_model_len to the length that you "
            "need; for more room, raise gpu_memory_utilization or lower lora_device_bytes"
        )


def check_weights_fit(model: ModelDescription, dtype: torch.dtype, free_bytes: int) -> None:
    if (needed := weight_bytes(model, dtype)) > free_bytes:
        narrower = "set dtype='bfloat16' or 'float16', " * (dtype == torch.float32)
        each = " on each rank" * (model.sharding.size > 1)
        raise ConfigError(
            f"the weights of {model.layout.name} take {_gib(needed)}{each}, and the GPU has "
            f"{_gib(free_bytes)} free; {narrower}{SMALLER_MODEL}"
        )


def weight_bytes(model: ModelDescription, dtype: torch.dtype) -> int:
    """This rank's, at least: biases are not counted."""
    own = (name for name in model.layout.modules if not (name == LM_HEAD and model.layout.tied))
    return sum(math.prod(model.held_shape(name)) for name in own) * dtype.itemsize


def adapter_bytes(model: ModelDescription, dtype: torch.dtype, rank: int) -> int:
    """With A, B and DoRA's gain on all linear layers and experts."""
    shapes = (model.held_shape(name) for name in model.layout.slices if name != LM_HEAD)
    sizes = (math.prod(each) * rank * (width + depth) + width for *each, width, depth in shapes)
    return _aligned(sum(sizes) * dtype.itemsize)


def _states(
    config: EngineConfig, room: int, each: int, seats: int, card: Card | None
) -> tuple[int, int]:
    """How many sequences may run, and how many states that takes with the snapshots."""
    if not config.max_num_seqs:  # As many as leave the KV cache a share.
        seats = max(1, min(seats, room // 2 // each))
    if (seats + 1) * each > room:
        raise ConfigError(
            f"each running sequence keeps {each / _MIB:.1f} MiB of recurrent state, and {seats} do "
            f"not fit in the {_gib(max(room, 0))} that is left; lower max_num_seqs, or raise "
            "gpu_memory_utilization"
        )
    wanted = max((room // 8 if card else _CPU_SNAPSHOT_BYTES) // each, _SNAPSHOTS.start)
    return seats, seats + max(1, min(wanted, _SNAPSHOTS.stop, (room // each - seats) // 2))


def _pooling_blocks(config: EngineConfig, fitting: int, tokens: int) -> int:
    """No prompt needs them, so they take only what is left. Too few would cut the steps short."""
    if config.num_gpu_blocks_override:
        return min(config.num_gpu_blocks_override, fitting)
    one_step = -(-tokens // (config.block_size or DEFAULT_BLOCK_SIZE))
    return min(_POOLING_CACHE_STEPS * one_step, fitting) if fitting >= one_step else 0


def _gpu_step(config: EngineConfig, card: Card, spare: int, max_len: int) -> tuple[int, int, int]:
    """A step's tokens and sequences, and the memory to leave for it."""
    generates = config.task.generates
    asked = config.max_num_batched_tokens
    usual = _GPU_STEP_TOKENS if generates else _GPU_POOLING_STEP_TOKENS
    for tokens in (asked,) if asked else usual:
        seats = min(tokens, config.max_num_seqs or (256 if generates else 1024))
        peak = card.step_bytes(tokens, seats)
        if peak <= spare // 4:
            break
    if not (generates and config.enable_chunked_prefill):
        # A longer prompt is then a step by itself. It fails alone if it does not fit.
        peak = max(peak, min(peak * max_len // tokens, spare // 2))
    return tokens, seats, peak


def _lora_bytes(
    config: EngineConfig, model: ModelDescription, dtype: torch.dtype, budget: int, least_cache: int
) -> int:
    """The most that adapters may take of `budget`, which they share with the KV cache."""
    generates, rank = config.task.generates, config.max_lora_rank or _PLANNED_RANK
    each = adapter_bytes(model, dtype, rank)
    several = min((config.max_loras or 4) * each, budget // 2)
    share = max(int(budget * (0.35 if generates else 0.6)), several)
    # Enough to give each row of a step its own at a usual rank, or for one that replaces layers.
    count = config.max_loras or (256 if generates else 64)
    useful = max(count * each, weight_bytes(model, dtype))
    most = min(share, useful, budget - least_cache)
    return max(most - most % BANK_ALIGNMENT, adapter_bytes(model, dtype, min(rank, _LEAST_RANK)))


def _aligned(size: int) -> int:
    return size + -size % BANK_ALIGNMENT


def _gib(size: int) -> str:
    return f"{size / (1 << 30):.2f} GiB"
