"""Runs decode steps through the kernels' graphs, once one replay has matched an eager step."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from raylora.adapters.adapter import Adapter
from raylora.adapters.layout import LM_HEAD
from raylora.engine.sizing import Sizes
from raylora.kernels.interface import ABSENT, BASE_SLOT, NO_STATE, Column, Graphs
from raylora.kernels.reference import difference
from raylora.kernels.select import is_checked, passes_start_up_check
from raylora.model.packed import PackedModel
from raylora.model.step import TOKEN_FIELDS, Spans, Step, patches_of, segments_of, token_table


class GraphRunner:
    """The embedding and `lm_head` stay outside the graphs, so adapters may replace either."""

    def __init__(self, model: PackedModel, graphs: Graphs) -> None:
        self._model = model
        self._graphs = graphs
        self._outside = {model.layout.token_embedding, LM_HEAD}
        shape = (2, graphs.buckets[-1], model.description.config.hidden_size)
        kernels = model.kernels
        self._embeds, self._hidden = torch.zeros(shape, dtype=kernels.dtype, device=kernels.device)
        self._steps = {rows: Step.of(graphs.tables(rows)) for rows in graphs.buckets}

    @classmethod
    def of(cls, model: PackedModel, rows: int, blocks: int) -> "GraphRunner | None":
        shapes = model.description.attention_shapes
        graphs = model.kernels.new_graphs(model.bank, shapes, TOKEN_FIELDS, rows, blocks)
        return None if graphs is None else cls(model, graphs)

    @torch.no_grad()
    def capture(self) -> None:
        self._graphs.capture(self.run_bucket)

    def replay(self, spans: Spans, token_ids: torch.Tensor | None = None) -> torch.Tensor | None:
        """As `PackedModel.forward`, and valid until the next call. None if no graph can hold it."""
        count = len(spans.slots)
        if len(spans.token_ids) > count:
            return None
        runs = self._model.runs(*spans.pieces())
        if not (patches := patches_of(runs)).keys() <= self._outside:
            return None
        rows = self._graphs.write(token_table(spans, None), segments_of(runs), spans)
        if rows is None:
            return None
        step = self._steps[rows]
        ids = step.token_ids[:, :count]
        if token_ids is not None:  # Into the graph's own buffer, since some backbones read them.
            ids.copy_(token_ids)
        self._embeds[:count] = self._model.embed(replace(step, token_ids=ids, patches=patches))
        self._graphs.replay(rows, self.run_bucket)
        return self._hidden[:count]

    def run_bucket(self, rows: int) -> None:
        """What a graph holds. The result leaves the graphs' memory, which they all share."""
        self._hidden[:rows] = self._model.run(self._steps[rows], self._embeds[:rows])


def checked_graphs(model: PackedModel, sizes: Sizes) -> GraphRunner | None:
    """None if steps must be launched eagerly. The bank and the cache must be unused."""
    if not model.layout.task.samples:
        return None
    graphs = GraphRunner.of(model, sizes.max_num_seqs, -(-sizes.max_model_len // sizes.block_size))
    if graphs is None or not is_checked(model.kernels.device):
        return graphs
    check = partial(_replay_fault, graphs, model, sizes)
    fallback = "Every step will be launched eagerly"
    sound = passes_start_up_check("CUDA graphs", check, model.kernels.device, fallback)
    return graphs if sound else None


def _replay_fault(graphs: GraphRunner, model: PackedModel, sizes: Sizes) -> str | None:
    """Captures, then compares one decode step of an adapter's row and a base row."""
    graphs.capture()
    adapter = _random_adapter(model)
    # A bank too small for this one has no room for an adapter of any use.
    slot = 0 if adapter.weights.nbytes <= sizes.lora_device_bytes else BASE_SLOT
    slots = [slot, BASE_SLOT][: min(sizes.max_num_seqs, sizes.blocks)]
    cached = min(3, sizes.block_size - 1, sizes.max_model_len - 1)
    tokens = [token % model.layout.vocab_size for token in range(5, 6 + cached)]
    prefill = Spans.alike(slots, tokens[:-1], 0, paged=True)
    decode = Spans.alike(slots, tokens[-1:], cached, paged=True)
    if sizes.states:  # The decode keeps no state, so that it can be run twice.
        seats, none = np.arange(len(slots), dtype=np.int32), np.full(len(slots), NO_STATE, np.int32)
        prefill = replace(prefill, states=np.stack([none, seats, none, none], axis=1))
        decode = replace(decode, states=np.stack([seats if cached else none, *[none] * 3], axis=1))
    if slot != BASE_SLOT:
        model.load(slot, sizes.arena_bytes - sizes.lora_device_bytes, adapter)
    try:
        with torch.inference_mode():
            if cached:
                model.forward(prefill)
            # First, so that it cannot lean on keys and values that the eager step wrote.
            replayed = graphs.replay(decode)
            assert replayed is not None
            return difference("a replay", replayed, model.forward(decode), replayed.dtype)
    finally:
        if slot != BASE_SLOT:
            model.evict(slot)


def _random_adapter(model: PackedModel) -> Adapter:
    """Rank 1 on every slice of the blocks, all reading the same two vectors."""
    layout = model.layout
    slices = {index: name for name, index in layout.slices.items() if name != LM_HEAD}
    shapes = [layout.modules[name].shape for name in slices.values()]
    widest = max(max(shape[-2:]) for shape in shapes)
    size = max(math.prod(experts) * max(width, depth) for *experts, width, depth in shapes)
    size += -size % 16
    table = np.full((len(layout.slices), len(Column)), ABSENT, np.int64)
    table[:, Column.RANK] = 0
    table[list(slices), : Column.GAIN] = (1, 0, size)
    weights = torch.randn(2, size, generator=torch.Generator().manual_seed(0))
    weights *= torch.tensor([[widest**-0.5], [0.5]])
    flat = weights.flatten().to(model.kernels.dtype)
    return Adapter("self-check", flat, table, {}, layout.vocab_size, None, {})
