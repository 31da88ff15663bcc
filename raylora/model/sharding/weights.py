"""Loads a rank's shard of a checkpoint, a matrix at a time."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from raylora.adapters.layout import LM_HEAD
from raylora.model.description import ModelDescription
from raylora.model.quantization.checkpoint import Load, load_with_stand_ins
from raylora.model.quantization.deferred import DeferredWeight, defer, deferred_read
from raylora.model.quantization.experts import join_experts
from raylora.model.saved_tensors import FLOAT_TYPES, SavedTensors
from raylora.model.sharding.cuts import Cut, take_spans
from raylora.model.sharding.plan import weight_axis
from raylora.model.task_model import named_modules


def load_unread(
    description: ModelDescription, saved: SavedTensors, stored: torch.dtype, load: Load
) -> tuple[Any, dict[str, Any], dict[str, DeferredWeight]]:
    """As `load_with_stand_ins`, for a plain checkpoint.

    transformers would join or convert some weights whole, and keep every page that was read mapped.
    """
    layout = description.layout
    # It compares these two, to tell whether they are tied.
    has_both = layout.tied and any(name.endswith(f"{LM_HEAD}.weight") for name in saved.left)
    compared = layout.modules[layout.token_embedding].shape if has_both else None
    weights = {
        name: DeferredWeight(tensor.shape, saved.take(name).view)
        for name, tensor in list(saved.left.items())
        if len(tensor.shape) > 1 and tensor.dtype in FLOAT_TYPES and tensor.shape != compared
    }
    join_experts(weights, saved, stored)
    return load_with_stand_ins(description, saved, weights, stored, load)


class _Divided(NamedTuple):
    module: str
    parameter: str
    cut: Cut
    # None drops it: the bias of summed outputs is added by rank 0 alone.
    axis: int | None
    # Whether it is read only as its layer is replaced.
    is_large: bool = False


def keep_shard(
    model: Any, description: ModelDescription, unread: Mapping[str, DeferredWeight]
) -> None:
    """Leaves the model with this rank's parameters. A large one is read when it is asked for."""
    modules, rank = named_modules(model), description.rank
    paths = ((name.rpartition("."), weight) for name, weight in unread.items())
    left = {(model.get_submodule(path), own): weight for (path, _, own), weight in paths}
    for name, parameter, cut, axis, is_large in _divided(description, modules):
        module = modules[name]
        weight = left.pop((module, parameter), None)
        if axis is None:
            setattr(module, parameter, None)
            continue
        read = _part_of(module, parameter, weight, axis, cut.spans[rank])
        if is_large or deferred_read(module, parameter):
            defer(module, parameter, read)
        else:
            setattr(module, parameter, nn.Parameter(read()))
        if isinstance(module, nn.Embedding):
            module.num_embeddings = cut.width(rank)
    for (module, parameter), weight in left.items():
        dtype = getattr(module, parameter).dtype
        setattr(module, parameter, nn.Parameter(weight.read().to(dtype, copy=True)))
    description.sharding.narrow(modules, rank)


def _divided(description: ModelDescription, modules: Mapping[str, Any]) -> Iterator[_Divided]:
    for name, cut in description.sharding.cuts.items():
        spec, (parent, _, own) = description.layout.modules.get(name), name.rpartition(".")
        if spec is None:
            yield _Divided(parent, own, cut, 0)
            continue
        axes = len(spec.shape)
        axis = weight_axis(cut, axes)
        module, weight, bias = (name, "weight", "bias")
        if spec.kind == "experts":
            module, weight, bias = (parent, own, f"{own}_bias")
        if spec.transposed:
            axis = axes - 2 if cut.of_inputs else axes - 1
        yield _Divided(module, weight, cut, axis, is_large=axes > 1)
        has_bias = getattr(modules[module], bias, None) is not None
        if has_bias and (description.rank or not cut.of_inputs):
            yield _Divided(module, bias, cut, None if cut.of_inputs else -1)


def _part_of(
    module: Any, parameter: str, unread: DeferredWeight | None, axis: int, spans: tuple[range, ...]
) -> Callable[[], torch.Tensor]:
    if dequantize := deferred_read(module, parameter):
        return lambda: take_spans(dequantize(), axis, spans)
    held = getattr(module, parameter).data
    if unread is None:
        return partial(take_spans, held, axis, spans)
    return lambda: unread.part(axis, spans).to(held.dtype)
