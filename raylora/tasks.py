"""The tasks. Code asks a task what it needs to know, and never compares its name."""

from dataclasses import dataclass
from typing import Literal

from raylora.params import PoolingParams, SamplingParams

_AUTO_CLASSES = {
    "lm": "AutoModelForCausalLM",
    "embedding": "AutoModel",
    "classifier": "AutoModelForSequenceClassification",
    "token_classifier": "AutoModelForTokenClassification",
    "logit_score": "AutoModelForCausalLM",
}


@dataclass(frozen=True)
class Task:
    name: str
    # What follows the backbone; see `model.heads`. A checkpoint may put "logit_score" in the place
    # of score's "classifier": `ModelLayout.task` is the task as the checkpoint serves it.
    head: Literal["lm", "embedding", "classifier", "token_classifier", "logit_score"]
    # It reads a pair of texts, and its head has one output.
    scores_pairs: bool = False
    # Its rows bring the tokens that the head is asked about.
    scores_completions: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def generates(self) -> bool:
        """Whether its model is one that generates: it has an LM head and a KV cache."""
        return self.head == "lm"

    @property
    def samples(self) -> bool:
        return self.generates and not self.scores_completions

    @property
    def labels_tokens(self) -> bool:
        """Whether it gives a result for each token of a prompt."""
        return self.head == "token_classifier"

    @property
    def auto_class(self) -> str:
        """The class in transformers that loads a model for it."""
        return _AUTO_CLASSES[self.head]

    @property
    def params_type(self) -> type[SamplingParams] | type[PoolingParams]:
        return SamplingParams if self.generates else PoolingParams

    @property
    def params_column(self) -> str | None:
        if self.scores_completions:
            return None
        return "sampling_params" if self.generates else "pooling_params"


TASKS = {
    task.name: task
    for task in (
        Task("generate", "lm"),
        Task("embed", "embedding"),
        Task("classify", "classifier"),
        Task("score", "classifier", scores_pairs=True),
        Task("likelihood", "lm", scores_completions=True),
        Task("token_classify", "token_classifier"),
    )
}
