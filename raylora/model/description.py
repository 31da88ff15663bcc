"""What can be known of a base model from its config alone."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
    TOKEN_CLASSIFIER,
    architecture_of,
    changed_attention,
    other_head,
    own_code,
)
from raylora.adapters.files import read_local
from raylora.adapters.layout import EXPERT_PARAMETERS, LM_HEAD, ModelLayout, ModuleKind, ModuleSpec
from raylora.errors import ConfigError
from raylora.kernels.interface import AttentionShape
from raylora.model.experts import is_experts, is_router
from raylora.model.families import WRAPPERS, family_of
from raylora.model.families.entry import Family, Wrapper
from raylora.model.heads.task import task_as_saved
from raylora.model.quantization import quantization_of
from raylora.model.recurrent import RecurrentSizes
from raylora.model.task_model import backbone_prefix, named_modules, task_class
from raylora.storage.uris import model_name
from raylora.tasks import Task

_POOLER = "pooler.dense"


@dataclass(frozen=True)
class ModelDescription:
    source: str
    revision: str | None
    # The text model's; and the checkpoint's, which is the same unless it has a wrapper.
    config: Any
    whole_config: Any
    family: Family
    wrapper: Wrapper | None
    quantization: Any
    layout: ModelLayout
    # By the name of each attention module.
    attention: Mapping[str, AttentionShape]
    # Those that cache nothing, each with the module whose KV it reads.
    kv_sources: Mapping[str, str]
    # What the recurrent layers keep for each sequence.
    states: tuple[RecurrentSizes, ...]

    @cached_property
    def attention_shapes(self) -> list[AttentionShape]:
        return list(dict.fromkeys(self.attention.values()))

    @property
    def model_class(self) -> Any:
        return task_class(self.whole_config, self.layout.task)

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


def describe(
    model: str, task: Task, revision: str | None = None, quantization: str | None = None
) -> ModelDescription:
    """Describe a model in a folder or on the Hub, reading none of its weights.

    A model's own code is never run, trusted or not.
    """
    whole_config, family, fields = _read_config(model, revision)
    config, wrapper = whole_config.get_text_config(), WRAPPERS.get(whole_config.model_type)
    shown, architecture = model_name(model), architecture_of(fields)
    quantized = quantization_of(shown, fields, quantization)
    task = task_as_saved(task, partial(read_local, model))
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
    if task.generates and (other := other_head(architecture, task)):
        raise ConfigError(f"{shown} is a {architecture}, which {other}")
    if architecture.endswith("ForMultipleChoice"):
        config.num_labels = 1  # Its head has one output, whatever its config says.
    try:
        with torch.device("meta"):
            build = task_class(whole_config, task)._from_config
            skeleton = build(whole_config, attn_implementation="eager")
    except ValueError as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"transformers cannot build {shown} for {task}: {reason}") from error
    _check_own_code(shown, fields, task, type(skeleton).__name__)
    classifier = tuple(layer.module for layer in family.head_layers(task))
    modules = named_modules(skeleton)
    specs = {
        key: spec
        for name, module in modules.items()
        for key, spec in _specs(name, module, name in (*classifier, _POOLER)).items()
    }
    own = {name: entry for name, module in modules.items() if (entry := family.own_module(module))}
    embedding = skeleton.get_input_embeddings()
    layout = ModelLayout(
        name=shown,
        family=config.model_type,
        task=task,
        prefix=backbone_prefix(skeleton),
        modules=specs,
        token_embedding=next(name for name, module in modules.items() if module is embedding),
        tied=LM_HEAD in modules and modules[LM_HEAD].weight is embedding.weight,
        classifier=classifier,
        architecture=architecture,
        decoder=family.decoder,
        unread_fields=_accepted_fields(family, config),
        towers=wrapper.towers if wrapper else (),
        takes_added_tokens=not getattr(config, "hidden_size_per_layer_input", 0),
    )
    attention = {
        name: _attention_shape(module, config)
        for name, module in modules.items()
        if (own[name].is_attention if name in own else name and hasattr(module, "is_causal"))
    }
    if task.generates and not all(modules[name].is_causal for name in attention):
        raise ConfigError(
            f"{shown} sets use_bidirectional_attention and cannot generate; set task_type (or "
            "--task) to embed"
        )
    sources = _kv_sources({name: modules[name] for name in attention}, family)
    states = tuple(sizes for name, entry in own.items() for sizes in entry.states(modules[name]))
    description = ModelDescription(
        model,
        revision,
        config,
        whole_config,
        family,
        wrapper,
        quantized,
        layout,
        attention,
        sources,
        states,
    )
    return description.lacking(_absent_heads(description))


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("RMSNorm", "RMSNormGated"))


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
        if name not in _accepted_fields(family, text):
            raise ConfigError(f"{shown} sets {name}={own[name]!r}, which is not supported")
    for name, wanted in family.requires.items():
        value = getattr(text, name, None) or type(wanted)()
        if (sorted(value) if isinstance(value, list) else value) != wanted:
            raise ConfigError(
                f"{shown} has {name}={value!r}, and raylora runs {model_type} only with {wanted!r}"
            )
    return config, family, fields


def _accepted_fields(family: Family, config: Any) -> tuple[str, ...]:
    """Those that `changed_attention` may name without harm."""
    field = "use_bidirectional_attention"
    follows = family.may_attend_both_ways and getattr(config, field, None)
    return (*family.unread_fields, field) if follows else family.unread_fields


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


def _specs(name: str, module: Any, is_head: bool) -> dict[str, ModuleSpec]:
    """What an adapter can change of a module, by name."""
    kind: ModuleKind
    if is_experts(module):
        flipped = module.is_transposed
        weights = {f"{name}.{key}": getattr(module, key) for key in EXPERT_PARAMETERS}
        return {
            key: ModuleSpec("experts", tuple((each.mT if flipped else each).shape), False, flipped)
            for key, each in weights.items()
        }
    if isinstance(module, nn.Linear | Conv1D) or is_router(module):
        kind = "linear"
    elif isinstance(module, nn.Embedding):
        kind = "embedding"
    elif isinstance(module, nn.LayerNorm) or (is_rms_norm(module) and hasattr(module, "weight")):
        kind = "norm"
    else:
        return {}
    transposed = isinstance(module, Conv1D)
    shape = tuple(module.weight.shape)
    spec = ModuleSpec(
        kind="head" if is_head else kind,
        shape=shape[::-1] if transposed else shape,
        has_bias=getattr(module, "bias", None) is not None,
        transposed=transposed,
        is_router=is_router(module),
    )
    return {name: spec}


def _attention_shape(module: Any, config: Any) -> AttentionShape:
    """From the module itself, since a model's layers need not agree."""
    heads = config.num_attention_heads
    usual = getattr(module, "attention_head_size", config.hidden_size // heads)
    head_dim = getattr(module, "head_dim", usual)
    return AttentionShape(heads, heads // getattr(module, "num_key_value_groups", 1), head_dim)


def _kv_sources(attentions: Mapping[str, Any], family: Family) -> dict[str, str]:
    sources: dict[str, str] = {}
    last: dict[str | None, str] = {}
    for name, module in attentions.items():
        kind = getattr(module, "layer_type", None)
        if family.reuses_kv(module):
            sources[name] = last[kind]
        else:
            last[kind] = name
    return sources


def _absent_heads(description: ModelDescription) -> set[str]:
    layout = description.layout
    heads = {name for name, spec in layout.modules.items() if spec.kind == "head"}
    saved = _saved_tensor_names(description) if heads else None
    if saved is not None:
        present = {name.removeprefix(f"{layout.prefix}.") for name in saved}
        return {name for name in heads if f"{name}.weight" not in present}
    if layout.architecture.endswith((SEQUENCE_CLASSIFIER, TOKEN_CLASSIFIER)):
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
