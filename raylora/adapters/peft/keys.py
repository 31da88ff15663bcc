"""From the keys in a weights file to the base's modules. No key goes unplaced."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import torch

from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.errors import AdapterError, some_of

POOLER = "pooler.dense"
# Tinker's name for `lm_head`.
UNEMBED = "unembed_tokens"


class Role(StrEnum):
    """What a tensor is to its module. The value is how PEFT's key for it ends."""

    A = "lora_A.weight"
    B = "lora_B.weight"
    EMBEDDING_A = "lora_embedding_A"
    EMBEDDING_B = "lora_embedding_B"
    MAGNITUDE = "lora_magnitude_vector"
    LORA_BIAS = "lora_B.bias"
    ROWS = "token_adapter.trainable_tokens_delta"
    # A copy of its own if the module is in `modules_to_save`; otherwise the base's parameter.
    WEIGHT = "weight"
    BIAS = "bias"
    # The base's parameter, under one of PEFT's wrappers.
    INNER_WEIGHT = "base_layer.weight"
    INNER_BIAS = "base_layer.bias"
    # The pair of a module's first parameter, when `target_parameters` names two.
    INNER_A = "base_layer.lora_A.weight"
    INNER_B = "base_layer.lora_B.weight"
    TRAINING_STATE = "lora_velora_embed"


_ROLES = {role.value: role for role in Role} | {
    "lora_magnitude_vector.weight": Role.MAGNITUDE,
    "modules_to_save.weight": Role.WEIGHT,
    "modules_to_save.bias": Role.BIAS,
    "original_module.weight": Role.INNER_WEIGHT,
    "original_module.bias": Role.INNER_BIAS,
    "token_adapter.base_layer.weight": Role.INNER_WEIGHT,
    "base_layer.token_adapter.base_layer.weight": Role.INNER_WEIGHT,
    "base_layer.token_adapter.trainable_tokens_delta": Role.ROWS,
}
_PEFT_PART = re.compile(
    r"\.(?=(lora_\w+|base_layer|token_adapter|original_module|modules_to_save|weight|bias)(\.|$))"
)
# PEFT's default adapter name, and what torch.compile, checkpointing and FSDP leave in names.
_NOISE = re.compile(
    r"\.default(?=\.|$)|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
# A saved module's parts lie under its wrapper: classifier.modules_to_save.dense.weight.
_NESTED = re.compile(r"\.(modules_to_save|original_module)\.(.+)\.(weight|bias)$")
# What task models, multimodal models, DDP and SentenceTransformer put around a backbone.
_WRAPPERS = ("base_model", "model", "language_model", "module", "0", "auto_model")
# Before transformers 5, each expert was three linear modules.
_ONE_EXPERT = re.compile(r"\.\d+\.(gate|up|down)_proj$")


class Stored(NamedTuple):
    key: str
    tensor: torch.Tensor


@dataclass(frozen=True)
class PlacedTensors:
    by_module: dict[str, dict[Role, Stored]]
    # What the model in training put before the backbone's names, such as "model.".
    prefix: str | None
    # Whether `lm_head` came under Tinker's name.
    unembeds: bool
    # As `by_module`, for a layer's experts or for one expert's linear.
    experts: dict[str, dict[Role, Stored]]
    # By key, those for a multimodal model's towers, which no text passes through.
    towers: dict[str, torch.Tensor]


def place_tensors(
    tensors: Mapping[str, torch.Tensor], layout: ModelLayout, training_state: bool
) -> PlacedTensors:
    by_module: dict[str, dict[Role, Stored]] = {}
    prefixes: dict[str, str] = {}
    experts: dict[str, dict[Role, Stored]] = {}
    leftovers, unembeds, towers = [], False, {}
    for key, tensor in tensors.items():
        role, splits = parse_key(key, layout.prefix)
        prefix, module = next((split for split in splits if split[1] in layout.modules), splits[-1])
        if module == UNEMBED:
            module, unembeds = LM_HEAD, True
        # A bare encoder always has a pooler, which only BERT's classifier runs.
        if module == POOLER and module not in layout.classifier and role is not None:
            continue
        if role is Role.TRAINING_STATE and training_state:
            continue
        known = module in layout.modules
        if not known and module.partition(".")[0] in layout.towers:
            towers[key] = tensor
            continue
        of_experts = not known and _ONE_EXPERT.sub("", module) in layout.experts
        if role is None or role is Role.TRAINING_STATE or not (known or of_experts):
            leftovers.append(key)
            continue
        if of_experts or (module != LM_HEAD and layout.modules[module].kind != "head"):
            prefixes.setdefault(prefix, key)
        first = (
            (experts if of_experts else by_module)
            .setdefault(module, {})
            .setdefault(role, Stored(key, tensor))
        )
        if first.tensor is not tensor:
            require_equal(first, Stored(key, tensor), "keep only the right one")
    if leftovers:
        raise AdapterError(_leftover_message(leftovers, layout))
    if len(prefixes) > 1:
        raise AdapterError(
            f"its tensors belong to more than one model ({some_of(prefixes.values())}); keep "
            "only those of this base"
        )
    return PlacedTensors(by_module, next(iter(prefixes), None), unembeds, experts, towers)


def without_noise(key: str) -> str:
    return _NOISE.sub("", key[:1000])


def require_equal(first: Stored, second: Stored, remedy: str) -> None:
    if not torch.equal(first.tensor, second.tensor):
        raise AdapterError(
            f"{first.key} and {second.key} are one parameter here, but they differ; {remedy}"
        )


@lru_cache(maxsize=1 << 14)
def parse_key(key: str, model_prefix: str) -> tuple[Role | None, tuple[tuple[str, str], ...]]:
    """The key's role, and each way to split its module path into wrappers and a name."""
    plain = _NESTED.sub(r".\2.\1.\3", without_noise(key))
    found = _PEFT_PART.search(plain)
    path, ending = (plain[: found.start()], plain[found.end() :]) if found else (plain, "")
    monteclora = ending.startswith("lora_monteclora_sampler.")
    parts = path.removeprefix("base_model.model.").split(".")
    splits = []
    for start, part in enumerate(parts):
        splits.append(("".join(f"{p}." for p in parts[:start]), ".".join(parts[start:])))
        if part not in _WRAPPERS and part not in model_prefix.split("."):
            break
    return Role.TRAINING_STATE if monteclora else _ROLES.get(ending), tuple(splits)


def _leftover_message(keys: list[str], layout: ModelLayout) -> str:
    names = {part for key in keys for part in key.split(".")}
    if names & {"experts", "conv1d", "A_log", "dt_bias", "sinks"}:
        remedy = "if this is its base, merge it with PEFT, since raylora does not apply those"
    elif names & {LM_HEAD, UNEMBED} and not layout.task.generates:
        remedy = f"only generate runs {LM_HEAD}, so run that task or remove these tensors"
    elif names & {"score", "classifier"} and not layout.classifier:
        remedy = (
            "it has a classification head, so run classify or score (--task), or token_classify if "
            "it labels tokens, or remove them"
        )
    elif names & {"cls", "vocab_transform", "vocab_projector", "decoder"}:
        remedy = "they are a masked language model's head, so remove them to use its backbone"
    else:
        remedy = "check that it was trained on this base and for this task"
    return (
        f"no module that {layout.name} runs for {layout.task} takes the leftover tensors "
        f"{some_of(keys)}; {remedy}"
    )
