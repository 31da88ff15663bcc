"""The kernel interface in plain torch, on any device: slow, and easy to check by eye.

It is what the engine falls back on when the fast kernels fail their start-up check.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from raylora.kernels.interface import (
    ABSENT,
    BASE_SLOT,
    Activation,
    AttentionOptions,
    AttentionShape,
    Column,
    DenseWeight,
    Segments,
    Sequences,
    Site,
)

# Queries attend this many at a time, which bounds the score matrix of a long prompt.
_QUERY_CHUNK = 256


class ReferenceBank:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.entries: dict[int, tuple[torch.Tensor, np.ndarray]] = {}

    def place(
        self, slot: int, offset: int, weights: torch.Tensor, table: np.ndarray
    ) -> torch.Tensor:
        self.entries[slot] = (weights.to(self._device), table)
        return self.entries[slot][0]

    def clear(self, slot: int) -> None:
        self.entries.pop(slot, None)


class _Run(NamedTuple):
    rows: slice
    weights: torch.Tensor
    table: np.ndarray


class _Span(NamedTuple):
    rows: slice
    cached: int
    # Where each of the span's tokens, cached or new, lies in the cache. None without a cache.
    places: torch.Tensor | None


class _Cache(NamedTuple):
    keys: torch.Tensor  # [blocks * block_size, kv_heads, dim]
    values: torch.Tensor


class ReferenceKernels:
    name = "reference"

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.runs_ahead = self.device.type == "cuda"
        self._block_size = 0

    def new_bank(self, slots: int, slices: int, budget_bytes: int) -> ReferenceBank:
        return ReferenceBank(self.device)

    def new_cache(self, shape: AttentionShape, blocks: int, block_size: int) -> _Cache:
        self._block_size = block_size
        size = (2, blocks * block_size, shape.kv_heads, shape.head_dim)
        return _Cache(*torch.empty(size, dtype=self.dtype, device=self.device))

    def new_graphs(self, *_: object) -> None:
        return None

    def pack(self, weight: torch.Tensor) -> DenseWeight:
        return DenseWeight(weight.to(self.device, self.dtype).contiguous(), self)

    def plan_lora(self, segments: Segments, bank: ReferenceBank) -> list[_Run]:
        ends = np.cumsum(segments.lengths).tolist()
        runs = zip(ends, segments.lengths.tolist(), segments.slots.tolist(), strict=True)
        return [
            _Run(slice(end - length, end), *bank.entries[slot])
            for end, length, slot in runs
            if slot != BASE_SLOT
        ]

    def plan_attention(self, sequences: Sequences, shape: AttentionShape) -> list[_Span]:
        spans, start = [], 0
        lengths = zip(sequences.query_lens.tolist(), sequences.cached_lens.tolist(), strict=True)
        for index, (new, cached) in enumerate(lengths):
            places = None
            if sequences.block_tables is not None:
                block, within = np.divmod(np.arange(cached + new), self._block_size)
                first = sequences.block_tables[index, block].astype(np.int64) * self._block_size
                places = torch.from_numpy(first + within).to(self.device)
            spans.append(_Span(slice(start, start + new), cached, places))
            start += new
        return spans

    def add_lora(self, y: torch.Tensor, x: torch.Tensor, site: Site, plan: list[_Run]) -> None:
        for run in plan:
            parts = y[run.rows].split(list(site.widths), dim=1)
            for index, part in enumerate(parts, site.first_slice):
                _adapt(x[run.rows], part, run.weights, run.table[index].tolist())

    def attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cache: _Cache | None,
        plan: list[_Span],
        options: AttentionOptions,
    ) -> torch.Tensor:
        sources: list[tuple[torch.Tensor, torch.Tensor, slice | torch.Tensor]] = []
        for span in plan:
            if cache is None or span.places is None:
                sources.append((k, v, span.rows))
            else:
                cache.keys[span.places[span.cached :]] = k[span.rows]
                cache.values[span.places[span.cached :]] = v[span.rows]
                sources.append((cache.keys, cache.values, span.places))
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        for span, (keys, values, seen) in zip(plan, sources, strict=True):
            keys, values = keys[seen].float(), values[seen].float()
            for start in range(span.rows.start, span.rows.stop, _QUERY_CHUNK):
                rows = slice(start, min(start + _QUERY_CHUNK, span.rows.stop))
                position = span.cached + start - span.rows.start
                out[rows] = _attend(q[rows].float(), keys, values, position, options)
        return out

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float
    ) -> torch.Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (normed * (offset + weight.float())).to(x.dtype)

    def act_and_mul(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        gate, up = x.chunk(2, dim=-1)
        return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up

    def gelu(self, x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x)

    def rope(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        low, high = x.chunk(2, dim=-1)
        x.copy_(x * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None])


def _adapt(x: torch.Tensor, out: torch.Tensor, weights: torch.Tensor, row: list[int]) -> None:
    """Apply one slice of one adapter to the base's output, in place."""

    def stored(column: Column, rows: int, columns: int) -> torch.Tensor:
        return weights[row[column] : row[column] + rows * columns].view(rows, columns)

    rank, width = row[Column.RANK], out.shape[1]
    if rank:
        out += x @ stored(Column.A, rank, x.shape[1]).T @ stored(Column.B, rank, width)
    if row[Column.GAIN] != ABSENT:
        out += out * stored(Column.GAIN, 1, width)
    if row[Column.SHIFT] != ABSENT:
        out += stored(Column.SHIFT, 1, width)


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, position: int, options: AttentionOptions
) -> torch.Tensor:
    """Consecutive queries, the first at `position`, over one sequence's keys and values."""
    grouped = q.unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("ihgd,jhd->hgij", grouped, k) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    query_at = torch.arange(position, position + len(q), device=q.device)
    behind = query_at[:, None] - torch.arange(len(k), device=q.device)
    if options.causal:
        scores.masked_fill_(behind < 0, -torch.inf)
    if options.window:
        scores.masked_fill_(behind.abs() >= options.window, -torch.inf)
    return torch.einsum("hgij,jhd->ihgd", scores.softmax(-1), v).flatten(1, 2)


def difference(
    name: str, actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype
) -> str | None:
    """What to say if some row is further from `expected` than `dtype` explains."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
    allowed = max(8 * torch.finfo(dtype).eps, 1e-3)
    return None if error <= allowed else f"{name} is off by {error:.1%}, over {allowed:.1%}"
