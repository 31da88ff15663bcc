"""The head of token_classify: a classifier's layers, run on every token."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from raylora.adapters.declared import TOKEN_CLASSIFIER
from raylora.model.description import ModelDescription
from raylora.model.heads.classifier import ClassifierHead
from raylora.model.heads.head import Pooling
from raylora.model.replace_layers import ReplacedLayers
from raylora.model.step import Run
from raylora.outputs import PoolingOutput


class TokenClassifierHead(ClassifierHead):
    @classmethod
    def of_base(cls, model: ModelDescription, layers: ReplacedLayers | None) -> Self:
        head = super().of_base(model, layers)
        if model.layout.architecture.endswith(TOKEN_CLASSIFIER):
            return head
        # Whatever it has under that name is another kind of head, or a part of one.
        return replace(head, untrained=model.layout.classifier[-1:])

    def vectors(
        self,
        hidden: torch.Tensor,
        token_ids: np.ndarray,
        lengths: np.ndarray,
        run: Run,
        poolings: Sequence[Pooling],
    ) -> torch.Tensor:
        """float32 [tokens, labels]."""
        return self._logits(hidden.float(), run.held)

    def split(self, vectors: np.ndarray, lengths: np.ndarray) -> Iterable[np.ndarray]:
        return np.split(vectors, np.cumsum(lengths)[:-1])

    def output(self, vector: np.ndarray, pooling: Pooling) -> PoolingOutput:
        data = logits = torch.tensor(vector)
        if pooling.use_activation is not False:
            data = logits.sigmoid() if len(self.labels) == 1 else logits.softmax(dim=1)
        return PoolingOutput(
            data.numpy().copy(),
            logits=vector.copy(),
            activated=data.numpy().copy(),
            token_labels=[self.labels[index] for index in vector.argmax(axis=1).tolist()],
        )
