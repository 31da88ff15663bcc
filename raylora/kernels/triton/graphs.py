"""Replays steps from CUDA graphs, one for each of a few sizes and kinds of step.

A graph repeats its launches with the same addresses, grids and scalars. So a step is padded to its
bucket, and all that differs between batches, adapters included, is data in one fixed buffer.
Without CUDA the same padded steps run uncaptured, which is how they are tested.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch

from raylora.kernels.operands import (
    BASE_SLOT,
    NO_STATE,
    Bucket,
    GraphLimits,
    Segments,
    Sequences,
    StepTables,
)
from raylora.kernels.transfer import lasting_stream
from raylora.kernels.triton import upload
from raylora.kernels.triton.attention import AttentionPlan, capacities, cut_spans
from raylora.kernels.triton.bank import ArenaBank
from raylora.kernels.triton.launch import power_of_two_from
from raylora.kernels.triton.lora import (
    MAX_SHORT_ROWS,
    LoRAPlan,
    cut_tiles,
    slot_of_each_row,
    tiling_for,
)
from raylora.kernels.triton.states import CHUNK, StatePlan, cut_states

# What passes from shrink to expand has to be sized before any adapter is known.
MAX_FIXED_RANK = 512
# Up to here the base's matmul leaves the card room for shrink to run at the same time.
MAX_BESIDE_TOKENS = MAX_SHORT_ROWS


def decode_sizes(max_rows: int) -> list[int]:
    """Close enough together that padding adds little, since a small step is bound by memory."""
    largest = min(max_rows, MAX_SHORT_ROWS)
    sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, largest, 64))
    return [*(size for size in sizes if size < largest), largest] if largest else []


def prefill_sizes(max_tokens: int) -> list[int]:
    """Doubling while a step is bound by memory, and then four to each doubling."""
    sizes = [min(16, max_tokens)]
    while (size := sizes[-1]) < max_tokens:
        step = size if size < 128 else max(128, power_of_two_from(size + 1) // 8)
        sizes.append(min(size + step, max_tokens))
    return sizes


class StepGraphs:
    """One buffer serves every bucket. Each `write` replaces all that its step will read."""

    def __init__(self, bank: ArenaBank, limits: GraphLimits, invariant: bool) -> None:
        self._bank = bank
        self._limits = limits
        self._invariant = invariant
        self._sizes = {
            False: decode_sizes(limits.spans if limits.decodes else 0),
            True: prefill_sizes(limits.tokens),
        }
        self.buckets = sorted(
            Bucket(tokens, prefills, adapted)
            for prefills, sizes in self._sizes.items()
            for tokens in sizes
            for adapted in (False, True)
        )
        self._graphs: dict[Bucket, torch.cuda.CUDAGraph] = {}
        device = bank.table.device
        self._beside = torch.cuda.Stream(device) if device.type == "cuda" else None
        size = max(upload.packed_bytes(self._padding(bucket)) for bucket in self.buckets[1::2])
        size += 4 * limits.spans * limits.blocks
        self._buffer = torch.zeros(size, dtype=torch.uint8, device=device)

    def tables(self, bucket: Bucket) -> StepTables:
        limits, tables = self._limits, iter(upload.views(self._padding(bucket), self._buffer))
        per_token, count, tiles, slots = (next(tables) for _ in range(4))
        lora = LoRAPlan(
            *(self._bank, tiling_for(bucket.tokens, self._invariant), count, tiles, slots),
            max_rank=MAX_FIXED_RANK if bucket.adapted else 1,
            adapts=[bucket.adapted] * self._bank.table.shape[1],
            rank_lanes=1,
            invariant=self._invariant,
            beside=self._beside if bucket.tokens <= MAX_BESIDE_TOKENS else None,
        )
        states = None
        if limits.recurrent:
            states = StatePlan._make(next(tables) for _ in StatePlan._fields)
        own = {shape: [next(tables) for _ in AttentionPlan._fields[1:]] for shape in limits.shapes}
        # The block tables are last, and fill as much of the rest as a step needs.
        (blocks,) = tables
        attention = {shape: AttentionPlan._make([*each, blocks]) for shape, each in own.items()}
        return StepTables(per_token, lora, attention, states)

    def capture(self, run: Callable[[Bucket], None]) -> None:
        device = self._buffer.device
        if device.type != "cuda":
            return
        # Collecting an earlier engine's graphs in the middle of a capture would break it.
        collecting = gc.isenabled()
        gc.collect()
        gc.disable()
        stream, pool = lasting_stream(device, "capture"), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(device)
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                # Largest first: the others then fit in the memory that it took.
                for bucket in reversed(self.buckets):
                    upload.write(self._padding(bucket), self._buffer)
                    # Compiling, loading kernels and setting up cuBLAS cannot be captured.
                    run(bucket)
                    graph = self._graphs[bucket] = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        run(bucket)
                    finally:
                        graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # No other stream could reuse what those first runs took.

    def bucket(self, segments: Segments, sequences: Sequences) -> Bucket | None:
        limits, tables = self._limits, sequences.block_tables
        spans, tokens = len(sequences.query_lens), int(segments.lengths.sum())
        slots = segments.slots[segments.slots != BASE_SLOT]
        prefills = tokens > spans or tokens > max(self._sizes[False], default=0)
        sizes = self._sizes[prefills]
        fits = (
            tokens <= sizes[-1]
            and spans <= limits.spans
            and (limits.blocks == 0 if tables is None else tables.shape[1] <= limits.blocks)
            and self._bank.max_rank[slots].max(initial=0) <= MAX_FIXED_RANK
        )
        return Bucket(sizes[bisect_left(sizes, tokens)], prefills, len(slots) > 0) if fits else None

    def write(
        self, bucket: Bucket, per_token: np.ndarray, segments: Segments, sequences: Sequences
    ) -> None:
        upload.write(self._padded(bucket, per_token, segments, sequences), self._buffer)

    def replay(self, bucket: Bucket, run: Callable[[Bucket], None]) -> None:
        if self._graphs:
            self._graphs[bucket].replay()
        else:
            run(bucket)

    def _padding(self, bucket: Bucket) -> list[np.ndarray]:
        """A step that reads no adapter, and touches neither the KV cache nor a state."""
        none = np.zeros(0, np.int32)
        blocks = np.zeros((1, 1), np.int32) if self._limits.blocks else None
        per_token = np.zeros((self._limits.fields, 0), np.int64)
        return self._padded(bucket, per_token, Segments(none, none), Sequences(none, none, blocks))

    def _padded(
        self, bucket: Bucket, per_token: np.ndarray, segments: Segments, sequences: Sequences
    ) -> list[np.ndarray]:
        limits, rows = self._limits, bucket.tokens
        missing = rows - per_token.shape[1]
        # Padding is base rows at negative positions, in sequences of no length.
        extra = np.array([missing][:missing] if bucket.prefills else [1] * missing, np.int32)
        lengths = np.concatenate([sequences.query_lens, extra])
        padded = Sequences(
            lengths,
            np.concatenate([sequences.cached_lens, -extra]),
            sequences.block_tables,
            states=_grown(sequences.state_table(), len(lengths), NO_STATE),
        )
        runs = len(segments.slots) + 1
        segments = Segments(
            _grown(segments.lengths, runs, missing), _grown(segments.slots, runs, BASE_SLOT)
        )
        spans = min(rows, limits.spans + 1) if bucket.prefills else rows
        height = tiling_for(rows, self._invariant).rows
        tiles = cut_tiles(segments, self._bank, height)
        # An activated LoRA's span is two runs.
        most_tiles = min(rows, rows // height + (2 * spans if bucket.adapted else 2))
        fields: np.ndarray = np.zeros((limits.fields, rows), np.int64)
        fields[:, : per_token.shape[1]] = per_token
        count = np.array([len(tiles)], np.int32)
        tables: list[np.ndarray] = [
            fields,
            count,
            _grown(tiles, most_tiles),
            slot_of_each_row(segments),
        ]
        if limits.recurrent:
            long = min(spans, rows // 2) if bucket.prefills else 0
            chunks = rows // CHUNK + 2 * long if long else 0
            sizes = (rows, spans, spans, long, chunks)
            tables += map(_grown, cut_states(padded), sizes, [NO_STATE] * len(sizes))
        for shape in limits.shapes:
            cut = cut_spans(padded, shape, self._invariant)
            if self._invariant:  # It has only prefill tiles, as a step without a cache has.
                most = capacities(shape, rows, spans, 0)
            else:
                most = capacities(shape, rows if bucket.prefills else 0, spans, limits.context)
            tables += [*map(_grown, cut[:3], most), cut.tokens]
        return [*tables, cut.block_tables if limits.blocks else cut.block_tables[:1]]


def _grown(table: np.ndarray, rows: int, fill: int = 0) -> np.ndarray:
    grown = np.full((rows, *table.shape[1:]), fill, table.dtype)
    grown[: len(table)] = table
    return grown
