"""Which quantized checkpoints load, from their config alone. The modules here dequantize them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raylora.errors import ConfigError
from raylora.extras import require_extra
from raylora.vllm_arguments import INT8, QUANTIZATIONS, USE_A_SUPPORTED_CHECKPOINT, refusal

# transformers itself reads the other formats.
_LIBRARIES = {"bitsandbytes": "bitsandbytes", "compressed-tensors": "compressed_tensors"}
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Quantization:
    method: str
    # The checkpoint's `quantization_config`. None for a plain one, which is rounded as it loads.
    saved: Mapping[str, Any] | None


def quantization_of(
    shown: str, fields: Mapping[str, Any], asked: str | None
) -> Quantization | None:
    """From a config.json, and the engine's `quantization`. None if it loads as plain weights."""
    saved = (
        fields.get("quantization_config")
        or (fields.get("text_config") or {}).get("quantization_config")
        or fields.get("quantization")
        or None
    )
    method = asked if saved is None else _saved_method(shown, saved)
    if method is None or method == INT8:
        return None
    if asked not in (None, method):
        reason = f"{shown} is already quantized with {method}; leave quantization unset"
        raise refusal(f"quantization={asked!r}", reason)
    if saved is None and method != "bitsandbytes":
        raise refusal(
            f"quantization={asked!r}",
            f"{shown} is not quantized, and only 'bitsandbytes' and 'int8' round a plain "
            f"checkpoint; leave quantization unset, or use a checkpoint that was saved as {asked}",
        )
    if method in _LIBRARIES:
        require_extra(method, _LIBRARIES[method], f"loading {shown} with {method}")
    return Quantization(method, saved)


def _saved_method(shown: str, saved: Any) -> str:
    try:
        method = _method_name(saved)
        unsupported = _unsupported_compression(saved) if method == "compressed-tensors" else None
    except (AttributeError, TypeError) as error:
        raise ConfigError(f"the quantization_config of {shown} is damaged: {error}") from error
    if unsupported or method not in QUANTIZATIONS:
        named = f"{method} with {unsupported}" if unsupported else method
        raise ConfigError(
            f"{shown} is quantized ({named}), which raylora cannot load; "
            f"{USE_A_SUPPORTED_CHECKPOINT}"
        )
    return method


def _method_name(saved: Mapping[str, Any]) -> str:
    if method := saved.get("quant_method"):
        return str(method)
    if saved.get("load_in_4bit") or saved.get("load_in_8bit"):  # Older than `quant_method`.
        return "bitsandbytes"
    return "MLX" if saved.keys() >= {"bits", "group_size"} else "unnamed method"


def _unsupported_compression(saved: Mapping[str, Any]) -> str | None:
    if saved.get("transform_config"):
        return "transforms"
    if (saved.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse storage"
    for group in (saved.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        if (stored_as := group.get("format") or saved.get("format")) not in _COMPRESSED_FORMATS:
            return f"the format {stored_as}"
        if weights.get("actorder") in (True, "group", "dynamic"):  # The library drops the order.
            return "actorder=group"
    return None
