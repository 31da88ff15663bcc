"""What can be known of a base model from its config alone."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D

from raylora.adapters.declared import (
    SEQUENCE_CLASSIFIER,
    architecture_of,
    changed_attention,
    other_head,
    own_code,
)
from raylora.adapters.layout import LM_HEAD, ModelLayout, ModuleKind, ModuleSpec
from raylora.errors import ConfigError
from raylora.kernels.interface import AttentionShape
from raylora.model.families import Family, family_of
from raylora.storage.uris import model_name
from raylora.tasks import Task

_POOLER = "pooler.dense"


@dataclass(frozen=True)
class ModelDescription:
    source: str
    revision: str | None
    config: Any
    family: Family
    layout: ModelLayout
    # By the name of each attention module.
    attention: Mapping[str, AttentionShape]

    @cached_property
    def attention_shapes(self) -> list[AttentionShape]:
        return list(dict.fromkeys(self.attention.values()))

    @property
    def rope(self) -> dict[str, Any]:
        return getattr(self.config, "rope_parameters", None) or {}

    @property
    def max_positions(self) -> int:
        positions = self.config.max_position_embeddings
        if self.family.positions_follow_pad:
            return positions - self.config.pad_token_id - 1
        if self.rope.get("rope_type") in ("dynamic", "yarn"):
            trained = self.rope.get("original_max_position_embeddings", positions)
            return max(positions, int(trained * (self.rope.get("factor") or 1)))
        return positions

    def lacking(self, modules: Collection[str]) -> "ModelDescription":
        """The same model, with these of its heads marked as not in the checkpoint."""
        if other_head(self.layout.architecture, self.layout.task):
            # Its output layer may have the name and shape of a sequence classifier's.
            modules = {*modules, *self.layout.classifier[-1:]}
        specs = {
            name: replace(spec, in_checkpoint=spec.kind != "head" or name not in modules)
            for name, spec in self.layout.modules.items()
        }
        return replace(self, layout=replace(self.layout, modules=specs))


def auto_class(task: Task) -> Any:
    return getattr(transformers, task.auto_class)


def describe(model: str, task: Task, revision: str | None = None) -> ModelDescription:
    """Describe a model in a folder or on the Hub, reading none of its weights.

    A model's own code is never run, trusted or not.
    """
    config, family, fields = _read_config(model, revision)
    shown, architecture = model_name(model), architecture_of(fields)
    if task.generates and not family.decoder:
        raise ConfigError(
            f"{shown} is an encoder ({config.model_type}) and cannot generate; "
            "set task_type (or --task) to embed, classify or score"
        )
    if task.generates and architecture.endswith(SEQUENCE_CLASSIFIER):
        raise ConfigError(
            f"{shown} is a {architecture} and cannot generate; set task_type (or --task) to "
            "classify or score"
        )
    if task.generates and (other := other_head(architecture, task)):
        raise ConfigError(f"{shown} is a {architecture}, which {other}")
    if architecture.endswith("ForMultipleChoice"):
        config.num_labels = 1  # Its head has one output, whatever its config says.
    try:
        with torch.device("meta"):
            skeleton = auto_class(task).from_config(config, attn_implementation="eager")
    except ValueError as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"transformers cannot build {shown} for {task}: {reason}") from error
    _check_own_code(shown, fields, task, type(skeleton).__name__)
    classifies = task.head == "classifier"
    classifier = tuple(layer.module for layer in family.classifier) if classifies else ()
    modules = named_modules(skeleton)
    specs = {
        name: _spec(module, name in (*classifier, _POOLER)) for name, module in modules.items()
    }
    embedding = skeleton.get_input_embeddings()
    layout = ModelLayout(
        name=shown,
        family=config.model_type,
        task=task,
        prefix=skeleton.base_model_prefix,
        modules={name: spec for name, spec in specs.items() if spec is not None},
        token_embedding=next(name for name, module in modules.items() if module is embedding),
        tied=LM_HEAD in modules and modules[LM_HEAD].weight is embedding.weight,
        classifier=classifier,
        architecture=architecture,
        decoder=family.decoder,
        unread_fields=family.unread_fields,
    )
    attention = {
        name: _attention_shape(module, config)
        for name, module in modules.items()
        if name and hasattr(module, "is_causal")
    }
    description = ModelDescription(model, revision, config, family, layout, attention)
    return description.lacking(_absent_heads(description))


def named_modules(task_model: Any) -> dict[str, Any]:
    """A task model's modules under the names that `ModelLayout` uses."""
    prefix = "" if task_model.base_model is task_model else f"{task_model.base_model_prefix}."
    return {name.removeprefix(prefix): module for name, module in task_model.named_modules()}


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm")


