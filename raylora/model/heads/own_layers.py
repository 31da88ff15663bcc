"""One layer of a head, over rows whose adapters each bring their own weights for it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F

from raylora.kernels.tiling import spread
from raylora.kernels.transfer import upload

T = TypeVar("T")
# A layer's `weight`, and its `bias` if it has one.
Tensors = Mapping[str, torch.Tensor]

# The most that one batched matmul copies, of weights and of padded rows.
_BATCH_FLOATS = 1 << 24


def neighbours(items: Sequence[T]) -> tuple[list[T], list[int]]:
    """The object that each stretch of `items` repeats, and the stretch's length."""
    stretches = [list(same) for _, same in groupby(items, id)]
    return [same[0] for same in stretches], [len(same) for same in stretches]


def concatenated(parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def layer_norms(x: torch.Tensor, each: list[Tensors], rows: np.ndarray, eps: float) -> torch.Tensor:
    """`each[i]` applies to the next `rows[i]` of x. All have the same shapes."""
    # One adapter's rows round as several adapters' do, since torch does not get the weights.
    owners, (weights, biases) = upload(spread(rows)[0], x.device) if each[1:] else 0, _stacked(each)
    y = F.layer_norm(x, x.shape[1:], eps=eps) * weights[owners]
    return y if biases is None else y + biases[owners]


def linears(x: torch.Tensor, each: list[Tensors], rows: np.ndarray) -> torch.Tensor:
    """As `layer_norms`. On a GPU, a call for each adapter would cost more than its matmul."""
    firsts, parts = np.cumsum(rows) - rows, []
    for batch in _batches(rows.tolist(), *each[0]["weight"].shape):
        own, starts, counts = each[batch], firsts[batch], rows[batch]
        if len(own) == 1:
            parts.append(F.linear(x[starts[0] : starts[0] + counts[0]], *_floats(own[0])))
            continue
        # Each adapter's last row is repeated, until it has as many as any other.
        padded = starts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        (weights, biases), (owners, within) = _stacked(own), spread(counts)
        y = torch.bmm(x[upload(padded, x.device)], weights.mT)
        y = y if biases is None else y + biases[:, None]
        parts.append(y.flatten(0, 1)[upload(owners * padded.shape[1] + within, x.device)])
    return concatenated(parts)


def _batches(rows: list[int], width: int, depth: int) -> Iterator[slice]:
    start = most = 0
    for index, count in enumerate(rows):
        most = max(most, count)
        if index > start and (index + 1 - start) * (most + width) * depth > _BATCH_FLOATS:
            yield slice(start, index)
            start, most = index, count
    yield slice(start, len(rows))


def _floats(tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor | None]:
    return tensors["weight"].float(), tensors["bias"].float() if "bias" in tensors else None


def _stacked(each: list[Tensors]) -> tuple[torch.Tensor, torch.Tensor | None]:
    return _floats({name: torch.stack([own[name] for own in each]) for name in each[0]})
