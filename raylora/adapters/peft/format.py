"""What a PEFT adapter's files say to do to each module, checked without the base's weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from raylora.adapters.adapter import ModuleDelta, TowerDelta
from raylora.adapters.files import (
    CONFIG_FILE,
    VOCABULARY_FILES,
    WEIGHTS_FILES,
    AdapterFiles,
    check_sizes,
    json_object,
)
from raylora.adapters.layout import ModelLayout
from raylora.adapters.peft.config import MLX_REMEDY, PeftConfig, read_config
from raylora.adapters.peft.coverage import check_coverage, select_modules
from raylora.adapters.peft.experts import read_experts
from raylora.adapters.peft.keys import place_tensors
from raylora.adapters.peft.modules import read_delta
from raylora.adapters.peft.tensor_file import read_tensors
from raylora.adapters.peft.tower import read_tower
from raylora.adapters.peft.trained_as import check_trained_as
from raylora.adapters.peft.vocabulary import (
    assign_tokens,
    check_resized,
    tie_embeddings,
    vocabulary_size,
)
from raylora.errors import AdapterError, some_of


@dataclass(frozen=True)
class ParsedAdapter:
    config: PeftConfig
    # In the layout's order.
    deltas: Mapping[str, ModuleDelta]
    vocab_size: int
    label_names: tuple[str, ...] | None
    num_labels: int
    warnings: tuple[str, ...]
    has_towers: bool
    tower: TowerDelta | None

    @property
    def why_no_effect(self) -> str:
        """The cause, should it turn out to change nothing."""
        if self.tower is not None and not self.deltas:
            return "it adapts only the vision tower or its projector, and so has no effect on text"
        if self.deltas:
            return "its B matrices are zero, as they are before training"
        if self.has_towers:
            return "it adapts only a tower, which is untrained or which no row passes through"
        return "it touches no module that this task runs"

    @property
    def ranks(self) -> list[int]:
        return sorted({delta.rank for delta in self.deltas.values()} - {0})


def parse_adapter(files: AdapterFiles, layout: ModelLayout) -> ParsedAdapter:
    """Account for every option and every tensor, or raise AdapterError with the cause."""
    contents = files.contents
    check_sizes({name: len(data) for name, data in contents.items()})
    weight_file = next((name for name in WEIGHTS_FILES if name in contents), None)
    if weight_file is not None and not weight_file.startswith("adapter_model."):
        raise AdapterError(MLX_REMEDY)
    if CONFIG_FILE not in contents:
        raise AdapterError(f"it has no {CONFIG_FILE}; name a folder that PEFT saved")
    config = read_config(json_object(contents, CONFIG_FILE))
    if weight_file is None:
        raise AdapterError(f"it has no {WEIGHTS_FILES[0]} or .bin; name a folder that PEFT saved")

    tensors = read_tensors(weight_file, contents[weight_file])
    check_trained_as(contents, tensors, layout)
    placed = place_tensors(tensors, layout, config.training_state)
    stored = placed.by_module
    selections = select_modules(config, placed, layout)
    tokens = assign_tokens(config, layout)
    vocab_size = vocabulary_size(stored, tokens, layout)
    tie_embeddings(config, stored, selections, tokens, layout)
    warnings = check_coverage(config, stored, selections, layout)
    deltas, experts = {}, read_experts(placed, config, layout)
    for name in layout.modules:
        if name in experts:
            deltas[name] = experts[name]
        elif name in stored or name in tokens:
            deltas[name] = read_delta(
                name, stored.get(name, {}), selections[name], tokens, config, layout, vocab_size
            )
    check_resized(deltas, vocab_size, layout)
    if config.invocation:
        _check_activated(deltas, vocab_size, layout)

    warnings += _check_scales(deltas)
    if vocab_size > layout.vocab_size and not _brings_tokens(contents):
        warnings.append(
            f"it has embeddings for {vocab_size - layout.vocab_size:,} more token(s) than the base "
            "but no tokenizer, so the base's tokenizer splits any added token up; save the "
            "tokenizer that it was trained with in its folder"
        )

    label_names, labels = None, 0
    if layout.classifier:
        labels = _check_classifier(deltas, layout)
        own = json_object(contents, "config.json")
        label_names = _label_names(own.get("id2label"), labels, warnings)
    if config.base_name and not _same_model(config.base_name, layout.name):
        warnings.append(
            f"it names its base as {config.base_name!r:.200}, not {layout.name!r}; the shapes "
            "fit, so it runs"
        )
    towers = bool(placed.towers), read_tower(placed.towers, config, layout)
    return ParsedAdapter(config, deltas, vocab_size, label_names, labels, tuple(warnings), *towers)


def _check_activated(
    deltas: Mapping[str, ModuleDelta], vocab_size: int, layout: ModelLayout
) -> None:
    """The tokens before the invocation must be the base's alone, since they share its cache."""
    if not layout.task.generates:
        raise AdapterError(
            f"it is an activated LoRA (alora_invocation_tokens), which cannot {layout.task}; run "
            "generate or likelihood"
        )
    always_on = [
        name
        for name, delta in deltas.items()
        if any(each is not None for each in (delta.bias, delta.rows, delta.magnitude))
        or (delta.weight is not None and not delta.frozen)
        or (delta.rank and (layout.modules[name].kind != "linear" or name in layout.routers))
    ]
    if always_on := always_on + ["the vocabulary"] * (vocab_size != layout.vocab_size):
        raise AdapterError(
            f"it is an activated LoRA that also changes {some_of(always_on)} from the first token "
            "on, which is not implemented; run it with PEFT, or train plain LoRA on linear modules"
        )


