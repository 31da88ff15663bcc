"""The layers whose result is made of every rank's part. An adapter adds no collective to them."""

from typing import Any

import torch

from raylora.model.layers import Embedding, LoRALinear, Norm
from raylora.model.sharding.cuts import Cut


class RowParallelLinear(LoRALinear):
    """LoRA and DoRA's gain are linear, so each rank applies them to its own term of the sum."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.context.group.all_reduce(super().forward(x))

    def added_to(self, residual: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return self.forward(x).view(residual.shape).add_(residual)


class VocabParallelEmbedding(Embedding):
    """Each token is embedded by the rank that has its row, and is zero on the others."""

    def __init__(self, rows: Cut, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The last rank also has whatever tokens an adapter adds.
        (self._own,) = rows.ending_at(torch.iinfo(torch.int32).max).spans[self.context.group.rank]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        is_foreign = (ids < self._own.start) | (ids >= self._own.stop)
        y = super().forward((ids - self._own.start).masked_fill_(is_foreign, 0))
        return self.context.group.all_reduce(y.masked_fill_(is_foreign[..., None], 0))


class ParallelNorm(Norm):
    """An RMS norm over features that lie on several ranks."""

    def __init__(self, features: Cut, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._share = 0.0 if features.repeats(self.context.group.rank) else 1 / features.total

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        mean = self.context.group.all_reduce((wide * wide).sum(-1, keepdim=True) * self._share)
        return super().forward(wide * torch.rsqrt(mean + self.eps)).to(x.dtype)

    def _normalise(self, x: torch.Tensor, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        return x * (tensors["weight"].float() + self.offset)
