"""The start-up check of `batch_invariant`, for a device or a transformers that tests never met."""

from dataclasses import replace

import numpy as np
import torch

from raylora.engine.execution.graphs import random_adapter, same_bits
from raylora.kernels.invariant_ops import torch_ops
from raylora.kernels.operands import BANK_ALIGNMENT, BASE_SLOT, NO_STATE
from raylora.kernels.reference import difference
from raylora.model.packed import PackedModel
from raylora.model.step import Spans

_TOKENS, _SLOT = 19, 0
# A span is (which of two sequences, its slot, its first token, its end).
_Span = tuple[int, int, int, int]


@torch.inference_mode()
def invariance_fault(model: PackedModel, block_size: int) -> str | None:
    """A prompt alone, against the same in pieces and beside another. It allocates the model anew.

    `block_size` is 0 without a KV cache.
    """
    adapter, length = random_adapter(model), min(_TOKENS, model.description.max_positions)
    blocks = -(-length // block_size) if block_size else 0
    room = adapter.weights.nbytes + -adapter.weights.nbytes % BANK_ALIGNMENT
    model.allocate(1, room, 2 * blocks, block_size, 2 * bool(blocks))

    def last_tokens(*spans: _Span) -> torch.Tensor:
        return model.forward(_spans(spans, blocks, model.layout.vocab_size))[-1:].clone()

    model.load(_SLOT, 0, adapter)
    try:
        alone = last_tokens((0, _SLOT, 0, length))
        cut = length - 1 if blocks else length
        beside = last_tokens((1, BASE_SLOT, 0, length // 2), (0, _SLOT, 0, cut))
        if blocks:
            beside = last_tokens((0, _SLOT, cut, length))
    finally:
        model.evict(_SLOT)
    if not same_bits(alone, beside):
        return "this model's result for a prompt depends on its batch"
    return _reductions_fault(model)


def _spans(spans: tuple[_Span, ...], blocks: int, vocab_size: int) -> Spans:
    owners, slots, starts, stops = np.array(spans, np.int32).T
    ids = np.concatenate([np.arange(start, stop) + 5 + 7 * own for own, _, start, stop in spans])
    tables = owners[:, None] * blocks + np.arange(blocks, dtype=np.int32) if blocks else None
    made = Spans(stops - starts, starts, tables, slots, 0 * slots, ids % vocab_size, 0 * ids)
    none = np.full_like(owners, NO_STATE)
    states = np.stack([np.where(starts, owners, none), owners, none, none], axis=1)
    return replace(made, states=states) if blocks else made


def _reductions_fault(model: PackedModel) -> str | None:
    """What the heads and the sampler need, against torch's own."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(3, 5001, generator=generator).to(model.kernels.device)

    def results() -> dict[str, torch.Tensor]:
        return {"a sum": x.sum(1, keepdim=True), "a softmax": x.softmax(1), "a matmul": x @ x.T}

    with torch_ops(model.kernels):
        ours = results()
    faults = (difference(name, ours[name], own, torch.float32) for name, own in results().items())
    return next(filter(None, faults), None)
