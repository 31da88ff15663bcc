"""Checks of the operations that a backend may fuse, against formulas in float64."""

import numpy as np
import torch
import torch.nn.functional as F

from raylora.kernels.interface import LinearCall
from raylora.kernels.operands import (
    BASE_SLOT,
    AttentionOptions,
    AttentionShape,
    Rotary,
    Sequences,
    Site,
)
from tests.support.kernel_cases import LinearCase, assert_close, attend, noise, segments_of


def calls(kernels, widths, depth, run, bias=True):
    """A call with a mix of adapters and one with none, each with its layer's expected output."""
    case = LinearCase(kernels, depth, widths, bias=bias)
    case.place(0, case.adapter((17, 0, 3)[: len(widths)]))
    case.place(1, case.adapter(4, gain=True, shift=True))
    for slots in ([0] * run + [BASE_SLOT, 1, 1], [BASE_SLOT] * (run + 3)):
        x = noise(case.rng, kernels.dtype, len(slots), depth)
        plan = kernels.plan_lora(segments_of(slots), case.bank)
        on_device = x.to(kernels.device), case.bias.to(kernels.device) if bias else None
        yield LinearCall(case.packed, *on_device, Site(1, widths), plan), case.expected(x, slots)


def check_gating(kernels, activation, widths, depth=40, run=18):
    for call, y in calls(kernels, widths, depth, run, bias=False):
        gate, up = y.chunk(2, 1)
        gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
        assert_close(kernels.gated_linear(call, activation), gate * up, kernels.dtype)


def check_gelu(kernels, width=37, depth=40, run=18):
    for call, y in calls(kernels, (width,), depth, run):
        assert_close(kernels.gelu_linear(call), F.gelu(y), kernels.dtype)


def check_residual(kernels, bias, width=37, depth=40, run=18):
    for call, y in calls(kernels, (width,), depth, run, bias):
        residual = noise(np.random.default_rng(1), kernels.dtype, *y.shape)
        actual = kernels.linear_add(call, residual.to(kernels.device, copy=True))
        assert_close(actual, y + residual, kernels.dtype)


def check_rotary_attention(kernels, normed, paged, sizes=(2, 1, 24), depth=40, run=18):
    """With a cache, a second step attends to the keys and values that the first wrote."""
    (heads, kv_heads, dim), rng = sizes, np.random.default_rng(1)
    shape, options = AttentionShape(*sizes), AttentionOptions(0.5 / dim, True, 0, 0.0)
    rows, device = run + 3, kernels.device
    blocks = rows // 8 + 1
    cache = kernels.new_cache(shape, blocks, 16) if paged else None
    table = rng.permutation(blocks).astype(np.int32)[None] if paged else None
    norms = [noise(rng, kernels.dtype, dim) for _ in range(2 * normed)]
    keys, values = [], []
    widths = (heads * dim, kv_heads * dim, kv_heads * dim)
    for step, (call, y) in enumerate(calls(kernels, widths, depth, run)):
        angles = [noise(rng, kernels.dtype, rows, dim) for _ in range(2)]
        cos, sin = (each.double()[:, None] for each in angles)
        q, k, v = y.view(rows, -1, dim).split([heads, kv_heads, kv_heads], 1)
        if normed:
            q, k = (
                F.rms_norm(x, [dim], w.double(), 0.01) for x, w in zip((q, k), norms, strict=True)
            )
        q, k = (
            x * cos + torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], 2) * sin for x in (q, k)
        )
        keys, values = [*keys * paged, k], [*values * paged, v]
        lengths = np.array([[rows], [step * rows * paged]], np.int32)
        plan = kernels.plan_attention(Sequences(*lengths, table), shape)
        rotary = Rotary(*(each.to(device) for each in angles + norms), eps=0.01)
        actual = kernels.rotary_attention(call, shape, rotary, cache, plan, options)
        assert_close(actual, attend(q, torch.cat(keys), torch.cat(values), options), kernels.dtype)
