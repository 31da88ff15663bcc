"""Checks for any `Kernels`, on any device, against formulas written out here in float64.

They share no code with a backend, `ReferenceKernels` included.
"""

import math

import numpy as np
import torch

from raylora.kernels.interface import DenseWeight
from raylora.kernels.operands import (
    ABSENT,
    BANK_ALIGNMENT,
    BASE_SLOT,
    AttentionOptions,
    AttentionShape,
    Column,
    RelativeBias,
    Segments,
    Sequences,
    Site,
)

MIXES = ("identical", "uniform", "zipf", "distinct")
# The largest error allowed, as a share of the expected result's largest entry.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype and actual.shape == expected.shape and actual.is_contiguous()
    error = (actual.cpu().double() - expected).abs().max()
    assert error <= TOLERANCE[dtype] * expected.abs().max(), f"off by {error:.3g}"


def noise(rng, dtype, *shape, scale=1.0):
    return torch.from_numpy(rng.standard_normal(shape, np.float32) * np.float32(scale)).to(dtype)


def strided(tensor, device, margin=16):
    """The same values on `device`, with NaN between the rows."""
    padded = torch.nn.functional.pad(tensor, (0, margin), value=math.nan)
    return padded.to(device)[..., : tensor.shape[-1]]


def flatten(tensors, table, dtype):
    """Joins them with NaN in the gaps, and puts each one's offset in its cell of `table`."""
    pieces = [torch.full((16,), math.nan, dtype=dtype)]
    for cell, tensor in tensors.items():
        table[cell] = sum(map(len, pieces))
        gap = torch.full((16 + -tensor.numel() % 16,), math.nan, dtype=dtype)
        pieces += [tensor.flatten(), gap]
    return torch.cat(pieces)


class RandomAdapter:
    """Flat weights and a table, with one rank per slice."""

    def __init__(self, rng, dtype, depth, widths, ranks, gain=False, shift=False):
        self.table = np.full((len(widths), len(Column)), ABSENT, np.int64)
        self.table[:, Column.RANK] = ranks
        self.tensors = {}
        for index, (width, rank) in enumerate(zip(widths, ranks, strict=True)):
            if rank:
                self.tensors[index, Column.A] = noise(rng, dtype, rank, depth, scale=depth**-0.5)
                self.tensors[index, Column.B] = noise(rng, dtype, rank, width, scale=rank**-0.5)
            if gain:
                self.tensors[index, Column.GAIN] = noise(rng, dtype, width, scale=0.3)
            if shift:
                self.tensors[index, Column.SHIFT] = noise(rng, dtype, width)
        self.weights = flatten(self.tensors, self.table, dtype)

    def apply(self, x, base, index):
        own = {column: t.double() for (at, column), t in self.tensors.items() if at == index}
        if Column.A in own:
            base = base + x @ own[Column.A].T @ own[Column.B]
        return base * (1 + own.get(Column.GAIN, 0)) + own.get(Column.SHIFT, 0)


def mixed_slots(mix, rows, adapters, seed=0):
    """A slot for each row, grouped as the engine packs them."""
    rng = np.random.default_rng(seed)
    if mix == "identical":
        return np.zeros(rows, int)
    if mix == "distinct":
        return rng.permutation(adapters)[:rows]
    odds = 1 / np.arange(1, adapters + 2) if mix == "zipf" else np.ones(adapters + 1)
    choices = [*range(adapters), BASE_SLOT]
    return np.sort(rng.choice(choices, rows, p=odds / odds.sum()))


def segments_of(slots):
    slots = np.asarray(slots, np.int32)
    starts = np.flatnonzero(np.diff(slots, prepend=-2))
    return Segments(np.diff(starts, append=len(slots)).astype(np.int32), slots[starts])


