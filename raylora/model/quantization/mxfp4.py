"""gpt-oss's experts in MXFP4, as transformers reads them."""

from functools import partial

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from raylora.model.quantization.deferred import DeferredWeight
from raylora.model.saved_tensors import SavedTensor, SavedTensors

# Blocks to convert at once: their indices take more room than their values.
_CHUNK = 1 << 18


def saved_weights(saved: SavedTensors) -> dict[str, DeferredWeight]:
    return {name: _take(saved, name) for name in saved.stems("_blocks")}


def _take(saved: SavedTensors, name: str) -> DeferredWeight:
    blocks = saved.take(f"{name}_blocks", ["U8"])
    scales = saved.take(f"{name}_scales", ["U8"], blocks.shape[:-1])
    experts, outputs, groups, group_bytes = blocks.shape
    shape = (experts, groups * group_bytes * 2, outputs)
    return DeferredWeight(shape, partial(_dequantize, blocks, scales))


def _dequantize(blocks: SavedTensor, scales: SavedTensor) -> torch.Tensor:
    """To bfloat16, which holds every value exactly."""
    return convert_moe_packed_tensors(blocks.read(), scales.read(), rows_per_chunk=_CHUNK)