def _read_config(model: str, revision: str | None) -> tuple[Any, Family, dict[str, Any]]:
    shown = model_name(model)
    if Path(model, "adapter_config.json").is_file() and not Path(model, "config.json").is_file():
        raise ConfigError(
            f"{shown} is an adapter; `model` must name the base model it was made for"
        )
    try:
        fields, _ = transformers.PretrainedConfig.get_config_dict(model, revision=revision)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the model {shown}: {error}") from error
    if not fields:
        raise ConfigError(f"cannot read the model {shown}: it has no config.json")
    family = family_of(shown, fields.get("model_type"))
    if quantization := fields.get("quantization_config") or fields.get("quantization"):
        method = quantization.get("quant_method", "unnamed method")
        raise ConfigError(f"{shown} is quantized ({method}); use the unquantized checkpoint")
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    # It only saves memory, and would hand our layers a part of the step.
    config.chunk_size_feed_forward = 0
    for name in changed_attention(fields, family.decoder):
        if name not in family.unread_fields:
            raise ConfigError(f"{shown} sets {name}={fields[name]!r}, which is not supported")
    return config, family, fields


def _check_own_code(name: str, fields: Mapping[str, Any], task: Task, stock_class: str) -> None:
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


def _spec(module: Any, is_head: bool) -> ModuleSpec | None:
    kind: ModuleKind
    if isinstance(module, nn.Linear | Conv1D):
        kind = "linear"
    elif isinstance(module, nn.Embedding):
        kind = "embedding"
    elif isinstance(module, nn.LayerNorm) or is_rms_norm(module):
        kind = "norm"
    else:
        return None
    transposed = isinstance(module, Conv1D)
    shape = tuple(module.weight.shape)
    return ModuleSpec(
        kind="head" if is_head else kind,
        shape=shape[::-1] if transposed else shape,
        has_bias=getattr(module, "bias", None) is not None,
        transposed=transposed,
    )


def _attention_shape(module: Any, config: Any) -> AttentionShape:
    """From the module itself, since a model's layers need not agree."""
    heads = config.num_attention_heads
    head_dim = getattr(module, "head_dim", config.hidden_size // heads)
    return AttentionShape(heads, heads // getattr(module, "num_key_value_groups", 1), head_dim)


def _absent_heads(description: ModelDescription) -> set[str]:
    layout = description.layout
    heads = {name for name, spec in layout.modules.items() if spec.kind == "head"}
    saved = _saved_tensor_names(description) if heads else None
    if saved is not None:
        present = {name.removeprefix(f"{layout.prefix}.") for name in saved}
        return {name for name in heads if f"{name}.weight" not in present}
    if layout.architecture.endswith(SEQUENCE_CLASSIFIER):
        return set()
    return heads - {_POOLER}


def _saved_tensor_names(description: ModelDescription) -> list[str] | None:
    """The checkpoint's tensor names, if its header is on this machine already."""

    def local(name: str) -> Path | None:
        if Path(description.source).is_dir():
            path: object = str(Path(description.source, name))
        else:
            path = try_to_load_from_cache(description.source, name, revision=description.revision)
        return Path(path) if isinstance(path, str) and Path(path).is_file() else None

    try:
        if index := local("model.safetensors.index.json"):
            return list(json.loads(index.read_bytes())["weight_map"])
        if weights := local("model.safetensors"):
            with safe_open(weights, "pt") as file:
                return list(file.keys())
    except (SafetensorError, ValueError, KeyError) as error:
        raise ConfigError(
            f"the weights of {description.layout.name} are damaged: {error}"
        ) from error
    return None
