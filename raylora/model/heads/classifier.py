"""The head of classify and score. Each layer is the adapter's if it brings one, else the base's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from raylora.adapters.adapter import Adapter
from raylora.errors import RequestError
from raylora.kernels.transfer import upload
from raylora.model.description import ModelDescription
from raylora.model.heads.activation import Activation, by_problem_type, cross_encoder_activation
from raylora.model.heads.head import PoolingHead, pool
from raylora.model.loading import read_model_file
from raylora.model.packed import PackedModel
from raylora.model.step import SlotWeights
from raylora.outputs import PoolingOutput
from raylora.params import PoolingParams


@dataclass(frozen=True)
class ClassifierHead(PoolingHead):
    model: ModelDescription
    base_tensors: Mapping[str, dict[str, torch.Tensor]]
    norm_eps: Mapping[str, float]
    labels: tuple[str, ...]
    problem_type: str | None
    # What CrossEncoder saved, if it saved one.
    activation: Activation | None
    # Layers that have no weights. An adapter that leaves any is refused as it loads.
    untrained: tuple[str, ...]

    @classmethod
    def of_base(cls, model: PackedModel) -> Self:
        config, layout = model.description.config, model.layout
        return cls(
            model.description,
            model.layers.head_tensors,
            model.layers.head_norm_eps,
            tuple(str(config.id2label.get(i, f"LABEL_{i}")) for i in range(config.num_labels)),
            config.problem_type,
            cross_encoder_activation(partial(read_model_file, model.description)),
            tuple(name for name in layout.classifier if not layout.modules[name].in_checkpoint),
        )

    def for_adapter(self, adapter: Adapter) -> Self:
        labels, last = self.labels, adapter.patches.get(self.model.layout.classifier[-1])
        own = last.tensors.get("weight") if last else None
        # The base's names describe a head of the base's size only.
        if own is not None and own.shape[0] != len(labels):
            labels = tuple(f"LABEL_{index}" for index in range(own.shape[0]))
        problem_type = adapter.problem_type or self.problem_type
        inherited = None if adapter.problem_type else self.activation
        return replace(
            self,
            labels=adapter.label_names or labels,
            problem_type=problem_type,
            activation=cross_encoder_activation(adapter.side_files.get) or inherited,
            untrained=(),
        )

    def check(self, params: PoolingParams) -> None:
        layout = self.model.layout
        if params.dimensions is not None:
            raise RequestError(f"dimensions applies to embed, not to {layout.task}")
        if self.untrained:
            raise RequestError(
                f"{layout.name} has no trained {self.untrained[0]!r} head for {layout.task}; name "
                "an adapter that saved one"
            )
        if layout.task.scores_pairs and len(self.labels) != 1:
            raise RequestError(
                f"score needs a head with one output, and this has {len(self.labels)}; use classify"
            )

    def vectors(
        self, hidden: torch.Tensor, token_ids: np.ndarray, lengths: np.ndarray, held: SlotWeights
    ) -> torch.Tensor:
        x = self._pool(hidden, token_ids, lengths)
        for layer in self.model.family.classifier:
            tensors = self.base_tensors.get(layer.module, {}) | held.patch(layer.module)
            weight = tensors["weight"].float()
            bias = tensors["bias"].float() if "bias" in tensors else None
            if weight.ndim == 1:
                x = F.layer_norm(x, weight.shape, weight, bias, self.norm_eps[layer.module])
            else:
                x = F.linear(x, weight, bias)
            x = _activation(getattr(self.model.config, layer.activation, layer.activation))(x)
        return x

    def _pool(
        self, hidden: torch.Tensor, token_ids: np.ndarray, lengths: np.ndarray
    ) -> torch.Tensor:
        config = self.model.config
        if not self.model.family.decoder:
            return pool(hidden, lengths, getattr(config, "classifier_pooling", "cls"))
        # Decoder heads are trained on the last token that is not padding.
        starts = np.cumsum(lengths) - lengths
        real = np.where(token_ids != config.pad_token_id, np.arange(len(token_ids)), 0)
        last = np.maximum(np.maximum.reduceat(real, starts), starts)
        return hidden[upload(last, hidden.device)].float()

    def output(self, vector: np.ndarray, params: PoolingParams) -> PoolingOutput:
        scores_pairs = self.model.layout.task.scores_pairs
        data = activated = logits = torch.tensor(vector)
        if params.use_activation is not False:
            data = activated = by_problem_type(logits, self.problem_type)
            if self.activation:
                activated = self.activation(logits)
            if scores_pairs and self.problem_type == "regression":
                data = logits.sigmoid()  # A score is between 0 and 1, whatever the model declares.
        label = None if scores_pairs else self.labels[vector.argmax()]
        return PoolingOutput(data.numpy().copy(), label, vector.copy(), activated.numpy().copy())


@cache
def _activation(name: str) -> torch.nn.Module:
    return ACT2FN[name]
