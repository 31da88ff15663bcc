"""compressed-tensors' weights: packed integers, int8 and FP8."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.utils.match import match_targets
from torch import nn

from raylora.model.quantization.deferred import DeferredWeight
from raylora.model.saved_tensors import FLOAT_TYPES, SavedTensor, SavedTensors


def saved_weights(saved: SavedTensors, settings: Mapping[str, Any]) -> dict[str, DeferredWeight]:
    schemes: dict[str, Any] = {}
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights"):
            stored_as = group.get("format") or settings["format"]
            scheme = QuantizationScheme.model_validate({**group, "format": stored_as})
            schemes |= dict.fromkeys(scheme.targets, scheme)
    return {
        f"{module}.weight": _take(saved, module, _scheme_of(module, schemes))
        for module in saved.stems(".weight_scale")
    }


def _scheme_of(module: str, schemes: Mapping[str, Any]) -> Any:
    """A checkpoint's names need not be those that the targets name, so a lone scheme is for all."""
    first = next(iter(schemes.values()), None)
    if first is not None and all(scheme is first for scheme in schemes.values()):
        return first
    kind = nn.Embedding if "embed" in module.rpartition(".")[2] else nn.Linear
    targets = match_targets(module, kind(1, 1, device="meta"), schemes)
    if not targets:
        raise ValueError(f"{module} has scales, and is a target of none of the config_groups")
    return schemes[targets[0]]


def _take(saved: SavedTensors, module: str, scheme: Any) -> DeferredWeight:
    """Shapes are checked, because the library broadcasts whatever it is given."""
    args, parts = scheme.weights, {}

    def take(part: str, *expected: Any) -> SavedTensor:
        parts[part] = saved.take(f"{module}.{part}", *expected)
        return parts[part]

    if scheme.format == "pack-quantized":
        rows, columns = take("weight_shape", ["I64", "I32"], [2]).read().tolist()
        take("weight_packed", ["I32"], [rows, math.ceil(columns * args.num_bits / 32)])
    else:
        rows, columns = take("weight", ["F8_E4M3" if args.type == "float" else "I8"]).shape
    if args.strategy == "tensor":
        if math.prod(take("weight_scale", FLOAT_TYPES).shape) != 1:
            raise ValueError(f"{module}.weight_scale is not one number")
    else:
        width = args.group_size if args.strategy == "group" else columns
        height, width = args.block_structure if args.strategy == "block" else (1, width)
        take("weight_scale", FLOAT_TYPES, [math.ceil(rows / height), math.ceil(columns / width)])
    if not args.symmetric or f"{module}.weight_zero_point" in saved.left:
        packed = not args.symmetric and "weight_packed" in parts and args.strategy != "tensor"
        grid = parts["weight_scale"].shape
        if packed:
            grid = (math.ceil(grid[0] * args.num_bits / 32), grid[1])
        take("weight_zero_point", (), grid)
    # The library multiplies in the scales' type. transformers widens those of FP8 experts first.
    widen = args.type == "float" and ".experts." in module
    return DeferredWeight((rows, columns), partial(_dequantize, parts, scheme, widen))


def _dequantize(parts: Mapping[str, SavedTensor], scheme: Any, widen: bool) -> torch.Tensor:
    tensors = {name: part.read() for name, part in parts.items()}
    if widen:
        tensors["weight_scale"] = tensors["weight_scale"].float()
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    return compressor.decompress(tensors, scheme)["weight"]
