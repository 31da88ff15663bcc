"""The head of embed."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
import torch

from raylora.adapters.adapter import Adapter
from raylora.errors import AdapterError, ConfigError, RequestError
from raylora.model.heads.head import PoolingHead, pool
from raylora.model.heads.sentence_recipe import SentenceRecipe
from raylora.model.loading import read_model_file
from raylora.model.packed import PackedModel
from raylora.model.step import SlotWeights
from raylora.outputs import PoolingOutput
from raylora.params import PoolingParams


@dataclass(frozen=True)
class EmbeddingHead(PoolingHead):
    hidden_size: int
    width: int
    recipe: SentenceRecipe = field(kw_only=True)

    @classmethod
    def of_base(cls, model: PackedModel) -> Self:
        description, hidden_size = model.description, model.description.config.hidden_size
        usual = SentenceRecipe(("lasttoken" if description.family.decoder else "mean",))
        try:
            recipe = SentenceRecipe.read(partial(read_model_file, description)) or usual
            return cls(hidden_size, recipe.width(hidden_size), recipe=recipe)
        except AdapterError as error:
            raise ConfigError(f"{description.source} cannot be used: {error}") from error

    def for_adapter(self, adapter: Adapter) -> Self:
        own = SentenceRecipe.read(adapter.side_files.get)
        return replace(self, recipe=own, width=own.width(self.hidden_size)) if own else self

    def check(self, params: PoolingParams) -> None:
        if params.dimensions is not None and params.dimensions > self.width:
            raise RequestError(
                f"dimensions is {params.dimensions}, but embeddings have {self.width}"
            )

    def vectors(
        self, hidden: torch.Tensor, token_ids: np.ndarray, lengths: np.ndarray, held: SlotWeights
    ) -> torch.Tensor:
        vectors = torch.cat([pool(hidden, lengths, mode) for mode in self.recipe.modes], dim=1)
        for stage in self.recipe.stages:
            vectors = stage(vectors)
        return vectors

    def output(self, vector: np.ndarray, params: PoolingParams) -> PoolingOutput:
        values, asked = vector[: params.dimensions or self.recipe.dimensions], params.use_activation
        normalises = self.recipe.normalises if asked is None else asked
        norm = max(float(np.linalg.norm(values)), 1e-12) if normalises else 1.0
        return PoolingOutput(values / np.float32(norm))
