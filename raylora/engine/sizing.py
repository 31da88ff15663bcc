"""Fills in every setting that the user left open, from the model and the free memory."""

from dataclasses import dataclass

import torch

from raylora.config import EngineConfig
from raylora.errors import ConfigError
from raylora.host import gpus_on_node, host_budget, usable_cpus
from raylora.model.description import ModelDescription
from raylora.model.packed import PackedModel

DEFAULT_BLOCK_SIZE = 16

_MIB = 1 << 20
_GPU_UTILIZATION = 0.9
_CPU_UTILIZATION = 0.6
# On CPU, finished prompts keep at most this much KV for reuse.
_CPU_IDLE_KV_BYTES = 128 * _MIB


@dataclass(frozen=True)
class Sizes:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_queued_requests: int
    num_scheduler_steps: int
    block_size: int
    # 0 for pooling.
    blocks: int
    max_idle_blocks: int
    slots: int
    lora_device_bytes: int
    lora_host_bytes: int


def choose_threads(config: EngineConfig) -> int:
    return config.num_threads or min(torch.get_num_threads(), usable_cpus())


def choose_sizes(config: EngineConfig, packed: PackedModel) -> Sizes:
    """Call once the base's weights are loaded, so that what is free is known."""
    model, device, dtype = packed.description, packed.kernels.device, packed.kernels.dtype
    on_gpu, generates = device.type == "cuda", config.task.generates
    tokens = config.max_num_batched_tokens or (8192 if on_gpu else 512 if generates else 1024)
    seats = min(tokens, config.max_num_seqs or ((256 if on_gpu else 128) if generates else 1024))
    if on_gpu:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * (config.gpu_memory_utilization or _GPU_UTILIZATION))
        budget = min(free, allowed - torch.cuda.memory_reserved(device))
        budget -= _working_bytes(model, tokens, seats, dtype)
        # Each of the node's GPUs may have an engine like this one.
        host_bytes = host_budget(_CPU_UTILIZATION / gpus_on_node())
        device_bytes = int(budget * (0.35 if generates else 0.6))
    else:
        # Other actors on the node have its other cores, and so get as much of its memory.
        share = _CPU_UTILIZATION * min(1.0, choose_threads(config) / usable_cpus())
        budget = host_budget(config.gpu_memory_utilization or share)
        host_bytes = device_bytes = budget // 4
        budget -= config.lora_host_bytes or host_bytes
    device_bytes = config.lora_device_bytes or max(device_bytes, _MIB)
    max_len = config.max_model_len or model.max_positions
    if max_len > model.max_positions:
        raise ConfigError(
            f"max_model_len is {max_len}, but {model.source} has {model.max_positions} positions"
        )
    block_size = config.block_size or DEFAULT_BLOCK_SIZE
    blocks = max_idle = 0
    if generates:
        block_bytes = block_size * sum(
            layer.cache_bytes_per_token for layer in packed.layers.attentions
        )
        most_needed = seats * -(-max_len // block_size)
        blocks = config.num_gpu_blocks_override or min(
            most_needed, (budget - device_bytes) // block_bytes
        )
        if blocks * block_size < (config.max_model_len or 2):
            raise ConfigError(
                f"the KV cache has room for {max(blocks, 0) * block_size} tokens, too few for "
                f"max_model_len={max_len}; lower that or lora_device_bytes, or raise "
                "gpu_memory_utilization or num_gpu_blocks_override"
            )
        max_len = min(max_len, blocks * block_size)
        max_idle = blocks if on_gpu else _CPU_IDLE_KV_BYTES // block_bytes
    return Sizes(
        max_model_len=max_len,
        max_num_seqs=seats,
        max_num_batched_tokens=tokens,
        max_queued_requests=config.max_queued_requests or 64 * seats,
        num_scheduler_steps=config.num_scheduler_steps or (8 if on_gpu else 1),
        block_size=block_size,
        blocks=blocks,
        max_idle_blocks=max_idle,
        slots=config.max_loras or 2 * seats,
        lora_device_bytes=device_bytes,
        lora_host_bytes=config.lora_host_bytes or max(host_bytes, _MIB),
    )


def _working_bytes(model: ModelDescription, tokens: int, seats: int, dtype: torch.dtype) -> int:
    """Activations, logits and their sampling copies, graphs and library workspaces.

    An estimate is enough: a step that runs out of memory is made smaller and run again.
    """
    layout = model.layout
    widest = max(max(layout.modules[name].shape) for name in layout.slices if name != "lm_head")
    activations = tokens * (16 * model.config.hidden_size + 6 * widest) * dtype.itemsize
    logits = 8 * seats * layout.vocab_size * 4 if layout.task.generates else 0
    return activations + logits + 1024 * _MIB
