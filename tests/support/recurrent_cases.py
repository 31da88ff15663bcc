"""Checks of the kernels that keep a state per sequence, against whole sequences in float64.

A state's layout is the backend's own, so a state is judged by the results that follow from it.
"""

import math

import numpy as np
import torch

from raylora.kernels.operands import NO_STATE, Sequences
from tests.support.kernel_cases import assert_close, noise, strided

_STATES = 8


class _RecurrentCase:
    """Random sequences, each a [tokens, width] input, over states that start out as NaN."""

    def __init__(self, kernels, lengths, width, state_shape, state_dtype):
        self.kernels, self.rng = kernels, np.random.default_rng(0)
        self.inputs = [noise(self.rng, kernels.dtype, n, width) for n in lengths]
        size = (_STATES, *state_shape)
        self.states = torch.full(size, math.nan, dtype=state_dtype, device=kernels.device)

    def launch(self, spans, table):
        """One step over (sequence, done, new) spans, each with its row of `StateColumn`s."""
        _, done, new = (np.array(column, np.int32) for column in zip(*spans, strict=True))
        table = None if table is None else np.array(table, np.int32)
        plan = self.kernels.plan_states(Sequences(new, done, None, states=table))
        x = torch.cat([self.inputs[i][at : at + n] for i, at, n in spans])
        return self.run(strided(x, self.kernels.device), plan)

    def check(self, spans, table):
        """The results are right, and no state changes but those that the table names."""
        expected = [self.formula(self.inputs[i][: at + n].double())[at:] for i, at, n in spans]
        before = None if self.states is None else self.states.clone()
        assert_close(self.launch(spans, table), torch.cat(expected), self.kernels.dtype)
        if before is not None:
            written = {index for row in table or () for index in row[1:3]}
            rest = [index for index in range(_STATES) if index not in written]
            torch.testing.assert_close(
                self.states[rest], before[rest], rtol=0, atol=0, equal_nan=True
            )


class ConvCase(_RecurrentCase):
    def __init__(self, kernels, lengths, channels=21, taps=4, bias=False, silu=True):
        super().__init__(kernels, lengths, channels, (taps - 1, channels), kernels.dtype)
        self.weight, self.silu = noise(self.rng, kernels.dtype, taps, channels), silu
        self.bias = noise(self.rng, kernels.dtype, channels) if bias else None

    def run(self, x, plan):
        weight, bias = (t if t is None else t.to(x.device) for t in (self.weight, self.bias))
        return self.kernels.causal_conv(x, weight, bias, self.silu, self.states, plan)

    def formula(self, x):
        y = torch.zeros_like(x) + (0 if self.bias is None else self.bias.double())
        for back, weight in enumerate(self.weight.double().flip(0)[: len(x)]):
            y[back:] += weight * x[: len(x) - back]
        return y * y.sigmoid() if self.silu else y


class DeltaRuleCase(_RecurrentCase):
    def __init__(self, kernels, lengths, k_heads=1, heads=2, dk=12, dv=24):
        self.widths = (k_heads * dk, k_heads * dk, heads * dv, heads, heads)
        self.dk, self.dv = dk, dv
        super().__init__(kernels, lengths, sum(self.widths), (heads, dk * dv), torch.float32)
        # Slow enough a decay that a sequence's first tokens still count at its end.
        self.gates = noise(self.rng, torch.float32, 2, heads, scale=0.5)
        self.gates[0] -= 3

    def split(self, x):
        q, k, v, a, b = x.split(self.widths, dim=1)
        q, k = (each.unflatten(1, (-1, self.dk)) for each in (q, k))
        return q, k, v.unflatten(1, (-1, self.dv)), a, b

    def run(self, x, plan):
        gates = self.gates.to(x.device)
        return self.kernels.gated_delta_rule(*self.split(x), gates, self.states, plan)

    def formula(self, x):
        q, k, v, a, b = (each.numpy() for each in self.split(x))
        q, k = (each / np.sqrt((each**2).sum(2, keepdims=True) + 1e-6) for each in (q, k))
        a_log, dt_bias = self.gates.double().numpy()
        decay, beta = np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias)), 1 / (1 + np.exp(-b))
        out = np.empty_like(v)
        for head in range(v.shape[1]):
            shared, state = head * k.shape[1] // v.shape[1], np.zeros((self.dk, self.dv))
            for t, key in enumerate(k[:, shared]):
                kept = decay[t, head] * (state - beta[t, head] * np.outer(key, key @ state))
                state = kept + beta[t, head] * np.outer(key, v[t, head])
                out[t, head] = q[t, shared] @ state / math.sqrt(self.dk)
        return torch.from_numpy(out)


def _states(read=NO_STATE, write=NO_STATE, snapshot=NO_STATE, after=NO_STATE):
    return read, write, snapshot, after


def check_steps(kind, kernels, prompt=7, **sizes):
    """Prefill, then chunks beside decoding rows, then decoding alone, in place and not."""
    case = kind(kernels, (prompt + 3, 6), **sizes)
    case.check([(0, 0, prompt), (1, 0, 1)], [_states(write=5), _states(write=0)])
    case.check([(1, 1, 2), (0, prompt, 1)], [_states(0, 0), _states(5, 2)])
    case.check([(0, prompt + 1, 1), (1, 3, 1)], [_states(2, 2), _states(0, 7)])
    case.check([(1, 4, 2), (0, prompt + 2, 1)], [_states(7), _states(2)])


def check_snapshots(kind, kernels, middle=4, **sizes):
    """After a span's first token, in its middle and at its end; and two spans read one."""
    case = kind(kernels, (middle + 5, 5), **sizes)
    case.check(
        [(0, 0, middle + 2), (1, 0, 2)],
        [_states(write=0, snapshot=1, after=middle), _states(snapshot=2, after=2)],
    )
    case.check(
        [(0, middle, 1), (0, middle, 2), (0, middle + 2, 2), (1, 2, 1)],
        [_states(1), _states(1, 3), _states(0, 0, 4, 1), _states(2, 5, 6, 1)],
    )
    case.check(
        [(0, middle + 2, 1), (0, middle + 3, 1), (0, middle + 4, 1), (1, 3, 1), (1, 3, 1)],
        [_states(3), _states(4), _states(0), _states(5), _states(6)],
    )


def check_without_states(kind, kernels, **sizes):
    case = kind(kernels, (5, 1, 2), **sizes)
    case.states = None
    case.check([(0, 0, 5), (1, 0, 1), (2, 0, 2)], None)


def check_span_before(kind, kernels, **sizes):
    """Not by a bit, even when that span is all NaN."""
    case = kind(kernels, (3, 3, 4), **sizes)
    case.inputs[1][:] = math.nan
    table = [_states(write=0), _states(write=1)]
    first, second = (case.launch([(i, 0, 3), (2, 0, 4)], table)[3:] for i in (0, 1))
    assert torch.equal(first, second)
