"""The start-up check of CUDA graphs: one replay against an eager step."""

import numpy as np
import torch

from raylora.adapters.adapter import BASE, Adapter
from raylora.adapters.layout import LM_HEAD
from raylora.adapters.pool import AdapterPool, Lease
from raylora.engine.execution.forward import EagerForward, Forward
from raylora.engine.sizing import Sizes
from raylora.kernels.interface import (
    ABSENT,
    Column,
)
from raylora.kernels.reference import difference
from raylora.model.packed import PackedModel
from raylora.model.step import Span


def replay_fault(graphs: Forward, model: PackedModel, sizes: Sizes) -> str | None:
    """One decode step of an adapter's row and a base row. The bank and the cache must be unused."""
    pool, eager = AdapterPool(model.bank, sizes.slots), EagerForward(model)
    base = pool.acquire(BASE)
    assert base is not None
    # A bank too small for this one has no room for an adapter of any use.
    adapted = pool.acquire(_random_adapter(model))
    leases: list[Lease] = [adapted or base, base][: min(sizes.max_num_seqs, sizes.blocks)]
    cached = min(3, sizes.block_size - 1, sizes.max_model_len - 1)
    tokens = [token % model.layout.vocab_size for token in range(5, 6 + cached)]
    prefill = [Span(lease, tokens[:-1], 0, [block]) for block, lease in enumerate(leases)]
    decode = [Span(lease, tokens[-1:], cached, [block]) for block, lease in enumerate(leases)]
    try:
        with torch.inference_mode():
            if cached:
                eager.hidden(prefill, None)
            # First, so that it cannot lean on keys and values that the eager step wrote.
            replayed = graphs.hidden(decode, None)
            return difference("a replay", replayed, eager.hidden(decode, None), replayed.dtype)
    finally:
        if adapted is not None:
            model.bank.clear(adapted.slot)


def _random_adapter(model: PackedModel) -> Adapter:
    """Rank 1 on every slice of the blocks, all reading the same two vectors."""
    layout = model.layout
    slices = {index: name for name, index in layout.slices.items() if name != LM_HEAD}
    widest = max(max(layout.modules[name].shape) for name in slices.values())
    size = widest + -widest % 16
    table = np.full((len(layout.slices), len(Column)), ABSENT, np.int64)
    table[:, Column.RANK] = 0
    table[list(slices), : Column.GAIN] = (1, 0, size)
    weights = torch.randn(2, size, generator=torch.Generator().manual_seed(0))
    weights *= torch.tensor([[size**-0.5], [0.5]])
    flat = weights.flatten().to(model.kernels.dtype)
    return Adapter("self-check", flat, table, {}, layout.vocab_size, None, {})
