"""Cuts a built adapter as the base is cut.

Of a column-parallel module a rank has all of A and its own columns of B; of a row-parallel one,
its own columns of A and all of B. Every shard has the same ranks and names the same patches, so
that all ranks take the same path through a step.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch.nn.functional as F

from raylora.adapters.adapter import Adapter, Patch, Region
from raylora.adapters.build import Packer
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.kernels.operands import ABSENT, Column
from raylora.model.sharding.cuts import Cut
from raylora.model.sharding.plan import Sharding

# (a tensor of the whole adapter, how it is cut if it is, on which axis) -> its place in the shard
_Keep = Callable[[Region, Cut | None, int], Region]


def shard_of(whole: Adapter, layout: ModelLayout, sharding: Sharding, rank: int) -> Adapter:
    packer = Packer()

    @cache  # The two sides of a tied model still share their tensor.
    def keep(region: Region, cut: Cut | None, axis: int) -> Region:
        tensor = region.view(whole.weights)
        if cut is not None and not len(tensor := cut.take(tensor, axis, rank)):
            # A vocabulary may end before this rank's part. Foreign tokens still look up row 0.
            tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, 1))
        return packer.add(tensor)

    table = whole.table.copy()
    for name, index in layout.slices.items():
        _cut_row(table[index], layout.modules[name].shape, sharding.cuts.get(name), rank, keep)
    patches = {}
    for name, patch in whole.patches.items():
        cut = sharding.cuts.get(name)
        if cut is not None and name in (layout.token_embedding, LM_HEAD):
            cut = cut.ending_at(whole.vocab_size)
        patches[name] = _cut_patch(patch, cut, rank, keep)
    return replace(whole, weights=packer.pack(whole.weights.dtype), table=table, patches=patches)


def _cut_row(
    row: np.ndarray, shape: tuple[int, ...], cut: Cut | None, rank: int, keep: _Keep
) -> None:
    *experts, outputs, inputs = shape
    of_inputs, of_outputs = (cut, None) if cut and cut.of_inputs else (None, cut)
    if of_inputs and rank:  # It is added once.
        row[Column.SHIFT] = ABSENT
    lora = (*experts, int(row[Column.RANK]))
    tensors = {
        Column.A: ((*lora, inputs), of_inputs),
        Column.B: ((*lora, outputs), of_outputs),
        Column.GAIN: ((outputs,), of_outputs),
        Column.SHIFT: ((outputs,), of_outputs),
    }
    for column, (own_shape, own_cut) in tensors.items():
        if row[column] != ABSENT:
            row[column] = keep(Region(int(row[column]), own_shape), own_cut, -1).offset


def _cut_patch(patch: Patch, cut: Cut | None, rank: int, keep: _Keep) -> Patch:
    if cut is None:
        whole = {name: keep(region, None, 0) for name, region in patch.tensors.items()}
        return Patch(whole, patch.token_ids)
    tensors, token_ids = {}, []
    for name, region in patch.tensors.items():
        if name == "rows":
            (tokens,) = cut.spans[rank]
            places = [place for place, token in enumerate(patch.token_ids) if token in tokens]
            token_ids = [patch.token_ids[place] - tokens.start for place in places]
            if places:
                picked = tuple(range(place, place + 1) for place in places)
                tensors[name] = keep(region, Cut((picked,) * (rank + 1)), 0)
        elif name in ("lora_b", "gain"):  # An embedding's, which have no row for each token.
            tensors[name] = keep(region, None, 0)
        elif not cut.of_inputs:
            tensors[name] = keep(region, cut, 0)
        elif name == "weight":
            tensors[name] = keep(region, cut, 1)
        elif not rank:
            tensors[name] = keep(region, None, 0)
    return Patch(tensors, tuple(token_ids))
