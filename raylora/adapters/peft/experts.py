"""LoRA on experts, in the three forms that PEFT has saved, as a pair for every expert.

With `target_parameters`, A is [experts * rank, in] and B [out, rank * experts]. Up to PEFT 0.18
the pair multiplied to the parameter's transpose. Before transformers 5, each expert had linear
modules of its own.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch

from raylora.adapters.adapter import ModuleDelta
from raylora.adapters.layout import EXPERT_PARAMETERS, ModelLayout
from raylora.adapters.peft.config import PeftConfig
from raylora.adapters.peft.keys import PlacedTensors, Role, Stored
from raylora.adapters.peft.targets import Selection, select
from raylora.errors import AdapterError, some_of

_WRONG_CONFIG = "use the adapter_config.json that was saved with these weights"
# The linear modules that each parameter joins.
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

_Unread = dict[str, dict[Role, Stored]]


class _Pair(NamedTuple):
    a: Stored
    b: Stored
    rank: int
    scale: float


def read_experts(
    placed: PlacedTensors, config: PeftConfig, layout: ModelLayout
) -> dict[str, ModuleDelta]:
    """Accounts for all of `placed.experts`, and for all that `target_parameters` names."""
    unread = {module: dict(roles) for module, roles in placed.experts.items()}
    prefix = f"{layout.prefix}." if placed.prefix is None else placed.prefix
    read = _read_joined if unread.keys() <= set(layout.experts) else _read_apart
    deltas = read(unread, prefix, config, layout)
    if keys := [entry.key for roles in unread.values() for entry in roles.values()]:
        raise AdapterError(
            f"its config does not call for the experts' leftover tensors {some_of(keys)}, or they "
            f"are not plain LoRA; {_WRONG_CONFIG}, or merge it into the base with PEFT"
        )
    return deltas


def _read_joined(
    unread: _Unread, prefix: str, config: PeftConfig, layout: ModelLayout
) -> dict[str, ModuleDelta]:
    # They are matched as a list of modules is, with none of the other options.
    listed = config.targeting.parameters
    targeting = replace(config.targeting, targets=listed, excluded=None, layers=(), saved=())
    pairs = {}
    for module in layout.experts:
        names = [f"{module}.{parameter}" for parameter in EXPERT_PARAMETERS]
        selections = zip(names, select(targeting, tuple(prefix + n for n in names)), strict=True)
        # Each parameter's wrapper holds the one before.
        wrappers = [(Role.INNER_A, Role.INNER_B), (Role.A, Role.B)]
        for name, selection in reversed([each for each in selections if each[1].targeted]):
            count = layout.modules[name].shape[0]
            pairs[name] = _take(unread, module, wrappers.pop(), selection, count, config)
    flipped = bool(pairs) and _is_flipped(pairs, config, layout)
    deltas = {}
    for name, pair in pairs.items():
        count, outputs, inputs = layout.modules[name].shape
        _check_shapes(pair, count, *((inputs, outputs) if flipped else (outputs, inputs)))
        a = pair.a.tensor.unflatten(0, (count, -1))
        b = pair.b.tensor.unflatten(1, (-1, count)).permute(2, 0, 1)
        deltas[name] = ModuleDelta(
            a=b.mT if flipped else a, b=a.mT if flipped else b, scale=pair.scale
        )
    return deltas


def _is_flipped(pairs: Mapping[str, _Pair], config: PeftConfig, layout: ModelLayout) -> bool:
    """Whether A reads the outputs. Only a square parameter's pair does not show it."""
    for name, pair in pairs.items():
        _, outputs, inputs = layout.modules[name].shape
        if outputs != inputs:
            return pair.a.tensor.shape[1] == outputs
    if layout.modules[name].transposed:
        return False
    version = tuple(map(int, re.findall(r"\d+", config.peft_version[:20])))[:3]
    if not version or version == (0, 19, 0):
        raise AdapterError(
            f"{name} is square, and PEFT 0.19 transposed such pairs, so its meaning is unknown; "
            "set peft_version in adapter_config.json to 0.18.0 or 0.19.1, for the layout it has"
        )
    return version < (0, 19)


def _read_apart(
    unread: _Unread, prefix: str, config: PeftConfig, layout: ModelLayout
) -> dict[str, ModuleDelta]:
    """An expert's gate and up pairs become one, side by side in rank and in output."""
    deltas = {}
    for module, parameter in product(layout.experts, EXPERT_PARAMETERS):
        count, outputs, inputs = layout.modules[f"{module}.{parameter}"].shape
        parts = _PARTS[parameter]
        width, places = outputs // len(parts), list(product(range(count), range(len(parts))))
        names = [f"{module}.{expert}.{parts[part]}" for expert, part in places]
        selections = select(config.targeting, tuple(prefix + name for name in names))
        pairs = {
            place: _take(unread, name, (Role.A, Role.B), selection, 1, config)
            for place, name, selection in zip(places, names, selections, strict=True)
            if selection.targeted or (selection.targeted is None and name in unread)
        }
        if not pairs:
            continue
        used = sorted({part for _, part in pairs})
        rank = max(pair.rank for pair in pairs.values())
        a = torch.zeros(count, len(used), rank, inputs)
        b = torch.zeros(count, len(parts), width, len(used), rank)
        for (expert, part), pair in pairs.items():
            _check_shapes(pair, 1, width, inputs)
            a[expert, used.index(part), : pair.rank] = pair.a.tensor
            b[expert, part, :, used.index(part), : pair.rank] = pair.b.tensor.float() * pair.scale
        a, b = a.flatten(1, 2), b.view(count, outputs, -1)
        deltas[f"{module}.{parameter}"] = ModuleDelta(a=a, b=b, scale=1.0)
    return deltas


def _take(
    unread: _Unread,
    module: str,
    roles: tuple[Role, Role],
    selection: Selection,
    count: int,
    config: PeftConfig,
) -> _Pair:
    stored = unread.get(module, {})
    if absent := [f"{module}.{role.value}" for role in roles if role not in stored]:
        raise AdapterError(
            f"tensors that its config calls for are missing: {some_of(absent)}; check that it was "
            f"saved whole, and {_WRONG_CONFIG}"
        )
    a, b = map(stored.pop, roles)
    if a.tensor.ndim != 2:
        raise AdapterError(f"{a.key} has shape {list(a.tensor.shape)}, which is not a matrix")
    rank = selection.rank or max(1, len(a.tensor) // count)
    return _Pair(a, b, rank, config.scale(selection.alpha, rank))


def _check_shapes(pair: _Pair, count: int, outputs: int, inputs: int) -> None:
    ranks = count * pair.rank
    for (key, tensor), shape in ((pair.a, (ranks, inputs)), (pair.b, (outputs, ranks))):
        if tensor.shape != shape:
            raise AdapterError(
                f"{key} has shape {list(tensor.shape)} where {list(shape)} is needed, for "
                f"{count} expert(s) of rank {pair.rank}; check that it was trained on this base, "
                f"and {_WRONG_CONFIG}"
            )
