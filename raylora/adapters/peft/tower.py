"""What an adapter's tensors do to the vision tower and its projector. No key goes unplaced."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from raylora.adapters.adapter import ModuleDelta, TowerDelta
from raylora.adapters.layout import ModelLayout, VisionLayout
from raylora.adapters.peft.config import PeftConfig
from raylora.adapters.peft.keys import Role, Stored, parse_key, without_noise
from raylora.adapters.peft.modules import read_delta
from raylora.adapters.peft.targets import Selection, select
from raylora.errors import AdapterError, some_of

_LORA_ROLES = (Role.A, Role.B, Role.EMBEDDING_A, Role.EMBEDDING_B, Role.MAGNITUDE, Role.LORA_BIAS)
_PEFT_WRAPPER = re.compile(r"\.(modules_to_save|original_module|base_layer)(?=\.)")
# Some versions of transformers have a level more in Gemma 3's tower.
_FLAT, _NESTED = "vision_tower.", "vision_tower.vision_model."


class _Found(NamedTuple):
    loras: dict[str, dict[Role, Stored]]
    tensors: dict[str, torch.Tensor]
    # What the model in training put before the tower's names, and whether they were `_NESTED`.
    prefix: str
    nested: bool


def read_tower(
    tensors: Mapping[str, torch.Tensor], config: PeftConfig, layout: ModelLayout
) -> TowerDelta | None:
    """None if it plainly leaves images' features as they are."""
    if layout.vision is None or not tensors:
        return None
    try:
        delta = _read(tensors, config, layout, layout.vision)
    except AdapterError as error:
        return TowerDelta(refusal=str(error))
    if not (delta.loras or delta.tensors):
        return None
    if config.invocation:
        return TowerDelta(
            refusal="it is an activated LoRA that also changes the vision tower, which is not "
            "implemented; train it on the text model alone"
        )
    return delta


def _read(
    tensors: Mapping[str, torch.Tensor],
    config: PeftConfig,
    layout: ModelLayout,
    vision: VisionLayout,
) -> TowerDelta:
    found = _place(tensors, config, layout, vision)
    if not (found.loras or found.tensors):
        return TowerDelta()
    selections = _selections(found, config, vision)
    as_model, loras = replace(layout, modules=vision.modules, classifier=()), {}
    for name, stored in found.loras.items():
        lora = read_delta(name, stored, selections[name], {}, config, as_model, 0)
        if lora.lora_has_effect or lora.magnitude is not None:
            loras[name] = _copied(lora)
    return TowerDelta(loras, {name: tensor.clone() for name, tensor in found.tensors.items()})


def _place(
    tensors: Mapping[str, torch.Tensor],
    config: PeftConfig,
    layout: ModelLayout,
    vision: VisionLayout,
) -> _Found:
    shapes = {**vision.parameters, **vision.buffers}
    names = {_flat(name): name for name in (*vision.modules, *shapes)}
    seeing = {name.partition(".")[0] for name in shapes}
    found, leftovers = _Found({}, {}, "", False), []
    for key, tensor in tensors.items():
        role, (*_, (prefix, path)) = parse_key(key, layout.prefix)
        top = path.partition(".")[0]
        if top not in seeing or (role is Role.TRAINING_STATE and config.training_state):
            continue
        found = found._replace(prefix=prefix, nested=found.nested or path.startswith(_NESTED))
        if role in _LORA_ROLES and (name := names.get(_flat(path), "")) in vision.modules:
            found.loras.setdefault(name, {})[role] = Stored(key, _as_linears(tensor, role))
            continue
        plain = _PEFT_WRAPPER.sub("", without_noise(key))
        name = names.get(_flat(plain[plain.find(f"{top}.") :]), "")
        if shapes.get(name) != tensor.shape:
            leftovers.append(key)
        elif ".original_module." not in key or name not in found.tensors:
            found.tensors[name] = tensor
    if leftovers:
        raise AdapterError(
            f"the vision tower of {layout.name} has no place of that name and shape for "
            f"{some_of(leftovers)}; check that it was trained on this base"
        )
    return found


def _selections(found: _Found, config: PeftConfig, vision: VisionLayout) -> dict[str, Selection]:
    """Under the first prefix with which the config and the tensors agree."""
    owners = [*dict.fromkeys(name.rpartition(".")[0] for name in vision.parameters)]
    spelt = [_flat(name).replace(_FLAT, _NESTED if found.nested else _FLAT, 1) for name in owners]
    faults = []
    for prefix in dict.fromkeys((found.prefix, "model.", "")):
        selected = select(config.targeting, tuple(prefix + name for name in spelt))
        selections = dict(zip(owners, selected, strict=True))
        if (fault := _disagreement(found, selections, config, vision)) is None:
            return selections
        faults.append(fault)
    raise AdapterError(faults[0])


def _disagreement(
    found: _Found, selections: Mapping[str, Selection], config: PeftConfig, vision: VisionLayout
) -> str | None:
    if untargeted := [name for name in found.loras if selections[name].targeted is False]:
        return (
            f"its config does not target {some_of(untargeted)}, which it has tensors for; use the "
            "adapter_config.json saved with these weights"
        )
    # A trainer that is given "all-linear" may keep some or all of the tower out of it.
    targets = () if config.targeting.all_linear or not found.loras else vision.modules
    missing = [
        f"the LoRA pair of {name}"
        for name in targets
        if selections[name].targeted and name not in found.loras
    ]
    missing += [
        name
        for name in vision.parameters
        if selections[name.rpartition(".")[0]].saved and name not in found.tensors
    ]
    if missing:
        return (
            f"tensors that its config calls for are missing: {some_of(missing)}; check that it "
            "was saved whole"
        )
    return None


def _flat(name: str) -> str:
    return name.replace(_NESTED, _FLAT, 1)


def _as_linears(tensor: torch.Tensor, role: Role) -> torch.Tensor:
    """A convolution's A spans a patch, and its B and magnitude have axes of length one."""
    return tensor.flatten(0 if role is Role.MAGNITUDE else 1) if tensor.ndim > 2 else tensor


def _copied(lora: ModuleDelta) -> ModuleDelta:
    """Or its tensors would keep the whole file alive."""
    own: dict[str, Any] = {k: v.clone() for k, v in vars(lora).items() if torch.is_tensor(v)}
    return replace(lora, **own)
