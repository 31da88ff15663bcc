"""Attention that reads the KV cache where it lies, block by block.

Keys are stored as [blocks, kv_heads, dim, block_size] and values as [blocks, kv_heads,
block_size, dim], so both products of a block are plain row-major matmuls.
"""

from typing import Any, NamedTuple

import numpy as np

from raylora.kernels.cpu.simd import (
    LANES,
    compiled,
    floats,
    integers,
    load,
    prefetch,
    splat,
    store,
    transpose,
)
from raylora.kernels.cpu.softmax import mask_scores, softmax_numerators
from raylora.kernels.cpu.threads import arguments, kernel, next_task, next_worker, num_threads
from raylora.kernels.cpu.tiles import LINE_FLOATS, PANEL, TILE_ROWS, multiply

# How many (token, query head) pairs have their scores in hand at once.
QUERY_ROWS = 2 * TILE_ROWS
# In one task of `write_kv`.
_WRITTEN_TOKENS = 16


class AttentionCall(NamedTuple):
    """The arguments of both kernels. q, k and v each have a row stride and a head stride."""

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
    tokens: int
    heads: int
    kv_heads: int
    dim: int
    # The cache, or zeros for none. `places` counts, for each token, tokens from the cache's start.
    keys: int
    values: int
    block_size: int
    places: int
    # Each is (first row, rows, first position, the sequence's length, its block table).
    pieces: int
    piece_count: int
    zeros: int
    scratch: int
    scratch_bytes: int
    scale: float
    causal: int
    window: int
    window_ahead: int
    softcap: float
    # The rest are zeros where absent. `buckets` is the address of the one for a distance of 0.
    sinks: int
    buckets: int
    by_query: int
    by_query_stride: int
    by_query_head: int
    by_key: int
    by_key_stride: int
    by_key_head: int


class _Context(NamedTuple):
    """One KV head of one sequence. Strides are in floats."""

    keys: int
    values: int
    block_table: int
    block_size: int
    block_stride: int
    value_stride: int
    length: int
    # From a block's keys to those of the head that this thread takes next, or 0.
    next_head: int


class _Rule(NamedTuple):
    group: int
    dim: int
    causal: int
    window: int
    window_ahead: int
    scale: Any
    softcap: Any


class _Terms(NamedTuple):
    """Sinks and relative bias, from a sequence's first token and a group's first head."""

    sinks: int
    buckets: int
    by_query: int
    by_query_stride: int
    by_query_head: int
    by_key: int
    by_key_stride: int
    by_key_head: int


def scratch_floats(longest: int, group: int, dim: int, paged: bool) -> int:
    """What one thread needs: queries, scores, and transposed keys if not paged."""
    padded = longest + 3 * PANEL
    return max(QUERY_ROWS, group) * (dim + padded) + (0 if paged else (dim + LANES) * padded)


@compiled
def _copy(target: int, source: int, count: int, factor: float) -> None:
    for i in range(0, count, LANES):
        store(target, i, count - i, load(source, i, count - i, 0.0) * splat(factor))


@compiled
def _visible(position: int, length: int, rule: _Rule) -> tuple[int, int]:
    first = max(0, position - rule.window + 1) if rule.window else 0
    if rule.causal:
        return first, position + 1
    return first, min(length, position + rule.window_ahead) if rule.window_ahead else length


@compiled
def _add_bias(
    scores: int,
    stride: int,
    queries: tuple[int, int],
    keys: tuple[int, int],
    head: int,
    terms: _Terms,
) -> None:
    """To one head's scores for ranges of queries and keys, reading each table along its rows."""
    out, buckets, (first, stop), (base, end) = (
        floats(scores),
        integers(terms.buckets),
        queries,
        keys,
    )
    for i in range(first, stop):
        row = floats(terms.by_query + 4 * (i * terms.by_query_stride + head * terms.by_query_head))
        for j in range(base, end):
            out[(i - first) * stride + j - base] += row[buckets[i - j]]
    for j in range(base, end if terms.by_key else base):
        row = floats(terms.by_key + 4 * (j * terms.by_key_stride + head * terms.by_key_head))
        # Rows lie too far apart for the processor to foresee the next.
        later = min(j + 16, end - 1)
        at = terms.by_key + 4 * (later * terms.by_key_stride + head * terms.by_key_head)
        prefetch(at + 4 * buckets[first - later])
        prefetch(at + 4 * buckets[stop - 1 - later])
        for i in range(first, stop):
            out[(i - first) * stride + j - base] += row[buckets[i - j]]


