"""The head of embed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch

from raylora.adapters.adapter import Adapter
from raylora.errors import RequestError
from raylora.model.description import ModelDescription
from raylora.model.heads.head import Pooling, PoolingHead, pool
from raylora.model.heads.sentence_recipe import SentenceRecipe
from raylora.model.heads.text_recipe import TextRecipe
from raylora.model.loading import read_model_file
from raylora.model.step import Run
from raylora.outputs import PoolingOutput
from raylora.params import PoolingParams


@dataclass(frozen=True)
class EmbeddingHead(PoolingHead):
    hidden_size: int
    width: int
    modules: SentenceRecipe
    recipe: TextRecipe | None = None

    @classmethod
    def of_base(cls, model: ModelDescription) -> Self:
        usual = SentenceRecipe(("lasttoken" if model.family.decoder else "mean",))
        modules = SentenceRecipe.read(partial(read_model_file, model)) or usual
        return cls._of(model.config.hidden_size, modules)

    def for_adapter(self, adapter: Adapter) -> Self:
        own = SentenceRecipe.read(adapter.side_files.get)
        return self._of(self.hidden_size, own) if own else self

    @classmethod
    def _of(cls, hidden_size: int, modules: SentenceRecipe) -> Self:
        return cls(hidden_size, modules.width(hidden_size), modules, modules.text)

    def to(self, device: torch.device) -> Self:
        stages = tuple(stage.to(device) for stage in self.modules.stages)
        return replace(self, modules=replace(self.modules, stages=stages)) if stages else self

    def check(self, params: PoolingParams) -> None:
        if params.dimensions is not None and params.dimensions > self.width:
            raise RequestError(
                f"dimensions is {params.dimensions}, but embeddings have {self.width}"
            )

    def vectors(
        self,
        hidden: torch.Tensor,
        token_ids: np.ndarray,
        lengths: np.ndarray,
        run: Run,
        poolings: Sequence[Pooling],
    ) -> torch.Tensor:
        skipped = np.array([pooling.skipped for pooling in poolings])
        pooled = [pool(hidden, lengths, mode, skipped) for mode in self.modules.modes]
        vectors = torch.cat(pooled, dim=1)
        for stage in self.modules.stages:
            vectors = stage(vectors)
        return vectors

    def output(self, vector: np.ndarray, pooling: Pooling) -> PoolingOutput:
        values = vector[: pooling.dimensions or self.modules.dimensions]
        asked = pooling.use_activation
        normalises = self.modules.normalises if asked is None else asked
        norm = max(float(np.linalg.norm(values)), 1e-12) if normalises else 1.0
        return PoolingOutput(values / np.float32(norm))
