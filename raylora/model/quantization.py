"""Quantized checkpoints."""

from collections.abc import Mapping
from typing import Any

from raylora.errors import ConfigError


def quantization_of(shown: str, fields: Mapping[str, Any], asked: str | None) -> Any:
    """From a config.json, and the engine's `quantization`. None for plain weights."""
    if quantization := fields.get("quantization_config") or fields.get("quantization"):
        method = quantization.get("quant_method", "unnamed method")
        raise ConfigError(f"{shown} is quantized ({method}); use the unquantized checkpoint")
