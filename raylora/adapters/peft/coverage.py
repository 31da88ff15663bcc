"""The config and the tensors must agree on which modules were trained.

Where they differ, PEFT warns and runs part of the adapter.
"""

from collections.abc import Mapping
from dataclasses import replace

from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.adapters.peft.config import PeftConfig
from raylora.adapters.peft.keys import UNEMBED, PlacedTensors, Role, Stored
from raylora.adapters.peft.targets import Selection, select
from raylora.errors import AdapterError, some_of

StoredModules = Mapping[str, Mapping[Role, Stored]]

_PAIR_ROLES = (Role.A, Role.B, Role.EMBEDDING_A, Role.EMBEDDING_B)


def select_modules(
    config: PeftConfig, placed: PlacedTensors, layout: ModelLayout
) -> dict[str, Selection]:
    """What the config says about each module.

    Targets and patterns are written against the names of the model in training. The keys carry
    those names unless someone has renamed them since; then the usual prefix that fits is used.
    """
    native = "" if layout.task.head == "embedding" else f"{layout.prefix}."
    own = native if placed.prefix is None else placed.prefix
    best: dict[str, Selection] = {}
    best_fit = None
    for prefix in dict.fromkeys((own, native, f"{layout.prefix}.", "")):
        selections = _select_under(prefix, placed.unembeds, config, layout)
        agrees = not any(_disagreements(placed.by_module, selections, layout))
        if agrees and prefix == own == native:
            return selections
        fit = (agrees, agrees * sum(selection.patterned for selection in selections.values()))
        if best_fit is None or fit > best_fit:
            best, best_fit = selections, fit
    return best


def check_coverage(
    config: PeftConfig,
    stored: StoredModules,
    selections: Mapping[str, Selection],
    layout: ModelLayout,
) -> list[str]:
    """Raise for tensors that the config leaves out or that the file lacks; return warnings."""
    untargeted, missing = _disagreements(stored, selections, layout)
    if LM_HEAD in stored and _has_pair(stored[LM_HEAD]) and selections[LM_HEAD].targeted is False:
        untargeted.append(LM_HEAD)
    if untargeted:
        keys = [entry.key for name in untargeted for entry in stored[name].values()]
        raise AdapterError(
            f"its config does not target the modules of the leftover tensors {some_of(keys)}; "
            "use the adapter_config.json saved with these weights, or add them to target_modules"
        )
    if LM_HEAD in selections and selections[LM_HEAD].targeted:
        missing += [LM_HEAD] * (not _has_pair(stored.get(LM_HEAD, {})))
    missing = [f"the LoRA pair of {name}" for name in missing]

    biased, unbiased = [], []
    for name, spec in layout.modules.items():
        roles = stored.get(name, {})
        if selections[name].saved and (spec.kind != "head" or name in layout.classifier):
            missing += [f"{name}.weight"] * (Role.WEIGHT not in roles)
            missing += [f"{name}.bias"] * (spec.has_bias and Role.BIAS not in roles)
        elif config.bias != "none" and spec.has_bias and spec.kind != "head":
            if Role.BIAS in roles or Role.INNER_BIAS in roles:
                biased.append(name)
            elif config.bias == "all" or _has_pair(roles):
                unbiased.append(name)
    if biased:
        missing += [f"{name}.bias" for name in unbiased]
    if missing:
        raise AdapterError(
            f"tensors that its config calls for are missing: {some_of(missing)}; check that it "
            "was trained on this base and for this task, and that it was saved whole"
        )
    if unbiased:  # Some PEFT versions left out all of them, and PEFT still runs those files.
        return [f"its config has bias={config.bias!r} but no bias was saved; the base's are used"]
    return []


def _select_under(
    prefix: str, unembeds: bool, config: PeftConfig, layout: ModelLayout
) -> dict[str, Selection]:
    names = tuple(
        name if name == LM_HEAD or (spec.kind == "head" and "pooler" not in name) else prefix + name
        for name, spec in layout.modules.items()
    )
    selections = dict(zip(layout.modules, select(config.targeting, names), strict=True))
    if config.targeting.all_linear:
        for name, spec in layout.modules.items():
            if name == LM_HEAD or spec.kind == "embedding":
                selections[name] = selections[name]._replace(targeted=False)
    for name in layout.routers:
        # Whether `target_modules` reached a router depends on the versions that trained it.
        if selections[name].targeted and not selections[name].by_weight:
            selections[name] = selections[name]._replace(targeted=None)
    if unembeds:  # Tinker calls its targets all-linear, and counts this one among them.
        name = prefix + UNEMBED
        (selections[LM_HEAD],) = select(
            replace(config.targeting, targets=frozenset([name])), (name,)
        )
    return selections


def _disagreements(
    stored: StoredModules, selections: Mapping[str, Selection], layout: ModelLayout
) -> tuple[list[str], list[str]]:
    """Modules with LoRA tensors that are not targets, and targets that have none.

    `lm_head` is left out, since tying has a say in it. A head may lack its pair, since the model
    in training need not have had that head.
    """
    untargeted, missing = [], []
    for name, spec in layout.modules.items():
        targeted = selections[name].targeted
        if targeted is None or name == LM_HEAD or len(spec.shape) != 2:
            continue
        present = name in stored and _has_pair(stored[name])
        if present and not targeted:
            untargeted.append(name)
        elif targeted and not present and spec.kind != "head":
            missing.append(name)
    return untargeted, missing


def _has_pair(roles: Mapping[Role, Stored]) -> bool:
    return any(role in roles for role in _PAIR_ROLES)
