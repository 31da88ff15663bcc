"""The head of classify and score. Each layer is the adapter's if it brings one, else the base's."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from transformers.activations import ACT2FN

from raylora.adapters.adapter import Adapter
from raylora.adapters.declared import other_head
from raylora.adapters.files import json_object
from raylora.errors import AdapterError, RequestError
from raylora.kernels.transfer import upload
from raylora.model.description import ModelDescription
from raylora.model.heads.activation import Activation, by_problem_type, cross_encoder_activation
from raylora.model.heads.head import Pooling, PoolingHead, Prompts, pool
from raylora.model.heads.own_layers import Tensors, layer_norms, linears, neighbours
from raylora.model.heads.text_recipe import TextRecipe, cross_encoder_recipe, scores_by_logits
from raylora.model.loading import read_model_file
from raylora.model.replace_layers import ReplacedLayers
from raylora.model.step import SlotWeights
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
    # Of each layer, once it has a slot. Heads that leave a layer as it is share one mapping.
    tensors: tuple[Tensors, ...] = ()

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

    def with_weights(self, held: SlotWeights) -> Self:
        assert self.base_layers is not None
        tensors = []
        for layer in self.model.family.head_layers(self.model.layout.task):
            base, own = (
                self.base_layers.head_tensors.get(layer.module, {}),
                held.patch(layer.module),
            )
            tensors.append(base | own if own else base)
        return replace(self, tensors=tuple(tensors))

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

    @cached_property
    def kind(self) -> Hashable:
        shapes = (frozenset((name, t.shape) for name, t in own.items()) for own in self.tensors)
        return *self.fields.values(), self.activation, self.pads_as_tokenizer, *shapes

    @property
    def reads_last_token(self) -> bool:
        return self.model.family.decoder

    def first_read(self, token_ids: list[int], pooling: Pooling) -> int:
        if not self.reads_last_token:
            return 0
        pad = self._pad_token_id(pooling)
        return next((at for at in reversed(range(len(token_ids))) if token_ids[at] != pad), 0)

    def vectors(self, hidden: torch.Tensor, prompts: Prompts) -> torch.Tensor:
        rows = np.ones_like(prompts.lengths)
        return self._logits(self._pool(hidden, prompts), prompts.heads, rows)

    def _logits(self, x: torch.Tensor, heads: list[Self], rows: np.ndarray) -> torch.Tensor:
        """`heads[i]` has the next `rows[i]` of x."""
        assert self.base_layers is not None
        for index, layer in enumerate(self.model.family.head_layers(self.model.layout.task)):
            each, counts = neighbours([head.tensors[index] for head in heads])
            own_rows = np.add.reduceat(rows, np.cumsum(counts) - counts)
            if each[0]["weight"].ndim == 1:
                x = layer_norms(x, each, own_rows, self.base_layers.head_norm_eps[layer.module])
            else:
                x = linears(x, each, own_rows)
            x = _activation(self.fields.get(layer.activation, layer.activation))(x)
        return x

    def _pool(self, hidden: torch.Tensor, prompts: Prompts) -> torch.Tensor:
        if not self.model.family.decoder:
            return pool(hidden, prompts, self.fields.get("classifier_pooling", "cls"))
        # Decoder heads are trained on the last token that is not padding.
        ids, pad = prompts.token_ids, self._pad_token_id(prompts.pooling)
        last_real = np.maximum.accumulate(np.where(ids != pad, np.arange(len(ids)), 0))
        last = np.maximum(last_real[prompts.starts + prompts.lengths - 1], prompts.starts)
        return hidden[upload(last, hidden.device)].float()

    def _pad_token_id(self, pooling: Pooling) -> int | None:
        return pooling.pad_token_id if self.pads_as_tokenizer else self.fields["pad_token_id"]

    def outputs(self, vectors: np.ndarray, prompts: Prompts) -> list[PoolingOutput]:
        scores_pairs = self.model.layout.task.scores_pairs
        problem_type = self.fields["problem_type"]
        data = activated = logits = torch.tensor(vectors)
        if prompts.pooling.use_activation is not False:
            data = activated = by_problem_type(logits, problem_type)
            if self.activation:
                activated = self.activation(logits)
            if scores_pairs and problem_type == "regression":
                data = logits.sigmoid()  # A score is between 0 and 1, whatever the model declares.
        best = zip(prompts.heads, vectors.argmax(axis=1).tolist(), strict=True)
        labels = [None if scores_pairs else head.labels[index] for head, index in best]
        rows = zip(data.numpy(), labels, vectors, activated.numpy(), strict=True)
        return [PoolingOutput(a.copy(), label, b.copy(), c.copy()) for a, label, b, c in rows]


@cache
def _activation(name: str) -> torch.nn.Module:
    return ACT2FN[name]
