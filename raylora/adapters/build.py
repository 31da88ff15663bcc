"""From an adapter's files to an Adapter for one base model: exact, or an AdapterError."""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from cachetools import LRUCache, cached

from raylora.adapters.adapter import Adapter, ModuleDelta, Patch, Region
from raylora.adapters.files import CONFIG_FILE, WEIGHTS_FILES, AdapterFiles
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.adapters.peft.format import ParsedAdapter, parse_adapter
from raylora.adapters.peft.tensor_file import is_finite
from raylora.errors import AdapterError, some_of
from raylora.kernels.operands import ABSENT, Column

# (module, "weight" or "bias") -> the base's tensor, on its device; a linear's weight as [out, in].
BaseWeights = Callable[[str, str], torch.Tensor]
# (a linear module, a, b, scale) -> `row_lengths` of its weight, for a base that lies in parts.
RowLengths = Callable[[str, torch.Tensor, torch.Tensor, float], torch.Tensor]
# Large weights are compared and measured in pieces of this many elements, to bound temporaries.
_PIECE = 1 << 22
# An untrained DoRA magnitude misses the base's norm by rounding alone.
_NO_GAIN = 1e-5
# In elements. The kernels rely on it for vector loads.
ALIGNMENT = 16
_ALL_ROWS = "", "its rows"


@torch.no_grad()
def load_adapter(
    files: AdapterFiles,
    layout: ModelLayout,
    base: BaseWeights,
    dtype: torch.dtype,
    max_rank: int | None,
    lengths: RowLengths | None = None,
) -> Adapter:
    parsed = parse_adapter(files, layout)
    if max_rank is not None and (rank := max(parsed.ranks, default=0)) > max_rank:
        raise AdapterError(
            f"its rank, {rank}, is above max_lora_rank={max_rank}; raise that or leave it unset"
        )
    deltas = dict(parsed.deltas)
    if parsed.vocab_size != layout.vocab_size and LM_HEAD in layout.modules:
        # A smaller vocabulary cuts the base's head short.
        deltas.setdefault(LM_HEAD, ModuleDelta())
    builder = AdapterBuilder(layout, base, parsed.vocab_size, lengths)
    for name, delta in deltas.items():
        builder.add(name, delta)
    if parsed.config.invocation and builder.patches:
        raise AdapterError(
            f"it is an activated LoRA, and its copy of {some_of(builder.patches)} differs from the "
            "base's, which the tokens before its invocation run on; use the base it was trained on"
        )
    adapter = _finish(files, parsed, builder, dtype)

    for warning in parsed.warnings:
        _warn_once(warning, f"adapter {files.location}: {warning}")
    if not builder.has_effect:
        where, rows = (" in the text model", "rows without images") if parsed.tower else _ALL_ROWS
        _warn_once(
            f"{files.location} {files.digest}",
            f"adapter {files.location} changes nothing{where}, so {rows} equal the base model's: "
            f"{parsed.why_no_effect}",
        )
    return replace(adapter, invocation=parsed.config.invocation)


class _NeedsBaseError(Exception):
    pass


def _no_weights(module: str, parameter: str) -> torch.Tensor:
    raise _NeedsBaseError(f"{module}.{parameter}")


def judge_adapter(
    files: AdapterFiles, layout: ModelLayout, dtype: torch.dtype, max_rank: int | None
) -> Adapter:
    """As `load_adapter`, or as `load_without_base` for one that takes the base's weights."""
    with suppress(_NeedsBaseError):
        return load_adapter(files, layout, _no_weights, dtype, max_rank)
    return load_without_base(files, parse_adapter(files, layout), layout, dtype)


def load_without_base(
    files: AdapterFiles,
    parsed: ParsedAdapter,
    layout: ModelLayout,
    dtype: torch.dtype = torch.float32,
) -> Adapter:
    """To be judged and never run: it lacks all that would take the base's weights to build."""
    builder = AdapterBuilder(layout, _no_weights, layout.vocab_size)
    for name, delta in parsed.deltas.items():
        if name in layout.slices:
            builder.add(name, ModuleDelta(a=delta.a, b=delta.b, scale=delta.scale))
    return _finish(files, parsed, builder, dtype)


