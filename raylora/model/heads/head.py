"""What every head offers. A head is a value: the base has one, and so has each adapter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F

from raylora.adapters.adapter import Adapter
from raylora.kernels.transfer import upload
from raylora.model.heads.text_recipe import TextRecipe
from raylora.model.step import Run
from raylora.outputs import PoolingOutput


class Pooling(NamedTuple):
    """One prompt's `PoolingParams`, and what its tokenizer knows that the head needs."""

    dimensions: int | None = None
    use_activation: bool | None = None
    # How many leading tokens are left out of an embedding.
    skipped: int = 0
    pad_token_id: int | None = None


class Head:
    # How a sentence-transformers model wants its text, if this is one.
    recipe: TextRecipe | None = None

    def for_adapter(self, adapter: Adapter) -> Self:
        """This head as the adapter's files change it. It must not keep the adapter."""
        return self

    def to(self, device: torch.device) -> Self:
        """With the tensors that it owns on the device."""
        return self

    def check(self, params: Any) -> None:
        """Raise if a request cannot be served. Runs before it is queued."""


class PoolingHead(Head, ABC):
    """Gives one result for each prompt."""

    @abstractmethod
    def vectors(
        self,
        hidden: torch.Tensor,
        token_ids: np.ndarray,
        lengths: np.ndarray,
        run: Run,
        poolings: Sequence[Pooling],
    ) -> torch.Tensor:
        """float32 [prompts, n] from the token states of prompts that share `run`'s slot."""

    def split(self, vectors: np.ndarray, lengths: np.ndarray) -> Iterable[np.ndarray]:
        """Each prompt's part of `vectors`, now on the host."""
        return vectors

    @abstractmethod
    def output(self, vector: np.ndarray, pooling: Pooling) -> PoolingOutput:
        """One prompt's result from its part of `vectors`."""


def pool(
    hidden: torch.Tensor, lengths: np.ndarray, mode: str, skipped: np.ndarray | int = 0
) -> torch.Tensor:
    """float32 [spans, width] from packed [tokens, width], by a sentence-transformers mode.

    Each span's first `skipped` tokens, which are fewer than all, are left out.
    """
    device, stops = hidden.device, np.cumsum(lengths)
    starts, counts = stops - lengths, lengths - skipped
    if mode in ("cls", "lasttoken"):
        return hidden[upload(starts + skipped if mode == "cls" else stops - 1, device)].float()
    positions = np.arange(stops[-1]) - np.repeat(starts, lengths)
    if np.any(skipped):
        kept = np.flatnonzero(positions >= np.repeat(lengths - counts, lengths))
        hidden, positions = hidden[upload(kept, device)], positions[kept]
        starts = np.cumsum(counts) - counts
    states = hidden.float()
    if mode == "max":
        return torch.segment_reduce(states, "max", lengths=upload(counts, device), unsafe=True)
    if mode == "weightedmean":
        states = states * upload(positions + 1, device)[:, None]
        divisors = np.add.reduceat(positions + 1, starts)
    else:
        divisors = counts if mode == "mean" else np.sqrt(counts)
    indices = torch.arange(len(states), device=device)
    sums = F.embedding_bag(indices, states, upload(starts, device), mode="sum")
    return sums / upload(divisors, device, np.float32)[:, None]
