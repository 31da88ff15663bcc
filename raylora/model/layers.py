"""The layers that stand in for transformers' own, each applying every row's adapter."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from raylora.kernels.interface import DenseWeight, Kernels, LinearCall
from raylora.kernels.operands import Site
from raylora.kernels.transfer import upload
from raylora.model.step import ForwardContext, Run


class LoRALinear(nn.Module):
    """One or more linear modules that read the same input, run as one matmul."""

    def __init__(
        self,
        names: Sequence[str],
        weights: Sequence[torch.Tensor],
        biases: Sequence[torch.Tensor | None],
        first_slice: int,
        kernels: Kernels,
        context: ForwardContext,
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.context = context
        self.site = Site(first_slice, tuple(len(weight) for weight in weights))
        stops = accumulate(self.site.widths)
        self.columns = {
            name: slice(stop - width, stop)
            for name, width, stop in zip(names, self.site.widths, stops, strict=True)
        }
        joined = weights[0] if len(weights) == 1 else torch.cat(list(weights))
        self.packed = kernels.pack(joined)
        self.bias: torch.Tensor | None = None
        if any(bias is not None for bias in biases):
            parts = [
                weight.new_zeros(len(weight)) if bias is None else bias
                for weight, bias in zip(weights, biases, strict=True)
            ]
            self.bias = torch.cat(parts).to(kernels.device, kernels.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        step = self.context.step
        rows = x.reshape(-1, x.shape[-1])
        y = self.packed.linear(rows, self.bias, self.site, step.lora)
        if step.patches:
            for name, columns in self.columns.items():
                for start, stop, _, held in step.patches.get(name, ()):
                    patch = held.patch(name)
                    bias = patch.get("bias", None if self.bias is None else self.bias[columns])
                    y[start:stop, columns] = F.linear(rows[start:stop], patch["weight"], bias)
        return y.view(*x.shape[:-1], -1)

    @property
    def is_patched(self) -> bool:
        """Whether an adapter in this step replaces one of its modules. `call` knows no such."""
        patches = self.context.step.patches
        return bool(patches) and not patches.keys().isdisjoint(self.columns)

    def call(self, rows: torch.Tensor) -> LinearCall:
        return LinearCall(self.packed, rows, self.bias, self.site, self.context.step.lora)

    def added_to(self, residual: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """`residual + self(x)`. It may overwrite `residual`."""
        rows, before = x.reshape(-1, x.shape[-1]), residual.view(-1, residual.shape[-1])
        if self.is_patched:
            return (before + self(rows)).view(residual.shape)
        return self.kernels.linear_add(self.call(rows), before).view(residual.shape)

    def base_tensor(self, name: str, parameter: str) -> torch.Tensor:
        columns = self.columns[name]
        if parameter == "bias":
            assert self.bias is not None
            return self.bias[columns]
        if isinstance(self.packed, DenseWeight):
            return self.packed.weight[columns]
        indices = torch.arange(columns.start, columns.stop, device=self.kernels.device)
        return self.packed.rows(indices)


class SharedProjection:
    """Lets model code call q, k and v one by one while their fused matmul runs once."""

    def __init__(self, linear: LoRALinear) -> None:
        self.linear = linear
        self._input: torch.Tensor | None = None
        self._unread: dict[str, torch.Tensor] = {}

    def take(self, name: str, x: torch.Tensor) -> torch.Tensor:
        if x is not self._input or name not in self._unread:
            parts = self.linear(x).split(self.linear.site.widths, dim=-1)
            self._unread = dict(zip(self.linear.columns, parts, strict=True))
        part = self._unread.pop(name)
        self._input = x if self._unread else None
        return part


class ProjectionPart(nn.Module):
    def __init__(self, shared: SharedProjection, name: str) -> None:
        super().__init__()
        self.shared = shared
        self.name = name

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.shared.take(self.name, x)


class GELU(nn.Module):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.kernels.gelu(x.reshape(-1, x.shape[-1])).view(x.shape)


class Norm(nn.Module):
    """An RMS norm or a layer norm, whose parameters an adapter may replace."""

    def __init__(
        self,
        name: str,
        base: Any,
        offset: float,
        token_dim: int,
        kernels: Kernels,
        context: ForwardContext,
    ) -> None:
        super().__init__()
        self.name = name
        self.offset = offset
        self.token_dim = token_dim
        self.kernels = kernels
        self.context = context
        self.centres = isinstance(base, nn.LayerNorm)
        self.eps: float = base.eps if hasattr(base, "eps") else base.variance_epsilon
        self.base = {key: adopt(value, kernels) for key, value in base.named_parameters()}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self._normalise(x, self.base)
        for start, stop, _, held in self.context.step.patches.get(self.name, ()):
            rows = (self.token_dim if x.ndim > 2 else 0, start, stop - start)
            patched = self._normalise(x.narrow(*rows), self.base | held.patch(self.name))
            y.narrow(*rows).copy_(patched)
        return y

    def _normalise(self, x: torch.Tensor, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        weight, rows = tensors["weight"], x.reshape(-1, x.shape[-1])
        if self.centres:
            normed = self.kernels.layer_norm(rows, weight, tensors.get("bias"), self.eps)
            return normed.view(x.shape)
        return self.kernels.rms_norm(rows, weight, self.eps, self.offset).view(x.shape)

    def base_tensor(self, name: str, parameter: str) -> torch.Tensor:
        return self.base[parameter]


class Embedding(nn.Module):
    """A lookup table, which may be the `lm_head` that it is tied to."""

    def __init__(
        self,
        name: str,
        base: Any,
        tied: LoRALinear | None,
        kernels: Kernels,
        context: ForwardContext,
    ) -> None:
        super().__init__()
        self.name = name
        self.kernels = kernels
        self.context = context
        self.size: int = base.num_embeddings
        self.packed = tied.packed if tied else DenseWeight(adopt(base.weight, kernels), kernels)
        self.scale: float | None = None
        if hasattr(base, "embed_scale"):  # That buffer is rounded to the checkpoint's type.
            self.scale = float(torch.tensor(base.scalar_embed_scale, dtype=kernels.dtype))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        flat = ids.reshape(-1)
        runs = self.context.step.patches.get(self.name, ())
        # Ids past the base's table belong to adapters that bring their own.
        y = self.packed.rows(flat.clamp(max=self.size - 1) if runs else flat)
        for run in runs:
            rows = slice(run.start, run.stop)
            y[rows] = self._patched(flat[rows], y[rows], run)
        if self.scale is not None:
            y = y * self.scale
        return y.view(*ids.shape, -1)

    def _patched(self, ids: torch.Tensor, y: torch.Tensor, run: Run) -> torch.Tensor:
        patch = run.held.patch(self.name)
        if "weight" in patch:
            return F.embedding(ids, patch["weight"])
        if "lora_a" in patch:
            y = y + F.embedding(ids, patch["lora_a"]) @ patch["lora_b"]
        if "gain" in patch:
            y = y + y * patch["gain"]
        if "rows" in patch:
            matched, which = (ids[:, None] == replaced_tokens(run, self.name)).max(dim=1)
            y = torch.where(matched[:, None], patch["rows"][which], y)
        return y

    def base_tensor(self, name: str, parameter: str) -> torch.Tensor:
        if isinstance(self.packed, DenseWeight):
            return self.packed.weight
        return self.packed.rows(torch.arange(self.size, device=self.kernels.device))


def adopt(parameter: torch.Tensor, kernels: Kernels) -> torch.Tensor:
    """A copy on the kernels' device and in their type, which no longer maps the checkpoint."""
    return parameter.data.to(kernels.device, kernels.dtype, copy=True)


def replaced_tokens(run: Run, module: str) -> torch.Tensor:
    return upload(run.held.patches[module].token_ids, run.held.weights.device)
