"""Replays decode steps from CUDA graphs, one for each of a few batch sizes.

A graph repeats its launches with the same addresses, grids and scalars. So a step is padded to its
bucket, and all that differs between batches, adapters included, is data in fixed buffers. Without
CUDA the same padded steps run uncaptured, which is how they are tested.
"""

import gc
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import torch

from raylora.adapters.layout import LM_HEAD
from raylora.engine.execution.forward import EagerForward
from raylora.kernels.triton.bank import ArenaBank
from raylora.kernels.triton.fixed_tables import FixedTables
from raylora.kernels.triton.lora import MAX_SHORT_ROWS
from raylora.model.packed import PackedModel
from raylora.model.step import (
    Span,
    Step,
    patches_of,
    runs_of,
    segments_of,
    sequences_of,
    token_table,
)
from raylora.outputs import EngineStats

# The rows of `token_table`.
_TOKEN_FIELDS = 4


def bucket_sizes(max_rows: int) -> list[int]:
    """Close enough together that padding adds little, since a small step is bound by memory."""
    largest = min(max_rows, MAX_SHORT_ROWS)
    sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, largest, 64))
    return [*(size for size in sizes if size < largest), largest]


class GraphForward:
    """The embedding and `lm_head` stay outside the graphs, so adapters may replace either."""

    def __init__(
        self, model: PackedModel, max_rows: int, max_blocks: int, stats: EngineStats
    ) -> None:
        assert isinstance(model.bank, ArenaBank)
        description, device = model.description, model.kernels.device
        self.buckets = bucket_sizes(max_rows)
        self.stats = stats
        self._model = model
        self._eager = EagerForward(model)
        self._max_blocks = max_blocks
        self._outside = {model.layout.token_embedding, LM_HEAD}
        largest = self.buckets[-1]
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        with torch.inference_mode(False), torch.no_grad():
            self._tables = FixedTables(
                model.bank,
                description.heads,
                description.kv_heads,
                largest,
                max_blocks,
                _TOKEN_FIELDS,
            )
            shape = (2, largest, description.config.hidden_size)
            self._embeds, self._hidden = torch.zeros(
                shape, dtype=model.kernels.dtype, device=device
            )
            self._steps = {rows: self._fixed_step(rows) for rows in self.buckets}
            if device.type == "cuda":
                self._capture(device)

    def hidden(self, spans: Sequence[Span], token_ids: torch.Tensor | None) -> torch.Tensor:
        count = len(spans)
        if count > self.buckets[-1] or not all(map(self._is_decoding, spans)):
            return self._eager.hidden(spans, token_ids)
        runs = runs_of((span.lease, 1) for span in spans)
        segments, patches = segments_of(runs), patches_of(runs)
        if not (patches.keys() <= self._outside and self._tables.can_hold(segments)):
            return self._eager.hidden(spans, token_ids)

        rows = self.buckets[bisect_left(self.buckets, count)]
        sequences = sequences_of(spans)
        self._tables.write(rows, token_table(spans, sequences, None), segments, sequences)
        step = self._steps[rows]
        ids = step.token_ids[:, :count] if token_ids is None else token_ids[None]
        self._embeds[:count] = self._model.embed(replace(step, token_ids=ids, patches=patches))
        if self._graphs:
            self._graphs[rows].replay()
        else:
            self.run_bucket(rows)
        self.stats.graph_replays += 1
        return self._hidden[:count]

    def run_bucket(self, rows: int) -> None:
        """What a graph holds. The result leaves the graphs' memory, which they all share."""
        self._hidden[:rows] = self._model.run(self._steps[rows], self._embeds[:rows])

    def _is_decoding(self, span: Span) -> bool:
        return len(span.token_ids) == 1 and len(span.blocks) <= self._max_blocks

    def _fixed_step(self, rows: int) -> Step:
        plans = self._tables.plans(rows)
        token_ids, positions, rope_lengths, token_type_ids = plans.per_token.split(1)
        return Step(
            token_ids=token_ids,
            positions=positions,
            rope_lengths=rope_lengths,
            token_type_ids=token_type_ids,
            lora=plans.lora,
            attention=plans.attention,
            patches={},
        )

    def _capture(self, device: torch.device) -> None:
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
                    self._tables.write_padding(rows)
                    # Compiling, loading kernels and setting up cuBLAS cannot be captured.
                    self.run_bucket(rows)
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                        self.run_bucket(rows)
                    self._graphs[rows] = graph
        finally:
            if collecting:
                gc.enable()
        torch.cuda.synchronize(device)
