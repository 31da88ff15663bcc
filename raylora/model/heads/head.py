"""What every head offers. A head is a value: the base has one, and so has each adapter."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F

from raylora.adapters.adapter import Adapter
from raylora.kernels.tiling import spread
from raylora.kernels.transfer import upload
from raylora.model.heads.text_recipe import TextRecipe
from raylora.model.step import SlotWeights
from raylora.outputs import PoolingOutput


class Pooling(NamedTuple):
    """One prompt's `PoolingParams`, and what its tokenizer knows that the head needs."""

    dimensions: int | None = None
    use_activation: bool | None = None
    # How many leading tokens are left out of an embedding.
    skipped: int = 0
    pad_token_id: int | None = None


class Prompts(NamedTuple):
    """Those of a step's prompts that are pooled together."""

    pooling: Pooling
    # For each prompt: its head, its slot, and where its tokens lie in the step.
    heads: list[Any]
    slots: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    # The whole step's.
    token_ids: np.ndarray


class Head:
    # How a sentence-transformers model wants its text, if this is one.
    recipe: TextRecipe | None = None

    def for_adapter(self, adapter: Adapter) -> Self:
        """This head as the adapter's files change it. It must not keep the adapter."""
        return self

    def to(self, device: torch.device) -> Self:
        """With the tensors that it owns on the device."""
        return self

    def with_weights(self, held: SlotWeights) -> Self:
        """With views of the tensors that it reads from its adapter's slot."""
        return self

    def check(self, params: Any) -> None:
        """Raise if a request cannot be served. Runs before it is queued."""


class PoolingHead(Head, ABC):
    """Gives one result for each prompt."""

    @property
    @abstractmethod
    def kind(self) -> Hashable:
        """Any of the heads that have this in common can pool all their prompts in one call."""

    @property
    @abstractmethod
    def reads_last_token(self) -> bool:
        """Whether it needs no state but that of a prompt's last token, padding aside."""

    def first_read(self, token_ids: list[int], pooling: Pooling) -> int:
        """The first of a prompt's tokens whose state it reads. A span may start there."""
        return len(token_ids) - 1 if self.reads_last_token else 0

    @abstractmethod
    def vectors(self, hidden: torch.Tensor, prompts: Prompts) -> torch.Tensor:
        """float32 [prompts, n] from the whole step's token states."""

    def finite(self, vectors: np.ndarray, prompts: Prompts) -> np.ndarray:
        """For each prompt, whether its part of `vectors` is."""
        return np.isfinite(vectors).all(axis=1)

    @abstractmethod
    def outputs(self, vectors: np.ndarray, prompts: Prompts) -> list[PoolingOutput]:
        """Each prompt's result from `vectors`, now on the host. No two share any memory."""


def token_states(hidden: torch.Tensor, starts: np.ndarray, lengths: np.ndarray) -> torch.Tensor:
    """float32 [tokens, width]: those of these spans, in order."""
    if lengths.sum() < len(hidden):
        spans, within = spread(lengths)
        hidden = hidden[upload(starts[spans] + within, hidden.device)]
    return hidden.float()


def pool(hidden: torch.Tensor, prompts: Prompts, mode: str, skipped: int = 0) -> torch.Tensor:
    """float32 [prompts, width] from packed [tokens, width], by a sentence-transformers mode.

    Each prompt's first `skipped` tokens, which are fewer than all, are left out.
    """
    device, starts, counts = hidden.device, prompts.starts + skipped, prompts.lengths - skipped
    if mode in ("cls", "lasttoken"):
        return hidden[upload(starts if mode == "cls" else starts + counts - 1, device)].float()
    states, offsets = token_states(hidden, starts, counts), np.cumsum(counts) - counts
    if mode == "max":
        return torch.segment_reduce(states, "max", lengths=upload(counts, device), unsafe=True)
    if mode == "weightedmean":
        weights = spread(counts)[1] + skipped + 1
        states = states * upload(weights, device)[:, None]
        divisors = np.add.reduceat(weights, offsets)
    else:
        divisors = counts if mode == "mean" else np.sqrt(counts)
    indices = torch.arange(len(states), device=device)
    sums = F.embedding_bag(indices, states, upload(offsets, device), mode="sum")
    return sums / upload(divisors, device, np.float32)[:, None]
