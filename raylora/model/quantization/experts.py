"""Joins experts that were saved one by one into the two weights that transformers has for them."""

import re
from collections.abc import Sequence
from functools import partial

import torch

from raylora.model.quantization.deferred import DeferredWeight
from raylora.model.saved_tensors import FLOAT_TYPES, SavedTensors

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(?:gate|up|down)_proj\.weight")
_JOINED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def join_experts(
    weights: dict[str, DeferredWeight], saved: SavedTensors, dtype: torch.dtype
) -> None:
    """In place. In a layer with any quantized expert, the plain ones are taken from `saved`."""

    def take(name: str) -> DeferredWeight:
        if name in weights:
            return weights.pop(name)
        plain = saved.take(name, FLOAT_TYPES)
        return DeferredWeight(plain.shape, plain.read)

    counts = {match[1]: 0 for match in map(_EXPERT.fullmatch, weights) if match}
    for match in map(_EXPERT.fullmatch, [*weights, *saved.left]):
        if match and match[1] in counts:
            counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
    for layer, count in counts.items():
        for joined, names in _JOINED.items():
            parts = [take(f"{layer}.{i}.{name}.weight") for i in range(count) for name in names]
            if len({part.shape for part in parts}) > 1:
                raise ValueError(f"the experts of {layer} differ in shape")
            rows, columns = parts[0].shape
            shape = (count, len(names) * rows, columns)
            weights[f"{layer}.{joined}"] = DeferredWeight(
                shape, partial(_stack, parts, shape, dtype), partial(_stack_part, parts, count)
            )


def _stack(
    parts: Sequence[DeferredWeight], shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    stacked = torch.empty(len(parts), *parts[0].shape, dtype=dtype)
    for place, part in zip(stacked, parts, strict=True):
        place.copy_(part.read())
    return stacked.view(shape)


def _stack_part(
    parts: Sequence[DeferredWeight], count: int, axis: int, spans: Sequence[range]
) -> torch.Tensor:
    """Gate and up are cut alike, so the first one's spans serve for both."""
    own = spans[: len(spans) * count // len(parts)]
    stacked = torch.stack([part.part(axis - 1, own) for part in parts])
    return stacked.view(count, -1, stacked.shape[2])
