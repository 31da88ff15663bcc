"""What the model asks of a kernel backend. Tokens are packed span after span, with no padding."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, Protocol

import numpy as np
import torch

BASE_SLOT = -1
ABSENT = -1

Activation = Literal["silu", "gelu_tanh"]


class Column(IntEnum):
    """An adapter's table has one int64 row of these for each linear module ("slice") of the model.

    A slice computes `v = x @ W.T + bias + (x @ A.T) @ B`, then `v + v * gain + shift`.
    All but RANK are element offsets into the adapter's flat weights, multiples of 16, or ABSENT.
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


@dataclass(frozen=True)
class Sequences:
    """The step's spans, as attention sees them."""

    query_lens: np.ndarray  # int32 [spans]: tokens in this step
    cached_lens: np.ndarray  # int32 [spans]: tokens before them, in the KV cache
    # int32 [spans, blocks], zero-padded. None without a cache: a span sees only itself.
    block_tables: np.ndarray | None


@dataclass(frozen=True)
class KVShape:
    layers: int
    blocks: int
    block_size: int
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


class AdapterBank(Protocol):
    """The adapters that kernels can read, one per slot, within a byte budget."""

    def place(self, slot: int, weights: torch.Tensor, table: np.ndarray) -> torch.Tensor | None:
        """Fill an empty slot from flat host `weights` and their [slices, len(Column)] table.

        Returns the weights as the device holds them, or None if they do not fit beside the
        other slots. Whatever is within the budget fits in an empty bank.
        """

    def clear(self, slot: int) -> None:
        """Empty a slot. Steps that are already launched still see its weights."""


class Kernels(Protocol):
    """One device's implementation. `Any` stands for a backend's own type, which only it reads.

    Activations may have any row stride; their last dimension is contiguous.
    """

    name: str
    device: torch.device
    dtype: torch.dtype

    def new_bank(self, slots: int, slices: int, budget_bytes: int) -> AdapterBank: ...

    def new_cache(self, shape: KVShape) -> list[Any]:
        """A paged KV cache for each layer. Unwritten entries may hold anything, NaN included."""

    def pack(self, weight: torch.Tensor) -> Any:
        """Lay out an [out, in] base weight for `linear`."""

    def rows(self, packed: Any, indices: torch.Tensor) -> torch.Tensor:
        """`weight[indices]` of a packed weight, so that a tied embedding needs no second copy."""

    def plan_lora(self, segments: Segments, bank: Any) -> Any:
        """Tables for every `linear` call over these rows. Several plans may be live at once."""

    def plan_attention(self, sequences: Sequences, heads: int, kv_heads: int) -> Any:
        """Tables for every `attention` call of a step."""

    def linear(
        self, x: torch.Tensor, packed: Any, bias: torch.Tensor | None, site: Site, plan: Any
    ) -> torch.Tensor:
        """[rows, in] -> contiguous [rows, sum(site.widths)], by the formula in `Column`."""

    def attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cache: Any,
        plan: Any,
        options: AttentionOptions,
    ) -> torch.Tensor:
        """q [tokens, heads, dim]; k, v [tokens, kv_heads, dim] -> contiguous, shaped as q.

        Heads may have any stride. All of k and v enter `cache` (None for pooling) before any
        span attends, since a span may read blocks that another span fills in this same call.
        """

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float
    ) -> torch.Tensor:
        """[rows, n] -> x / sqrt(mean(x^2) + eps) * (offset + weight), summed in float32."""

    def act_and_mul(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        """[rows, 2n] -> activation(x[:, :n]) * x[:, n:]."""

    def gelu(self, x: torch.Tensor) -> torch.Tensor:
        """[rows, n] -> x * P(N(0, 1) < x). It may overwrite x."""

    def rope(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        """RoPE in place: x = x * cos + cat(-x[..., dim/2:], x[..., :dim/2]) * sin.

        x is [tokens, heads, dim], with any token and head strides; cos and sin are contiguous
        [tokens, dim].
        """
