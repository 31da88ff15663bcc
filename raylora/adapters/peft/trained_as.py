"""Refuses an adapter whose tensors may fit, but which was trained in another kind of model."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from raylora.adapters.declared import (
    SEQUENCE_CLASSIFIER,
    TOKEN_CLASSIFIER,
    architecture_of,
    changed_attention,
    other_head,
    own_code,
)
from raylora.adapters.files import CONFIG_FILE, SENTENCE_CONFIG_FILE, json_object
from raylora.adapters.layout import ModelLayout
from raylora.errors import AdapterError

_TASK_TYPES = {
    "SEQ_CLS": SEQUENCE_CLASSIFIER,
    "TOKEN_CLS": TOKEN_CLASSIFIER,
    "QUESTION_ANS": "ForQuestionAnswering",
}
_HEAD_MODULES = {"classifier", "score", "qa_outputs"}
# Their classes are transformers' models, or wrappers that leave one as it is.
_STOCK_LIBRARIES = ("transformers", "sentence_transformers", "peft", "torch", "unsloth")


def check_trained_as(
    contents: Mapping[str, bytes], keys: Collection[str], layout: ModelLayout
) -> None:
    options, config = json_object(contents, CONFIG_FILE), {}
    # It may be a training script's own file. A classifier needs it, and reads it again.
    with suppress(AdapterError):
        config = json_object(contents, "config.json")
    mapping = options.get("auto_mapping")
    mapping = mapping if isinstance(mapping, dict) else {}
    # `task_type` is often wrong, so where no head is in play the tensors decide.
    if layout.classifier or any(_HEAD_MODULES.intersection(key.split(".")) for key in keys):
        _check_head(options.get("task_type"), mapping, config, layout)
    for name in changed_attention(config, layout.decoder):
        if name not in layout.unread_fields:
            raise AdapterError(
                f"its config.json sets {name}={config[name]!r:.60}, which is not supported; run "
                "it with PEFT"
            )
    if not layout.task.generates:
        _check_stock_class(mapping, config, layout)
    saved_by = json_object(contents, SENTENCE_CONFIG_FILE).get("model_type")
    if saved_by == "SentenceTransformer" and layout.task.head != "embedding":
        raise AdapterError(f"it is a SentenceTransformer, and cannot {layout.task}; run embed")
    if saved_by == "CrossEncoder" and layout.task.labels_tokens:
        raise AdapterError(f"it is a CrossEncoder, and cannot {layout.task}; run score or classify")


def _check_head(
    task_type: object, mapping: Mapping[str, Any], config: Mapping[str, Any], layout: ModelLayout
) -> None:
    own = architecture_of(config)
    declared = {
        f"task_type {task_type!s:.40} in {CONFIG_FILE}": _TASK_TYPES.get(str(task_type), ""),
        f"auto_mapping in {CONFIG_FILE}": str(mapping.get("base_model_class")),
        # A config keeps its checkpoint's class, whichever class it is then loaded into.
        "architectures in its config.json": "" if own == layout.architecture else own,
    }
    wanted = TOKEN_CLASSIFIER if layout.task.labels_tokens else SEQUENCE_CLASSIFIER
    if not any(name.endswith(wanted) for name in declared.values()):
        declared[f"its base, a {layout.architecture}"] = layout.architecture
    for source, architecture in declared.items():
        if other := other_head(architecture, layout.task):
            raise AdapterError(f"by {source}, it {other}")
    # The two kinds of head have the same tensors, and one that says nothing is a sequence's.
    if layout.task.labels_tokens and not any(name.endswith(wanted) for name in declared.values()):
        raise AdapterError(
            f"neither it nor {layout.name} says that it was trained to label tokens; if it was, "
            f'put "task_type": "TOKEN_CLS" in its {CONFIG_FILE}'
        )


def _check_stock_class(
    mapping: Mapping[str, Any], config: Mapping[str, Any], layout: ModelLayout
) -> None:
    """Another class may attend or pool in its own way, as LLM2Vec's bidirectional ones do."""
    library = str(mapping.get("parent_library") or "transformers")
    if library.partition(".")[0] not in _STOCK_LIBRARIES:
        name, field = f"{library}.{mapping.get('base_model_class')}", "auto_mapping"
    elif named := own_code(config, layout.task):
        name, field = named, "auto_map"
    else:
        return
    raise AdapterError(
        f"it was trained in a class that is not transformers', {name!r:.200}, and raylora runs no "
        f"such code; if that class computes the same as the stock one, delete {field} from its "
        f"{CONFIG_FILE if field == 'auto_mapping' else 'config.json'}"
    )