class LinearCase:
    """One site, after a slice that it must not read, and a bank to fill."""

    def __init__(self, kernels, depth=67, widths=(35, 9, 21), slots=4, budget=1 << 24, bias=True):
        self.kernels, self.depth, self.widths = kernels, depth, widths
        self.rng = np.random.default_rng(0)
        self.weight = noise(self.rng, kernels.dtype, sum(widths), depth, scale=depth**-0.5)
        self.bias = noise(self.rng, kernels.dtype, sum(widths)) if bias else None
        self.packed = kernels.pack(self.weight.clone().to(kernels.device))
        self.bank = kernels.new_bank(slots, 1 + len(widths), budget)
        self.adapters, self._room = {}, budget // slots // BANK_ALIGNMENT * BANK_ALIGNMENT

    def adapter(self, ranks, **extras):
        ranks = np.broadcast_to(ranks, len(self.widths)).tolist()
        widths = (16, *self.widths)
        return RandomAdapter(
            self.rng, self.kernels.dtype, self.depth, widths, [2, *ranks], **extras
        )

    def place(self, slot, adapter, offset=None):
        self.adapters[slot] = adapter
        offset = slot * self._room if offset is None else offset
        return self.bank.place(slot, offset, adapter.weights, adapter.table)

    def launch(self, slots):
        """The kernels' result for random rows with these slots, and the expected one."""
        kernels = self.kernels
        x = noise(self.rng, kernels.dtype, len(slots), self.depth)
        plan = kernels.plan_lora(segments_of(slots), self.bank)
        bias = None if self.bias is None else self.bias.to(kernels.device)
        site = Site(1, self.widths)
        actual = self.packed.linear(strided(x, kernels.device), bias, site, plan)
        return actual, self.expected(x, slots)

    def expected(self, x, slots):
        x = x.double()
        expected = x @ self.weight.double().T + (0 if self.bias is None else self.bias.double())
        for slot in set(slots) - {BASE_SLOT}:
            rows = torch.from_numpy(np.asarray(slots) == slot)
            for index, part in enumerate(expected.split(self.widths, dim=1), 1):
                part[rows] = self.adapters[slot].apply(x[rows], part[rows], index)
        return expected

    def check(self, slots):
        assert_close(*self.launch(slots), self.kernels.dtype)


def check_mix(kernels, mix, rows=37, depth=67, widths=(35, 9, 21)):
    adapters = rows if mix == "distinct" else 6
    case = LinearCase(kernels, depth, widths, slots=adapters, budget=1 << 28)
    for slot in range(adapters):
        case.place(slot, case.adapter((8, 1, 17, 4, 16, 33)[slot % 6]))
    case.check(mixed_slots(mix, rows, adapters))


def check_rank(kernels, rank, depth=67, widths=(35, 9)):
    """Beside a neighbour of another rank, and base rows."""
    case = LinearCase(kernels, depth, widths, bias=False)
    case.place(0, case.adapter(3))
    case.place(2, case.adapter(rank))
    case.check([2, 2, 2, BASE_SLOT, 0, 0, 2])


def check_gain_shift_and_missing_slices(kernels, depth=67, widths=(35, 9, 21)):
    case = LinearCase(kernels, depth, widths, slots=5)
    case.place(0, case.adapter((5, 0, 20), gain=True))
    case.place(1, case.adapter(0, shift=True))
    case.place(2, case.adapter((0, 7, 0), gain=True, shift=True))
    case.place(3, case.adapter(0))
    case.place(4, case.adapter(0, gain=True))
    case.check([0, 0, 1, BASE_SLOT, 2, 2, 2, 3, 4])
    for slot in (BASE_SLOT, 1, 3, 4):
        case.check([slot])


def check_lora_after_another_matmul(kernels):
    case = LinearCase(kernels)
    case.packed = DenseWeight(case.weight.to(kernels.device), kernels)
    case.place(0, case.adapter(5, gain=True, shift=True))
    case.check([0] * 60 + [BASE_SLOT, 0])


def check_reused_slot(kernels):
    """A slot's next adapter inherits nothing, and a launched step keeps the last one."""
    case = LinearCase(kernels)
    case.place(0, case.adapter(24, gain=True, shift=True))
    case.place(1, case.adapter(4))
    launched = case.launch([0, 0, 1])
    case.bank.clear(0)
    case.place(0, case.adapter((0, 2, 0)))
    case.check([0, 0, 1])
    assert_close(*launched, kernels.dtype)


