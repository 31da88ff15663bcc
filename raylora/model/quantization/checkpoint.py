"""Loads a quantized checkpoint as a plain model whose weights are dequantized when read."""

import copy
import logging
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from raylora.errors import ConfigError, some_of
from raylora.model.description import ModelDescription
from raylora.model.quantization.deferred import DeferredWeight, Read, defer
from raylora.model.quantization.experts import join_experts
from raylora.model.saved_tensors import SavedTensors
from raylora.model.task_model import named_modules

# `from_pretrained`, short of its source, config and dtype.
Load = Callable[..., tuple[Any, dict[str, Any]]]

_WEIGHT = re.compile(r"(\.weight|_proj)$")
_WEIGHT_PART = re.compile(
    r"\.weight_(packed|scale|zero_point|g_idx|global_scale)$|\.weight\.(\w*absmax|\w*quant_map)$"
    r"|\.quant_state\.|\.SCB$|_scale_inv$|_proj_(blocks|scales)$"
)
# Neither activations nor the KV cache are quantized.
_UNUSED = ("activation_scale", ".input_scale", ".output_scale", ".k_scale", ".v_scale")


def warn_of_dequantizing(description: ModelDescription, dtype: torch.dtype) -> None:
    assert description.quantization is not None
    logging.getLogger("raylora").warning(
        f"{description.layout.name} runs on {description.quantization.method} weights that are "
        f"dequantized to {str(dtype).removeprefix('torch.')} as they load: this saves no memory "
        "yet, and activations are not quantized"
    )


def load_quantized(
    description: ModelDescription, saved: SavedTensors, dtype: torch.dtype, load: Load
) -> tuple[Any, dict[str, Any]]:
    """The model and transformers' loading report. Damage that headers show raises ValueError."""
    assert description.quantization is not None
    how = _load_rounded if description.quantization.saved is None else _load_saved
    model, report = how(description, saved, dtype, load)
    # An attention module is run once as it is, so its biases and skipped weights need this type.
    modules = named_modules(model)
    for name in description.attention:
        modules[name].to(dtype)
    return model, report


def refuse_unscaled(saved: SavedTensors) -> None:
    """transformers would cast these to floats as they are."""
    narrow = (name for name, t in saved.left.items() if t.dtype.startswith(("F8", "I", "U")))
    if names := sorted(filter(_WEIGHT.search, narrow)):
        raise ValueError(
            f"{some_of(names)} hold quantized values, and their scales are missing, or are not "
            "those of a quantization_config in its config.json"
        )


def _load_rounded(
    description: ModelDescription, saved: SavedTensors, dtype: torch.dtype, load: Load
) -> tuple[Any, dict[str, Any]]:
    from raylora.model.quantization import bnb

    refuse_unscaled(saved)
    stored = saved.float_type()
    # What a trainer's `from_pretrained` gives, whatever type the engine runs in.
    trained_in = description.config.dtype or stored or torch.float32
    held_in = stored or torch.promote_types(trained_in, dtype)
    model, report = load(description.source, config=description.whole_config, dtype=held_in)
    for module, read in list(bnb.rounded_weights(model, trained_in)):
        _install(description, model, f"{module}.weight", read, dtype)
    return model, report


def _load_saved(
    description: ModelDescription, saved: SavedTensors, dtype: torch.dtype, load: Load
) -> tuple[Any, dict[str, Any]]:
    if not saved.left:
        raise ValueError("a quantized checkpoint must be in model.safetensors, or its shards")
    weights = _take_weights(description, saved)
    join_experts(weights, saved, dtype)
    refuse_unscaled(saved)
    if strays := sorted(filter(_WEIGHT_PART.search, saved.left)):
        raise ValueError(f"{some_of(strays)} belong to no weight that can be dequantized")
    saved.left = {name: t for name, t in saved.left.items() if not name.endswith(_UNUSED)}

    stored = saved.float_type() or dtype
    model, report, unread = load_with_stand_ins(description, saved, weights, stored, load)
    for name, weight in unread.items():
        _install(description, model, name, weight.read, dtype)
    return model, report


def load_with_stand_ins(
    description: ModelDescription,
    saved: SavedTensors,
    weights: Mapping[str, DeferredWeight],
    dtype: torch.dtype,
    load: Load,
) -> tuple[Any, dict[str, Any], dict[str, DeferredWeight]]:
    """transformers renames, ties and checks a stand-in for each weight, which takes no memory.

    With the model and the report come the weights, by the names that their stand-ins now have.
    """
    stand_ins = {
        name: torch.full((), math.nan, dtype=dtype).expand(weight.shape)
        for name, weight in weights.items()
    }
    config = _without_quantization(description.whole_config)
    model, report = load(None, config=config, dtype=dtype, state_dict=saved.mapped() | stand_ins)
    by_address = {stand_ins[name].data_ptr(): weight for name, weight in weights.items()}
    unread = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if weight := by_address.get(parameter.data_ptr()):
            unread[name] = weight
        elif parameter.ndim > 1 and parameter[(0,) * parameter.ndim].isnan():
            raise ValueError(f"{name} is made of saved tensors in a layout that is unknown")
    return model, report, unread


def _take_weights(description: ModelDescription, saved: SavedTensors) -> dict[str, DeferredWeight]:
    """A format's module is imported only here, since its library may not be installed."""
    assert description.quantization is not None and description.quantization.saved is not None
    method, settings = description.quantization.method, description.quantization.saved
    if method == "fp8":
        from raylora.model.quantization import fp8

        return fp8.saved_weights(saved, settings)
    if method == "mxfp4":
        from raylora.model.quantization import mxfp4

        return mxfp4.saved_weights(saved)
    if method == "compressed-tensors":
        from raylora.model.quantization import compressed

        return compressed.saved_weights(saved, settings)
    from raylora.model.quantization import bnb

    weights = bnb.saved_weights(saved)
    for name, (shape, read, _) in weights.items():
        module = name.removeprefix(f"{description.layout.prefix}.").removesuffix(".weight")
        if (spec := description.layout.modules.get(module)) and spec.transposed:
            weights[name] = DeferredWeight(shape[::-1], partial(_transposed, read))
    return weights


def _transposed(read: Read) -> torch.Tensor:
    return read().T


def _without_quantization(whole_config: Any) -> Any:
    plain = copy.deepcopy(whole_config)
    for config in (plain, plain.get_text_config()):
        vars(config).pop("quantization_config", None)
    return plain


def _install(
    description: ModelDescription, model: Any, name: str, read: Read, dtype: torch.dtype
) -> None:
    layout = description.layout
    path, _, attribute = name.rpartition(".")
    module, checked = model.get_submodule(path), partial(_checked, layout.name, name, read, dtype)
    spec = layout.modules.get(path.removeprefix(f"{layout.prefix}."))
    if spec is not None and spec.kind in ("head", "norm"):  # Small, and read as parameters.
        setattr(module, attribute, nn.Parameter(checked()))
    else:
        defer(module, attribute, checked)


def _checked(model: str, name: str, read: Read, dtype: torch.dtype) -> torch.Tensor:
    failure = f"cannot dequantize {name} of {model}"
    try:
        weight = read().to(dtype)
    except (
        *(OSError, ValueError, KeyError, RuntimeError, SafetensorError),
        *(AssertionError, AttributeError, TypeError),
    ) as error:
        raise ConfigError(f"{failure}: {error}") from error
    if not (weight.min().isfinite() and weight.max().isfinite()):
        raise ConfigError(f"{failure}: it is not finite in {dtype}; its scales may be damaged")
    return weight
