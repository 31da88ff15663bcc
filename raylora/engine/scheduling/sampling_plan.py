"""What the samples' biases, penalties, bans and grammars ask of one step, as arrays."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch

from raylora.engine.completion import Completion
from raylora.engine.plan import Entries, SamplingPlan, TokenMasks
from raylora.text.grammar import allowed_tokens


def plan_sampling(
    spans: np.ndarray, params: np.ndarray, positions: np.ndarray, rows: Mapping[int, Completion]
) -> SamplingPlan:
    """`rows` are those that have logits processors; the others cost nothing here.

    A position may run ahead of the tokens appended so far, unless its sample `needs_history`.
    """
    if not rows:
        return SamplingPlan(spans, params, positions)
    banned = {
        row: (ids, array("f", [-np.inf]) * len(ids))
        for row, c in rows.items()
        if (ids := c.banned_ids(positions[row]))
    }
    return SamplingPlan(
        spans,
        params,
        positions,
        bias=_entries({row: (c.bias_ids, c.bias_values) for row, c in rows.items()}),
        seen=_entries({row: (c.seen.ids, c.seen.counts) for row, c in rows.items() if c.seen}),
        masks=_masks(rows, positions),
        banned=_entries(banned),
    )


def _entries(rows: Mapping[int, tuple[array, array]]) -> Entries | None:
    counts = [len(ids) for ids, _ in rows.values()]
    if not any(counts):
        return None
    ids, values = (bytearray().join(column) for column in zip(*rows.values(), strict=True))
    return Entries(
        np.repeat(list(rows), counts),
        np.frombuffer(ids, np.int64),
        np.frombuffer(values, np.float32),
    )


def _masks(rows: Mapping[int, Completion], positions: np.ndarray) -> TokenMasks | None:
    grammars = {row: c.grammar for row, c in rows.items() if c.grammar is not None}
    listed = {row: c.allowed_mask for row, c in rows.items() if c.allowed_mask is not None}
    if not grammars and not listed:
        return None
    masked = [*(grammars | listed)]
    width = max(rows[row].vocab_size for row in masked)
    allowed = np.empty((0, (width + 7) // 8), np.uint8)
    if grammars:
        avoided = [rows[row].unwanted_endings(positions[row]) for row in grammars]
        allowed = allowed_tokens(list(grammars.values()), avoided, width, torch.get_num_threads())
    if listed:
        allowed = np.pad(allowed, ((0, len(masked) - len(grammars)), (0, 0)), constant_values=255)
        for mask, row in zip(allowed, masked, strict=True):
            if (own := listed.get(row)) is not None:
                mask[: len(own)] &= own
                mask[len(own) :] = 0
    return TokenMasks(np.array(masked), allowed)
