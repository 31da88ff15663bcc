"""The files that `save_pretrained` would write for a live model or a state dict, in memory.

The bytes are the same, so the digest is a folder's, and so is the code that judges them.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from raylora.adapters.files import CONFIG_FILE, WEIGHTS_FILES, check_sizes
from raylora.adapters.peft.live_model import adapter_of_model
from raylora.adapters.peft.state_dict import adapter_names, adapter_tensors
from raylora.adapters.peft.tensor_file import GATHER
from raylora.errors import AdapterError, some_of

# The first pattern that matches a module wins, so these keep their order.
_ORDERED_OPTIONS = ("rank_pattern", "alpha_pattern")


def export(weights: Any, config: Any, name: str | None) -> dict[str, bytes]:
    side_files: dict[str, bytes] = {}
    if isinstance(weights, torch.nn.Module):
        tensors, options, side_files = adapter_of_model(weights, config, name)
    elif isinstance(weights, Mapping):
        tensors, options = _adapter_of_state_dict(weights, config, name)
    else:
        raise AdapterError(
            f"weights must be a PEFT model or a state dict, not a {type(weights).__name__}; of a "
            "trainer, give its model, and name a folder in a LoRARequest"
        )
    return {
        CONFIG_FILE: _config_file(options),
        WEIGHTS_FILES[0]: _tensor_file(tensors),
    } | side_files


def _adapter_of_state_dict(
    weights: Mapping[Any, Any], config: Any, name: str | None
) -> tuple[Mapping[str, Any], dict[str, Any]]:
    if odd := [repr(key) for key in weights if not isinstance(key, str)]:
        raise AdapterError(f"a state dict's keys are names, and this has {some_of(odd)}")
    names = adapter_names(weights)
    if _is_by_name(config):  # As `model.peft_config` is.
        names = [each for each in names if each in config] if names else list(config)
        if not names:
            raise AdapterError(
                f"the config is for {some_of(config)}, and the state dict has no such adapter"
            )
    if len(names) > 1 and name not in names:
        raise AdapterError(
            f"there are several adapters ({some_of(names)}); load it under one of those names, or "
            f"choose with config={{{names[0]!r}: its_config}}"
        )
    chosen = name if name in names else next(iter(names), None)
    options = _options(config[chosen] if _is_by_name(config) else config)
    return weights if chosen is None else adapter_tensors(weights, chosen, options), options


def _is_by_name(config: Any) -> bool:
    if not isinstance(config, Mapping) or not config:
        return False
    return all(
        hasattr(each, "peft_type") or (isinstance(each, Mapping) and "r" in each)
        for each in config.values()
    )


def _options(config: Any) -> dict[str, Any]:
    if config is None:
        raise AdapterError(
            "a state dict needs its config, a LoraConfig or a dict, since the weights do not "
            "record their scale"
        )
    if not isinstance(config, Mapping) and not hasattr(config, "peft_type"):
        raise AdapterError(f"config must be a LoraConfig or a dict, not a {type(config).__name__}")
    options = dict(config) if isinstance(config, Mapping) else config.to_dict()
    # PEFT always saves it, so this dict was typed, and PEFT's default would be a guess.
    if (
        "r" in options
        and "lora_alpha" not in options
        and options.get("peft_type") in (None, "LORA")
    ):
        raise AdapterError(
            "its config needs lora_alpha, since the weights do not record their scale"
        )
    if options.get("inference_mode") is False:
        options["inference_mode"] = True
    return options


def _config_file(options: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(_in_order(options), indent=2).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise AdapterError(f"its config cannot be written as JSON: {error}") from None


def _in_order(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            key: value[key] if key in _ORDERED_OPTIONS else _in_order(value[key])
            for key in sorted(value)
        }
    return [*map(_in_order, value)] if isinstance(value, list | tuple | set | frozenset) else value


def _tensor_file(tensors: Mapping[str, Any]) -> bytes:
    dense = {key: _dense(key, value) for key, value in tensors.items()}
    # Before any is copied: a whole model's state dict may have come by mistake.
    check_sizes({WEIGHTS_FILES[0]: sum(tensor.nbytes for tensor in dense.values())})
    copies = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in dense.items()
    }
    try:
        return safetensors.torch.save(copies, metadata={"format": "pt"})
    except (KeyError, ValueError, safetensors.SafetensorError) as error:
        raise AdapterError(f"its tensors cannot be copied: {error!r:.200}") from None


def _dense(key: str, value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, torch.Tensor):
        raise AdapterError(f"{key:.200} is a {type(value).__name__}, not a tensor of floats")
    if value.is_meta or hasattr(value, "device_mesh"):  # The second is a DTensor.
        raise AdapterError(f"{key:.200} does not hold all its values; {GATHER}")
    if value.layout != torch.strided:
        raise AdapterError(f"{key:.200} is not a dense tensor")
    return value.detach()
