"""The base model, as transformers loads it. A quantized one is dequantized by transformers."""

from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from raylora.errors import ConfigError, some_of

# These dequantize as they load. bitsandbytes does so afterwards.
_DEQUANTIZING = ("fp8", "mxfp4", "compressed-tensors")


def load_base(
    auto: Any, source: str, quantization: str | None, **options: Any
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that its checkpoint lacks."""
    revision = options.get("revision")
    options |= loading_options(source, revision)
    model, report = auto.from_pretrained(
        source, output_loading_info=True, trust_remote_code=False, **options
    )
    unused = (key for key in report["unexpected_keys"] if key.endswith("_scale_inv"))
    held = dict(model.named_parameters())
    if unscaled := sorted(key for key in unused if key.removesuffix("_scale_inv") in held):
        raise ConfigError(f"the reference cannot run: transformers ignores {some_of(unscaled)}")
    as_trained(model, source, revision, quantization, options["dtype"])
    return model, set(report["missing_keys"])


def loading_options(source: str, revision: str | None) -> dict[str, Any]:
    """What `from_pretrained` needs for a quantized checkpoint. For a plain one, nothing."""
    fields, _ = transformers.PretrainedConfig.get_config_dict(source, revision=revision)
    text = fields.get("text_config") or {}
    saved = fields.get("quantization_config") or text.get("quantization_config")
    if not saved:
        return {}
    if saved.get("quant_method") not in _DEQUANTIZING:
        return {"device_map": "cpu"}
    settings = transformers.quantizers.AutoQuantizationConfig.from_dict(saved)
    settings.dequantize = True
    return {"quantization_config": settings}


def as_trained(
    model: Any, source: str, revision: str | None, quantization: str | None, dtype: torch.dtype
) -> None:
    """Leaves a model that has just loaded with plain layers, holding what training multiplied."""
    if getattr(model, "is_quantized", False):
        _dequantize(model)
    elif quantization == "bitsandbytes":
        _round(model, source, revision)
    if hasattr(model, "is_quantized"):  # Such a load leaves some weights in their stored type.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)


def _dequantize(model: Any) -> list[str]:
    """A bitsandbytes model, in place. Returns the names of the modules that were in 4 bits."""
    names = []
    for name, module in model.named_modules():
        if getattr(getattr(module, "weight", None), "quant_state", None) is not None:
            names.append(name)
        elif hasattr(module, "quant_state"):  # Given a plain weight, or none, as a new head is.
            module.weight = torch.nn.Parameter(module.weight.data)
    model.dequantize()
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False  # PEFT picks its layers by these.
    return names


def _round(model: Any, source: str, revision: str | None) -> None:
    """Takes the weights of a QLoRA trainer's copy, which is in the checkpoint's own type."""
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    trained = type(model).from_pretrained(
        source, revision=revision, quantization_config=settings, device_map="cpu"
    )
    for name in _dequantize(trained):
        module, weight = model.get_submodule(name), trained.get_submodule(name).weight.data
        module.weight.data = (weight.T if isinstance(module, Conv1D) else weight).to(model.dtype)
