"""What the model asks of a kernel backend. Tokens are packed span after span, with no padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch

from raylora.kernels.operands import (
    Activation,
    AttentionOptions,
    AttentionShape,
    Bucket,
    GraphLimits,
    RelativeBias,
    Rotary,
    Segments,
    Sequences,
    Site,
    StepTables,
)


class AdapterBank(Protocol):
    """The adapters that kernels can read, one per slot. The scheduler keeps to the byte budget."""

    def place(
        self, slot: int, offset: int, weights: torch.Tensor, table: np.ndarray
    ) -> torch.Tensor:
        """Fill an empty slot from flat host `weights` and their [slices, len(Column)] table.

        `offset` is where they go, in bytes, in a bank that has an arena. It is a multiple of
        BANK_ALIGNMENT. Returns the weights as the device holds them.
        """

    def clear(self, slot: int) -> None:
        """Empty a slot. Steps that are already launched still see its weights."""


class PackedWeight(Protocol):
    """An [out, in] base weight, in the layout and number type that its own matmul reads."""

    def linear(
        self, x: torch.Tensor, bias: torch.Tensor | None, site: Site, plan: Any
    ) -> torch.Tensor:
        """[rows, in] -> contiguous [rows, out]: the matmul, then `Kernels.add_lora`.

        It may fuse the two where that is faster.
        """

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """`weight[indices]`, so that a tied embedding needs no second copy."""


class PackedExperts(Protocol):
    """[experts, out, in] base weights, in the layout that their own matmul reads."""

    def linear(
        self, x: torch.Tensor, bias: torch.Tensor | None, index: int, routing: Any, by_token: bool
    ) -> torch.Tensor:
        """Contiguous [pairs, out]: each pair through its expert, with its token's adapter.

        A pair is a token and one of its experts, and pairs come in the routing's own order. x is
        [tokens, in] if `by_token`, else [pairs, in]. `bias` is [experts, out], and `index` is the
        slice in the adapters' tables.
        """


class DenseWeight(NamedTuple):
    """A weight that torch multiplies as it is."""

    weight: torch.Tensor
    kernels: Kernels

    def linear(
        self, x: torch.Tensor, bias: torch.Tensor | None, site: Site, plan: Any
    ) -> torch.Tensor:
        y = torch.nn.functional.linear(x, self.weight, bias)
        self.kernels.add_lora(y, x, site, plan)
        return y

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(indices, self.weight)


class LinearCall(NamedTuple):
    """A linear layer and its input, for an operation that may fuse it with what follows."""

    weight: PackedWeight
    x: torch.Tensor
    bias: torch.Tensor | None
    site: Site
    plan: Any

    def run(self) -> torch.Tensor:
        return self.weight.linear(self.x, self.bias, self.site, self.plan)


class Graphs(Protocol):
    """Steps padded to a few sizes, so that each size can be replayed.

    `run(bucket)` computes the step in `tables(bucket)`, at the same addresses every time.
    """

    # Smallest first.
    buckets: list[Bucket]

    def tables(self, bucket: Bucket) -> StepTables:
        """What a step of this bucket reads, whichever batch was written last."""

    def capture(self, run: Callable[[Bucket], None]) -> None: ...

    def bucket(self, segments: Segments, sequences: Sequences) -> Bucket | None:
        """None if no graph can hold this batch."""

    def write(
        self, bucket: Bucket, per_token: np.ndarray, segments: Segments, sequences: Sequences
    ) -> None: ...

    def replay(self, bucket: Bucket, run: Callable[[Bucket], None]) -> None: ...


class Draw(Protocol):
    """A kernel that does what `engine/sampling/random_sample.py` does."""

    def __call__(
        self,
        logits: torch.Tensor,
        peaks: torch.Tensor,
        token_ids: torch.Tensor,
        integers: np.ndarray,
        reals: np.ndarray,
        mask: bool,
    ) -> None:
        """The tables are int64 [draws, (row, stream, position, top_k or 0)] and float32
        [draws, (log2(e) / temperature, min_p, top_p)]."""


class Reductions(Protocol):
    """Each entry of a result is summed in one order, whatever the other rows and columns are."""

    def matmul(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """[batch, rows, in] and [batch, out, in] -> contiguous [batch, rows, out]."""

    def row_sums(self, x: torch.Tensor) -> torch.Tensor:
        """Contiguous float32 [rows, n] -> [rows, 1]. Zeros at a row's end change nothing."""

    def log_softmax(self, x: torch.Tensor) -> torch.Tensor:
        """Of contiguous float32 [rows, n]. -inf at a row's end changes nothing."""


@runtime_checkable
class Arena(Protocol):
    """A bank whose memory can hold the KV cache too."""

    def caches(self, shape: AttentionShape, layers: int, block_size: int) -> list[Any]:
        """Each layer's cache. The arena is cut into blocks from its start, each with all layers.

        The scheduler sees to it that no block in use lies under an adapter.
        """


