"""What can be known of a base model from its config alone."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from raylora.adapters.declared import (
    SEQUENCE_CLASSIFIER,
    TOKEN_CLASSIFIER,
    architecture_of,
    other_head,
)
from raylora.adapters.files import read_local
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.errors import ConfigError
from raylora.kernels.operands import AttentionShape
from raylora.model.configuration import accepted_fields, check_own_code, check_task, read_config
from raylora.model.families import WRAPPERS
from raylora.model.families.entry import Family, Vision
from raylora.model.heads.task import task_as_saved
from raylora.model.quantization import Quantization, quantization_of
from raylora.model.recurrent import RecurrentSizes
from raylora.model.sharding.plan import Sharding, plan_sharding
from raylora.model.skeleton import attention_shape, kv_sources, module_specs, vision_layout
from raylora.model.task_model import backbone_prefix, named_modules, task_class
from raylora.storage.uris import model_name
from raylora.tasks import Task
from raylora.vllm_arguments import INT8

_POOLER = "pooler.dense"


@dataclass(frozen=True)
class ModelDescription:
    source: str
    revision: str | None
    # The text model's; and the checkpoint's, which is the same unless it has a wrapper.
    config: Any
    whole_config: Any
    family: Family
    quantization: Quantization | None
    layout: ModelLayout
    # By the name of each attention module.
    attention: Mapping[str, AttentionShape]
    # Those that cache nothing, each with the module whose KV it reads.
    kv_sources: Mapping[str, str]
    # What the recurrent layers keep for each sequence.
    states: tuple[RecurrentSizes, ...]
    # Whether the kernels round its weights to int8.
    int8: bool = False
    # `attention` and `states` are this rank's, and `layout` is always the whole model's.
    sharding: Sharding = field(default_factory=Sharding)
    rank: int = 0

    def held_shape(self, module: str) -> tuple[int, ...]:
        """That of this rank's part of a module's weight."""
        return self.sharding.shape(self.layout, module, self.rank)

    @cached_property
    def attention_shapes(self) -> list[AttentionShape]:
        return list(dict.fromkeys(self.attention.values()))

    @property
    def model_class(self) -> Any:
        return task_class(self.whole_config, self.layout.task)

    @property
    def vision(self) -> Vision | None:
        return WRAPPERS[self.whole_config.model_type].vision if self.layout.vision else None

    @cached_property
    def padded_token_ids(self) -> list[int]:
        wrapper = WRAPPERS.get(self.whole_config.model_type)
        ids = (
            (getattr(self.whole_config, name) for name in wrapper.padded_tokens) if wrapper else ()
        )
        return [each for each in ids if each is not None]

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
    model: str,
    task: Task,
    revision: str | None = None,
    quantization: str | None = None,
    ranks: int = 1,
    rank: int = 0,
) -> ModelDescription:
    """Describe a model in a folder or on the Hub, reading none of its weights.

    A model's own code is never run, trusted or not.
    """
    whole_config, family, fields = read_config(model, revision)
    config, wrapper = whole_config.get_text_config(), WRAPPERS.get(whole_config.model_type)
    shown, architecture = model_name(model), architecture_of(fields)
    quantized = quantization_of(shown, fields, quantization)
    task = task_as_saved(task, partial(read_local, model))
    check_task(shown, config, family, architecture, task)
    if architecture.endswith("ForMultipleChoice"):
        config.num_labels = 1  # Its head has one output, whatever its config says.
    try:
        with torch.device("meta"):
            build = task_class(whole_config, task)._from_config
            skeleton = build(whole_config, attn_implementation="eager")
    except ValueError as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"transformers cannot build {shown} for {task}: {reason}") from error
    check_own_code(shown, fields, task, type(skeleton).__name__)
    classifier = tuple(layer.module for layer in family.head_layers(task))
    modules = named_modules(skeleton)
    specs = {
        key: spec
        for name, module in modules.items()
        for key, spec in module_specs(name, module, name in (*classifier, _POOLER)).items()
    }
    own = {name: entry for name, module in modules.items() if (entry := family.own_module(module))}
    embedding = skeleton.get_input_embeddings()
    seeing = wrapper.vision.modules if wrapper and wrapper.vision else ()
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
        unread_fields=accepted_fields(family, config),
        towers=wrapper.towers if wrapper else (),
        takes_added_tokens=not getattr(config, "hidden_size_per_layer_input", 0),
        vision=vision_layout({name: skeleton.left_out[name] for name in seeing})
        if seeing
        else None,
    )
    attention = {
        name: attention_shape(module, config)
        for name, module in modules.items()
        if (own[name].is_attention if name in own else name and hasattr(module, "is_causal"))
    }
    if task.generates and not all(modules[name].is_causal for name in attention):
        raise ConfigError(
            f"{shown} sets use_bidirectional_attention and cannot generate; set task_type (or "
            "--task) to embed"
        )
    sources = kv_sources({name: modules[name] for name in attention}, family)
    sharding = plan_sharding(ranks, config, family, layout, modules, attention)
    sharding.narrow(modules, rank)
    attention = {name: sharding.attention(name, whole, rank) for name, whole in attention.items()}
    states = tuple(sizes for name, entry in own.items() for sizes in entry.states(modules[name]))
    description = ModelDescription(
        model, revision, config, whole_config, family, quantized, layout, attention, sources, states
    )
    description = replace(description, int8=quantization == INT8, sharding=sharding, rank=rank)
    return description.lacking(_absent_heads(description))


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
