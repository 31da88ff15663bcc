"""What every head offers. A head is a value: the base has one, and so has each adapter."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from raylora.adapters.adapter import Adapter
from raylora.kernels.transfer import upload
from raylora.model.heads.sentence_recipe import SentenceRecipe
from raylora.model.step import SlotWeights
from raylora.outputs import PoolingOutput
from raylora.params import PoolingParams


class Head:
    # How an embedder wants its text, if this is one.
    recipe: SentenceRecipe | None = None

    def for_adapter(self, adapter: Adapter) -> Self:
        """This head as the adapter's files change it. It must not keep the adapter."""
        return self

    def check(self, params: Any) -> None:
        """Raise if a request cannot be served. Runs before it is queued."""


class PoolingHead(Head, ABC):
    """Gives one result for each prompt."""

    @abstractmethod
    def vectors(
        self, hidden: torch.Tensor, token_ids: np.ndarray, lengths: np.ndarray, held: SlotWeights
    ) -> torch.Tensor:
        """float32 [prompts, n] from the token states of prompts that share one slot."""

    @abstractmethod
    def output(self, vector: np.ndarray, params: PoolingParams) -> PoolingOutput:
        """One prompt's result from its row of `vectors`, now on the host."""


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
