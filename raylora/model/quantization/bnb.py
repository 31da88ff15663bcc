"""bitsandbytes' 4-bit and 8-bit weights, and its rounding of plain ones."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from bitsandbytes import functional
from bitsandbytes.utils import unpack_tensor_to_dict
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from raylora.model.quantization.deferred import DeferredWeight, Read
from raylora.model.saved_tensors import FLOAT_TYPES, SavedTensor, SavedTensors

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")


def saved_weights(saved: SavedTensors) -> dict[str, DeferredWeight]:
    """Each is [out, in], a Conv1D's too. Modules that were skipped have no state, and are left."""
    weights = {name: _take_4bit(saved, name) for name in saved.stems(*_STATES)}
    return weights | {f"{stem}.weight": _take_8bit(saved, stem) for stem in saved.stems(".SCB")}


def rounded_weights(model: Any, trained_in: torch.dtype) -> Iterator[tuple[str, Read]]:
    """By module: the weights that transformers quantizes as it loads a plain checkpoint."""
    skipped = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    for name, module in model.named_modules():
        transposed = isinstance(module, Conv1D)
        if (transposed or type(module) is nn.Linear) and should_convert_module(name, skipped):
            yield name, partial(_round, module.weight.data, transposed, trained_in)


def _round(weight: torch.Tensor, transposed: bool, dtype: torch.dtype) -> torch.Tensor:
    rows = (weight.T if transposed else weight).to(dtype).contiguous()
    packed, state = functional.quantize_4bit(rows, quant_type="nf4", compress_statistics=True)
    rounded = functional.dequantize_4bit(packed, state)
    return rounded.T if transposed else rounded


def _take_4bit(saved: SavedTensors, name: str) -> DeferredWeight:
    """Every size is checked, because the library's kernels read past a short tensor's end."""
    key = next(name + suffix for suffix in _STATES if name + suffix in saved.left)
    state = {key: saved.take(key, ["U8"])}
    try:
        fields = unpack_tensor_to_dict(state[key].read())
        shape, nested = tuple(fields["shape"]), "nested_blocksize" in fields
        blocks = math.ceil(math.prod(shape) / fields["blocksize"])
        parts = {"absmax": ("U8" if nested else "F32", blocks), "quant_map": ("F32", 16)}
        if nested:
            parts["nested_absmax"] = "F32", math.ceil(blocks / fields["nested_blocksize"])
            parts["nested_quant_map"] = "F32", 256
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"{key} is damaged ({error!r})") from error
    for part, (dtype, length) in parts.items():
        state[part] = saved.take(f"{name}.{part}", [dtype], [length])
    return DeferredWeight(shape, partial(_dequantize_4bit, saved.take(name), state))


def _dequantize_4bit(weight: SavedTensor, saved_state: dict[str, SavedTensor]) -> torch.Tensor:
    """To the type that it was quantized from, as in training."""
    tensors = {key: tensor.read() for key, tensor in saved_state.items()}
    state = functional.QuantState.from_dict(tensors, torch.device("cpu"))
    packed = weight.read().view(torch.uint8).view(-1, 1)  # `quant_storage` may be any type.
    if len(packed) != math.ceil(math.prod(state.shape) / 2):
        raise ValueError(f"{len(packed)} bytes do not hold the shape {tuple(state.shape)}")
    return functional.dequantize_4bit(packed, state)


def _take_8bit(saved: SavedTensors, stem: str) -> DeferredWeight:
    weight = saved.take(f"{stem}.weight", ["I8"])
    scales = saved.take(f"{stem}.SCB", FLOAT_TYPES, weight.shape[:1])
    if f"{stem}.weight_format" in saved.left and saved.take(f"{stem}.weight_format").read().any():
        raise ValueError(f"{stem}.weight is in the tiled layout of an old bitsandbytes")
    return DeferredWeight(
        weight.shape, lambda: functional.int8_vectorwise_dequant(weight.read(), scales.read())
    )
