"""The head of embed."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch

from raylora.adapters.adapter import Adapter
from raylora.errors import RequestError
from raylora.model.description import ModelDescription
from raylora.model.heads.head import PoolingHead, Prompts, pool
from raylora.model.heads.own_layers import concatenated, neighbours
from raylora.model.heads.sentence_recipe import SentenceRecipe
from raylora.model.heads.text_recipe import TextRecipe
from raylora.model.loading import read_model_file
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
        stages = self.modules.stages
        if all(tensor.device == device for stage in stages for tensor in stage.tensors.values()):
            return self
        stages = tuple(stage.to(device) for stage in stages)
        return replace(self, modules=replace(self.modules, stages=stages))

    def check(self, params: PoolingParams) -> None:
        if params.dimensions is not None and params.dimensions > self.width:
            raise RequestError(
                f"dimensions is {params.dimensions}, but embeddings have {self.width}"
            )

    @cached_property
    def kind(self) -> Hashable:
        return self.modules.modes, self.width, self.modules.dimensions, self.modules.normalises

    @property
    def reads_last_token(self) -> bool:
        return self.modules.modes == ("lasttoken",)

    def vectors(self, hidden: torch.Tensor, prompts: Prompts) -> torch.Tensor:
        modes, skipped = self.modules.modes, prompts.pooling.skipped
        pooled = concatenated([pool(hidden, prompts, mode, skipped) for mode in modes], dim=1)
        each, counts = neighbours([head.modules.stages for head in prompts.heads])
        parts = []
        for stages, part in zip(each, pooled.split(counts), strict=True):
            for stage in stages:
                part = stage(part)
            parts.append(part)
        return concatenated(parts)

    def outputs(self, vectors: np.ndarray, prompts: Prompts) -> list[PoolingOutput]:
        values = vectors[:, : prompts.pooling.dimensions or self.modules.dimensions]
        asked = prompts.pooling.use_activation
        if self.modules.normalises if asked is None else asked:
            norms = np.sqrt(np.einsum("ij,ij->i", values, values))
            values = values / np.maximum(norms, np.float32(1e-12))[:, None]
        return [PoolingOutput(row.copy()) for row in values]
