"""vLLM's import path."""

from raylora.params import PoolingParams

__all__ = ["PoolingParams"]
