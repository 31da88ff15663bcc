"""The head of token_classify: a classifier's layers, run on every token."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch

from raylora.adapters.declared import TOKEN_CLASSIFIER
from raylora.model.description import ModelDescription
from raylora.model.heads.activation import by_problem_type
from raylora.model.heads.classifier import ClassifierHead
from raylora.model.heads.head import Prompts, token_states
from raylora.model.replace_layers import ReplacedLayers
from raylora.outputs import PoolingOutput


class TokenClassifierHead(ClassifierHead):
    @classmethod
    def of_base(cls, model: ModelDescription, layers: ReplacedLayers | None) -> Self:
        head = super().of_base(model, layers)
        if model.layout.architecture.endswith(TOKEN_CLASSIFIER):
            return head
        # Whatever it has under that name is another kind of head, or a part of one.
        return replace(head, untrained=model.layout.classifier[-1:])

    @property
    def reads_last_token(self) -> bool:
        return False

    def vectors(self, hidden: torch.Tensor, prompts: Prompts) -> torch.Tensor:
        """float32 [tokens, labels]."""
        states = token_states(hidden, prompts.starts, prompts.lengths)
        return self._logits(states, prompts.heads, prompts.lengths)

    def finite(self, vectors: np.ndarray, prompts: Prompts) -> np.ndarray:
        starts = np.cumsum(prompts.lengths) - prompts.lengths
        return np.logical_and.reduceat(np.isfinite(vectors).all(axis=1), starts)

    def outputs(self, vectors: np.ndarray, prompts: Prompts) -> list[PoolingOutput]:
        data, best = vectors, vectors.argmax(axis=1).tolist()
        if prompts.pooling.use_activation is not False:
            data = by_problem_type(torch.tensor(vectors), None).numpy()
        stops = np.cumsum(prompts.lengths).tolist()
        return [
            PoolingOutput(
                data[rows].copy(),
                logits=vectors[rows].copy(),
                activated=data[rows].copy(),
                token_labels=[head.labels[index] for index in best[rows]],
            )
            for head, rows in zip(prompts.heads, map(slice, [0, *stops], stops), strict=True)
        ]
