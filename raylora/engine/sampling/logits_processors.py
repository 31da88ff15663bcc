"""What a row's parameters do to its logits before the draw, in vLLM's order."""

from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from raylora.engine.completion import Completion
from raylora.kernels.transfer import upload
from raylora.text.grammar import allowed_tokens

# Grammar masks are widened to floats this many logits at a time.
_MASKED_AT_ONCE = 1 << 22


def process_logits(
    logits: torch.Tensor, completions: Sequence[Completion], positions: Sequence[int]
) -> None:
    """In place. Only grammars touch a whole row; the rest touch the tokens that they name."""
    rows = {row: c for row, c in enumerate(completions) if c.adjusts_logits}
    if not rows:
        return
    _add_bias(logits, {row: c for row, c in rows.items() if c.bias_ids})
    _apply_penalties(logits, rows)
    _apply_grammars(logits, rows, positions)
    too_soon = {
        row: c.ending_ids
        for row, c in rows.items()
        if positions[row] < c.params.min_tokens and c.grammar is None and c.ending_ids
    }
    if too_soon:
        logits[_entries(too_soon, logits.device)] -= torch.inf


def _joined(arrays: Sequence[array], dtype: type, device: torch.device) -> torch.Tensor:
    return upload(np.frombuffer(bytearray().join(arrays), dtype), device, dtype)


def _entries(ids: dict[int, array], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """(rows, token ids). No pair repeats, so writing through them is deterministic."""
    rows = np.repeat(list(ids), [len(row_ids) for row_ids in ids.values()])
    return upload(rows, device), _joined(list(ids.values()), np.int64, device)


def _add_bias(logits: torch.Tensor, rows: dict[int, Completion]) -> None:
    if rows:
        entries = _entries({row: c.bias_ids for row, c in rows.items()}, logits.device)
        logits[entries] += _joined(
            [c.bias_values for c in rows.values()], np.float32, logits.device
        )


def _apply_penalties(logits: torch.Tensor, rows: dict[int, Completion]) -> None:
    seen = {row: c.seen for row, c in rows.items() if c.seen is not None and c.seen.ids}
    if not seen:
        return
    device = logits.device
    table = np.zeros((len(logits), 3), np.float32)
    table[list(seen)] = [
        (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        for params in (rows[row].params for row in seen)
    ]
    entries = _entries({row: tokens.ids for row, tokens in seen.items()}, device)
    counts = _joined([tokens.counts for tokens in seen.values()], np.float32, device)
    repetition, frequency, presence = upload(table, device, np.float32)[entries[0]].unbind(1)
    values = logits[entries]
    values = torch.where(values > 0, values / repetition, values * repetition)
    logits[entries] = values - frequency * counts - presence * counts.sign()


@cache
def _byte_masks(device: torch.device) -> torch.Tensor:
    """[256, 8]: what a byte of a grammar's mask adds to its eight logits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf), device, np.float32)


def _apply_grammars(
    logits: torch.Tensor, rows: dict[int, Completion], positions: Sequence[int]
) -> None:
    grammars = {row: c.grammar for row, c in rows.items() if c.grammar is not None}
    if not grammars:
        return
    device, width = logits.device, logits.shape[1]
    avoided = [rows[row].unwanted_endings(positions[row]) for row in grammars]
    allowed = allowed_tokens(list(grammars.values()), avoided, width, torch.get_num_threads())
    chunk = max(1, _MASKED_AT_ONCE // width)
    for indices, masks in zip(
        upload(list(grammars), device).split(chunk),
        upload(allowed, device, np.uint8).split(chunk),
        strict=True,
    ):
        penalty = torch.nn.functional.embedding(masks.int(), _byte_masks(device))
        logits.index_add_(0, indices, penalty.flatten(1)[:, :width])
