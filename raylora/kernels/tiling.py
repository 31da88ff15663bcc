"""Cuts runs of rows into the tiles that a backend's kernels share out."""

import numpy as np


def spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[i]` items from each i: every item's i, and its place among them."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def cut(lengths: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts runs into pieces of at most `most`: each piece's run, start within it, and length."""
    if len(lengths) and lengths.min() > 0 and lengths.max() <= most:
        return np.arange(len(lengths)), np.zeros(len(lengths), np.int64), lengths
    runs, index = spread(-(-lengths // most))
    return runs, index * most, np.minimum(most, lengths[runs] - index * most)
