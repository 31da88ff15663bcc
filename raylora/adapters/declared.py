"""What a model or an adapter says that it was trained as, and whether a task can run that."""

from collections.abc import Mapping
from typing import Any

from raylora.tasks import Task

SEQUENCE_CLASSIFIER = "ForSequenceClassification"
TOKEN_CLASSIFIER = "ForTokenClassification"
# By how the name of a transformers class ends: what its head does, and the remedy.
_OTHER_HEADS = {
    SEQUENCE_CLASSIFIER: ("labels a whole text", "run the task classify"),
    TOKEN_CLASSIFIER: ("labels each token", "run the task token_classify"),
    "ForQuestionAnswering": (
        "marks an answer's span",
        "raylora has no task for question answering, so run it with transformers",
    ),
    "ForMultipleChoice": (
        "rates one choice against the others",
        "run score on each pair of question and choice",
    ),
}
# Config fields that change how tokens attend, and their values in every model that raylora runs.
_ATTENTION_FIELDS = {
    "add_cross_attention": False,
    "use_bidirectional_attention": False,
    "position_embedding_type": "absolute",
}


def other_head(architecture: str, task: Task) -> str | None:
    """Why the task cannot run this class's head, if it is of another kind: "labels each ..."."""
    for ending, (purpose, remedy) in _OTHER_HEADS.items():
        if architecture.endswith(ending) and not _accepts(task, ending):
            here = " on a base that scores by its LM head" if task.head == "logit_score" else ""
            return f"{purpose} and cannot {task}{here}; {remedy}"
    return None


def _accepts(task: Task, ending: str) -> bool:
    if task.labels_tokens:
        return ending == TOKEN_CLASSIFIER
    if task.head == "logit_score":
        return False
    return ending == SEQUENCE_CLASSIFIER or (task.scores_pairs and "Choice" in ending)


def architecture_of(config: Mapping[str, Any]) -> str:
    """The class that a config.json was saved from, or ""."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def changed_attention(config: Mapping[str, Any], decoder: bool) -> list[str]:
    """The fields of a config.json that make it attend otherwise than its family does."""
    usual = _ATTENTION_FIELDS | ({"is_causal": True} if decoder else {"is_decoder": False})
    return [name for name, value in usual.items() if config.get(name) not in (None, value)]


def own_code(config: Mapping[str, Any], task: Task) -> str | None:
    """The class outside transformers, if any, that a config.json names for the task."""
    auto_map = config.get("auto_map")
    # A classifier is built around its backbone, so a backbone of its own counts too.
    keys = [task.auto_class] if task.generates else [task.auto_class, "AutoModel"]
    named = [auto_map[key] for key in keys if key in auto_map] if isinstance(auto_map, dict) else []
    return str(named[0]) if named else None