def _check_scales(deltas: Mapping[str, ModuleDelta]) -> list[str]:
    """Training at alpha 0 leaves B at zero, so a B that moved was trained at another alpha.

    Zero for only some modules is a way to switch those off, and runs as it does in PEFT.
    """
    muted = [
        name
        for name, delta in deltas.items()
        if delta.scale == 0 and replace(delta, scale=1).lora_has_effect
    ]
    if not muted:
        return []
    if not any(delta.lora_has_effect for delta in deltas.values()):
        raise AdapterError(
            "its LoRA matrices are trained, but lora_alpha or alpha_pattern is 0, which would drop "
            f"them all (older verl writes that as a placeholder); set lora_alpha in {CONFIG_FILE} "
            "to the value trained with"
        )
    return [f"its alpha is 0 for {some_of(muted)}, whose trained matrices so have no effect"]


def _brings_tokens(contents: Mapping[str, bytes]) -> bool:
    if any(name in contents for name in (*VOCABULARY_FILES, "added_tokens.json")):
        return True
    return bool(json_object(contents, "tokenizer_config.json").get("added_tokens_decoder"))


def _check_classifier(deltas: Mapping[str, ModuleDelta], layout: ModelLayout) -> int:
    """The number of labels."""
    output = layout.classifier[-1]
    weight = deltas.get(output, ModuleDelta()).weight
    labels = layout.modules[output].shape[0] if weight is None else len(weight)
    absent = []
    for name in layout.classifier:
        spec, delta = layout.modules[name], deltas.get(name, ModuleDelta())
        if not spec.in_checkpoint or (name == output and labels != spec.shape[0]):
            absent += [f"{name}.weight"] * (delta.weight is None)
            absent += [f"{name}.bias"] * (spec.has_bias and delta.bias is None)
    if absent:
        parents = sorted({name.partition(".")[0] for name in absent})
        kind = "TOKEN_CLS" if layout.task.labels_tokens else "SEQ_CLS"
        raise AdapterError(
            f"neither it nor {layout.name} has the classification head's {some_of(absent)}, and "
            f"a head is never filled with random weights; train with task_type={kind!r} and "
            f"modules_to_save={parents}, or use the base that has this head"
        )
    if layout.task.scores_pairs and labels != 1:
        raise AdapterError(f"score needs a head with one output, not {labels}; run classify")
    return labels


def _label_names(by_id: Any, labels: int, warnings: list[str]) -> tuple[str, ...] | None:
    if by_id is None:
        return None
    try:
        names = tuple(str(by_id[str(index)]) for index in range(len(by_id)))
    except (TypeError, KeyError) as error:
        raise AdapterError(
            f"the label names in its config.json cannot be read ({error!r:.100}); id2label must "
            "map 0, 1, ... to names"
        ) from error
    if len(names) == labels:
        return names
    warnings.append(
        f"its config.json names {len(names)} labels but its head has {labels}; the names are unused"
    )
    return None


def _same_model(first: str, second: str) -> bool:
    """Whether two Hub ids or paths end in one name. A Hub cache's folders join theirs with --."""
    one, other = (re.split(r"[/\\]|--", name.rstrip("/\\").casefold()) for name in (first, second))
    return one[-1] in other or other[-1] in one
