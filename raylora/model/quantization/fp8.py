"""FP8 weights with a scale for each block or for each matrix, as transformers reads them."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from raylora.model.quantization.deferred import DeferredWeight
from raylora.model.saved_tensors import FLOAT_TYPES, SavedTensor, SavedTensors


def saved_weights(saved: SavedTensors, settings: Mapping[str, Any]) -> dict[str, DeferredWeight]:
    block = settings.get("weight_block_size", (128, 128))
    return {name: _take(saved, name, block) for name in saved.stems("_scale_inv")}


def _take(saved: SavedTensors, name: str, block: Sequence[int] | None) -> DeferredWeight:
    weight = saved.take(name, ["F8_E4M3"])
    *experts, rows, columns = weight.shape
    height, width = block or (rows, columns)
    grid = (*experts, math.ceil(rows / height), math.ceil(columns / width))
    key = f"{name}_scale_inv"
    # A matrix's one scale is saved with any number of axes.
    one_each = not block and math.prod(saved.left[key].shape) == math.prod(grid)
    scales = saved.take(key, [*FLOAT_TYPES, "F8_E8M0", "U8"], None if one_each else grid)
    padding = (0, -columns % width, 0, -rows % height)
    return DeferredWeight(weight.shape, partial(_dequantize, weight, scales, grid, padding))


def _dequantize(
    weight: SavedTensor, scales: SavedTensor, grid: Sequence[int], padding: Sequence[int]
) -> torch.Tensor:
    values = weight.read()
    if any(padding):  # transformers takes the blocks to divide a matrix evenly.
        values = F.pad(values.float(), padding)
    whole = Fp8Dequantize(None)._dequantize_one(values, scales.read().view(grid), torch.float32)
    return whole[..., : weight.shape[-2], : weight.shape[-1]]
