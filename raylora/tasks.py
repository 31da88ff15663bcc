"""The tasks. Code asks a task what it needs to know, and never compares its name."""

from dataclasses import dataclass
from typing import Literal

from raylora.params import PoolingParams, SamplingParams

_AUTO_CLASSES = {
    "lm": "AutoModelForCausalLM",
    "embedding": "AutoModel",
    "classifier": "AutoModelForSequenceClassification",
}


@dataclass(frozen=True)
class Task:
    name: str
    # What follows the backbone; see `model.heads`.
    head: Literal["lm", "embedding", "classifier"]
    # It reads a pair of texts, and its head has one output.
    scores_pairs: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def generates(self) -> bool:
        return self.head == "lm"

    @property
    def auto_class(self) -> str:
        """The class in transformers that loads a model for it."""
        return _AUTO_CLASSES[self.head]

    @property
    def params_type(self) -> type[SamplingParams] | type[PoolingParams]:
        return SamplingParams if self.generates else PoolingParams

    @property
    def params_column(self) -> str:
        return "sampling_params" if self.generates else "pooling_params"


TASKS = {
    task.name: task
    for task in (
        Task("generate", "lm"),
        Task("embed", "embedding"),
        Task("classify", "classifier"),
        Task("score", "classifier", scores_pairs=True),
    )
}
