"""The kernel interface in plain torch, on any device: slow, and easy to check by eye.

It is what the engine falls back on when the fast kernels fail their start-up check.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from raylora.kernels.interface import DenseWeight
from raylora.kernels.operands import (
    ABSENT,
    BASE_SLOT,
    NO_STATE,
    Activation,
    AttentionOptions,
    AttentionShape,
    Column,
    RelativeBias,
    Segments,
    Sequences,
    Site,
)
from raylora.kernels.unfused import UnfusedKernels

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


class _Routing(NamedTuple):
    """Pair `token * k + i` is the token's i-th expert."""

    expert_ids: torch.Tensor
    runs: list[_Run]


class _Experts(NamedTuple):
    weight: torch.Tensor

    def linear(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        index: int,
        routing: _Routing,
        by_token: bool,
    ) -> torch.Tensor:
        (experts, width, depth), k = self.weight.shape, routing.expert_ids.shape[1]
        x, ids = x.repeat_interleave(k, dim=0) if by_token else x, routing.expert_ids.flatten()
        y = x.new_empty(len(x), width)
        for expert in ids.unique().tolist():
            own_bias = None if bias is None else bias[expert]
            y[ids == expert] = F.linear(x[ids == expert], self.weight[expert], own_bias)
        for rows, weights, table in routing.runs:
            rank, a_at, b_at = table[index, : Column.GAIN].tolist()
            pairs = torch.arange(rows.start * k, rows.stop * k, device=x.device)
            for expert in ids[pairs].unique().tolist() if rank else ():
                a = weights[a_at:][: experts * rank * depth].view(experts, rank, depth)[expert]
                b = weights[b_at:][: experts * rank * width].view(experts, rank, width)[expert]
                own = pairs[ids[pairs] == expert]
                y[own] += x[own] @ a.T @ b
        return y


# A span's rows, and its row of `Sequences.states`.
_StateSpan = tuple[slice, list[int]]


class ReferenceKernels(UnfusedKernels):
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

    def pack_experts(self, weight: torch.Tensor) -> _Experts:
        return _Experts(weight.to(self.device, self.dtype).contiguous())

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

    def plan_states(self, sequences: Sequences) -> list[_StateSpan]:
        stops = np.cumsum(sequences.query_lens).tolist()
        rows = map(slice, [0, *stops], stops)
        return list(zip(rows, sequences.state_table().tolist(), strict=True))

    def route(self, expert_ids: torch.Tensor, experts: int, plan: list[_Run]) -> _Routing:
        return _Routing(expert_ids, plan)

    def combine(self, y: torch.Tensor, weights: torch.Tensor, routing: _Routing) -> torch.Tensor:
        return (y.view(*weights.shape, -1).float() * weights[..., None]).sum(1).to(y.dtype)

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
        sinks: torch.Tensor | None = None,
        bias: RelativeBias | None = None,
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
                added = None if bias is None else _bias(bias, rows, span.rows)
                out[rows] = _attend(q[rows].float(), keys, values, position, options, sinks, added)
        return out

    def causal_conv(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        silu: bool,
        states: torch.Tensor | None,
        plan: list[_StateSpan],
    ) -> torch.Tensor:
        y = torch.empty(x.shape, dtype=torch.float32, device=x.device)

        def advance(state: torch.Tensor, rows: slice) -> torch.Tensor:
            seen = torch.cat([state, x[rows]])
            y[rows] = (seen.float().unfold(0, len(weight), 1) * weight.T).sum(-1)
            return seen[len(seen) - len(state) :]

        _scan(advance, x.new_zeros(len(weight) - 1, x.shape[1]), states, plan)
        y = y if bias is None else y + bias
        return (F.silu(y) if silu else y).to(x.dtype)

    def gated_delta_rule(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        gates: torch.Tensor,
        states: torch.Tensor | None,
        plan: list[_StateSpan],
    ) -> torch.Tensor:
        (_, heads, dv), dk = v.shape, k.shape[2]
        q, k = (each.float().repeat_interleave(heads // k.shape[1], dim=1) for each in (q, k))
        q, k = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + 1e-6) for each in (q, k))
        decay = torch.exp(-gates[0].exp() * F.softplus(a.float() + gates[1]))[..., None, None]
        beta = b.float().sigmoid()[..., None, None]
        out = torch.empty(v.shape, dtype=v.dtype, device=v.device)

        def advance(state: torch.Tensor, rows: slice) -> torch.Tensor:
            state = state.view(heads, dk, dv)
            for t in range(rows.start, rows.stop):
                state = state * decay[t]
                state = state + k[t, ..., None] * beta[t] * (v[t, :, None] - k[t, :, None] @ state)
                out[t] = (q[t, :, None] @ state)[:, 0] * dk**-0.5
            return state.flatten(1)

        _scan(advance, q.new_zeros(heads, dk * dv), states, plan)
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


def _scan(
    advance: Callable[[torch.Tensor, slice], torch.Tensor],
    zeros: torch.Tensor,
    states: torch.Tensor | None,
    plan: list[_StateSpan],
) -> None:
    """Takes each span's state through its rows, and keeps it where `StateColumn` says."""
    for rows, (read, write, snapshot, after) in plan:
        state = zeros if states is None or read == NO_STATE else states[read]
        if states is not None and snapshot != NO_STATE:
            states[snapshot] = state = advance(state, slice(rows.start, rows.start + after))
            rows = slice(rows.start + after, rows.stop)
        if rows.start < rows.stop:
            state = advance(state, rows)
        if states is not None and write != NO_STATE:
            states[write] = state


def _bias(bias: RelativeBias, queries: slice, keys: slice) -> torch.Tensor:
    """[queries, keys, heads]"""
    device = bias.buckets.device
    i = torch.arange(queries.start, queries.stop, device=device)[:, None]
    j = torch.arange(keys.start, keys.stop, device=device)[None, :]
    bucket = bias.buckets[i - j + len(bias.buckets) // 2].long()
    added = bias.by_query[i, :, bucket].float()
    return added if bias.by_key is None else added + bias.by_key[j, :, bucket]


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    position: int,
    options: AttentionOptions,
    sinks: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """Consecutive queries, the first at `position`, over one sequence's keys and values."""
    # [key heads, their query heads, queries, keys]
    grouped = q.transpose(0, 1).reshape(k.shape[1], -1, q.shape[2])
    scores = (grouped @ k.permute(1, 2, 0)).unflatten(1, (-1, len(q))) * options.scale
    if bias is not None:
        scores += bias.permute(2, 0, 1).reshape(scores.shape)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    query_at = torch.arange(position, position + len(q), device=q.device)
    behind = query_at[:, None] - torch.arange(len(k), device=q.device)
    if options.causal:
        scores.masked_fill_(behind < 0, -torch.inf)
    if options.window:
        scores.masked_fill_(behind >= options.window, -torch.inf)
    if options.window_ahead:
        scores.masked_fill_(-behind >= options.window_ahead, -torch.inf)
    if sinks is not None:
        column = sinks.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, len(q), 1)
        scores = torch.cat([column, scores], dim=-1)
    shares = scores.softmax(-1)[..., -len(k) :].flatten(1, 2)
    return (shares @ v.transpose(0, 1)).reshape(-1, len(q), v.shape[2]).transpose(0, 1)


def difference(
    name: str, actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype
) -> str | None:
    """What to say if some row is further from `expected` than `dtype` explains."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
    allowed = max(8 * torch.finfo(dtype).eps, 1e-3)
    return None if error <= allowed else f"{name} is off by {error:.1%}, over {allowed:.1%}"
