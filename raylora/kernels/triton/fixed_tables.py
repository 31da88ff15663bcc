"""A decode step's tables at fixed addresses and sizes, as replaying a CUDA graph needs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from raylora.kernels.interface import BASE_SLOT, Segments, Sequences
from raylora.kernels.triton import upload
from raylora.kernels.triton.attention import (
    AttentionPlan,
    AttentionTables,
    cut_spans,
    decode_capacity,
)
from raylora.kernels.triton.bank import ArenaBank
from raylora.kernels.triton.lora import SHORT, LoRAPlan, cut_tiles

# What passes from shrink to expand has to be sized before any adapter is known.
MAX_FIXED_RANK = 512


class FixedPlans(NamedTuple):
    per_token: torch.Tensor
    lora: LoRAPlan
    attention: AttentionPlan


class FixedTables:
    """One buffer for every size of step. Each `write` replaces all that its step will read."""

    def __init__(
        self,
        bank: ArenaBank,
        heads: int,
        kv_heads: int,
        max_rows: int,
        max_blocks: int,
        fields: int,
    ) -> None:
        self._bank = bank
        self._heads = heads
        self._kv_heads = kv_heads
        self._max_blocks = max_blocks
        self._fields = fields
        size = upload.packed_bytes(self._largest(max_rows))
        with torch.inference_mode(False):
            self._buffer = torch.zeros(size, dtype=torch.uint8, device=bank.table.device)

    def plans(self, rows: int) -> FixedPlans:
        """What a step of `rows` rows reads, whichever batch was written last."""
        per_token, count, tiles, *attention = upload.views(self._largest(rows), self._buffer)
        every_slice = [True] * self._bank.table.shape[1]
        lora = LoRAPlan(self._bank, SHORT, count, tiles, MAX_FIXED_RANK, every_slice, rank_lanes=1)
        return FixedPlans(per_token, lora, AttentionPlan(*attention))

    def can_hold(self, segments: Segments) -> bool:
        slots = segments.slots[segments.slots != BASE_SLOT]
        return bool(self._bank.max_rank[slots].max(initial=0) <= MAX_FIXED_RANK)

    def write(
        self, rows: int, per_token: np.ndarray, segments: Segments, sequences: Sequences
    ) -> None:
        """Upload a batch of one-token spans, and its int64 [fields, spans] values."""
        upload.write(self._padded(rows, per_token, segments, sequences), self._buffer)

    def write_padding(self, rows: int) -> None:
        """Upload a step that reads no adapter, and neither reads nor writes the KV cache."""
        upload.write(self._padding(rows, blocks=1), self._buffer)

    def _largest(self, rows: int) -> list[np.ndarray]:
        return self._padding(rows, self._max_blocks)

    def _padding(self, rows: int, blocks: int) -> list[np.ndarray]:
        none = np.zeros(0, np.int32)
        sequences = Sequences(none, none, np.zeros((0, blocks), np.int32))
        per_token = np.zeros((self._fields, 0), np.int64)
        return self._padded(rows, per_token, Segments(none, none), sequences)

    def _padded(
        self, rows: int, per_token: np.ndarray, segments: Segments, sequences: Sequences
    ) -> list[np.ndarray]:
        assert sequences.block_tables is not None
        assert sequences.block_tables.shape[1] <= self._max_blocks
        # A padding row is at position -1 of a sequence of no length.
        padded = Sequences(
            _grown(sequences.query_lens, rows, fill=1),
            _grown(sequences.cached_lens, rows, fill=-1),
            _grown(sequences.block_tables, rows),
        )
        cut = cut_spans(padded, self._heads, self._kv_heads)
        decode_tiles, merges = decode_capacity(rows, self._kv_heads)
        attention: AttentionTables = cut._replace(
            decode=_grown(cut.decode, decode_tiles), merges=_grown(cut.merges, merges)
        )
        tiles = cut_tiles(segments, self._bank, SHORT.rows)
        count = np.array([len(tiles)], np.int32)
        return [_grown(per_token.T, rows).T, count, _grown(tiles, rows), *attention]


def _grown(table: np.ndarray, rows: int, fill: int = 0) -> np.ndarray:
    grown = np.full((rows, *table.shape[1:]), fill, table.dtype)
    grown[: len(table)] = table
    return grown
