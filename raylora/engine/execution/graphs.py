"""Runs steps through the kernels' graphs, once replays have matched eager steps."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from raylora.adapters.adapter import Adapter
from raylora.adapters.layout import LM_HEAD
from raylora.engine.sizing import Sizes
from raylora.kernels.interface import Graphs
from raylora.kernels.operands import ABSENT, BASE_SLOT, NO_STATE, Bucket, Column, GraphLimits
from raylora.kernels.reference import difference
from raylora.kernels.select import is_checked, passes_start_up_check
from raylora.model.packed import PackedModel
from raylora.model.step import Spans, Step, joined, patches_of

# Past about this many FLOPs a step keeps the card busier than its launches keep the host, and
# padding it would only cost.
_MAX_GRAPH_FLOPS = 4e13


class GraphRunner:
    """The embedding and the heads stay outside the graphs, so adapters may replace them."""

    def __init__(self, model: PackedModel, graphs: Graphs) -> None:
        self._model = model
        self._graphs = graphs
        heads = (name for name, spec in model.layout.modules.items() if spec.kind == "head")
        self._outside = {model.layout.token_embedding, LM_HEAD, *heads}
        shape = (2, graphs.buckets[-1].tokens, model.description.config.hidden_size)
        kernels = model.kernels
        self._embeds, self._hidden = torch.zeros(shape, dtype=kernels.dtype, device=kernels.device)
        self._steps = {bucket: Step.of(graphs.tables(bucket)) for bucket in graphs.buckets}

    @classmethod
    def of(
        cls, model: PackedModel, spans: int, tokens: int, blocks: int, block_size: int
    ) -> "GraphRunner | None":
        """For steps within these limits. `blocks` is one span's, and 0 without a KV cache."""
        description = model.description
        if description.family.reads_runs:
            return None
        kind = description.attention_shapes, bool(description.states), model.layout.task.samples
        sizes = spans, graph_tokens(model, tokens), blocks, block_size
        fields = len(model.token_table(Spans.alike([BASE_SLOT], [0], 0, paged=False)))
        graphs = model.kernels.new_graphs(model.bank, GraphLimits(*kind, fields, *sizes))
        return None if graphs is None else cls(model, graphs)

    @torch.no_grad()
    def capture(self) -> None:
        self._graphs.capture(self.run_bucket)

    def replay(self, spans: Spans, token_ids: torch.Tensor | None = None) -> torch.Tensor | None:
        """As `PackedModel.forward`, and valid until the next call. None if no graph can hold it."""
        model, count = self._model, len(spans.token_ids)
        segments = joined(*spans.pieces())
        patches = patches_of(model.patched_runs(segments))
        bucket = self._graphs.bucket(segments, spans)
        if bucket is None or spans.images is not None or not patches.keys() <= self._outside:
            return None
        self._graphs.write(bucket, model.token_table(spans), segments, spans)
        step = self._steps[bucket]
        if token_ids is not None:  # Into the graph's own buffer, since some backbones read them.
            step.token_ids[0, :count] = token_ids
        self._embeds[: bucket.tokens] = model.embed(replace(step, patches=patches))
        model.group.agree(bucket, "which graph to replay")  # No rank can vote inside it.
        self._graphs.replay(bucket, self.run_bucket)
        return self._hidden[:count]

    def run_bucket(self, bucket: Bucket) -> None:
        """What a graph holds. The result leaves the graphs' memory, which they all share."""
        rows = bucket.tokens
        self._hidden[:rows] = self._model.run(self._steps[bucket], self._embeds[:rows])


def graph_tokens(model: PackedModel, tokens: int) -> int:
    """The largest step to replay, if a step may have `tokens`."""
    layout = model.layout
    # A token passes through few of the experts, so one stands for them.
    shapes = (layout.modules[name].shape[-2:] for name in layout.slices if name != LM_HEAD)
    flops = 2 * sum(map(math.prod, shapes)) / model.description.sharding.size
    return min(tokens, max(int(_MAX_GRAPH_FLOPS / flops) // 512 * 512, 512))


def checked_graphs(model: PackedModel, sizes: Sizes) -> GraphRunner | None:
    """None if steps must be launched eagerly. The bank and the cache must be unused."""
    blocks = -(-sizes.max_model_len // sizes.block_size) if sizes.blocks else 0
    limits = sizes.max_num_seqs, sizes.max_num_batched_tokens, blocks, sizes.block_size
    graphs = GraphRunner.of(model, *limits)
    if graphs is None or not is_checked(model.kernels.device):
        return graphs
    check = model.group.jointly(partial(_replay_fault, graphs, model, sizes))
    fallback = "Every step will be launched eagerly"
    sound = passes_start_up_check("CUDA graphs", check, model.kernels.device, fallback)
    return graphs if sound else None


def _replay_fault(graphs: GraphRunner, model: PackedModel, sizes: Sizes) -> str | None:
    """Captures, then compares a prefill and a decode step, of an adapter's row and a base row."""
    graphs.capture()
    adapter = random_adapter(model)
    # A bank too small for this one has no room for an adapter of any use.
    slot = 0 if adapter.weights.nbytes <= sizes.lora_device_bytes else BASE_SLOT
    slots = [slot, BASE_SLOT][: min(sizes.max_num_seqs, sizes.blocks or 2)]
    room = sizes.max_num_batched_tokens // len(slots)
    cached = min(3, sizes.block_size - 1, sizes.max_model_len - 1, room)
    tokens = [token % model.layout.vocab_size for token in range(5, 6 + cached)]
    prefill = Spans.alike(slots, tokens[:-1], 0, paged=sizes.blocks > 0)
    decode = Spans.alike(slots, tokens[-1:], cached if sizes.blocks else 0, sizes.blocks > 0)
    if sizes.states:  # The decode keeps no state, so that it can be run twice.
        seats, none = np.arange(len(slots), dtype=np.int32), np.full(len(slots), NO_STATE, np.int32)
        prefill = replace(prefill, states=np.stack([none, seats, none, none], axis=1))
        decode = replace(decode, states=np.stack([seats if cached else none, *[none] * 3], axis=1))
    if slot != BASE_SLOT:
        model.load(slot, sizes.arena_bytes - sizes.lora_device_bytes, adapter)
    try:
        with torch.inference_mode():
            for spans in (prefill, decode) if cached else (decode,):
                # First, so that it cannot lean on keys and values that the eager step wrote.
                replayed = graphs.replay(spans)
                assert replayed is not None
                eager = model.forward(spans)
                if fault := difference("a replay", replayed, eager, replayed.dtype):
                    return fault
                if model.kernels.invariant is not None and not same_bits(replayed, eager):
                    return "a replay rounds differently, which batch_invariant rules out"
        return None
    finally:
        if slot != BASE_SLOT:
            model.evict(slot)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def random_adapter(model: PackedModel) -> Adapter:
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
