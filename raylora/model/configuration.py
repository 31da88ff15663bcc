"""Reads a model's config.json, and refuses what it declares that would not run exactly."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from raylora.adapters.declared import SEQUENCE_CLASSIFIER, changed_attention, other_head, own_code
from raylora.errors import ConfigError
from raylora.model.families import WRAPPERS, family_of
from raylora.model.families.entry import Family
from raylora.storage.uris import model_name
from raylora.tasks import Task

IS_AN_ADAPTER = "is an adapter; `model` must name the base model it was made for"


def read_config(model: str, revision: str | None) -> tuple[Any, Family, dict[str, Any]]:
    """The checkpoint's config, its text model's family, and the file's own fields."""
    shown = model_name(model)
    if Path(model, "adapter_config.json").is_file() and not Path(model, "config.json").is_file():
        raise ConfigError(f"{shown} {IS_AN_ADAPTER}")
    try:
        fields, _ = transformers.PretrainedConfig.get_config_dict(model, revision=revision)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the model {shown}: {error}") from error
    if not fields:
        raise ConfigError(f"cannot read the model {shown}: it has no config.json")
    model_type: Any = fields.get("model_type")
    if not (isinstance(model_type, str) and model_type in WRAPPERS):
        family_of(shown, model_type)
    config = transformers.CONFIG_MAPPING[model_type].from_dict(fields)
    text = config.get_text_config()
    family = family_of(shown, text.model_type)
    # It only saves memory, and would hand our layers a part of the step.
    text.chunk_size_feed_forward = 0
    # A wrapper's own config has the last word on these.
    for name in ("dtype", "eos_token_id", "id2label", "problem_type"):
        if (value := getattr(config, name, None)) is not None:
            setattr(text, name, value)
    own = fields.get("text_config") or fields
    for name in changed_attention(own, family.decoder):
        if name not in accepted_fields(family, text):
            raise ConfigError(f"{shown} sets {name}={own[name]!r}, which is not supported")
    for name, wanted in family.requires.items():
        value = getattr(text, name, None) or type(wanted)()
        if (sorted(value) if isinstance(value, list) else value) != wanted:
            raise ConfigError(
                f"{shown} has {name}={value!r}, and raylora runs {model_type} only with {wanted!r}"
            )
    return config, family, fields


def accepted_fields(family: Family, config: Any) -> tuple[str, ...]:
    """Those that `changed_attention` may name without harm."""
    field = "use_bidirectional_attention"
    follows = family.may_attend_both_ways and getattr(config, field, None)
    return (*family.unread_fields, field) if follows else family.unread_fields


def check_task(shown: str, config: Any, family: Family, architecture: str, task: Task) -> None:
    if task.generates and (other := other_head(architecture, task)):
        raise ConfigError(f"{shown} is a {architecture}, which {other}")
    if task.generates and not family.decoder:
        raise ConfigError(
            f"{shown} is an encoder ({config.model_type}) and cannot generate; "
            "set task_type (or --task) to embed, classify, score or token_classify"
        )
    if task.generates and architecture.endswith(SEQUENCE_CLASSIFIER):
        raise ConfigError(
            f"{shown} is a {architecture} and cannot generate; set task_type (or --task) to "
            "classify or score"
        )


def check_own_code(name: str, fields: Mapping[str, Any], task: Task, stock_class: str) -> None:
    """Pooling models bring code in order to attend or pool otherwise, even under a stock name.

    A causal LM of the stock name is the copy that it shipped before transformers had it.
    """
    named = own_code(fields, task)
    if named is None:
        return
    if not task.generates or named.rpartition(".")[2] != stock_class:
        raise ConfigError(
            f"{name} brings its own model code (auto_map names {named!r:.200}), which raylora does "
            f"not run; if it computes the same as transformers' {stock_class}, use a copy whose "
            "config.json has no auto_map"
        )
    logging.getLogger("raylora").warning(
        f"{name} brings its own {stock_class} (auto_map); transformers' class runs in its place"
    )