@compiled
def _attend(
    q: int,
    tokens: int,
    position: int,
    kv: _Context,
    rule: _Rule,
    terms: _Terms,
    scratch: int,
    zeros: int,
) -> None:
    """`q` holds scaled queries, a group of rows per token; their outputs replace them."""
    rows, dim, size = tokens * rule.group, rule.dim, kv.block_size
    # Scores are kept from `base` on: the start of the first vector that any query sees.
    base = _visible(position, kv.length, rule)[0] // LANES * LANES
    stop = _visible(position + tokens - 1, kv.length, rule)[1]
    stride = (stop - base + PANEL - 1) // PANEL * PANEL + LANES
    table = integers(kv.block_table)
    last_block = (stop - 1) // size
    for block in range(base // size, last_block + 1):
        low, high = max(base, block * size), min(stop, (block + 1) * size)
        offset = 4 * table[block] * kv.block_stride
        # Whole vectors are quicker than a part of one, and extra scores are never read.
        columns = min((high - low + LANES - 1) // LANES * LANES, (block + 1) * size - low)
        following = 4 * table[min(block + 1, last_block)] * kv.block_stride
        floats_ahead = size * dim if kv.block_stride else 0
        scores, keys = scratch + 4 * (low - base), kv.keys + offset + 4 * (low - block * size)
        ahead, beside = (kv.keys + following, floats_ahead), (kv.values + offset, floats_ahead)
        multiply(scores, stride, zeros, 0, q, dim, keys, size, rows, columns, dim, ahead, beside)
    for head in range(rule.group if terms.buckets else 0):
        scores, queries = scratch + 4 * head * stride, (position, position + tokens)
        _add_bias(scores, rule.group * stride, queries, (base, stop), head, terms)
    for token in range(tokens):
        first, last = _visible(position + token, kv.length, rule)
        for row in range(token * rule.group, (token + 1) * rule.group):
            scores = scratch + 4 * row * stride
            mask_scores(scores, first - base, last - base, stop - base, rule.softcap)
    softmax_numerators(scratch, stride, rows, stop - base, terms.sinks, rule.group)
    for block in range(base // size, last_block + 1):
        low, high = max(base, block * size), min(stop, (block + 1) * size)
        offset = table[block] * kv.block_stride + (low - block * size) * kv.value_stride
        start, start_stride = (zeros, 0) if low == base else (q, dim)
        weights = (scratch + 4 * (low - base), stride, kv.values + 4 * offset, kv.value_stride)
        next_keys = kv.keys + 4 * (table[block] * kv.block_stride + kv.next_head)
        half = kv.next_head // 2
        rest = (rows, dim, high - low, (next_keys, half), (next_keys + 4 * half, half))
        multiply(q, dim, start, start_stride, *(weights + rest))
    for row in range(rows):
        output = q + 4 * row * dim
        _copy(output, output, dim, floats(scratch)[(row + 1) * stride - 1])


@compiled
def _prefetch_rows(start: int, stride: int, rows: int, width: int) -> None:
    """A head's rows lie too far apart for the processor to foresee the next."""
    for row in range(rows):
        for i in range(0, width, LINE_FLOATS):
            prefetch(start + 4 * (row * stride + i))


@compiled
def _terms(call: AttentionCall, row: int, head: int) -> _Terms:
    """Absent ones stay 0, as their strides are."""
    return _Terms(
        call.sinks + 4 * head if call.sinks else 0,
        call.buckets,
        call.by_query + 4 * (row * call.by_query_stride + head * call.by_query_head),
        call.by_query_stride,
        call.by_query_head,
        call.by_key + 4 * (row * call.by_key_stride + head * call.by_key_head),
        call.by_key_stride,
        call.by_key_head,
    )


@kernel
def paged_attention(launch: int) -> None:
    call = arguments(launch, AttentionCall)
    heads, kv_heads, dim = call.heads, call.kv_heads, call.dim
    scratch = call.scratch + call.scratch_bytes * next_worker(launch)
    behind, ahead = call.window, call.window_ahead
    rule = _Rule(heads // kv_heads, dim, call.causal, behind, ahead, call.scale, call.softcap)
    tile_tokens = max(1, QUERY_ROWS // rule.group)
    # With pieces to spare, a thread takes all heads of one, and so knows what it will read next.
    together = kv_heads if call.piece_count >= 8 * num_threads(launch) else 1
    task = together * next_task(launch)
    while task < call.piece_count * kv_heads:
        piece, head = integers(call.pieces + 40 * (task // kv_heads)), task % kv_heads
        first_row, rows, position, length = piece[0], piece[1], piece[2], piece[3]
        queries, terms = scratch, _terms(call, first_row - position, head * rule.group)
        if call.block_size:
            size = call.block_size * dim
            keys, values = call.keys + 4 * head * size, call.values + 4 * head * size
            stride, next_head = kv_heads * size, size if (task + 1) % together else 0
            kv = _Context(keys, values, piece[4], call.block_size, stride, dim, length, next_head)
        else:
            # With no cache the sequence is one block, whose keys are transposed here.
            row = first_row - position
            padded = (length + PANEL - 1) // PANEL * PANEL + LANES
            keys = call.k + 4 * (row * call.k_stride + head * call.k_head)
            values = call.v + 4 * (row * call.v_stride + head * call.v_head)
            for token in range(0, length, LANES):
                count = min(LANES, length - token)
                _prefetch_rows(values + 4 * token * call.v_stride, call.v_stride, count, dim)
                for i in range(0, dim, LANES):
                    key, target = keys + 4 * (token * call.k_stride + i), scratch + 4 * i * padded
                    transpose(target + 4 * token, padded, key, call.k_stride, count, dim - i)
            kv = _Context(scratch, values, call.zeros, padded, 0, call.v_stride, length, 0)
            queries += 4 * dim * padded
        scores = queries + 4 * tile_tokens * rule.group * dim
        for done in range(0, rows, tile_tokens):
            tokens = min(tile_tokens, rows - done)
            for own in range(rule.group):
                row, q_head = first_row + done, head * rule.group + own
                query = call.q + 4 * (row * call.q_stride + q_head * call.q_head)
                for i in range(tokens):
                    _copy(queries + 4 * (i * rule.group + own) * dim, query, dim, rule.scale)
                    query += 4 * call.q_stride
                _prefetch_rows(query, call.q_stride, min(tile_tokens, rows - done - tokens), dim)
            _attend(queries, tokens, position + done, kv, rule, terms, scores, call.zeros)
            width = rule.group * dim
            for i in range(tokens):
                target = call.out + 4 * ((first_row + done + i) * heads * dim + head * width)
                _copy(target, queries + 4 * i * width, width, np.float32(1.0))
        task = task + 1 if (task + 1) % together else together * next_task(launch)


@kernel
def write_kv(launch: int) -> None:
    call = arguments(launch, AttentionCall)
    dim, size = call.dim, call.block_size
    task = next_task(launch)
    while task // call.kv_heads * _WRITTEN_TOKENS < call.tokens:
        first, head = task // call.kv_heads * _WRITTEN_TOKENS, task % call.kv_heads
        for token in range(first, min(call.tokens, first + _WRITTEN_TOKENS)):
            block, within = divmod(integers(call.places)[token], size)
            offset = 4 * (block * call.kv_heads + head) * size * dim
            if token == first or integers(call.places)[token - 1] // size != block:
                # A key touches every line of its block, and stores would wait for them one by one.
                _prefetch_rows(call.keys + offset + 4 * within, size, dim, 1)
                _prefetch_rows(call.values + offset + 4 * within * dim, dim, 1, dim)
            key = floats(call.k + 4 * (token * call.k_stride + head * call.k_head))
            column = floats(call.keys + offset)
            for i in range(dim):
                column[i * size + within] = key[i]
            value = call.v + 4 * (token * call.v_stride + head * call.v_head)
            _copy(call.values + offset + 4 * within * dim, value, dim, np.float32(1.0))
        task = next_task(launch)