def check_budget(kernels):
    """One adapter may fill the bank, and others may then share its room."""
    sample = LinearCase(kernels)
    large, small = sample.adapter(32), [sample.adapter(11) for _ in range(2)]
    case = LinearCase(kernels, slots=2, budget=large.weights.nbytes)
    held = case.place(0, large)
    torch.testing.assert_close(held.cpu(), large.weights, rtol=0, atol=0, equal_nan=True)
    case.check([0])
    case.bank.clear(0)
    case.place(0, small[0])
    case.place(1, small[1])
    case.check([0, 1])


def attend(q, k, v, options, sinks=None, bias=None):
    """The last len(q) positions of one sequence, head by head. `bias` is [heads, q, k]."""
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (behind < 0) & options.causal | (behind.abs() >= (options.window or len(k)))
    out = []
    for head in range(q.shape[1]):
        shared = head * k.shape[1] // q.shape[1]
        scores = q[:, head].double() @ k[:, shared].double().T * options.scale
        if bias is not None:
            scores += bias[head]
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        scores = scores.masked_fill(hidden, -math.inf)
        total = scores.logsumexp(1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks[head].double())
        out.append((scores - total).exp() @ v[:, shared].double())
    return torch.stack(out, 1)


class AttentionCase:
    """Random sequences over a cache whose blocks are shuffled and start out as NaN."""

    def __init__(self, kernels, lengths, heads, kv_heads, dim, block_size, first_block=0):
        self.kernels, self.shape = kernels, AttentionShape(heads, kv_heads, dim)
        rng = np.random.default_rng(0)
        self.q = [noise(rng, kernels.dtype, n, heads, dim, scale=2) for n in lengths]
        self.k = [noise(rng, kernels.dtype, n, kv_heads, dim) for n in lengths]
        self.v = [noise(rng, kernels.dtype, n, kv_heads, dim) for n in lengths]
        self.cache = self.tables = None
        if block_size:
            counts = [-(-n // block_size) for n in lengths]
            self.cache = kernels.new_cache(self.shape, first_block + sum(counts), block_size)
            if not first_block:
                _poison(self.cache)
            free = iter(first_block + rng.permutation(sum(counts)))
            self.tables = np.zeros((len(lengths), max(counts)), np.int32)
            for table, count in zip(self.tables, counts, strict=True):
                table[:count] = [next(free) for _ in range(count)]

    def launch(self, spans, options, **terms):
        """One step over (sequence, cached, new) spans."""
        ids, cached, new = (np.array(column, np.int32) for column in zip(*spans, strict=True))
        q, k, v = (
            torch.cat([whole[i][at : at + n] for i, at, n in spans])
            for whole in (self.q, self.k, self.v)
        )
        tables = None if self.tables is None else self.tables[ids]
        kernels, device = self.kernels, self.kernels.device
        plan = kernels.plan_attention(Sequences(new, cached, tables), self.shape)
        # Transformers hands over heads that are outermost in memory, and views of a fused output.
        q = q.transpose(0, 1).contiguous().to(device).transpose(0, 1)
        v = strided(v.flatten(1), device).unflatten(1, v.shape[1:])
        return kernels.attention(q, strided(k, device), v, self.cache, plan, options, **terms)

    def check(self, spans, options, sinks=None):
        expected = [
            attend(self.q[i][at : at + n], self.k[i][: at + n], self.v[i][: at + n], options, sinks)
            for i, at, n in spans
        ]
        terms = {} if sinks is None else {"sinks": sinks.to(self.kernels.device)}
        assert_close(self.launch(spans, options, **terms), torch.cat(expected), self.kernels.dtype)


def _poison(cache):
    """Fill the float arrays that a backend's cache is made of, where they are in plain view."""
    parts = cache if isinstance(cache, tuple | list) else getattr(cache, "__dict__", {}).values()
    for part in (cache, *parts):
        floats = isinstance(part, np.ndarray) and part.dtype.kind == "f"
        if floats or (isinstance(part, torch.Tensor) and part.is_floating_point()):
            part[...] = math.nan


def check_paged_attention(
    kernels, heads=6, kv_heads=2, dim=24, block_size=16, window=0, softcap=0.0
):
    """Prefill, then chunks beside decoding rows, then decoding alone."""
    case = AttentionCase(kernels, (75, 3, 36), heads, kv_heads, dim, block_size)
    options = AttentionOptions(dim**-0.5, True, window, softcap)
    case.check([(0, 0, 49), (1, 0, 1), (2, 0, 33)], options)
    case.check([(2, 33, 2), (1, 1, 1), (0, 49, 25)], options)
    case.check([(0, 74, 1), (1, 2, 1), (2, 35, 1)], options)


def check_cache_free_attention(kernels, causal, window=0, heads=2, kv_heads=2, dim=24):
    lengths = (5, 1, 131, 64)
    case = AttentionCase(kernels, lengths, heads, kv_heads, dim, block_size=None)
    spans = [(i, 0, n) for i, n in enumerate(lengths)]
    case.check(spans, AttentionOptions(0.17, causal, window, 0.0))


def check_shared_prefix(kernels):
    """A span reads blocks that a later span of the same call fills."""
    case = AttentionCase(kernels, (21, 19), 4, 2, 16, block_size=8)
    case.tables[0, :2] = case.tables[1, :2]
    case.k[0][:16], case.v[0][:16] = case.k[1][:16], case.v[1][:16]
    case.check([(0, 16, 5), (1, 0, 19)], AttentionOptions(0.25, True, 0, 0.0))


def check_long_context(kernels, lengths=(800, 7, 513), window=0, heads=2, kv_heads=1, dim=24):
    case = AttentionCase(kernels, lengths, heads, kv_heads, dim, block_size=16)
    # This call only fills the cache, so it may as well look at no other key.
    fill = [(i, 0, n - 1) for i, n in enumerate(lengths)]
    case.launch(fill, AttentionOptions(1.0, True, 1, 0.0))
    last = [(i, n - 1, 1) for i, n in enumerate(lengths)]
    case.check(last, AttentionOptions(dim**-0.5, True, window, 0.0))


def _sinks(kernels):
    """One that takes nothing, two that take a share, and one whose exponential overflows."""
    return torch.tensor([-100, 1.5, 4, 100], dtype=kernels.dtype)


def check_paged_sinks(kernels, window=0, prompt=20):
    """Prefill, then a chunk beside a decoding row, then decoding alone."""
    case = AttentionCase(kernels, (prompt + 4, 3), 4, 2, 8, block_size=16)
    options, sinks = AttentionOptions(0.3, True, window, 0.0), _sinks(kernels)
    case.check([(0, 0, prompt), (1, 0, 1)], options, sinks)
    case.check([(1, 1, 1), (0, prompt, 3)], options, sinks)
    case.check([(0, prompt + 3, 1), (1, 2, 1)], options, sinks)


def check_cache_free_sinks(kernels):
    case = AttentionCase(kernels, (1, 19), 4, 2, 8, block_size=None)
    case.check([(0, 0, 1), (1, 0, 19)], AttentionOptions(0.3, True, 0, 0.0), _sinks(kernels))


def check_relative_bias(kernels, by_key, lengths=(3, 70, 1), heads=2, kv_heads=2, window=0):
    """With both tables, as DeBERTa has; or with one that all tokens share, as MPNet has."""
    case = AttentionCase(kernels, lengths, heads, kv_heads, 8, block_size=None)
    rng, tokens, reach, device = (
        np.random.default_rng(1),
        sum(lengths),
        max(lengths) + 2,
        kernels.device,
    )
    buckets = torch.from_numpy(rng.integers(11, size=2 * reach - 1, dtype=np.int32))
    tables = noise(rng, kernels.dtype, 2, heads, tokens, 11).transpose(1, 2)
    if by_key:
        given = (tables[0].to(device), strided(tables[1], device))
    else:
        tables[0], tables[1] = tables[0, 0].clone(), 0
        given = (tables[0, 0].to(device).expand(tokens, -1, -1), None)
    options, expected = AttentionOptions(0.3, False, window, 0.0), []
    for i, (of_query, of_key) in enumerate(tables.double().split(lengths, dim=1)):
        at = torch.arange(lengths[i])
        bucket = buckets[at[:, None] - at + reach - 1].long().expand(heads, -1, -1)
        added = of_query.transpose(0, 1).gather(2, bucket) + of_key.permute(1, 2, 0).gather(
            1, bucket
        )
        expected.append(attend(case.q[i], case.k[i], case.v[i], options, bias=added))
    spans = [(i, 0, n) for i, n in enumerate(lengths)]
    actual = case.launch(spans, options, bias=RelativeBias(buckets.to(device), *given))
    assert_close(actual, torch.cat(expected), kernels.dtype)


def check_rms_norm(kernels, rows, width, offset):
    rng = np.random.default_rng(0)
    # Large enough that a sum of squares would overflow in float16.
    x, weight = noise(rng, kernels.dtype, rows, width, scale=300), noise(rng, kernels.dtype, width)
    x[0] /= 300
    actual = kernels.rms_norm(strided(x, kernels.device), weight.to(kernels.device), 0.1, offset)
    x = x.double()
    expected = x / (x.square().mean(1, keepdim=True) + 0.1).sqrt() * (offset + weight.double())
    assert_close(actual, expected, kernels.dtype)


def check_act_and_mul(kernels, rows, width, activation):
    x = noise(np.random.default_rng(0), kernels.dtype, rows, 2 * width, scale=3)
    x[0, 0] = -200
    gate, up = x.double().chunk(2, dim=1)
    if activation == "silu":
        expected = gate * gate.sigmoid() * up
    else:
        inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
        expected = gate / 2 * (1 + inner.tanh()) * up
    assert_close(
        kernels.act_and_mul(strided(x, kernels.device), activation), expected, kernels.dtype
    )


def check_gelu(kernels, rows, width):
    """Entry by entry, since the large ones would hide an error near zero. NaN stays NaN."""
    x = noise(np.random.default_rng(0), kernels.dtype, rows, width, scale=3)
    x[0, :4] = torch.tensor([-200, 200, 0, math.nan])
    expected = x.double() / 2 * (1 + torch.erf(x.double() / math.sqrt(2)))
    actual = kernels.gelu(strided(x, kernels.device)).cpu().double()
    allowed = 10 * torch.finfo(kernels.dtype).eps
    torch.testing.assert_close(actual, expected, atol=allowed, rtol=allowed, equal_nan=True)


def check_rope(kernels, tokens, heads, dim):
    """On all but the last head of a fused output, which must stay as it is."""
    rng = np.random.default_rng(0)
    fused = noise(rng, kernels.dtype, tokens, heads + 1, dim)
    cos, sin = noise(rng, kernels.dtype, 2, tokens, dim)
    x = fused[:, :heads].double()
    turned = x.roll(dim // 2, -1) * torch.tensor([-1, 1]).repeat_interleave(dim // 2)
    expected = torch.cat([x * cos[:, None] + turned * sin[:, None], fused[:, heads:]], dim=1)
    fused = fused.to(kernels.device)
    kernels.rope(fused[:, :heads], cos.to(kernels.device), sin.to(kernels.device))
    assert_close(fused, expected, kernels.dtype)


def check_rows(kernels):
    weight = noise(np.random.default_rng(0), kernels.dtype, 45, 19)
    indices = torch.tensor([44, 0, 7, 7])
    packed = kernels.pack(weight.clone().to(kernels.device))
    assert torch.equal(packed.rows(indices.to(kernels.device)).cpu(), weight[indices])
