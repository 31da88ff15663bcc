"""What a row's parameters do to its logits before the draw, in vLLM's order."""

from functools import cache

import numpy as np
import torch

from raylora.engine.plan import Entries, SamplingPlan, TokenMasks
from raylora.kernels.transfer import upload

# Masks are widened to floats this many logits at a time.
_MASKED_AT_ONCE = 1 << 22


def process_logits(logits: torch.Tensor, plan: SamplingPlan) -> None:
    """In place. Only masks touch a whole row; the rest touch the tokens that they name."""
    if plan.bias is not None:
        _add(logits, plan.bias)
    if plan.seen is not None:
        _apply_penalties(logits, plan.seen, plan.params)
    if plan.masks is not None:
        _apply_masks(logits, plan.masks)
    if plan.banned is not None:
        _add(logits, plan.banned)


def _add(logits: torch.Tensor, entries: Entries) -> None:
    places = upload(entries.rows, logits.device), upload(entries.token_ids, logits.device)
    logits[places] += upload(entries.values, logits.device, np.float32)


def _apply_penalties(logits: torch.Tensor, seen: Entries, params: np.ndarray) -> None:
    device = logits.device
    rows, token_ids = upload(seen.rows, device), upload(seen.token_ids, device)
    counts = upload(seen.values, device, np.float32)
    table = np.stack([params[name] for name in ("repetition", "frequency", "presence")], axis=1)
    repetition, frequency, presence = upload(table, device, np.float32)[rows].unbind(1)
    values = logits[rows, token_ids]
    values = torch.where(values > 0, values / repetition, values * repetition)
    logits[rows, token_ids] = values - frequency * counts - presence * counts.sign()


@cache
def _byte_masks(device: torch.device) -> torch.Tensor:
    """[256, 8]: what a byte of a mask adds to its eight logits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf), device, np.float32)


def _apply_masks(logits: torch.Tensor, masks: TokenMasks) -> None:
    # The masks cover their rows' own vocabularies, and past those the logits are -inf already.
    device, width = logits.device, min(logits.shape[1], 8 * masks.allowed.shape[1])
    chunk = max(1, _MASKED_AT_ONCE // width)
    for indices, allowed in zip(
        upload(masks.rows, device).split(chunk),
        upload(masks.allowed, device, np.uint8).split(chunk),
        strict=True,
    ):
        penalty = torch.nn.functional.embedding(allowed.int(), _byte_masks(device))
        logits[:, :width].index_add_(0, indices, penalty.flatten(1)[:, :width])
