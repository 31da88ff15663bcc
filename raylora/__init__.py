"""Batch inference over many LoRA adapters, as a Ray Data stage."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raylora.errors import AdapterError, ConfigError, EngineDeadError, RayLoRAError, RequestError

if TYPE_CHECKING:
    from raylora.engine.llm import LLM, AsyncLLM
    from raylora.outputs import CompletionOutput, Logprob, PoolingRequestOutput, RequestOutput
    from raylora.params import PoolingParams, SamplingParams, StructuredOutputsParams
    from raylora.pipeline.infer import infer
    from raylora.pipeline.plugin.processor import LoRAEngineProcessorConfig
    from raylora.pipeline.stage import LoRAEngineStage
    from raylora.requests import LoRARequest

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AdapterError",
    "AsyncLLM",
    "CompletionOutput",
    "ConfigError",
    "EngineDeadError",
    "LoRAEngineProcessorConfig",
    "LoRAEngineStage",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RayLoRAError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "infer",
]

# Imported on first use, so that the engine needs no Ray and `--help` needs no torch.
_HOMES = {
    "AsyncLLM": "engine.llm",
    "CompletionOutput": "outputs",
    "LLM": "engine.llm",
    "LoRAEngineProcessorConfig": "pipeline.plugin.processor",
    "LoRAEngineStage": "pipeline.stage",
    "LoRARequest": "requests",
    "Logprob": "outputs",
    "PoolingParams": "params",
    "PoolingRequestOutput": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "params",
    "StructuredOutputsParams": "params",
    "infer": "pipeline.infer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raylora' has no attribute {name!r}")
    return getattr(import_module(f"raylora.{_HOMES[name]}"), name)
