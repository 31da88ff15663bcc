"""The gated delta rule: token by token for decoding, and chunk by chunk for prompts.

A head's state lies transposed, as [DV, DK], so that its rows are independent. Within a chunk that
starts from state S, let g be the running sum of the log decays, and D[i, j] = exp(g[i] - g[j]):

    U = inverse(I + beta * below_diagonal(K @ K.T * D)) @ (beta * (V - exp(g) * K @ S))
    out = exp(g) * Q @ S + lower_triangle(Q @ K.T * D) @ U
    S = exp(g[-1]) * S + K.T @ (exp(g[-1] - g) * U)

`delta_rule_solve` finds the two square matrices for all chunks at once, since they do not depend
on S. `delta_rule_scan` then takes each span's chunks in order. `StatePlan` gives the tables.
"""

import triton
import triton.language as tl

from raylora.kernels.triton.states import CHUNK

_CHUNK = tl.constexpr(CHUNK)
_DOUBLINGS = tl.constexpr(CHUNK.bit_length() - 1)

# Compiling again for these would gain nothing: gates are read one at a time.
_VARYING = ["a_row", "b_row", "group"]


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)[:, None]


@triton.jit
def _log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    shifted = a.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(shifted))
    # log(1 + small), by its series where the sum would round most of `small` away.
    series = small * (1 - small * (0.5 - small / 3))
    softplus = tl.maximum(shifted, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
    return -tl.exp(a_log) * softplus


@triton.jit
def _advance(
    state: tl.tensor,
    row: tl.tensor,
    tensors: tl.tuple,
    strides: tl.tuple,
    heads: tl.tensor,
    group: tl.tensor,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Takes this program's block of a state past one token, and stores its part of the output."""
    q, k, v, a, b, gates, out = tensors
    q_row, q_head, k_row, k_head, v_row, v_head, a_row, b_row = strides
    line = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    real = line < heads * DV
    head = line // DV
    d = tl.arange(0, BLOCK_K)[None, :]
    if DV % BLOCK_V == 0:
        # The block lies within one head, and one query and key serve all its rows.
        key_head = tl.full((1, 1), 0, tl.int64) + tl.program_id(1) * BLOCK_V // DV // group
        in_head = d < DK
    else:
        key_head = (head // group).to(tl.int64)[:, None]
        in_head = real[:, None] & (d < DK)
    query = _unit(tl.load(q + row * q_row + key_head * q_head + d, in_head, 0.0))
    key = _unit(tl.load(k + row * k_row + key_head * k_head + d, in_head, 0.0))
    value = tl.load(v + row * v_row + head.to(tl.int64) * v_head + line % DV, real, 0.0)
    a_log, dt_bias = tl.load(gates + head, real, 0.0), tl.load(gates + heads + head, real, 0.0)
    decay = tl.exp(_log_decay(tl.load(a + row * a_row + head, real, 0.0), a_log, dt_bias))
    beta = 1 / (1 + tl.exp(-tl.load(b + row * b_row + head, real, 0.0).to(tl.float32)))
    state *= decay[:, None]
    state += (beta * (value - tl.sum(state * key, 1)))[:, None] * key
    result = tl.sum(state * query, 1) * DK**-0.5
    tl.store(out + row * heads * DV + line, result.to(out.dtype.element_ty), real)
    return state


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["a", "b"])
def delta_rule_decode(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    a_row: tl.tensor,
    b_row: tl.tensor,
    state_stride: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Grid: (spans, blocks of the state's `heads * DV` rows). `states` may be None.

    `spans` is `StatePlan.decode`, or with WHOLE `StatePlan.spans`, which go token by token too.
    """
    entry = spans + tl.program_id(0) * (6 if WHOLE else 4)
    row = tl.load(entry).to(tl.int64)
    if row < 0:  # Padding.
        return
    of_states = entry + (2 if WHOLE else 1)
    line = (tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V))[:, None]
    d = tl.arange(0, BLOCK_K)[None, :]
    within, mask = line * DK + d, (line < heads * DV) & (d < DK)
    state = tl.full((BLOCK_V, BLOCK_K), 0, tl.float32)
    if states is not None:
        read = tl.load(of_states).to(tl.int64)
        state = tl.load(states + read * state_stride + within, mask & (read >= 0), 0.0)
    tensors = (q, k, v, a, b, gates, out)
    strides = (q_row, q_head, k_row, k_head, v_row, v_head, a_row, b_row)
    tokens = tl.load(entry + 1) if WHOLE else 1
    for token in range(tokens):
        state = _advance(
            state, row + token, tensors, strides, heads, group, DK, DV, BLOCK_V, BLOCK_K
        )
        if states is not None:
            # A small block is held by several threads at once. All must read it before one writes.
            tl.debug_barrier()
            snapshot = tl.load(of_states + 2).to(tl.int64)
            after = tl.load(entry + 5) if WHOLE else 1
            if (snapshot >= 0) & (token + 1 == after):
                tl.store(states + snapshot * state_stride + within, state, mask)
    if states is not None:
        write = tl.load(of_states + 1).to(tl.int64)
        if write >= 0:
            tl.store(states + write * state_stride + within, state, mask)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["a", "b"])
def delta_rule_solve(
    q: tl.tensor,
    k: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    gates: tl.tensor,
    units: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    chunks: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    a_row: tl.tensor,
    b_row: tl.tensor,
    group: tl.tensor,
    DK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (chunks, heads). For each token it writes:

    `units` [key heads, 2, DK]: the query and key at unit length. `squares` [heads, 2, CHUNK]: its
    rows of the inverse times beta, and of the lower triangle. `decays` [heads, 2]: exp(g) and
    exp(g[-1] - g).
    """
    entry = chunks + tl.program_id(0) * 3
    t = tl.arange(0, _CHUNK)
    if tl.load(entry) < 0:  # Padding.
        return
    row = tl.load(entry).to(tl.int64) + t
    real = t < tl.load(entry + 1)
    head, heads = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    key_head = head // group
    d = tl.arange(0, BLOCK_K)[None, :]
    mask = real[:, None] & (d < DK)
    dtype = units.dtype.element_ty
    queries = _unit(tl.load(q + (row * q_row + key_head * q_head)[:, None] + d, mask, 0.0))
    keys = _unit(tl.load(k + (row * k_row + key_head * k_head)[:, None] + d, mask, 0.0))
    queries, keys = queries.to(dtype), keys.to(dtype)
    if head % group == 0:
        unit = units + (row * (heads // group) + key_head)[:, None] * (2 * DK) + d
        tl.store(unit, queries, mask)
        tl.store(unit + DK, keys, mask)

    a_log, dt_bias = tl.load(gates + head), tl.load(gates + heads + head)
    steps = _log_decay(tl.load(a + row * a_row + head, real, 0.0), a_log, dt_bias)
    steps = tl.where(real, steps, 0.0)
    beta = 1 / (1 + tl.exp(-tl.load(b + row * b_row + head, real, 0.0).to(tl.float32)))
    i, j = t[:, None], t[None, :]
    # Each stretch is summed on its own: a difference of sums loses the steps after a large one.
    later = tl.where(i > j, steps[:, None], 0.0)
    between = tl.where(i >= j, tl.exp(tl.cumsum(later, 0)), 0.0)
    own = row * heads + head
    tl.store(decays + own * 2, tl.exp(tl.cumsum(steps, 0)), real)
    tl.store(decays + own * 2 + 1, tl.exp(tl.sum(later, 0)), real)
    square = squares + own[:, None] * (2 * _CHUNK) + j
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * between
    tl.store(square + _CHUNK, scores.to(dtype), real[:, None])

    overlaps = tl.dot(keys, tl.trans(keys), input_precision="ieee") * between * beta[:, None]
    overlaps = tl.where(i > j, overlaps, 0.0)
    # Inverts diagonal blocks of 2, 4, 8... from their halves, which is stable for similar keys
    # where a power series is not. Entries are at most about 1, so float16 beats bfloat16.
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -overlaps, 0.0))
    if dtype != tl.float32:
        overlaps = overlaps.to(tl.float16)
    for level in range(1, _DOUBLINGS):
        halves = inverse.to(overlaps.dtype)
        corners = tl.where((i ^ j) >> level == 1, overlaps, 0.0)
        left = tl.dot(halves, corners, input_precision="ieee")
        inverse -= tl.dot(left.to(overlaps.dtype), halves, input_precision="ieee")
    tl.store(square, (inverse * beta[None, :]).to(dtype), real[:, None])


@triton.jit(do_not_specialize=["group"])
def delta_rule_scan(
    v: tl.tensor,
    units: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    prefill: tl.tensor,
    chunks: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    state_stride: tl.tensor,
    group: tl.tensor,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (spans, heads, blocks of the state's DV rows). `states` may be None.

    Every product is transposed, so that its left side is the last one's result, in registers.
    """
    entry = prefill + tl.program_id(0) * 4
    head, heads = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    line = (tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    t = tl.arange(0, _CHUNK)
    d = tl.arange(0, BLOCK_K)[None, :]
    in_state = (line < DV) & (d < DK)
    dtype = units.dtype.element_ty
    state = tl.full((BLOCK_M, BLOCK_K), 0, tl.float32)
    if states is not None:
        of_head, within = states + head * (DV * DK), line * DK + d
        read = tl.load(entry + 2).to(tl.int64)
        state = tl.load(of_head + read * state_stride + within, in_state & (read >= 0), 0.0)
        tl.debug_barrier()

    for chunk in range(tl.load(entry), tl.load(entry + 1)):
        first_row, rows = tl.load(chunks + chunk * 3).to(tl.int64), tl.load(chunks + chunk * 3 + 1)
        row, real = first_row + t, t < rows
        own = row * heads + head
        unit = units + (row * (heads // group) + head // group)[:, None] * (2 * DK) + d
        queries = tl.load(unit, real[:, None] & (d < DK), 0.0)
        keys = tl.load(unit + DK, real[:, None] & (d < DK), 0.0)
        square = squares + own[:, None] * (2 * _CHUNK) + t[None, :]
        inverse = tl.load(square, real[:, None], 0.0)
        scores = tl.load(square + _CHUNK, real[:, None], 0.0)
        since_start = tl.load(decays + own * 2, real, 0.0)[None, :]
        until_end = tl.load(decays + own * 2 + 1, real, 0.0)[None, :]
        whole = tl.load(decays + ((first_row + rows - 1) * heads + head) * 2)
        in_chunk = (line < DV) & real[None, :]
        values = tl.load(v + (row * v_row + head * v_head)[None, :] + line, in_chunk, 0.0)

        rounded = state.to(dtype)
        errors = values - tl.dot(rounded, tl.trans(keys), input_precision="ieee") * since_start
        result = tl.dot(rounded, tl.trans(queries), input_precision="ieee") * since_start
        updates = tl.dot(errors.to(dtype), tl.trans(inverse), input_precision="ieee")
        result = tl.dot(updates.to(dtype), tl.trans(scores), result, input_precision="ieee")
        tl.store(out + own[None, :] * DV + line, (result * DK**-0.5).to(dtype), in_chunk)
        state = tl.dot((updates * until_end).to(dtype), keys, state * whole, input_precision="ieee")
        if states is not None:
            snapshot = tl.load(chunks + chunk * 3 + 2).to(tl.int64)
            if snapshot >= 0:
                tl.store(of_head + snapshot * state_stride + within, state, in_state)

    if states is not None:
        write = tl.load(entry + 3).to(tl.int64)
        tl.store(of_head + write * state_stride + within, state, in_state & (write >= 0))
