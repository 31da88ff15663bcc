"""The gated delta rule, token by token.

A state's columns never mix, so a head's state is stored as strips of PANEL columns, each a
row-major [dk, PANEL] (the last may be narrower). A strip stays in L1 while tokens pass over it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from raylora.kernels.cpu.simd import (
    LANES,
    clear,
    compiled,
    copy,
    floats,
    load,
    prefetch,
    splat,
    store,
    total,
)
from raylora.kernels.cpu.spans import span_at
from raylora.kernels.cpu.threads import arguments, kernel, next_task, next_worker
from raylora.kernels.cpu.tiles import PANEL
from raylora.kernels.operands import NO_STATE

# The inputs of this many tokens are staged at a time, and stay in L2 from strip to strip.
_CHUNK_TOKENS = 64


class DeltaRuleCall(NamedTuple):
    """q, k and v each have a row stride and a head stride."""

    out: int
    q: int
    q_stride: int
    q_head: int
    k: int
    k_stride: int
    k_head: int
    v: int
    v_stride: int
    v_head: int
    a: int
    a_stride: int
    b: int
    b_stride: int
    gates: int
    k_heads: int
    heads: int
    dk: int
    dv: int
    states: int
    state_stride: int
    spans: int
    span_count: int
    scratch: int
    scratch_bytes: int


def scratch_floats(dk: int, dv: int) -> int:
    """What one thread needs: a state for spans that keep none, and the staged tokens."""
    return dk * dv + _CHUNK_TOKENS * (2 * dk + dv + 2)


@compiled
def _normalize(target: int, source: int, count: int, factor: float) -> None:
    squares = splat(0.0)
    for i in range(0, count, LANES):
        x = load(source, i, count - i, 0.0)
        squares = squares + x * x
    scale = splat(factor / np.sqrt(total(squares) + 1e-6))
    for i in range(0, count, LANES):
        store(target, i, count - i, load(source, i, count - i, 0.0) * scale)


@compiled
def _stage(call: DeltaRuleCall, target: int, row: int, head: int) -> None:
    """One token's k, q, v, decay and beta, side by side."""
    dk, shared = call.dk, head * call.k_heads // call.heads
    k = call.k + 4 * (row * call.k_stride + shared * call.k_head)
    q = call.q + 4 * (row * call.q_stride + shared * call.q_head)
    v = call.v + 4 * (row * call.v_stride + head * call.v_head)
    # Rows lie too far apart for the processor to foresee the next.
    for at, stride, count in (
        (k, call.k_stride, dk),
        (q, call.q_stride, dk),
        (v, call.v_stride, call.dv),
    ):
        for i in range(0, count, LANES):
            prefetch(at + 4 * (2 * stride + i))
    _normalize(target, k, dk, 1.0)
    _normalize(target + 4 * dk, q, dk, 1 / np.sqrt(dk))
    copy(target + 8 * dk, v, call.dv)
    gates, scalars = floats(call.gates), floats(target + 4 * (2 * dk + call.dv))
    a = floats(call.a)[row * call.a_stride + head] + gates[call.heads + head]
    softplus = a if a > 20 else math.log1p(math.exp(a))
    scalars[0] = math.exp(-math.exp(gates[head]) * softplus)
    scalars[1] = 1 / (1 + math.exp(-floats(call.b)[row * call.b_stride + head]))


@compiled
def _row(address: int, offset: int, width: int) -> tuple[Any, Any]:
    return load(address, offset, width, 0.0), load(address, offset + LANES, width - LANES, 0.0)


@compiled
def _advance(
    call: DeltaRuleCall,
    out: int,
    staged: int,
    tokens: int,
    source: int,
    target: int,
    column: int,
    ahead: int,
) -> None:
    """Takes one strip from `source` to `target`, and prefetches the strip at `ahead`.

    One sweep updates the strip and reads it for both this token's query and the next one's key.
    """
    dk, width, pitch = call.dk, min(PANEL, call.dv - column), 2 * call.dk + call.dv + 2
    held_low = held_high = splat(0.0)
    for i in range(dk):
        prefetch(ahead + 2 * i * PANEL)
        (low, high), key = _row(source, i * width, width), splat(floats(staged)[i])
        held_low, held_high = held_low + key * low, held_high + key * high
    ahead += 2 * dk * PANEL
    for token in range(tokens):
        own = staged + 4 * token * pitch
        k, q = floats(own), floats(own + 4 * dk)
        next_k = floats(staged + 4 * min(token + 1, tokens - 1) * pitch)
        decay, beta = splat(k[pitch - 2]), splat(k[pitch - 1])
        v_low, v_high = _row(own, 2 * dk + column, width)
        new_low, new_high = beta * (v_low - decay * held_low), beta * (v_high - decay * held_high)
        held_low = held_high = out_low = out_high = splat(0.0)
        for i in range(dk):
            prefetch(ahead + 2 * i * PANEL)
            low, high = _row(source, i * width, width)
            key, query, next_key = splat(k[i]), splat(q[i]), splat(next_k[i])
            low, high = decay * low + key * new_low, decay * high + key * new_high
            store(target, i * width, width, low)
            store(target, i * width + LANES, width - LANES, high)
            out_low, out_high = out_low + query * low, out_high + query * high
            held_low, held_high = held_low + next_key * low, held_high + next_key * high
        at = token * call.heads * call.dv + column
        store(out, at, width, out_low)
        store(out, at + LANES, width - LANES, out_high)
        source = ahead = target


@compiled
def _state(call: DeltaRuleCall, index: int, head: int, otherwise: int) -> int:
    offset = index * call.state_stride + head * call.dk * call.dv
    return otherwise if index == NO_STATE else call.states + 4 * offset


@kernel
def gated_delta_rule(launch: int) -> None:
    """A task is one head of one span."""
    call = arguments(launch, DeltaRuleCall)
    heads, dk, dv, tasks = call.heads, call.dk, call.dv, call.span_count * call.heads
    spare = call.scratch + call.scratch_bytes * next_worker(launch)
    staged = spare + 4 * dk * dv
    task = next_task(launch)
    while task < tasks:
        span, head = span_at(call.spans, task // heads), task % heads
        target = _state(call, span.write, head, spare)
        source = _state(call, span.read, head, target)
        if span.read == NO_STATE:
            clear(target, dk * dv)
        # Decoding waits on memory, so it claims its next task early, to prefetch that state.
        task = next_task(launch) if span.rows == 1 else tasks
        following = spare
        if task < tasks:
            following = _state(call, span_at(call.spans, task // heads).read, task % heads, spare)
        pause = 0 if span.snapshot == NO_STATE else span.snapshot_after
        done = 0
        while done < span.rows:
            tokens = min(_CHUNK_TOKENS, (pause if done < pause else span.rows) - done)
            for token in range(tokens):
                _stage(call, staged + 4 * token * (2 * dk + dv + 2), span.row + done + token, head)
            out = call.out + 4 * ((span.row + done) * heads + head) * dv
            for column in range(0, dv, PANEL):
                at = 4 * column * dk
                ahead = source + at + 4 * PANEL * dk if column + PANEL < dv else following
                _advance(call, out, staged, tokens, source + at, target + at, column, ahead)
            source, done = target, done + tokens
            if done == pause:
                copy(_state(call, span.snapshot, head, spare), target, dk * dv)
        if span.rows != 1:
            task = next_task(launch)
