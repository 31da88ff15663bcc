"""The heads of embed, classify and score: from token states to one result per request."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from raylora.adapters.adapter import Adapter, Variant
from raylora.errors import AdapterError, ConfigError, RequestError
from raylora.kernels.transfer import upload
from raylora.model.heads.sentence_recipe import SentenceRecipe
from raylora.model.loading import read_model_file
from raylora.model.packed import PackedModel
from raylora.model.step import Span
from raylora.outputs import PoolingOutput
from raylora.params import PoolingParams


class PoolingHead(Protocol):
    def check(self, variant: Variant, params: PoolingParams) -> None:
        """Raise if this request cannot be served. Runs before it is queued."""

    def vectors(self, hidden: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
        """float32 [spans, n] from the token states of spans that share one lease."""

    def finish(self, vector: np.ndarray, variant: Variant, params: PoolingParams) -> PoolingOutput:
        """One request's result from its row of `vectors`, now on the CPU."""


class EmbeddingHead:
    def __init__(self, model: PackedModel) -> None:
        description = model.description
        self._hidden_size = description.config.hidden_size
        try:
            recipe = SentenceRecipe.read(partial(read_model_file, description))
            recipe = recipe or SentenceRecipe(
                ("lasttoken" if description.family.decoder else "mean",)
            )
            self._base = (recipe, recipe.width(self._hidden_size))
        except AdapterError as error:
            raise ConfigError(f"{description.source} cannot be used: {error}") from error
        self._own: WeakKeyDictionary[Adapter, tuple[SentenceRecipe, int]] = WeakKeyDictionary()

    def recipe(self, variant: Variant) -> SentenceRecipe:
        return self._recipe_and_width(variant)[0]

    def _recipe_and_width(self, variant: Variant) -> tuple[SentenceRecipe, int]:
        if not isinstance(variant, Adapter):
            return self._base
        if variant not in self._own:
            recipe = SentenceRecipe.from_files(variant.side_files)
            self._own[variant] = (recipe, recipe.width(self._hidden_size)) if recipe else self._base
        return self._own[variant]

    def check(self, variant: Variant, params: PoolingParams) -> None:
        width = self._recipe_and_width(variant)[1]
        if params.dimensions is not None and params.dimensions > width:
            raise RequestError(f"dimensions is {params.dimensions}, but embeddings have {width}")

    def vectors(self, hidden: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
        recipe = self.recipe(spans[0].lease.variant)
        lengths = np.array([len(span.token_ids) for span in spans])
        vectors = torch.cat([pool(hidden, lengths, mode) for mode in recipe.modes], dim=1)
        for stage in recipe.stages:
            vectors = stage(vectors)
        return vectors

    def finish(self, vector: np.ndarray, variant: Variant, params: PoolingParams) -> PoolingOutput:
        recipe = self.recipe(variant)
        values = vector[: params.dimensions or recipe.dimensions]
        normalises = recipe.normalises if params.use_activation is None else params.use_activation
        norm = max(float(np.linalg.norm(values)), 1e-12) if normalises else 1.0
        return PoolingOutput(torch.from_numpy(values / np.float32(norm)))


class ClassifierHead:
    """classify and score. Each layer is the adapter's if it brings one, else the base's."""

    def __init__(self, model: PackedModel) -> None:
        self._model = model
        self._config = model.description.config
        self._family = model.description.family
        self._activations = [
            ACT2FN[getattr(self._config, layer.activation, layer.activation)]
            for layer in self._family.classifier
        ]

    def check(self, variant: Variant, params: PoolingParams) -> None:
        layout = self._model.layout
        if params.dimensions is not None:
            raise RequestError(f"dimensions applies to embed, not to {layout.task}")
        patches = variant.patches if isinstance(variant, Adapter) else {}
        for name in layout.classifier:
            if name not in patches and not layout.modules[name].in_checkpoint:
                raise RequestError(
                    f"{layout.name} has no trained {name!r} head for {layout.task}; name an "
                    "adapter that saved one"
                )
        last = layout.classifier[-1]
        own = patches[last].tensors.get("weight") if last in patches else None
        labels = (own or layout.modules[last]).shape[0]
        if layout.task.scores_pairs and labels != 1:
            error = AdapterError if own else RequestError
            raise error(f"score needs a head with one output, and this has {labels}; use classify")

    def vectors(self, hidden: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
        x = self._pool(hidden, spans)
        for layer, activation in zip(self._family.classifier, self._activations, strict=True):
            name = layer.module
            tensors = self._model.head_tensors.get(name, {}) | spans[0].lease.patch(name)
            weight = tensors["weight"].float()
            bias = tensors["bias"].float() if "bias" in tensors else None
            if weight.ndim == 1:
                x = F.layer_norm(x, weight.shape, weight, bias, self._model.head_norm_eps[name])
            else:
                x = F.linear(x, weight, bias)
            x = activation(x)
        return x

    def _pool(self, hidden: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
        lengths = np.array([len(span.token_ids) for span in spans])
        if not self._family.decoder:
            return pool(hidden, lengths, getattr(self._config, "classifier_pooling", "cls"))
        # Decoder heads are trained on the last token that is not padding.
        pad = self._config.pad_token_id
        last = [
            next((i for i in reversed(range(len(ids))) if ids[i] != pad), 0)
            for ids in (span.token_ids for span in spans)
        ]
        return hidden[upload(np.cumsum(lengths) - lengths + last, hidden.device)].float()

    def finish(self, vector: np.ndarray, variant: Variant, params: PoolingParams) -> PoolingOutput:
        logits = torch.tensor(vector)
        if params.use_activation is False:
            data = logits
        elif len(vector) == 1 or self._is_multi_label(variant):
            data = logits.sigmoid()
        else:
            data = logits.softmax(dim=0)
        if self._model.layout.task.scores_pairs:
            return PoolingOutput(data)
        return PoolingOutput(data, self._label(variant, int(vector.argmax())))

    def _is_multi_label(self, variant: Variant) -> bool:
        own = variant.problem_type if isinstance(variant, Adapter) else None
        return (own or self._config.problem_type) == "multi_label_classification"

    def _label(self, variant: Variant, index: int) -> str:
        if isinstance(variant, Adapter):
            if variant.label_names:
                return variant.label_names[index]
            last = self._model.layout.classifier[-1]
            own = variant.patches[last].tensors.get("weight") if last in variant.patches else None
            # The base's names describe a head of the base's size only.
            if own is not None and own.shape[0] != self._config.num_labels:
                return f"LABEL_{index}"
        return str(self._config.id2label[index])


def pool(hidden: torch.Tensor, lengths: np.ndarray, mode: str) -> torch.Tensor:
    """float32 [spans, width] from packed [tokens, width], by a sentence-transformers mode."""
    stops = np.cumsum(lengths)
    starts = stops - lengths
    if mode in ("cls", "lasttoken"):
        return hidden[upload(starts if mode == "cls" else stops - 1, hidden.device)].float()
    states, counts = hidden.float(), upload(lengths, hidden.device)
    if mode == "max":
        return torch.segment_reduce(states, "max", lengths=counts, unsafe=True)
    if mode == "weightedmean":
        weights = np.arange(1, stops[-1] + 1) - np.repeat(starts, lengths)
        states = states * upload(weights, hidden.device)[:, None]
        divisors = counts * (counts + 1) / 2
    else:
        divisors = counts.float() if mode == "mean" else counts.float().sqrt()
    indices = torch.arange(len(states), device=hidden.device)
    sums = F.embedding_bag(indices, states, upload(starts, hidden.device), mode="sum")
    return sums / divisors[:, None]
