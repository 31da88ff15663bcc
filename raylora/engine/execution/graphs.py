"""Runs decode steps through the kernels' graphs."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from raylora.adapters.layout import LM_HEAD
from raylora.engine.execution.forward import EagerForward
from raylora.kernels.interface import Graphs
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


class GraphForward:
    """The embedding and `lm_head` stay outside the graphs, so adapters may replace either."""

    def __init__(self, model: PackedModel, graphs: Graphs, stats: EngineStats) -> None:
        self.stats = stats
        self._model = model
        self._graphs = graphs
        self._eager = EagerForward(model)
        self._outside = {model.layout.token_embedding, LM_HEAD}
        shape = (2, graphs.buckets[-1], model.description.config.hidden_size)
        kernels = model.kernels
        self._embeds, self._hidden = torch.zeros(shape, dtype=kernels.dtype, device=kernels.device)
        self._steps = {rows: self._fixed_step(rows) for rows in graphs.buckets}

    @torch.no_grad()
    def capture(self) -> None:
        self._graphs.capture(self.run_bucket)

    def hidden(self, spans: Sequence[Span], token_ids: torch.Tensor | None) -> torch.Tensor:
        count, rows = len(spans), None
        runs = runs_of((span.lease, 1) for span in spans)
        patches, sequences = patches_of(runs), sequences_of(spans)
        if sequences.query_lens.max() == 1 and patches.keys() <= self._outside:
            table = token_table(spans, sequences, None)
            rows = self._graphs.write(table, segments_of(runs), sequences)
        if rows is None:
            return self._eager.hidden(spans, token_ids)
        step = self._steps[rows]
        ids = step.token_ids[:, :count] if token_ids is None else token_ids[None]
        self._embeds[:count] = self._model.embed(replace(step, token_ids=ids, patches=patches))
        self._graphs.replay(rows, self.run_bucket)
        self.stats.graph_replays += 1
        return self._hidden[:count]

    def run_bucket(self, rows: int) -> None:
        """What a graph holds. The result leaves the graphs' memory, which they all share."""
        self._hidden[:rows] = self._model.run(self._steps[rows], self._embeds[:rows])

    def _fixed_step(self, rows: int) -> Step:
        plans = self._graphs.tables(rows)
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
