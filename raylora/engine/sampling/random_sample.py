"""Draws a token per row at random, under temperature, min_p, top_k and top_p.

A draw is an exponential race: each candidate's weight is divided by its own Exp(1) noise, and the
largest wins. Rounding in the logits changes the winner only in a near tie, whereas with one
uniform number and a cumulative sum it shifts every token of the long tail. To spare noise for the
whole vocabulary, blocks of tokens race first, and then the tokens of the winning block.
"""

import math

import numpy as np
import torch

from raylora.engine.plan import SamplingPlan
from raylora.kernels.interface import Draw
from raylora.kernels.noise import BLOCK, exponential_noise
from raylora.kernels.transfer import upload

# Logits worked on at once: on a CPU, about what its cache holds.
_CHUNK_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 24}
# Weights are summed as multiples of this, since CUDA's float cumsum is not deterministic.
_MASS_UNIT = 2.0**-40


def random_sample(
    logits: torch.Tensor,
    peaks: torch.Tensor,
    plan: SamplingPlan,
    token_ids: torch.Tensor,
    draw: Draw | None,
    mask: bool,
) -> None:
    """Overwrites `token_ids` for the rows that are not greedy. `peaks` is each row's max.

    With `mask`, the logits of the tokens that the filters drop become -inf.
    """
    device, width, params = logits.device, logits.shape[1], plan.params
    drawn = np.flatnonzero(params["temperature"])
    if not len(drawn):
        return
    if draw is not None:
        own = params[drawn]
        top_k = own["top_k"] * _has_top_k(own, width)
        integers = np.stack([drawn, own["stream"], plan.positions[drawn], top_k], axis=1)
        draw(logits, peaks, token_ids, integers, _reals(own), mask)
        return
    # Rows with the same filters go together, so that none pays for a neighbour's.
    filters = (2 * _has_top_k(params, width) + (params["top_p"] < 1))[drawn]
    size = max(1, _CHUNK_LOGITS[device.type] // width)
    for group in (drawn[filters == each] for each in np.unique(filters)):
        for start in range(0, len(group), size):
            rows = group[start : start + size]
            table = np.stack([rows, params["stream"][rows], plan.positions[rows]], axis=1)
            indices, streams, places = upload(table, device).unbind(1)
            weights, floors = _weights(logits, peaks, indices, params[rows])
            if mask and floors is not None:
                kept = logits[indices].masked_fill_(weights[:, :width] < floors, -torch.inf)
                logits.index_copy_(0, indices, kept)
            token_ids[indices] = _race(weights, streams, places)


def _has_top_k(params: np.ndarray, width: int) -> np.ndarray:
    return (params["top_k"] > 0) & (params["top_k"] < width)


def _reals(params: np.ndarray) -> np.ndarray:
    scales = math.log2(math.e) / params["temperature"]
    return np.stack([scales, params["min_p"], params["top_p"]], axis=1).astype(np.float32)


def _weights(
    logits: torch.Tensor, peaks: torch.Tensor, rows: torch.Tensor, params: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Probabilities over the likeliest token's, zero where filtered out, in whole blocks.

    Every filter is a floor on the weight, so tokens that tie stay or go together. Each row's
    highest floor is returned too, if there is a filter.
    """
    device, width = logits.device, logits.shape[1]
    scales, min_p, top_p = upload(_reals(params), device, np.float32).split(1, dim=1)
    weights = logits.index_select(0, rows).sub_(peaks[rows][:, None]).mul_(scales).exp2_()
    if padding := -width % BLOCK:
        weights = torch.nn.functional.pad(weights, (0, padding))
    floors = heaviest = None
    if params["min_p"].any():
        floors = min_p
        _drop_below(weights, floors)
    if _has_top_k(params, width)[0]:
        heaviest = _heaviest(weights, int(params["top_k"].max()))
        last = upload(params["top_k"][:, None] - 1, device)
        floors = heaviest.gather(1, last).maximum(min_p)
        _drop_below(weights, floors)
    if params["top_p"][0] < 1:
        nucleus = _nucleus_floor(weights, top_p, heaviest)
        floors = nucleus if floors is None else nucleus.maximum(floors)
        _drop_below(weights, floors)
    return weights, floors


def _drop_below(weights: torch.Tensor, floors: torch.Tensor) -> None:
    # On a CPU this is several times faster than masked_fill_.
    weights.mul_(torch.ge(weights, floors, out=torch.empty_like(weights)))


def _heaviest(weights: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's `count` largest weights, in descending order."""
    width = weights.shape[1]
    if weights.is_cuda:
        return (weights.topk(count) if count < width else weights.sort(descending=True)).values
    # numpy's partition and sort use SIMD, and carry no indices along.
    largest = np.partition(weights.numpy(), width - count)[:, width - count :]
    return torch.from_numpy(np.sort(largest)).flip(1)


def _nucleus_floor(
    weights: torch.Tensor, top_p: torch.Tensor, heaviest: torch.Tensor | None
) -> torch.Tensor:
    """The weight of the last token in the shortest run of heaviest tokens that reaches `top_p`."""
    width = weights.shape[1]
    totals = (_block_weights(weights) / _MASS_UNIT).long().sum(1, keepdim=True).double()

    def last_among(ordered: torch.Tensor) -> torch.Tensor:
        masses = (ordered / _MASS_UNIT).long().cumsum_(1)
        return torch.searchsorted(masses, (totals * top_p).long())

    if heaviest is None and not weights.is_cuda:
        # All the tokens lighter than this weigh less than 1 - top_p together.
        negligible = (totals * _MASS_UNIT * (1 - top_p) / width).float()
        heavy = torch.ge(weights, negligible, out=torch.empty_like(weights))
        some = _heaviest(weights, max(1, int(heavy.sum(1).max())))
        # Rounding can leave them short of a top_p next to 1. The neighbours must not decide then.
        if (last := last_among(some)).max() < some.shape[1]:
            return some.gather(1, last)
    if heaviest is None:
        heaviest = _heaviest(weights, width)
    return heaviest.gather(1, last_among(heaviest).clamp_(max=heaviest.shape[1] - 1))


def _block_weights(weights: torch.Tensor) -> torch.Tensor:
    return weights.view(len(weights), -1, BLOCK).sum(2)


def _race(weights: torch.Tensor, streams: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    blocks = _block_weights(weights)
    noise = exponential_noise(streams, positions, BLOCK + blocks.shape[1])
    block = (blocks / noise[:, BLOCK:]).argmax(1, keepdim=True)
    candidates = block * BLOCK + torch.arange(BLOCK, device=weights.device)
    winner = (weights.gather(1, candidates) / noise[:, :BLOCK]).argmax(1, keepdim=True)
    return candidates.gather(1, winner)[:, 0]
