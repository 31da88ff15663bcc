"""Paged attention: write the step's keys and values, attend, and merge the split rows.

A tile is a few consecutive queries of one span, with all the heads that share one key head. Its
table row is (first row, rows, first position, the span's whole length, where the span's block table
starts, split, splits). A tile of no rows is padding, and a span of no length gives zeros.
"""

import math

import triton
import triton.language as tl

TILE_COLUMNS = 7

_TILE_COLUMNS = tl.constexpr(TILE_COLUMNS)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def cache_rows(
    tokens: tl.tensor,
    block_tables: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    page_rows: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tuple:
    """Where rows go in the cache, and which go at all: not those at a negative position."""
    position = tl.load(tokens + row * 2, mask, -1)
    real = position >= 0
    block_table = block_tables + tl.load(tokens + row * 2 + 1, real, 0)
    page = tl.load(block_table + position // PAGE, real, 0).to(tl.int64)
    return page * page_rows + position % PAGE, real


@triton.jit(do_not_specialize=["rows", "page_rows"])
def write_kv(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    block_tables: tl.tensor,
    rows: tl.tensor,
    page_rows: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """`tokens` is [rows, (position, block table)]. Grid: (row blocks, key heads)."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    head = tl.program_id(1).to(tl.int64)
    place, real = cache_rows(tokens, block_tables, row, row < rows, page_rows, PAGE)
    d = tl.arange(0, BLOCK_D)[None, :]
    mask = real[:, None] & (d < DIM)
    target = (place * tl.num_programs(1) + head)[:, None] * DIM + d
    key = tl.load(k + (row * k_row + head * k_head)[:, None] + d, mask)
    value = tl.load(v + (row * v_row + head * v_head)[:, None] + d, mask)
    tl.store(keys + target, key, mask)
    tl.store(values + target, value, mask)


_BIAS_SIZES = ["middle", "by_query_row", "by_query_head", "by_key_row", "by_key_head"]


@triton.jit(do_not_specialize=["page_rows", *_BIAS_SIZES])
def paged_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    pieces: tl.tensor,
    log_sums: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    page_rows: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    buckets: tl.tensor,
    middle: tl.tensor,
    by_query: tl.tensor,
    by_query_row: tl.tensor,
    by_query_head: tl.tensor,
    by_key: tl.tensor,
    by_key_row: tl.tensor,
    by_key_head: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    OPEN_AHEAD: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SPLIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """out = softmax(q @ k.T * scale) @ v, by an online softmax. Grid: (tiles, key heads).

    With PAGE, the cache's block size, k and v are the cache; with 0 they are the step's own. With
    SPLIT a tile is one query, and one that covers a share of its keys writes `pieces`
    [tiles, heads, DIM] and `log_sums` [tiles, heads] for `merge_attn_states`. With ALIGNED, a
    window's blocks of keys are the same whichever tile a query is in.

    `sinks` and the tensors of a `RelativeBias` may each be None. `middle` is distance 0's bucket.
    """
    tile = tl.program_id(0).to(tl.int64)
    entry = tiles + tile * _TILE_COLUMNS
    rows = tl.load(entry + 1)
    if rows == 0:
        return
    first_row = tl.load(entry).to(tl.int64)
    first_position = tl.load(entry + 2)
    end = tl.load(entry + 3)
    block_table = block_tables + tl.load(entry + 4)
    splits = tl.load(entry + 6)

    begin = 0
    if CAUSAL:
        end = first_position + rows
    if WINDOW > 0:
        begin = tl.maximum(first_position - WINDOW + 1, 0)
        if ALIGNED:
            begin = begin // BLOCK_N * BLOCK_N
        if not OPEN_AHEAD:
            end = tl.minimum(end, first_position + rows - 1 + WINDOW)
    if SPLIT:
        share = tl.cdiv(end - begin, splits * BLOCK_N) * BLOCK_N
        begin += tl.load(entry + 5) * share
        end = tl.minimum(end, begin + share)

    kv_head = tl.program_id(1).to(tl.int64)
    heads = tl.num_programs(1) * GROUP
    m = tl.arange(0, BLOCK_M)
    token = m // GROUP
    head = kv_head * GROUP + m % GROUP
    position = (first_position + token)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    in_tile = (token < rows)[:, None] & (d < DIM)
    queries = tl.load(q + ((first_row + token) * q_row + head * q_head)[:, None] + d, in_tile, 0.0)

    # Finite, so that a block in which a query sees no key gives zeros and not NaN.
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    weight = tl.full((BLOCK_M,), 0, tl.float32)
    total = tl.full((BLOCK_M, BLOCK_D), 0, tl.float32)
    for start in range(begin, end, BLOCK_N):
        at = start + tl.arange(0, BLOCK_N)
        exists = at < end
        if PAGE > 0:
            page = tl.load(block_table + at // PAGE, exists, 0).to(tl.int64)
            place = page * page_rows + at % PAGE
        else:
            place = first_row - first_position + at
        # The rest of a block may hold NaN, which a weight of zero would not hide.
        written = exists[:, None] & (d < DIM)
        keys = tl.load(k + (place * k_row + kv_head * k_head)[:, None] + d, written, 0.0)
        values = tl.load(v + (place * v_row + kv_head * v_head)[:, None] + d, written, 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        factor = scale
        if buckets is not None:
            real = (token < rows)[:, None] & exists[None, :]
            bucket = tl.load(buckets + (middle + position - at[None, :]), real, 0)
            of_query = by_query + (first_row + token) * by_query_row + head * by_query_head
            scores = scores * scale + tl.load(of_query[:, None] + bucket, real, 0.0)
            if by_key is not None:
                of_key = by_key + (head * by_key_head)[:, None] + (place * by_key_row)[None, :]
                scores += tl.load(of_key + bucket, real, 0.0)
            factor = 1.0
        if SOFTCAP > 0:
            tanh = 1 - 2 / (tl.exp2(scores * (factor * (2 * _LOG2_E / SOFTCAP))) + 1)
            scores = tanh * (SOFTCAP * _LOG2_E)
        else:
            scores *= factor * _LOG2_E
        seen = exists[None, :]
        if CAUSAL:
            seen = seen & (at[None, :] <= position)
        if WINDOW > 0:
            behind = position - at[None, :]
            seen = seen & ((behind if OPEN_AHEAD else tl.abs(behind)) < WINDOW)
        scores = tl.where(seen, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)
        shares = tl.exp2(scores - new_peak[:, None])
        weight = weight * decay + tl.sum(shares, 1)
        total = total * decay[:, None]
        total = tl.dot(shares.to(values.dtype), values, total, input_precision="ieee")
        peak = new_peak

    if sinks is not None:
        # A sink is one more key, with a value of zero. Only the first split counts it.
        counted = (token < rows) & (tl.load(entry + 5) == 0)
        sink = tl.load(sinks + head, counted, float("-inf")).to(tl.float32) * _LOG2_E
        new_peak = tl.maximum(peak, sink)
        decay = tl.exp2(peak - new_peak)
        weight = weight * decay + tl.exp2(sink - new_peak)
        total = total * decay[:, None]
        peak = new_peak
    total = total / tl.where(weight == 0, 1.0, weight)[:, None]
    if SPLIT:
        piece = tile * heads + head
        if splits > 1:
            tl.store(pieces + piece[:, None] * DIM + d, total, in_tile)
            tl.store(log_sums + piece, peak + tl.log2(weight), token < rows)
            return
    target = out + ((first_row + token) * heads + head)[:, None] * DIM + d
    tl.store(target, total.to(queries.dtype), in_tile)


@triton.jit
def merge_attn_states(
    out: tl.tensor,
    pieces: tl.tensor,
    log_sums: tl.tensor,
    merges: tl.tensor,
    DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """`merges` is [n, (row, first tile, splits)]; 0 splits skips. Grid: (n, heads).

    One program sums a row's pieces, always in the same order.
    """
    entry = merges + tl.program_id(0) * 3
    splits = tl.load(entry + 2)
    if splits == 0:
        return
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    split = tl.arange(0, MAX_SPLITS)
    d = tl.arange(0, BLOCK_D)
    piece = (tl.load(entry + 1).to(tl.int64) + split) * heads + head
    log_sum = tl.load(log_sums + piece, split < splits, float("-inf"))
    mask = (split < splits)[:, None] & (d < DIM)[None, :]
    partial = tl.load(pieces + piece[:, None] * DIM + d[None, :], mask, 0.0)
    shares = tl.exp2(log_sum - tl.max(log_sum, 0))
    total = tl.sum(partial * shares[:, None], 0) / tl.sum(shares, 0)
    target = out + (tl.load(entry).to(tl.int64) * heads + head) * DIM + d
    tl.store(target, total.to(out.dtype.element_ty), d < DIM)
