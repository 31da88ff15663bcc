"""An adapter as parsed and as loaded, and the base model as a value of the same standing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from raylora.errors import RequestError


@dataclass(frozen=True)
class ModuleDelta:
    """What an adapter does to one module, free of any file format.

    In order: `weight` and `bias` replace the base's; `rows` replace those of `token_ids`;
    `scale * b @ a` is added to the weight and `scale * lora_bias` to the bias; and each output
    feature's weights are rescaled to the length in `magnitude` (DoRA).

    A linear's weight is [out, in] and an embedding's [tokens, width]. Experts have only `a` and
    `b`, each with the experts as a first dimension.
    """

    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    rows: torch.Tensor | None = None
    token_ids: tuple[int, ...] = ()
    a: torch.Tensor | None = None
    b: torch.Tensor | None = None
    scale: float = 0.0
    lora_bias: torch.Tensor | None = None
    magnitude: torch.Tensor | None = None
    # The weight is a frozen copy that PEFT saved along, and so is usually the base's own.
    frozen: bool = False

    @property
    def rank(self) -> int:
        return 0 if self.a is None else self.a.shape[-2]

    @property
    def lora_has_effect(self) -> bool:
        if self.a is None or self.b is None or self.scale == 0:
            return False
        shifts = self.lora_bias is not None and bool(self.lora_bias.any())
        return shifts or bool(self.b.any() and self.a.any())


@dataclass(frozen=True, eq=False)
class TowerDelta:
    """What an adapter does to the vision tower and its projector. It stays on the host."""

    # By module, with no `weight` or `bias`.
    loras: Mapping[str, ModuleDelta] = field(default_factory=dict)
    # By name, those that replace the base's.
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    # Why it cannot be applied. That fails only the rows that have images.
    refusal: str | None = None

    @property
    def nbytes(self) -> int:
        parts = [part for lora in self.loras.values() for part in vars(lora).values()]
        return sum(t.nbytes for t in (*parts, *self.tensors.values()) if torch.is_tensor(t))


@dataclass(frozen=True)
class Region:
    """Where one tensor lies in an adapter's flat weights."""

    offset: int
    shape: tuple[int, ...]

    def view(self, weights: torch.Tensor) -> torch.Tensor:
        return weights[self.offset : self.offset + math.prod(self.shape)].view(self.shape)


@dataclass(frozen=True)
class Patch:
    """A change to one module that the kernel table cannot express. The tensors, by module kind:

    linear, norm, head: `weight` and `bias`, each replacing the base's, with any LoRA merged in.
        A linear's weight is [out, in]. A patched linear's row in the table is empty, and its
        patch has `weight`. `lm_head` may have `rows` in place of it, and then keeps its row:
        those tokens' logits are `x @ rows.T`.
    embedding: `weight` [rows, width], replacing the base's with all else merged in; or any of
        `lora_a` [rows, rank] with `lora_b` [rank, width], `gain` [width] and `rows`. A token is
        `v = base[id] + lora_a[id] @ lora_b`, then `v + v * gain`; or its entry of `rows`.
        A family's embedding scale comes after all that.
    """

    tensors: Mapping[str, Region]
    # The tokens that `rows` replaces, in its order.
    token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Adapter:
    """One version of an adapter, fitted to one base model. It never changes once loaded."""

    digest: str
    # Every tensor, flat, on the host, in the engine's dtype.
    weights: torch.Tensor
    # int64 [slices, len(Column)]; see `kernels.interface.Column`.
    table: np.ndarray
    patches: Mapping[str, Patch]
    vocab_size: int
    label_names: tuple[str, ...] | None
    # The folder's own tokenizer, template, generation and sentence-transformers files, by
    # relative path: all that `AdapterFiles` holds but the PEFT config and weights.
    side_files: Mapping[str, bytes]
    # The outputs of the head that it runs under classify or score, be that its own or the base's.
    num_labels: int = 0
    # What its own tokenizer takes once loaded.
    tokenizer_bytes: int = 0
    # Activated LoRA's tokens. Empty for an adapter that is always on.
    invocation: tuple[int, ...] = ()
    # Under tensor parallelism `weights` is one rank's shard. This is what the others take.
    other_shards_bytes: int = 0
    tower: TowerDelta | None = None

    def active_from(self, token_ids: list[int]) -> int:
        """The first of a prompt's tokens that it applies to: where its last invocation starts."""
        if not (wanted := list(self.invocation)):
            return 0
        for start in range(len(token_ids) - len(wanted), -1, -1):
            if token_ids[start] == wanted[0] and token_ids[start : start + len(wanted)] == wanted:
                return start
        raise RequestError(
            f"the adapter is an activated LoRA, and the prompt lacks its alora_invocation_tokens "
            f"{wanted!s:.200}, so the result would be the base model's; add their text, and check "
            "that what stands beside it does not change its tokens"
        )

    @property
    def host_bytes(self) -> int:
        files = sum(map(len, self.side_files.values()))
        own = self.weights.nbytes + self.table.nbytes + files + self.tokenizer_bytes
        return own + self.other_shards_bytes + (self.tower.nbytes if self.tower else 0)


@dataclass(frozen=True)
class Base:
    """The base model. Below the public API, "no adapter" is this value and never None."""

    digest: None = None


BASE = Base()
Variant = Base | Adapter
