"""Sorts a step's (token, expert) pairs by expert.

The sort is stable, so within an expert the pairs of one adapter stay together.
"""

from typing import NamedTuple

import numpy as np
import torch

from raylora.kernels.tiling import cut

# The most pairs that pass over an expert's weights together. Their inputs should stay in L2.
PIECE_PAIRS = 144


class Routing(NamedTuple):
    experts: int
    # int64 [pairs, 2]: each one's token, and the address of its adapter's table or 0.
    pairs: torch.Tensor
    # int64 [pieces, 3]: expert, first pair and pairs. Longest first, so threads finish together.
    pieces: torch.Tensor
    # int64 [tokens, k]: where each token's pairs went.
    places: torch.Tensor
    longest: int
    max_rank: int


def sort_pairs(expert_ids: np.ndarray, experts: int, tables: np.ndarray, max_rank: int) -> Routing:
    """`expert_ids` is [tokens, k], and `tables` has each token's adapter, as `Routing.pairs`."""
    ids = expert_ids.ravel()
    counts = np.bincount(ids, minlength=experts)
    if len(counts) != experts or len(expert_ids) != len(tables):
        raise ValueError(f"route needs ids below {experts}, and as many tokens as planned")
    # NumPy sorts narrow integers by radix.
    order = np.argsort(ids.astype(np.min_scalar_type(experts)), kind="stable")
    tokens, places = order // expert_ids.shape[1], np.empty_like(order)
    places[order] = np.arange(len(order))
    owners, starts, lengths = cut(counts, PIECE_PAIRS)
    pieces = np.column_stack([owners, (np.cumsum(counts) - counts)[owners] + starts, lengths])
    return Routing(
        experts,
        torch.from_numpy(np.column_stack([tokens, tables[tokens]])),
        torch.from_numpy(pieces[np.argsort(-lengths, kind="stable")]),
        torch.from_numpy(places.reshape(expert_ids.shape)),
        int(lengths.max(initial=0)),
        max_rank,
    )
