"""The head of classify and score. Each layer is the adapter's if it brings one, else the base's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from raylora.adapters.adapter import Adapter
from raylora.adapters.declared import other_head
from raylora.adapters.files import json_object
from raylora.errors import AdapterError, RequestError
from raylora.kernels.transfer import upload
from raylora.model.description import ModelDescription
from raylora.model.heads.activation import Activation, by_problem_type, cross_encoder_activation
from raylora.model.heads.head import Pooling, PoolingHead, pool
from raylora.model.heads.text_recipe import TextRecipe, cross_encoder_recipe, scores_by_logits
from raylora.model.loading import read_model_file
from raylora.model.replace_layers import ReplacedLayers
from raylora.model.step import Run, SlotWeights
from raylora.outputs import PoolingOutput
from raylora.params import PoolingParams

_PROBLEM_TYPES = ("regression", "single_label_classification", "multi_label_classification")
# The fields of config.json that bear on a head, and what each may be.
_FIELDS: dict[str, Callable[[Any], bool]] = {
    "problem_type": lambda value: value in _PROBLEM_TYPES,
    "pad_token_id": lambda value: type(value) is int and abs(value) < 2**31,
    "classifier_pooling": lambda value: value in ("cls", "mean"),
    "classifier_activation": lambda value: isinstance(value, str) and value in ACT2FN,
}
_PAD_FILES = ("tokenizer_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class ClassifierHead(PoolingHead):
    model: ModelDescription
    base_layers: ReplacedLayers | None
    labels: tuple[str, ...]
    # Those of `_FIELDS` that the model has: from the adapter's config.json, else the base's.
    fields: Mapping[str, Any]
    # What CrossEncoder saved, if it saved one.
    activation: Activation | None
    # Layers that have no weights. An adapter that leaves any is refused as it loads.
    untrained: tuple[str, ...]
    recipe: TextRecipe | None = None
    # Trainers save the tokenizer, and not the config whose pad token they set from it.
    pads_as_tokenizer: bool = False

    @classmethod
    def of_base(cls, model: ModelDescription, layers: ReplacedLayers | None) -> Self:
        config, layout, read_file = model.config, model.layout, partial(read_model_file, model)
        # A CrossEncoder's settings belong to its own head, and this may be of another kind.
        is_own = not (layout.task.labels_tokens or scores_by_logits(read_file))
        names = ("problem_type", "pad_token_id", *model.family.classifier_fields)
        return cls(
            model,
            layers,
            tuple(str(config.id2label.get(i, f"LABEL_{i}")) for i in range(config.num_labels)),
            {name: getattr(config, name, None) for name in names},
            cross_encoder_activation(read_file) if is_own else None,
            tuple(name for name in layout.classifier if not layout.modules[name].in_checkpoint),
            cross_encoder_recipe(read_file) if is_own else None,
        )

    def for_adapter(self, adapter: Adapter) -> Self:
        files, labels = adapter.side_files, self.labels
        if scores_by_logits(files.get):
            raise AdapterError(
                "its CrossEncoder modules are Transformer, LogitScore, which only score runs, and "
                "only on a base that has them too; save one with CrossEncoder(base).save(folder)"
            )
        # The base's names describe a head of the base's size only.
        if adapter.num_labels != len(labels):
            labels = tuple(f"LABEL_{index}" for index in range(adapter.num_labels))
        config = json_object(files, "config.json")
        own = {name: config[name] for name in self.fields if config.get(name) is not None}
        for name, value in own.items():
            if not _FIELDS[name](value):
                raise AdapterError(f"its config.json has {name}={value!r:.60}, which is not valid")
        inherited = None if "problem_type" in own else self.activation
        names_pad = any(json_object(files, name).get("pad_token") for name in _PAD_FILES)
        return replace(
            self,
            labels=adapter.label_names or labels,
            fields={**self.fields, **own},
            activation=cross_encoder_activation(files.get) or inherited,
            untrained=(),
            recipe=cross_encoder_recipe(files.get) or self.recipe,
            pads_as_tokenizer=names_pad and "pad_token_id" not in own,
        )

    def check(self, params: PoolingParams) -> None:
        layout = self.model.layout
        if params.dimensions is not None:
            raise RequestError(f"dimensions applies to embed, not to {layout.task}")
        if self.untrained:
            if other := other_head(layout.architecture, layout.task):
                raise RequestError(f"{layout.name} is a {layout.architecture}, which {other}")
            raise RequestError(
                f"{layout.name} has no trained {self.untrained[0]!r} head for {layout.task}; name "
                "an adapter that saved one"
            )
        if layout.task.scores_pairs and len(self.labels) != 1:
            raise RequestError(
                f"score needs a head with one output, and this has {len(self.labels)}; use classify"
            )

    def vectors(
        self,
        hidden: torch.Tensor,
        token_ids: np.ndarray,
        lengths: np.ndarray,
        run: Run,
        poolings: Sequence[Pooling],
    ) -> torch.Tensor:
        return self._logits(self._pool(hidden, token_ids, lengths, poolings[0]), run.held)

    def _logits(self, x: torch.Tensor, held: SlotWeights) -> torch.Tensor:
        base = self.base_layers
        assert base is not None
        for layer in self.model.family.head_layers(self.model.layout.task):
            tensors = base.head_tensors.get(layer.module, {}) | held.patch(layer.module)
            weight = tensors["weight"].float()
            bias = tensors["bias"].float() if "bias" in tensors else None
            if weight.ndim == 1:
                x = F.layer_norm(x, weight.shape, weight, bias, base.head_norm_eps[layer.module])
            else:
                x = F.linear(x, weight, bias)
            x = _activation(self.fields.get(layer.activation, layer.activation))(x)
        return x

    def _pool(
        self, hidden: torch.Tensor, token_ids: np.ndarray, lengths: np.ndarray, pooling: Pooling
    ) -> torch.Tensor:
        if not self.model.family.decoder:
            return pool(hidden, lengths, self.fields.get("classifier_pooling", "cls"))
        # Decoder heads are trained on the last token that is not padding.
        pad = pooling.pad_token_id if self.pads_as_tokenizer else self.fields["pad_token_id"]
        starts = np.cumsum(lengths) - lengths
        real = np.where(token_ids != pad, np.arange(len(token_ids)), 0)
        last = np.maximum(np.maximum.reduceat(real, starts), starts)
        return hidden[upload(last, hidden.device)].float()

    def output(self, vector: np.ndarray, pooling: Pooling) -> PoolingOutput:
        scores_pairs = self.model.layout.task.scores_pairs
        problem_type = self.fields["problem_type"]
        data = activated = logits = torch.tensor(vector)
        if pooling.use_activation is not False:
            data = activated = by_problem_type(logits, problem_type)
            if self.activation:
                activated = self.activation(logits)
            if scores_pairs and problem_type == "regression":
                data = logits.sigmoid()  # A score is between 0 and 1, whatever the model declares.
        label = None if scores_pairs else self.labels[vector.argmax()]
        return PoolingOutput(data.numpy().copy(), label, vector.copy(), activated.numpy().copy())


@cache
def _activation(name: str) -> torch.nn.Module:
    return ACT2FN[name]
