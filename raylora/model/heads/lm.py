"""The head of generate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F

from raylora.adapters.adapter import Adapter
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.kernels.operands import ABSENT, Column
from raylora.kernels.transfer import upload
from raylora.model.heads.head import Head
from raylora.model.layers import replaced_tokens
from raylora.model.packed import PackedModel
from raylora.model.step import Run, patches_of, segments_of

_ALIGNED_WIDTH = 16


@dataclass(frozen=True)
class LMHead(Head):
    model: PackedModel
    # Whether it is the base's own, as it is under most adapters.
    plain: bool = True

    def for_adapter(self, adapter: Adapter) -> Self:
        layout = self.model.layout
        is_own = changes_lm_head(adapter, layout) or adapter.vocab_size != layout.vocab_size
        return replace(self, plain=False) if is_own else self

    def logits(self, hidden: torch.Tensor, runs: Sequence[Run]) -> torch.Tensor:
        """float32 [rows, at least their largest vocabulary], with -inf past a row's own."""
        model, group = self.model, self.model.group
        width = max(model.layout.vocab_size, *(run.held.vocab_size for run in runs))
        if model.kernels.invariant is not None and model.kernels.draw is not None:
            # A neighbour may widen the table, and Triton would compile another draw for that.
            width += -width % _ALIGNED_WIDTH
        if cut := model.description.sharding.cuts.get(LM_HEAD):
            columns = cut.ending_at(width)
            logits = group.all_gather(self._own(hidden, runs, columns.width(group.rank)), columns)
        else:
            logits = self._own(hidden, runs, width)
        config, family = model.description.config, model.description.family
        if family.logits_divisor:
            logits.div_(getattr(config, family.logits_divisor))
        if family.logits_softcap and (cap := getattr(config, family.logits_softcap)):
            logits.div_(cap).tanh_().mul_(cap)
        for start, stop, _, held in runs:
            if held.vocab_size < logits.shape[1]:
                logits[start:stop, held.vocab_size :] = -torch.inf
        return logits

    def rows(self, tokens: Sequence[int]) -> torch.Tensor:
        """float32: the base's weights for these tokens."""
        model, head = self.model, self.model.layers.lm_head
        assert head is not None
        cut, device = model.description.sharding.cuts.get(LM_HEAD), model.kernels.device
        if cut is None:
            return head.packed.rows(upload(tokens, device)).float()
        (own,) = cut.spans[model.group.rank]
        places = upload([token - own.start if token in own else 0 for token in tokens], device)
        is_own = upload([[token in own] for token in tokens], device, np.float32)
        return model.group.all_reduce(head.packed.rows(places).float() * is_own)

    def _own(self, hidden: torch.Tensor, runs: Sequence[Run], width: int) -> torch.Tensor:
        """This rank's `width` columns."""
        model, head = self.model, self.model.layers.lm_head
        assert head is not None
        plan = model.kernels.plan_lora(segments_of(runs), model.bank)
        logits = head.packed.linear(hidden, head.bias, head.site, plan).float()
        if (added := width - logits.shape[1]) > 0:
            logits = F.pad(logits, (0, added))
        for run in patches_of(runs).get(LM_HEAD, ()):
            rows, patch = slice(run.start, run.stop), run.held.patch(LM_HEAD)
            if "weight" in patch:
                own = F.linear(hidden[rows], patch["weight"], patch.get("bias", head.bias))
                logits[rows, : own.shape[1]] = own
            elif "rows" in patch:
                own = F.linear(hidden[rows], patch["rows"]).float()
                logits[rows].index_copy_(1, replaced_tokens(run, LM_HEAD), own)
        return logits


def changes_lm_head(adapter: Adapter, layout: ModelLayout) -> bool:
    rank, *offsets = adapter.table[layout.slices[LM_HEAD], [Column.RANK, Column.GAIN, Column.SHIFT]]
    return bool(LM_HEAD in adapter.patches or rank or offsets != [ABSENT, ABSENT])
