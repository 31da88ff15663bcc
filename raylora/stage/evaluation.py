"""What an evaluation set's columns say is to be measured, and the task that measures it."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raylora.values import as_dict, as_settings, native

# What results are compared with. No task reads them.
TRUTH_COLUMNS = ("answer", "label")


@dataclass(frozen=True)
class Metric:
    name: str
    task: str
    # What its task reads besides a prompt, and the column that holds the truth.
    reads: str | None
    truth: str | None
    # Options that it sets unless the caller does, by the stage's argument.
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def lower_is_better(self) -> bool:
        return self.name == "loss"

    def stage_arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        with as_settings():
            options = {
                name: {**own, **as_dict(name, given.get(name))}
                for name, own in self.defaults.items()
                if isinstance(given.get(name), Mapping | None)
            }
        return {**given, **options, "task_type": self.task}


# TRL ends a text completion with EOS, and counts that in its loss.
LOSS = Metric(
    "loss", "likelihood", "completion", None, {"tokenization_kwargs": {"add_eos_token": True}}
)
CHOICE_ACCURACY = Metric("accuracy", "likelihood", "choices", "answer")
LABEL_ACCURACY = Metric("accuracy", "classify", None, "label")
EXACT_MATCH = Metric(
    "exact_match",
    "generate",
    None,
    "answer",
    {"sampling_params": {"temperature": 0, "max_tokens": 256}},
)


def fitting_metrics(columns: Collection[str], first_messages: Any) -> list[Metric]:
    """The usual one first. `first_messages` is that cell of the first row that has one."""
    fits = [
        (LOSS, "completion" in columns or _is_answered(first_messages)),
        (CHOICE_ACCURACY, "choices" in columns and "answer" in columns),
        (EXACT_MATCH, "answer" in columns),
        (LABEL_ACCURACY, "label" in columns),
    ]
    return [metric for metric, does in fits if does]


def _is_answered(messages: Any) -> bool:
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        turns = json.loads(messages) if isinstance(messages, str) else native(messages)
        return turns[-1]["role"] == "assistant"
    return False
