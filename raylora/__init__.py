"""Batch inference over many LoRA adapters, as a Ray Data stage."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raylora.errors import (
    AdapterError,
    ConfigError,
    EngineAsleepError,
    EngineDeadError,
    RayLoRAError,
    RequestError,
)

if TYPE_CHECKING:
    from raylora.engine.llm import LLM, AsyncLLM
    from raylora.inputs import PromptType as PromptType
    from raylora.inputs import TextPrompt as TextPrompt
    from raylora.inputs import TokensPrompt as TokensPrompt
    from raylora.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        LikelihoodOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from raylora.params import PoolingParams, SamplingParams, StructuredOutputsParams
    from raylora.pipeline.faults import cause_of
    from raylora.pipeline.infer import infer
    from raylora.pipeline.local_ray import local_ray
    from raylora.pipeline.plugin.processor import LoRAEngineProcessorConfig
    from raylora.pipeline.pool.pool import EnginePool
    from raylora.pipeline.stage import LoRAEngineStage
    from raylora.pipeline.sweep import sweep
    from raylora.requests import LoRARequest

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AdapterError",
    "AsyncLLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineAsleepError",
    "EngineDeadError",
    "EnginePool",
    "LikelihoodOutput",
    "LoRAEngineProcessorConfig",
    "LoRAEngineStage",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RayLoRAError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "cause_of",
    "infer",
    "local_ray",
    "sweep",
]

# Imported on first use, so that the engine needs no Ray and `--help` needs no torch.
_HOMES = {
    "engine.llm": ("LLM", "AsyncLLM"),
    "inputs": ("PromptType", "TextPrompt", "TokensPrompt"),
    "outputs": (
        *("CompletionOutput", "Logprob", "RequestOutput", "LikelihoodOutput"),
        *("PoolingOutput", "PoolingRequestOutput", "EmbeddingOutput", "EmbeddingRequestOutput"),
        *("ClassificationOutput", "ClassificationRequestOutput"),
        *("ScoringOutput", "ScoringRequestOutput"),
    ),
    "params": ("PoolingParams", "SamplingParams", "StructuredOutputsParams"),
    "pipeline.faults": ("cause_of",),
    "pipeline.infer": ("infer",),
    "pipeline.local_ray": ("local_ray",),
    "pipeline.plugin.processor": ("LoRAEngineProcessorConfig",),
    "pipeline.pool.pool": ("EnginePool",),
    "pipeline.stage": ("LoRAEngineStage",),
    "pipeline.sweep": ("sweep",),
    "requests": ("LoRARequest",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"raylora.{module}"), name)
    raise AttributeError(f"module 'raylora' has no attribute {name!r}")
