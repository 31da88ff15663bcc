"""Reads shapes off the modules of a model that was built without weights."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from raylora.adapters.layout import EXPERT_PARAMETERS, ModuleKind, ModuleSpec, VisionLayout
from raylora.kernels.operands import AttentionShape
from raylora.model.experts import is_experts, is_router
from raylora.model.families.entry import Family


def module_specs(name: str, module: Any, is_head: bool) -> dict[str, ModuleSpec]:
    """What an adapter can change of a module, by name."""
    kind: ModuleKind
    if is_experts(module):
        flipped = module.is_transposed
        weights = {f"{name}.{key}": getattr(module, key) for key in EXPERT_PARAMETERS}
        return {
            key: ModuleSpec("experts", tuple((each.mT if flipped else each).shape), False, flipped)
            for key, each in weights.items()
        }
    if isinstance(module, nn.Linear | Conv1D) or is_router(module):
        kind = "linear"
    elif isinstance(module, nn.Embedding):
        kind = "embedding"
    elif isinstance(module, nn.LayerNorm) or (_is_rms_norm(module) and hasattr(module, "weight")):
        kind = "norm"
    else:
        return {}
    transposed = isinstance(module, Conv1D)
    shape = tuple(module.weight.shape)
    spec = ModuleSpec(
        kind="head" if is_head else kind,
        shape=shape[::-1] if transposed else shape,
        has_bias=getattr(module, "bias", None) is not None,
        transposed=transposed,
        is_router=is_router(module),
    )
    return {name: spec}


def vision_layout(parts: Mapping[str, Any]) -> VisionLayout | None:
    """None if the checkpoint's config leaves one of these parts out."""
    if None in parts.values():
        return None
    whole, modules = nn.ModuleDict(parts), {}
    for name, module in whole.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
            outputs, *inputs = module.weight.shape
            shape = outputs, math.prod(inputs)
            modules[name] = ModuleSpec("linear", shape, module.bias is not None)
        elif isinstance(module, nn.Embedding):
            modules[name] = ModuleSpec("embedding", tuple(module.weight.shape), False)
    saved = {name: tuple(tensor.shape) for name, tensor in whole.state_dict().items()}
    parameters = {name: saved.pop(name) for name, _ in whole.named_parameters()}
    return VisionLayout(modules, parameters, saved)


def attention_shape(module: Any, config: Any) -> AttentionShape:
    """From the module itself, since a model's layers need not agree."""
    heads = config.num_attention_heads
    usual = getattr(module, "attention_head_size", config.hidden_size // heads)
    head_dim = getattr(module, "head_dim", usual)
    return AttentionShape(heads, heads // getattr(module, "num_key_value_groups", 1), head_dim)


def kv_sources(attentions: Mapping[str, Any], family: Family) -> dict[str, str]:
    sources: dict[str, str] = {}
    last: dict[str | None, str] = {}
    for name, module in attentions.items():
        kind = getattr(module, "layer_type", None)
        if family.reuses_kv(module):
            sources[name] = last[kind]
        else:
            last[kind] = name
    return sources


def _is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("RMSNorm", "RMSNormGated"))
