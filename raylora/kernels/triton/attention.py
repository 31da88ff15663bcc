"""Cuts a step's spans into attention tiles, and launches the kernels over them."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
import torch

from raylora.kernels.operands import AttentionOptions, AttentionShape, RelativeBias, Sequences
from raylora.kernels.tiling import cut, spread
from raylora.kernels.triton.attention_kernels import merge_attn_states, paged_attention, write_kv
from raylora.kernels.triton.launch import Launch, ceil_div, power_of_two_from, strides
from raylora.kernels.triton.upload import Table, columns

# Tile heights, in (query, head) pairs. 16 is the least that tensor cores take.
_DECODE_ROWS = 16
_PREFILL_ROWS = 64
_WRITE_ROWS = 16
# Of a block of keys.
_DECODE_ENTRIES = 8192
_PREFILL_ENTRIES = 4096
# Reading a page's address takes up stages. Five leave two buffers each for keys and values.
_STAGES = 3
_DECODE_STAGES = 5

# Decoding splits long contexts until about this many programs share the work evenly.
_PROGRAMS = 1024
MIN_SPLIT_KEYS = 256
MAX_SPLITS = 32


@dataclass(frozen=True)
class PagedCache:
    keys: torch.Tensor  # [rows, kv_heads, dim]
    values: torch.Tensor
    block_size: int
    # From one block's first row to the next one's. Other layers' rows may lie between them.
    page_rows: int


class AttentionPlan(NamedTuple, Generic[Table]):
    """On the host or the device. All int32, with the columns that `attention_kernels` gives."""

    prefill: Table
    decode: Table
    merges: Table
    tokens: Table
    block_tables: Table


def cut_spans(
    sequences: Sequences, shape: AttentionShape, invariant: bool = False
) -> AttentionPlan[np.ndarray]:
    """If `invariant`, a span of one token is a prefill tile too, and so is never split."""
    new, cached = sequences.query_lens, sequences.cached_lens
    blocks = sequences.block_tables
    if blocks is None:
        blocks = np.zeros((len(new), 1), np.int32)
    first_row = np.cumsum(new) - new
    length = cached + new
    table_start = np.arange(len(new)) * blocks.shape[1]

    def tiles(
        span: np.ndarray, offset: np.ndarray | int, rows: np.ndarray, *split: np.ndarray | int
    ) -> np.ndarray:
        place = (first_row[span] + offset, rows, cached[span] + offset)
        return columns(*place, length[span], table_start[span], *split)

    single = (new == 1) & (sequences.block_tables is not None and not invariant)
    queries = _queries_per_tile(shape)
    # Reversed: a span's last tiles have the most keys, and should not be the last to start.
    prefill = tiles(*cut(np.where(single, 0, new), queries), 0, 1)[::-1]

    keys = max(MIN_SPLIT_KEYS, ceil_div(int(length[single].sum()), _shares(shape.kv_heads)))
    splits = np.where(single, np.clip(length // keys, 1, MAX_SPLITS), 0)
    span, index = spread(splits)
    decode = tiles(span, 0, new[span], index, splits[span])
    merges = columns(first_row, np.cumsum(splits) - splits, splits)[splits > 1]

    span, index = spread(new if sequences.block_tables is not None else new[:0])
    tokens = columns(cached[span] + index, table_start[span])
    return AttentionPlan(prefill, decode, merges, tokens, blocks.astype(np.int32, copy=False))


def capacities(shape: AttentionShape, tokens: int, spans: int, context: int) -> tuple[int, ...]:
    """The most prefill tiles, decode tiles and merges that `cut_spans` makes of such a step.

    `tokens` is 0 if every span has one, and `context` is 0 without a cache.
    """
    shares, splits = _shares(shape.kv_heads), min(max(context // MIN_SPLIT_KEYS, 1), MAX_SPLITS)
    prefill = min(tokens, tokens // _queries_per_tile(shape) + spans)
    decode = min(spans * splits, spans + shares) if context else 0
    return prefill, decode, min(spans, shares // 2) if splits > 1 else 0


def launch_write_kv(
    launch: Launch,
    k: torch.Tensor,
    v: torch.Tensor,
    cache: PagedCache,
    plan: AttentionPlan[torch.Tensor],
) -> None:
    rows, kv_heads, dim = k.shape
    launch(
        write_kv,
        (ceil_div(rows, _WRITE_ROWS), kv_heads),
        *(k, v, cache.keys, cache.values, plan.tokens, plan.block_tables, rows, cache.page_rows),
        *strides(k, v),
        DIM=dim,
        PAGE=cache.block_size,
        BLOCK_M=_WRITE_ROWS,
        BLOCK_D=max(16, power_of_two_from(dim)),
    )


def launch_attention(
    launch: Launch,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cache: PagedCache | None,
    plan: AttentionPlan[torch.Tensor],
    options: AttentionOptions,
    sinks: torch.Tensor | None,
    bias: RelativeBias | None,
    aligned: bool = False,
) -> torch.Tensor:
    """With a cache, k and v must be in it already."""
    _, heads, dim = q.shape
    kv_heads = k.shape[1]
    group = heads // kv_heads
    block_d = max(16, power_of_two_from(dim))
    page_rows = 0 if cache is None else cache.page_rows
    if cache is not None:
        k, v = cache.keys, cache.values

    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    split_tiles = len(plan.decode) if len(plan.merges) else 1
    pieces = torch.empty((split_tiles, heads, dim), dtype=torch.float32, device=q.device)
    log_sums = torch.empty((split_tiles, heads), dtype=torch.float32, device=q.device)
    has_terms = sinks is not None or bias is not None
    for tiles, decoding in ((plan.prefill, False), (plan.decode, True)):
        if len(tiles):
            launch(
                paged_attention,
                (len(tiles), kv_heads),
                *(q, k, v, out, pieces, log_sums, tiles, plan.block_tables, page_rows),
                *(*strides(q, k, v), float(options.scale), sinks, *_bias_arguments(bias)),
                GROUP=group,
                DIM=dim,
                PAGE=0 if cache is None else cache.block_size,
                CAUSAL=bool(options.causal),
                WINDOW=int(options.window),
                OPEN_AHEAD=bool(options.open_ahead),
                SOFTCAP=float(options.softcap),
                SPLIT=decoding,
                ALIGNED=aligned,
                BLOCK_D=block_d,
                **_block_sizes(decoding, group, block_d, q.itemsize, has_terms),
            )
    if len(plan.merges):
        launch(
            merge_attn_states,
            (len(plan.merges), heads),
            *(out, pieces, log_sums, plan.merges),
            DIM=dim,
            MAX_SPLITS=MAX_SPLITS,
            BLOCK_D=block_d,
        )
    return out


def _block_sizes(
    decoding: bool, group: int, block_d: int, itemsize: int, has_terms: bool
) -> dict[str, int]:
    """Chosen to fit the registers, and the 99 KiB of shared memory that the smallest cards have."""
    block_m = _tile_rows(decoding, group, block_d)
    half = itemsize == 2
    # Sinks or a bias leave a tall tile too few registers for more keys.
    most_keys = 32 if has_terms and not decoding else 64
    return {
        "BLOCK_M": block_m,
        "BLOCK_N": min(
            max((_DECODE_ENTRIES if decoding else _PREFILL_ENTRIES) // block_d, 32), most_keys
        )
        if half
        else 16,
        "num_warps": 4 if block_m * block_d <= (8192 if half else 2048) else 8,
        "num_stages": (_DECODE_STAGES if decoding and block_d <= 128 else _STAGES) if half else 1,
    }


def _bias_arguments(bias: RelativeBias | None) -> list[torch.Tensor | int | None]:
    if bias is None:
        return [None, 0, None, 0, 0, None, 0, 0]
    buckets, by_query, by_key = bias
    key_strides = [0, 0] if by_key is None else strides(by_key)
    return [buckets, len(buckets) // 2, by_query, *strides(by_query), by_key, *key_strides]


def _queries_per_tile(shape: AttentionShape) -> int:
    group = shape.heads // shape.kv_heads
    return _tile_rows(False, group, shape.head_dim) // group


def _tile_rows(decoding: bool, group: int, dim: int) -> int:
    # The registers cannot hold a full tile's sums for the widest heads.
    least = _DECODE_ROWS if decoding else _PREFILL_ROWS if dim <= 256 else _PREFILL_ROWS // 2
    return max(least, power_of_two_from(group))


def _shares(kv_heads: int) -> int:
    return ceil_div(_PROGRAMS, kv_heads)
