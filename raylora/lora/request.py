"""vLLM's import path."""

from raylora.requests import LoRARequest

__all__ = ["LoRARequest"]
