"""The plain data that passes between the model and a kernel backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

BASE_SLOT = -1
ABSENT = -1
NO_STATE = -1
BANK_ALIGNMENT = 256

Activation = Literal["silu", "gelu_tanh"]


class Column(IntEnum):
    """An adapter's table has one int64 row of these for each linear module ("slice") of the model.

    A slice computes `v = x @ W.T + bias + (x @ A.T) @ B`, then `v + v * gain + shift`.
    All but RANK are element offsets into the adapter's flat weights, multiples of 16, or ABSENT.
    A slice of experts has an A and a B for each expert, one after another, and no gain or shift.
    """

    RANK = 0  # 0: no A or B
    A = 1  # [rank, in], row-major
    B = 2  # [rank, out], row-major, with the scale folded in
    GAIN = 3  # [out]: DoRA's factor, less one
    SHIFT = 4  # [out]: whatever the adapter adds to the bias


@dataclass(frozen=True)
class Site:
    """Consecutive slices that read one input and write side by side, such as q, k and v."""

    first_slice: int
    widths: tuple[int, ...]


@dataclass(frozen=True)
class Segments:
    """Runs of consecutive rows, each with one adapter. Neighbours have different slots."""

    lengths: np.ndarray  # int32 [runs]
    slots: np.ndarray  # int32 [runs]; BASE_SLOT for the base model


class StateColumn(IntEnum):
    """Where a span's recurrent state comes from and goes: indices into a layer's states.

    No index is written by two spans of a step, or read by one and written by another.
    """

    READ = 0  # NO_STATE: the span starts from zeros
    WRITE = 1  # the state after its last token; often READ itself. NO_STATE: it is dropped
    SNAPSHOT = 2  # NO_STATE, or where a copy of the state goes after SNAPSHOT_AFTER tokens
    SNAPSHOT_AFTER = 3  # from 1 to the span's length


@dataclass(frozen=True)
class Sequences:
    """The step's spans, as attention and the recurrent layers see them."""

    query_lens: np.ndarray  # int32 [spans]: tokens in this step
    cached_lens: np.ndarray  # int32 [spans]: tokens before them, in the KV cache
    # int32 [spans, blocks], zero-padded. None without a cache: a span sees only itself.
    block_tables: np.ndarray | None
    # int32 [spans, len(StateColumn)]. None stands for NO_STATE throughout.
    states: np.ndarray | None = field(default=None, kw_only=True)

    def state_table(self) -> np.ndarray:
        absent = (len(self.query_lens), len(StateColumn))
        return np.full(absent, NO_STATE, np.int32) if self.states is None else self.states


class AttentionShape(NamedTuple):
    """One layer's heads. Its KV cache holds `2 * kv_heads * head_dim` numbers for each token."""

    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    causal: bool
    # Query i sees key j only if |i - j| < window. 0: no limit.
    window: int
    # Scores become softcap * tanh(score / softcap). 0: none.
    softcap: float
    # The window limits only how far back a query sees.
    open_ahead: bool = False

    @property
    def window_ahead(self) -> int:
        return 0 if self.open_ahead else self.window


class RelativeBias(NamedTuple):
    """Adds `by_query[i, head, b] + by_key[j, head, b]` to the scaled score of query i for key j.

    `b` is `buckets[i - j + len(buckets) // 2]`. Only for attention without a cache.
    """

    # int32 [2 * n - 1], where n is at least the longest span
    buckets: torch.Tensor
    # Each is [tokens, heads, buckets], with any token and head strides, 0 included.
    by_query: torch.Tensor
    by_key: torch.Tensor | None


class LayerSizes(NamedTuple):
    hidden_size: int
    attention: AttentionShape
    options: AttentionOptions
    decoder: bool
    # 0 for no KV cache.
    block_size: int
    has_sinks: bool = False
    has_bias: bool = False
    # If it calls `rotary_attention`, and whether with norms.
    rotary: Literal["plain", "normed"] | None = None


class ConvSizes(NamedTuple):
    channels: int
    taps: int
    has_bias: bool
    silu: bool


class DeltaRuleSizes(NamedTuple):
    k_heads: int
    heads: int
    dk: int
    dv: int


class ExpertsSizes(NamedTuple):
    experts: int
    top_k: int
    hidden_size: int
    inner_size: int
    has_bias: bool


# One use that a model makes of the kernels, for the start-up check to repeat.
KernelUse = LayerSizes | ConvSizes | DeltaRuleSizes | ExpertsSizes


class Rotary(NamedTuple):
    """What happens to q and k before they attend: an RMS norm of each head, if any, then RoPE."""

    cos: torch.Tensor
    sin: torch.Tensor
    q_norm: torch.Tensor | None = None
    k_norm: torch.Tensor | None = None
    eps: float = 0.0


class StepTables(NamedTuple):
    """A step on the device."""

    # int64 [fields, tokens]
    per_token: torch.Tensor
    lora: Any
    attention: Mapping[AttentionShape, Any]
    # From `plan_states`. Only a model with recurrent layers reads it.
    states: Any = None


class GraphLimits(NamedTuple):
    """The steps that graphs are wanted for."""

    shapes: Sequence[AttentionShape]
    recurrent: bool
    # Whether steps of only one-token spans are common enough for graphs of their own.
    decodes: bool
    # Of `StepTables.per_token`.
    fields: int
    spans: int
    tokens: int
    # Of one span, 0 without a KV cache.
    blocks: int
    block_size: int

    @property
    def context(self) -> int:
        return self.blocks * self.block_size


class Bucket(NamedTuple):
    """The steps that share a graph."""

    tokens: int
    # Whether a span may have several tokens.
    prefills: bool
    adapted: bool
