"""Replays decode steps from CUDA graphs, one for each of a few batch sizes.

A graph repeats its launches with the same addresses, grids and scalars. So a step is padded to its
bucket, and all that differs between batches, adapters included, is data in one fixed buffer.
Without CUDA the same padded steps run uncaptured, which is how they are tested.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch

from raylora.kernels.interface import (
    BASE_SLOT,
    NO_STATE,
    AttentionShape,
    Segments,
    Sequences,
    StepTables,
)
from raylora.kernels.triton import upload
from raylora.kernels.triton.attention import AttentionPlan, cut_spans, decode_capacity
from raylora.kernels.triton.bank import ArenaBank
from raylora.kernels.triton.lora import MAX_SHORT_ROWS, SHORT, LoRAPlan, cut_tiles, slot_of_each_row
from raylora.kernels.triton.states import StatePlan, cut_states

# What passes from shrink to expand has to be sized before any adapter is known.
MAX_FIXED_RANK = 512


def bucket_sizes(max_rows: int) -> list[int]:
    """Close enough together that padding adds little, since a small step is bound by memory."""
    largest = min(max_rows, MAX_SHORT_ROWS)
    sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, largest, 64))
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    """One buffer serves every bucket. Each `write` replaces all that its step will read."""

    def __init__(
        self, bank: ArenaBank, shapes: Sequence[AttentionShape], fields: int, rows: int, blocks: int
    ) -> None:
        self.buckets: Sequence[int] = bucket_sizes(rows)
        self._bank = bank
        self._shapes = shapes
        self._fields = fields
        self._max_blocks = blocks
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        size = upload.packed_bytes(self._padding(self.buckets[-1], blocks))
        self._buffer = torch.zeros(size, dtype=torch.uint8, device=bank.table.device)

    def tables(self, rows: int) -> StepTables:
        views = upload.views(self._padding(rows, self._max_blocks), self._buffer)
        per_token, count, tiles, slots, *rest, block_tables = views
        states, by_shape = rest[: len(StatePlan._fields)], rest[len(StatePlan._fields) :]
        every_slice = [True] * self._bank.table.shape[1]
        lora = LoRAPlan(
            self._bank, SHORT, count, tiles, slots, MAX_FIXED_RANK, every_slice, rank_lanes=1
        )
        each = len(by_shape) // len(self._shapes)
        attention = {
            shape: AttentionPlan._make([*by_shape[each * index :][:each], block_tables])
            for index, shape in enumerate(self._shapes)
        }
        return StepTables(per_token, lora, attention, StatePlan._make(states))

    def capture(self, run: Callable[[int], None]) -> None:
        device = self._buffer.device
        if device.type != "cuda":
            return
        # Collecting an earlier engine's graphs in the middle of a capture would break it.
        collecting = gc.isenabled()
        gc.collect()
        gc.disable()
        stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(device)
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                # Largest first: the others then fit in the memory that it took.
                for rows in reversed(self.buckets):
                    upload.write(self._padding(rows, blocks=1), self._buffer)
                    # Compiling, loading kernels and setting up cuBLAS cannot be captured.
                    run(rows)
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                        run(rows)
                    self._graphs[rows] = graph
        finally:
            if collecting:
                gc.enable()
        torch.cuda.synchronize(device)

    def write(self, per_token: np.ndarray, segments: Segments, sequences: Sequences) -> int | None:
        assert sequences.block_tables is not None
        spans, blocks = sequences.block_tables.shape
        rank = self._bank.max_rank[segments.slots[segments.slots != BASE_SLOT]].max(initial=0)
        if spans > self.buckets[-1] or blocks > self._max_blocks or rank > MAX_FIXED_RANK:
            return None
        rows = self.buckets[bisect_left(self.buckets, spans)]
        upload.write(self._padded(rows, per_token, segments, sequences), self._buffer)
        return rows

    def replay(self, rows: int, run: Callable[[int], None]) -> None:
        if self._graphs:
            self._graphs[rows].replay()
        else:
            run(rows)

    def _padding(self, rows: int, blocks: int) -> list[np.ndarray]:
        """A step that reads no adapter, and touches neither the KV cache nor a state."""
        none = np.zeros(0, np.int32)
        sequences = Sequences(none, none, np.zeros((0, blocks), np.int32))
        per_token = np.zeros((self._fields, 0), np.int64)
        return self._padded(rows, per_token, Segments(none, none), sequences)

    def _padded(
        self, rows: int, per_token: np.ndarray, segments: Segments, sequences: Sequences
    ) -> list[np.ndarray]:
        assert sequences.block_tables is not None
        # A padding row is at position -1 of a sequence of no length.
        padded = Sequences(
            _grown(sequences.query_lens, rows, fill=1),
            _grown(sequences.cached_lens, rows, fill=-1),
            _grown(sequences.block_tables, rows),
            states=_grown(sequences.state_table(), rows, fill=NO_STATE),
        )
        tiles = cut_tiles(segments, self._bank, SHORT.rows)
        count = np.array([len(tiles)], np.int32)
        slots = _grown(slot_of_each_row(segments), rows, fill=BASE_SLOT)
        tables = [
            _grown(per_token.T, rows).T,
            count,
            _grown(tiles, rows),
            slots,
            *cut_states(padded),
        ]
        for shape in self._shapes:
            cut = cut_spans(padded, shape)
            decodes, merges = decode_capacity(rows, shape.kv_heads)
            decoding = _grown(cut.decode, decodes), _grown(cut.merges, merges)
            tables += [cut.prefill, *decoding, cut.tokens]
        # Last, since it is the only table whose size varies between steps of one bucket.
        return [*tables, cut.block_tables]


def _grown(table: np.ndarray, rows: int, fill: int = 0) -> np.ndarray:
    grown = np.full((rows, *table.shape[1:]), fill, table.dtype)
    grown[: len(table)] = table
    return grown