def _finish(
    files: AdapterFiles, parsed: ParsedAdapter, builder: "AdapterBuilder", dtype: torch.dtype
) -> Adapter:
    weights = builder.packer.pack(dtype)
    if not is_finite(weights):
        raise AdapterError(
            f"its weights, once scaled, are not finite in {str(dtype).removeprefix('torch.')}; "
            "check lora_alpha, or run with dtype bfloat16 or float32"
        )
    return Adapter(
        digest=files.digest,
        weights=weights,
        table=builder.table,
        patches=builder.patches,
        vocab_size=parsed.vocab_size,
        label_names=parsed.label_names,
        num_labels=parsed.num_labels,
        tower=parsed.tower,
        side_files={
            name: data
            for name, data in files.contents.items()
            if name != CONFIG_FILE and name not in WEIGHTS_FILES
        },
    )


@cached(LRUCache(1 << 14), key=lambda about, _: about, lock=threading.Lock())
def _warn_once(about: str, message: str) -> None:
    """However many adapters it is true of, and however often one is evicted and loaded again."""
    logging.getLogger("raylora").warning(message)


class AdapterBuilder:
    """Builds an adapter's table and patches. Plain LoRA never reads the base's weights."""

    def __init__(
        self,
        layout: ModelLayout,
        base: BaseWeights,
        vocab_size: int,
        lengths: RowLengths | None = None,
    ) -> None:
        self._lengths = lengths
        self._layout = layout
        self._on_device = base
        self._vocab_size = vocab_size
        self._with_rows: tuple[object, object, torch.Tensor] = (None, None, torch.empty(0))
        self.packer = Packer()
        self.patches: dict[str, Patch] = {}
        self.table = np.full((len(layout.slices), len(Column)), ABSENT, dtype=np.int64)
        self.table[:, Column.RANK] = 0
        self.has_effect = vocab_size != layout.vocab_size

    def add(self, name: str, delta: ModuleDelta) -> None:
        spec = self._layout.modules[name]
        if spec.in_checkpoint and (delta.weight is not None or delta.bias is not None):
            delta = self._without_copies(name, delta)
        gain = None if delta.magnitude is None else self._gain(name, delta)
        self.has_effect = self.has_effect or self._changes_output(name, delta, gain)

        if self._needs_dense(name, delta):
            self._add_dense(name, delta, gain)
        elif spec.kind == "embedding":
            self._add_embedding(name, delta, gain)
        elif name in self._layout.slices:
            self._add_linear(name, delta, gain)
        elif delta.bias is not None:
            self.patches[name] = Patch({"bias": self.packer.add(delta.bias)})

    def _without_copies(self, name: str, delta: ModuleDelta) -> ModuleDelta:
        """Drop saved tensors that equal the base's, so that they cost neither memory nor time."""
        if delta.weight is not None and _equal(delta.weight, self._base_weight(name)):
            delta = replace(delta, weight=None)
        if delta.bias is not None and _equal(delta.bias, self._base(name, "bias")):
            delta = replace(delta, bias=None)
        return delta

    def _changes_output(self, name: str, delta: ModuleDelta, gain: torch.Tensor | None) -> bool:
        if delta.weight is not None or delta.bias is not None or delta.lora_has_effect:
            return True
        if gain is not None and gain.abs().max() > _NO_GAIN:
            return True
        ids = list(delta.token_ids)
        return delta.rows is not None and not _equal(delta.rows, self._base_weight(name)[ids])

    def _needs_dense(self, name: str, delta: ModuleDelta) -> bool:
        layout, spec = self._layout, self._layout.modules[name]
        if delta.weight is not None:
            return True
        if spec.kind == "embedding":
            return name == layout.token_embedding and self._vocab_size > layout.vocab_size
        if name == LM_HEAD and self._vocab_size != layout.vocab_size:
            return True
        if spec.kind == "linear" and delta.rows is not None:
            # A patch's rows give whole logits, which leaves no place for a bias.
            return name != LM_HEAD or spec.has_bias or delta.lora_bias is not None
        return spec.kind == "head" and (delta.a is not None or delta.rows is not None)

    def _add_linear(self, name: str, delta: ModuleDelta, gain: torch.Tensor | None) -> None:
        row = self.table[self._layout.slices[name]]
        if delta.a is not None and delta.b is not None:
            row[Column.RANK] = delta.rank
            row[Column.A] = self.packer.add(delta.a).offset
            row[Column.B] = self.packer.add(delta.b.mT, delta.scale).offset
        if gain is not None:
            row[Column.GAIN] = self.packer.add(gain).offset
        if (shift := self._shift(name, delta, gain)) is not None:
            row[Column.SHIFT] = self.packer.add(shift).offset
        if delta.rows is not None:
            rows, ids = delta.rows, list(delta.token_ids)
            if delta.a is not None and delta.b is not None:
                rows = rows.float().addmm(delta.b[ids].float(), delta.a.float(), alpha=delta.scale)
            if gain is not None:
                rows = rows * (1 + gain[ids, None])
            self.patches[name] = Patch({"rows": self.packer.add(rows)}, delta.token_ids)

    def _shift(
        self, name: str, delta: ModuleDelta, gain: torch.Tensor | None
    ) -> torch.Tensor | None:
        """The kernels scale the base's bias by DoRA's gain, and PEFT does not: take that back."""
        terms = []
        if delta.lora_bias is not None:
            terms.append(delta.lora_bias.float() * delta.scale)
        if delta.bias is not None:
            terms.append(delta.bias.float() - self._base(name, "bias").float())
        if gain is not None and self._layout.modules[name].has_bias:
            terms.append(-gain * self._base(name, "bias").float())
        return torch.stack(terms).sum(0) if terms else None

    def _add_embedding(self, name: str, delta: ModuleDelta, gain: torch.Tensor | None) -> None:
        regions = {}
        if delta.a is not None and delta.b is not None:
            regions["lora_a"] = self.packer.add(delta.b)
            regions["lora_b"] = self.packer.add(delta.a, delta.scale)
        if gain is not None:
            regions["gain"] = self.packer.add(gain)
        if delta.rows is not None:
            regions["rows"] = self.packer.add(delta.rows)
        if regions:
            self.patches[name] = Patch(regions, delta.token_ids)

    def _add_dense(self, name: str, delta: ModuleDelta, gain: torch.Tensor | None) -> None:
        spec = self._layout.modules[name]
        weight = self._replaced_weight(name, delta)
        if delta.a is not None and delta.b is not None:
            weight = weight.float().addmm(delta.b.float(), delta.a.float(), alpha=delta.scale)
        if gain is not None:
            weight = weight * (1 + (gain if spec.kind == "embedding" else gain[:, None]))
        regions = {"weight": self.packer.add(weight)}

        bias = delta.bias
        if delta.lora_bias is not None:
            if bias is None and spec.has_bias:
                bias = self._base(name, "bias")
            bias = delta.lora_bias.float() * delta.scale + (0 if bias is None else bias)
        if bias is not None:
            regions["bias"] = self.packer.add(bias)
        self.patches[name] = Patch(regions)

    def _gain(self, name: str, delta: ModuleDelta) -> torch.Tensor:
        """DoRA's factor less one: magnitude / the length of each output feature's weights."""
        assert delta.a is not None and delta.b is not None and delta.magnitude is not None
        a, b, kind = delta.a, delta.b, self._layout.modules[name].kind
        if delta.weight is not None or delta.rows is not None:
            weight = self._replaced_weight(name, delta)
        elif self._lengths is not None and kind == "linear" and name != LM_HEAD:
            return delta.magnitude.float() / self._lengths(name, a, b, delta.scale) - 1
        else:
            # Measured where it lies: from a GPU, each load would copy the whole base to the host.
            weight = self._within_vocabulary(name, self._on_device(name, "weight"))
        if kind == "embedding":
            weight, a, b = weight.T, b.T, a.T
        return delta.magnitude.float() / row_lengths(weight, a, b, delta.scale) - 1

    def _replaced_weight(self, name: str, delta: ModuleDelta) -> torch.Tensor:
        """The weight that LoRA is added to."""
        weight = self._base_weight(name) if delta.weight is None else delta.weight
        if delta.rows is None:
            return weight
        # The two sides of a tied base have the same tensors, and then share the result.
        if self._with_rows[0] is delta.weight and self._with_rows[1] is delta.rows:
            return self._with_rows[2]
        # Tokens past the base's last are all among the rows: parsing has seen to that.
        count = max(len(weight), max(delta.token_ids) + 1)
        replaced = torch.empty(count, weight.shape[1], dtype=torch.float32)
        replaced[: len(weight)] = weight
        replaced[list(delta.token_ids)] = delta.rows.float()
        self._with_rows = (delta.weight, delta.rows, replaced)
        return replaced

    def _base(self, name: str, parameter: str) -> torch.Tensor:
        return self._on_device(name, parameter).cpu()

    def _base_weight(self, name: str) -> torch.Tensor:
        return self._within_vocabulary(name, self._base(name, "weight"))

    def _within_vocabulary(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        per_token = name in (self._layout.token_embedding, LM_HEAD)
        return weight[: self._vocab_size] if per_token else weight


def row_lengths(
    weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float
) -> torch.Tensor:
    """Of `weight + scale * b @ a`: computed on the weight's device, and returned on the host."""
    a, b = a.to(weight.device).float(), b.to(weight.device).float()
    step = max(1, _PIECE // weight.shape[1])
    lengths = [
        piece.float().addmm(b_piece, a, alpha=scale).norm(dim=1)
        for piece, b_piece in zip(weight.split(step), b.split(step), strict=True)
    ]
    return torch.cat(lengths).cpu()


def _equal(saved: torch.Tensor, base: torch.Tensor) -> bool:
    """Equal at the precision that the base is held in."""
    if saved.shape != base.shape:
        return False
    step = max(1, _PIECE * len(base) // base.numel())
    pieces = zip(saved.split(step), base.split(step), strict=True)
    return all(torch.equal(one.to(base.dtype), other) for one, other in pieces)


class Packer:
    def __init__(self) -> None:
        self._pending: list[tuple[Region, torch.Tensor, float]] = []
        self._regions: dict[tuple[int, float], Region] = {}
        self._size = 0
        self._padded = False

    def add(self, tensor: torch.Tensor, scale: float = 1.0) -> Region:
        """Reserve room for `tensor * scale`. A tensor added twice (a tied one) lies once."""
        key = (id(tensor), scale)
        if key not in self._regions:
            self._regions[key] = region = Region(self._size, tuple(tensor.shape))
            self._pending.append((region, tensor, scale))
            padding = -tensor.numel() % ALIGNMENT
            self._size += tensor.numel() + padding
            self._padded |= padding > 0
        return self._regions[key]

    def pack(self, dtype: torch.dtype) -> torch.Tensor:
        allocate = torch.zeros if self._padded or not self._size else torch.empty
        weights = allocate(max(self._size, ALIGNMENT), dtype=dtype)
        for region, tensor, scale in self._pending:
            strides = [math.prod(region.shape[axis + 1 :]) for axis in range(tensor.ndim)]
            target = weights.as_strided(region.shape, strides, region.offset)
            if scale == 1:
                target.copy_(tensor)
            else:  # Scaled in float32, so that a 16-bit result is rounded only once.
                torch.mul(tensor.float(), scale, out=target)
        return weights
