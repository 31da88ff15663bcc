"""Reads a `vLLMEngineProcessorConfig`'s fields as raylora's settings, or refuses one by name."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ray.data.llm import (
    ChatTemplateStageConfig,
    DetokenizeStageConfig,
    PrepareMultimodalStageConfig,
    TokenizerStageConfig,
    vLLMEngineProcessorConfig,
)

from raylora.config import EngineConfig
from raylora.errors import ConfigError, unknown_name
from raylora.pipeline.infer import PipelineSettings
from raylora.stage.settings import StageSettings

_STAGE_CONFIGS = {
    "chat_template_stage": ChatTemplateStageConfig,
    "tokenize_stage": TokenizerStageConfig,
    "detokenize_stage": DetokenizeStageConfig,
    "prepare_multimodal_stage": PrepareMultimodalStageConfig,
}
# Every field of Ray's config that `read_config` reads. One that a later Ray adds is refused if set.
RAYS_FIELDS = {
    *("model_source", "task_type", "engine_kwargs", "dynamic_lora_loading_path", *_STAGE_CONFIGS),
    *("should_continue_on_error", "log_engine_metrics", "max_pending_requests", "batch_size"),
    *("concurrency", "max_concurrent_batches", "max_tasks_in_flight_per_actor", "runtime_env"),
    *("accelerator_type", "placement_group_config"),
}
_CONVERSIONS = {"generate": "none", "embed": "embed", "classify": "classify", "score": "classify"}
_ONE_GPU = "an engine runs on one GPU; use concurrency for more engines"
# vLLM's arguments that raylora lacks: the values that describe what it does anyway, and the rest.
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "tensor_parallel_size": ((1,), _ONE_GPU),
    "pipeline_parallel_size": ((1,), _ONE_GPU),
    "data_parallel_size": ((1,), _ONE_GPU),
    "distributed_executor_backend": (("uni", "mp", "ray"), _ONE_GPU),
    "quantization": ((), "quantized models are not supported"),
    "kv_cache_dtype": (("auto",), "the KV cache has the model's dtype"),
    "load_format": (("auto", "safetensors"), "weights load from the model's own files"),
    "tokenizer_mode": (("auto",), "the model's own tokenizer is used"),
    "speculative_config": ((), "there is no speculative decoding"),
    "cpu_offload_gb": ((0,), "weights stay on the device"),
    "fully_sharded_loras": ((False,), _ONE_GPU),
    "enable_log_requests": ((False,), "requests are not logged"),
    "disable_log_stats": ((True, False), "it is True or False"),
}


def read_config(
    config: Any, chat_template_kwargs: Mapping[str, Any] | None
) -> tuple[StageSettings, PipelineSettings]:
    for name in config.model_fields_set & vLLMEngineProcessorConfig.model_fields.keys():
        if name not in RAYS_FIELDS:
            raise _refusal(name, "this version of raylora does not know it")
    stages = {name: stage_options(config, name) for name in _STAGE_CONFIGS}
    if stages["prepare_multimodal_stage"] is not None:
        raise _refusal("prepare_multimodal_stage", "only text is supported")
    chat = stages["chat_template_stage"] or {}
    template = dict(chat.get("chat_template_kwargs", chat_template_kwargs) or {})
    if "chat_template" in chat:
        template["chat_template"] = chat["chat_template"]

    stage = StageSettings(
        config.model_source,
        str(getattr(config.task_type, "value", config.task_type)),
        dynamic_lora_loading_path=config.dynamic_lora_loading_path,
        lora_modules=config.lora_modules,
        chat_template_kwargs=template,
        engine_kwargs=_engine_kwargs(config),
        should_continue_on_error=config.should_continue_on_error,
        require_adapter=config.require_adapter,
        log_engine_metrics=config.log_engine_metrics,
    )
    # Ray's defaults for these suit its own stage. Left unset, they are chosen as in `infer`.
    tuned = {
        name: getattr(config, name)
        for name in ("batch_size", "max_concurrent_batches")
        if name in config.model_fields_set
    }
    count = config.concurrency
    return stage, PipelineSettings(
        concurrency=(1, count) if isinstance(count, int) else count,
        group_by_adapter=config.group_by_adapter,
        max_tasks_in_flight_per_actor=config.max_tasks_in_flight_per_actor,
        accelerator_type=config.accelerator_type,
        runtime_env=config.runtime_env,
        **tuned,
        **_bundle(config.placement_group_config),
    )


def stage_options(config: Any, name: str) -> dict[str, Any] | None:
    """What the config sets for one of Ray's CPU stages. None if that stage is off."""
    value = getattr(config, name)
    if isinstance(value, bool):
        return {} if value else None
    if hasattr(value, "model_dump"):
        value = value.model_dump(exclude_unset=True)
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a bool, a dict or a stage config, not {value!r}")
    options = {key: item for key, item in value.items() if item is not None}
    if not options.pop("enabled", True):
        return None
    known = _STAGE_CONFIGS[name].model_fields
    for key, item in options.items():
        if key not in known:
            raise ConfigError(unknown_name(f"{name} field", key, known))
        if key == "model_source" and item != config.model_source:
            raise _refusal(f"{name}.model_source", "set engine_kwargs['tokenizer'] instead")
        if key in ("batch_size", "concurrency", "num_cpus", "memory", "runtime_env"):
            raise _refusal(f"{name}.{key}", "that work runs in the engine's actor; remove it")
    return options


def _engine_kwargs(config: Any) -> dict[str, Any]:
    # Ray's own validator copies the task in.
    given = {name: value for name, value in config.engine_kwargs.items() if name != "task_type"}
    generating = config.task_type == "generate"
    fixed = _FIXED | {
        "runner": (("auto", "generate" if generating else "pooling"), "task_type decides it"),
        "convert": (("auto", _CONVERSIONS[config.task_type]), "task_type decides it"),
        "task": (("auto", config.task_type), "task_type decides it"),
    }
    known = {field.name for field in fields(EngineConfig)}
    for name in given.keys() - known:
        value = given.pop(name)
        if name not in fixed:
            raise _refusal(
                f"engine_kwargs[{name!r}]", unknown_name("engine argument", name, known | {*fixed})
            )
        harmless, reason = fixed[name]
        if value is not None and value not in harmless:
            raise _refusal(f"engine_kwargs[{name!r}]={value!r}", reason)
    if config.max_pending_requests is not None:
        # As in Ray's stage, a number below 1 lifts the limit.
        limit = config.max_pending_requests
        given["max_queued_requests"] = limit if limit > 0 else 2**31
    return given


def _bundle(placement_group: Mapping[str, Any] | None) -> dict[str, Any]:
    """A group of one bundle is just one actor's resources."""
    if placement_group is None:
        return {}
    bundles = placement_group.get("bundles") or [placement_group["bundle_per_worker"]]
    if len(bundles) > 1:
        raise _refusal(f"placement_group_config with {len(bundles)} bundles", _ONE_GPU)
    resources = dict(bundles[0])
    return {
        "num_cpus": resources.pop("CPU", 0) or None,
        "num_gpus": resources.pop("GPU", 0),
        "resources": resources or None,
    }


def _refusal(setting: str, reason: str) -> ConfigError:
    return ConfigError(f"{setting} cannot be honoured: {reason}")
