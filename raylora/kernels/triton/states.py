"""A step's tables for the recurrent layers."""

from typing import Generic, NamedTuple

import numpy as np

from raylora.kernels.operands import NO_STATE, Sequences
from raylora.kernels.tiling import cut, spread
from raylora.kernels.triton.upload import Table, columns

# The delta rule takes a prompt this many tokens at a time.
CHUNK = 32


class StatePlan(NamedTuple, Generic[Table]):
    """On the host or the device. All int32."""

    # [tokens, (place in its span, READ)]
    tokens: Table
    # [spans, (first row, rows, READ, WRITE, SNAPSHOT, SNAPSHOT_AFTER)]
    spans: Table
    # [one-token spans, (row, READ, WRITE, SNAPSHOT)]
    decode: Table
    # [longer spans, (first chunk, end chunk, READ, WRITE)]
    prefill: Table
    # [their chunks, (first row, rows, the SNAPSHOT to take at its end)]
    chunks: Table


def cut_states(sequences: Sequences) -> StatePlan[np.ndarray]:
    new = sequences.query_lens
    read, write, snapshot, after = sequences.state_table().T
    after = np.where(snapshot == NO_STATE, new, after)
    first_row = np.cumsum(new) - new
    span, index = spread(new)
    tokens = columns(index, read[span])
    spans = columns(first_row, new, read, write, snapshot, after)
    decode = columns(first_row, read, write, snapshot)[new == 1]

    # A state exists only between chunks, so a span is cut at its snapshot first.
    pieces = columns(after, new - after) * (new > 1)[:, None]
    piece, within, rows = cut(pieces.ravel(), CHUNK)
    span, is_second = np.divmod(piece, 2)
    start = within + is_second * after[span]
    taken = np.where(start + rows == after[span], snapshot[span], NO_STATE)
    chunks = columns(first_row[span] + start, rows, taken)
    counts = np.bincount(span, minlength=len(new))
    prefill = columns(np.cumsum(counts) - counts, np.cumsum(counts), read, write)[new > 1]
    return StatePlan(tokens, spans, decode, prefill, chunks)
