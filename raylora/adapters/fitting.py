"""Fit one module's Change to the base's weights: a row of the kernel table, a Patch, or both."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from raylora.adapters.adapter import Patch
from raylora.adapters.change import Change
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.adapters.packing import Packer
from raylora.kernels.interface import ABSENT, Column

# (module, "weight" or "bias") -> the base's tensor on the CPU; a linear's weight as [out, in].
BaseWeights = Callable[[str, str], torch.Tensor]

# Large weights are compared and measured in pieces of this many elements, to bound temporaries.
_PIECE = 1 << 22
# An untrained DoRA magnitude misses the base's norm by rounding alone.
_NO_GAIN = 1e-5


class Fitter:
    """Builds an adapter's table and patches. Plain LoRA never reads the base's weights."""

    def __init__(self, layout: ModelLayout, base: BaseWeights, vocab_size: int) -> None:
        self._layout = layout
        self._base = base
        self._vocab_size = vocab_size
        self._with_rows: tuple[object, object, torch.Tensor] = (None, None, torch.empty(0))
        self.packer = Packer()
        self.patches: dict[str, Patch] = {}
        self.table = np.full((len(layout.slices), len(Column)), ABSENT, dtype=np.int64)
        self.table[:, Column.RANK] = 0
        self.has_effect = vocab_size != layout.vocab_size

    def add(self, name: str, change: Change) -> None:
        spec = self._layout.modules[name]
        if spec.in_checkpoint and (change.weight is not None or change.bias is not None):
            change = self._without_copies(name, change)
        gain = None if change.magnitude is None else self._gain(name, change)
        self.has_effect = self.has_effect or self._changes_output(name, change, gain)

        if self._needs_dense(name, change):
            self._add_dense(name, change, gain)
        elif spec.kind == "embedding":
            self._add_embedding(name, change, gain)
        elif spec.kind == "linear":
            self._add_linear(name, change, gain)
        elif change.bias is not None:
            self.patches[name] = Patch({"bias": self.packer.add(change.bias)})

    def _without_copies(self, name: str, change: Change) -> Change:
        """Drop saved tensors that equal the base's, so that they cost neither memory nor time."""
        if change.weight is not None and _equal(change.weight, self._base_weight(name)):
            change = replace(change, weight=None)
        if change.bias is not None and _equal(change.bias, self._base(name, "bias")):
            change = replace(change, bias=None)
        return change

    def _changes_output(self, name: str, change: Change, gain: torch.Tensor | None) -> bool:
        if change.weight is not None or change.bias is not None or change.lora_has_effect:
            return True
        if gain is not None and gain.abs().max() > _NO_GAIN:
            return True
        ids = list(change.token_ids)
        return change.rows is not None and not _equal(change.rows, self._base_weight(name)[ids])

    def _needs_dense(self, name: str, change: Change) -> bool:
        layout, spec = self._layout, self._layout.modules[name]
        if change.weight is not None:
            return True
        if spec.kind == "embedding":
            return name == layout.token_embedding and self._vocab_size > layout.vocab_size
        if name == LM_HEAD and self._vocab_size != layout.vocab_size:
            return True
        if spec.kind == "linear" and change.rows is not None:
            # A patch's rows give whole logits, which leaves no place for a bias.
            return name != LM_HEAD or spec.has_bias or change.lora_bias is not None
        return spec.kind == "head" and (change.a is not None or change.rows is not None)

    def _add_linear(self, name: str, change: Change, gain: torch.Tensor | None) -> None:
        row = self.table[self._layout.slices[name]]
        if change.a is not None and change.b is not None:
            row[Column.RANK] = change.rank
            row[Column.A] = self.packer.add(change.a).offset
            row[Column.B] = self.packer.add(change.b.T, change.scale).offset
        if gain is not None:
            row[Column.GAIN] = self.packer.add(gain).offset
        if (shift := self._shift(name, change, gain)) is not None:
            row[Column.SHIFT] = self.packer.add(shift).offset
        if change.rows is not None:
            rows, ids = change.rows, list(change.token_ids)
            if change.a is not None and change.b is not None:
                rows = rows.float().addmm(
                    change.b[ids].float(), change.a.float(), alpha=change.scale
                )
            if gain is not None:
                rows = rows * (1 + gain[ids, None])
            self.patches[name] = Patch({"rows": self.packer.add(rows)}, change.token_ids)

    def _shift(self, name: str, change: Change, gain: torch.Tensor | None) -> torch.Tensor | None:
        """The kernels scale the base's bias by DoRA's gain, and PEFT does not: take that back."""
        terms = []
        if change.lora_bias is not None:
            terms.append(change.lora_bias.float() * change.scale)
        if change.bias is not None:
            terms.append(change.bias.float() - self._base(name, "bias").float())
        if gain is not None and self._layout.modules[name].has_bias:
            terms.append(-gain * self._base(name, "bias").float())
        return torch.stack(terms).sum(0) if terms else None

    def _add_embedding(self, name: str, change: Change, gain: torch.Tensor | None) -> None:
        regions = {}
        if change.a is not None and change.b is not None:
            regions["lora_a"] = self.packer.add(change.b)
            regions["lora_b"] = self.packer.add(change.a, change.scale)
        if gain is not None:
            regions["gain"] = self.packer.add(gain)
        if change.rows is not None:
            regions["rows"] = self.packer.add(change.rows)
        if regions:
            self.patches[name] = Patch(regions, change.token_ids)

    def _add_dense(self, name: str, change: Change, gain: torch.Tensor | None) -> None:
        spec = self._layout.modules[name]
        weight = self._replaced_weight(name, change)
        if change.a is not None and change.b is not None:
            weight = weight.float().addmm(change.b.float(), change.a.float(), alpha=change.scale)
        if gain is not None:
            weight = weight * (1 + (gain if spec.kind == "embedding" else gain[:, None]))
        regions = {"weight": self.packer.add(weight)}

        bias = change.bias
        if change.lora_bias is not None:
            if bias is None and spec.has_bias:
                bias = self._base(name, "bias")
            bias = change.lora_bias.float() * change.scale + (0 if bias is None else bias)
        if bias is not None:
            regions["bias"] = self.packer.add(bias)
        self.patches[name] = Patch(regions)

    def _gain(self, name: str, change: Change) -> torch.Tensor:
        """DoRA's factor less one: magnitude / the length of each output feature's weights."""
        assert change.a is not None and change.b is not None and change.magnitude is not None
        weight, a, b = self._replaced_weight(name, change), change.a.float(), change.b.float()
        if self._layout.modules[name].kind == "embedding":
            weight, a, b = weight.T, b.T, a.T
        step = max(1, _PIECE // weight.shape[1])
        lengths = [
            piece.float().addmm(b_piece, a, alpha=change.scale).norm(dim=1)
            for piece, b_piece in zip(weight.split(step), b.split(step), strict=True)
        ]
        return change.magnitude.float() / torch.cat(lengths) - 1

    def _replaced_weight(self, name: str, change: Change) -> torch.Tensor:
        """The weight that LoRA is added to."""
        weight = self._base_weight(name) if change.weight is None else change.weight
        if change.rows is None:
            return weight
        # The two sides of a tied base have the same tensors, and then share the result.
        if self._with_rows[0] is change.weight and self._with_rows[1] is change.rows:
            return self._with_rows[2]
        # Tokens past the base's last are all among the rows: parsing has seen to that.
        count = max(len(weight), max(change.token_ids) + 1)
        replaced = torch.empty(count, weight.shape[1])
        replaced[: len(weight)] = weight
        replaced[list(change.token_ids)] = change.rows.float()
        self._with_rows = (change.weight, change.rows, replaced)
        return replaced

    def _base_weight(self, name: str) -> torch.Tensor:
        weight = self._base(name, "weight")
        per_token = name in (self._layout.token_embedding, LM_HEAD)
        return weight[: self._vocab_size] if per_token else weight


def _equal(saved: torch.Tensor, base: torch.Tensor) -> bool:
    """Equal at the precision that the base is held in."""
    if saved.shape != base.shape:
        return False
    step = max(1, _PIECE * len(base) // base.numel())
    pieces = zip(saved.split(step), base.split(step), strict=True)
    return all(torch.equal(one.to(base.dtype), other) for one, other in pieces)