class Kernels(Protocol):
    """One device's implementation. `Any` stands for a backend's own type, which only it reads.

    Activations may have any row stride; their last dimension is contiguous.
    """

    name: str
    device: torch.device
    dtype: torch.dtype
    # Whether a step is worth launching before the last one's results are read.
    runs_ahead: bool
    # None leaves sampling to torch.
    draw: Draw | None
    # If set, no bit of a token's results depends on the step that it is in. `invariant_ops.py`
    # extends that to torch's ops.
    invariant: Reductions | None

    def new_bank(self, slots: int, slices: int, budget_bytes: int) -> AdapterBank: ...

    def new_cache(self, shape: AttentionShape, blocks: int, block_size: int) -> Any:
        """One layer's paged KV cache. Unwritten entries may hold anything, NaN included."""

    def new_graphs(self, bank: Any, limits: GraphLimits) -> Graphs | None:
        """None if the backend has none."""

    def pack(self, weight: torch.Tensor) -> PackedWeight: ...

    def pack_experts(self, weight: torch.Tensor) -> PackedExperts:
        """`weight` may have any strides and any floating type."""

    def plan_lora(self, segments: Segments, bank: Any) -> Any:
        """Tables for every `add_lora` call over these rows. Several plans may be live at once."""

    def plan_attention(self, sequences: Sequences, shape: AttentionShape) -> Any:
        """Tables for a step's `attention` calls in the layers of this shape."""

    def plan_states(self, sequences: Sequences) -> Any:
        """Tables for a step's `causal_conv` and `gated_delta_rule` calls."""

    def route(self, expert_ids: torch.Tensor, experts: int, plan: Any) -> Any:
        """One layer's routing, from int64 [tokens, k] on the device and the step's LoRA plan.

        A backend with graphs reads none of it on the host.
        """

    def combine(self, y: torch.Tensor, weights: torch.Tensor, routing: Any) -> torch.Tensor:
        """[pairs, out] -> [tokens, out]: each token's pairs, summed by [tokens, k] `weights`."""

    def add_lora(self, y: torch.Tensor, x: torch.Tensor, site: Site, plan: Any) -> None:
        """Turn the base's contiguous output for x into each row's adapter's, as `Column` says."""

    def attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cache: Any,
        plan: Any,
        options: AttentionOptions,
        sinks: torch.Tensor | None = None,
        bias: RelativeBias | None = None,
    ) -> torch.Tensor:
        """q [tokens, heads, dim]; k, v [tokens, kv_heads, dim] -> contiguous, shaped as q.

        Heads may have any stride. All of k and v enter `cache` (None for pooling) before any
        span attends, since a span may read blocks that another span fills in this same call.
        `sinks` [heads] are scores that join each softmax, and have no value.
        """

    def causal_conv(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        silu: bool,
        states: torch.Tensor | None,
        plan: Any,
    ) -> torch.Tensor:
        """[tokens, n] -> contiguous y[t] = bias + the sum of weight[i] * x[t - (taps - 1) + i].

        `weight` is contiguous [taps, n], and SiLU may follow. `states` is [count, taps - 1, n]: a
        sequence's last inputs, oldest first. Unwritten states may hold anything, NaN included.
        """

    def gated_delta_rule(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        gates: torch.Tensor,
        states: torch.Tensor | None,
        plan: Any,
    ) -> torch.Tensor:
        """q, k [tokens, k_heads, dk]; v [tokens, heads, dv] -> contiguous, shaped as v.

        a and b are [tokens, heads]. `gates` is float32 [2, heads]: A_log and dt_bias. Neighbouring
        heads share a key head. Each head has a float32 state S [dk, dv], and for each token:

            k /= sqrt(k.k + 1e-6);  q /= sqrt(q.q + 1e-6) * sqrt(dk)
            S *= exp(-exp(A_log) * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S));  out = q @ S

        `states` is float32 [count, heads, dk * dv], in an order of the backend's own.
        """

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float
    ) -> torch.Tensor:
        """[rows, n] -> x / sqrt(mean(x^2) + eps) * (offset + weight), summed in float32."""

    def layer_norm(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float
    ) -> torch.Tensor:
        """[rows, n] -> torch's `layer_norm`."""

    def act_and_mul(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        """[rows, 2n] -> activation(x[:, :n]) * x[:, n:]."""

    def gelu(self, x: torch.Tensor) -> torch.Tensor:
        """[rows, n] -> x * P(N(0, 1) < x). It may overwrite x."""

    def rope(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        """RoPE in place: x = x * cos + cat(-x[..., dim/2:], x[..., :dim/2]) * sin.

        x is [tokens, heads, dim], with any token and head strides; cos and sin are contiguous
        [tokens, dim].
        """

    # `unfused.py` defines the rest by the operations above.

    def gated_linear(self, call: LinearCall, activation: Activation) -> torch.Tensor: ...

    def gelu_linear(self, call: LinearCall) -> torch.Tensor: ...

    def linear_add(self, call: LinearCall, residual: torch.Tensor) -> torch.Tensor:
        """It may overwrite `residual`, which is contiguous."""

    def rotary_attention(
        self,
        call: LinearCall,
        shape: AttentionShape,
        rotary: Rotary,
        cache: Any,
        plan: Any,
        options: AttentionOptions,
    ) -> torch.Tensor:
        """`attention`, from the call that gives q, k and v."""
