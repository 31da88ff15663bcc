"""The tasks. Code asks a task what it needs to know, and never compares its name."""

from dataclasses import dataclass
from typing import Literal

from raylora.params import PoolingParams, SamplingParams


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
