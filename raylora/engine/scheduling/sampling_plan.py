"""What the samples' biases, penalties and grammars ask of one step, as arrays."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch

from raylora.engine.completion import Completion
from raylora.engine.plan import Entries, GrammarMasks, SamplingPlan
from raylora.text.grammar import allowed_tokens


def plan_sampling(
    spans: np.ndarray, params: np.ndarray, positions: np.ndarray, rows: Mapping[int, Completion]
) -> SamplingPlan:
    """`rows` are those that have logits processors; the others cost nothing here.

    A position may run ahead of the tokens appended so far, unless its sample `needs_history`.
    """
    too_soon = {
        row: (c.ending_ids, array("f", [-np.inf] * len(c.ending_ids)))
        for row, c in rows.items()
        if positions[row] < c.params.min_tokens and c.grammar is None
    }
    return SamplingPlan(
        spans,
        params,
        positions,
        bias=_entries({row: (c.bias_ids, c.bias_values) for row, c in rows.items()}),
        seen=_entries({row: (c.seen.ids, c.seen.counts) for row, c in rows.items() if c.seen}),
        grammars=_masks(rows, positions),
        too_soon=_entries(too_soon),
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


def _masks(rows: Mapping[int, Completion], positions: np.ndarray) -> GrammarMasks | None:
    grammars = {row: c.grammar for row, c in rows.items() if c.grammar is not None}
    if not grammars:
        return None
    avoided = [rows[row].unwanted_endings(positions[row]) for row in grammars]
    width = max(rows[row].vocab_size for row in grammars)
    allowed = allowed_tokens(list(grammars.values()), avoided, width, torch.get_num_threads())
    return GrammarMasks(np.array(list(grammars)), allowed)
