"""Reads a `vLLMEngineProcessorConfig`'s fields as raylora's settings, or refuses one by name."""

import logging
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
from raylora.pipeline.placement import check_gpus
from raylora.pipeline.settings import PipelineSettings
from raylora.stage.settings import StageSettings
from raylora.vllm_arguments import NAMES, own_arguments, refusal

logger = logging.getLogger("raylora")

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
    *("accelerator_type", "placement_group_config", "has_image", "prepare_image_stage"),
}
# Those of `model_config_kwargs` that bear on a row. The rest only let Ray's stage load a config.
_IMAGE_ARGUMENTS = (
    *("allowed_local_media_path", "allowed_media_domains", "limit_mm_per_prompt"),
    *("mm_processor_kwargs", "media_io_kwargs"),
)


def read_config(
    config: Any, chat_template_kwargs: Mapping[str, Any] | None
) -> tuple[StageSettings, PipelineSettings]:
    for name in config.model_fields_set & vLLMEngineProcessorConfig.model_fields.keys():
        if name not in RAYS_FIELDS:
            raise refusal(name, "this version of raylora does not know it")
    stages = {name: stage_options(config, name) for name in _STAGE_CONFIGS}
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
        engine_kwargs=_engine_kwargs(config, stages["prepare_multimodal_stage"] or {}),
        should_continue_on_error=config.should_continue_on_error,
        require_adapter=config.require_adapter,
        log_engine_metrics=config.log_engine_metrics,
    )
    has_images = stages["prepare_multimodal_stage"] is not None or config.has_image
    # Ray's defaults for these suit its own stage. Left unset, they are chosen as in `infer`,
    # which would hold several times as many pictures at once.
    tuned = {
        name: getattr(config, name)
        for name in ("batch_size", "max_concurrent_batches")
        if name in config.model_fields_set or has_images
    }
    count = config.concurrency
    return stage, PipelineSettings(
        concurrency=(1, count) if isinstance(count, int) else count,
        group_by_adapter=config.group_by_adapter,
        max_tasks_in_flight_per_actor=config.max_tasks_in_flight_per_actor,
        accelerator_type=config.accelerator_type,
        runtime_env=config.runtime_env,
        **tuned,
        **_bundles(config.placement_group_config, stage.engine_config().tensor_parallel_size),
    )


def stage_options(config: Any, name: str) -> dict[str, Any] | None:
    """What the config sets for one of Ray's CPU stages. None if that stage is off.

    The engine's actor does that stage's work, so what sizes the stage's own actors has no effect.
    """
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
            raise refusal(f"{name}.model_source", "set engine_kwargs['tokenizer'] instead")
    return options


def _engine_kwargs(config: Any, multimodal_stage: Mapping[str, Any]) -> dict[str, Any]:
    given, own = dict(config.engine_kwargs), [field.name for field in fields(EngineConfig)]
    for name, value in multimodal_stage.get("model_config_kwargs", {}).items():
        if name not in (known := {*own, *NAMES, *_IMAGE_ARGUMENTS}):
            raise ConfigError(unknown_name("model_config_kwargs key", name, known))
        if name in _IMAGE_ARGUMENTS and value and given.setdefault(name, value) != value:
            raise ConfigError(
                f"engine_kwargs and prepare_multimodal_stage give {name} two values; the engine "
                "reads the images here, so give it once"
            )
    # Ray's own validator copies the task in.
    given.pop("task_type", None)
    if given.pop("model", None) not in (None, config.model_source):
        logger.warning("engine_kwargs['model'] is ignored, as in Ray: the model is model_source")
    given = own_arguments(given, config.task_type, own)
    if config.max_pending_requests is not None:
        # As in Ray's stage, a number below 1 lifts the limit.
        limit = config.max_pending_requests
        given["max_queued_requests"] = limit if limit > 0 else 2**31
    return given


def _bundles(placement_group: Mapping[str, Any] | None, ranks: int) -> dict[str, Any]:
    """An engine is one actor, which takes what the group's bundles add up to."""
    if placement_group is None:
        return {}
    bundles = placement_group.get("bundles") or [placement_group["bundle_per_worker"]] * ranks
    if len(bundles) not in (1, ranks):
        reason = f"tensor_parallel_size is {ranks}; give one bundle, or one for each rank"
        raise refusal(f"placement_group_config with {len(bundles)} bundles", reason)
    if len(bundles) > 1 and "SPREAD" in (strategy := placement_group.get("strategy") or ""):
        reason = "an engine's ranks run on one node"
        raise refusal(f"placement_group_config with the strategy {strategy}", reason)
    resources: dict[str, float] = {}
    for bundle in bundles:
        resources |= {name: resources.get(name, 0) + amount for name, amount in bundle.items()}
    check_gpus(resources.get("GPU"), ranks)
    return {
        "num_cpus": resources.pop("CPU", 0) or None,
        "num_gpus": resources.pop("GPU", 0),
        "resources": resources or None,
    }
