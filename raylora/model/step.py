"""One forward pass: the spans it is made of, and the tables derived from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from raylora.adapters.adapter import Patch
from raylora.kernels.operands import BASE_SLOT, AttentionShape, Segments, Sequences, StepTables
from raylora.model.sharding.group import ALONE, Group


class ImageTokens(NamedTuple):
    """The rows of a step that a vision tower's features stand in, on the host."""

    # int64 [runs, 3]: the span, the first row and the length of each unbroken run of them.
    runs: np.ndarray
    # [depth, rows, hidden]: their embeddings, and then what each of the first layers adds.
    features: torch.Tensor


class BothWays(NamedTuple):
    """A second pass of attention, in which each run of image rows sees up to its own end."""

    in_all_layers: bool
    rows: torch.Tensor
    plans: Mapping[AttentionShape, Any]
    # Which of that pass's outputs are the image rows'.
    kept: torch.Tensor


class StepImages(NamedTuple):
    """`ImageTokens` on the device."""

    rows: torch.Tensor
    features: torch.Tensor
    both_ways: BothWays | None


@dataclass(frozen=True)
class Spans(Sequences):
    """A step's tokens. A span is consecutive tokens of one sequence, under one slot's weights."""

    slots: np.ndarray  # int32 [spans]; BASE_SLOT for the base model
    rope_lengths: np.ndarray  # [spans]: picks the frequencies of a length-dependent RoPE
    token_ids: np.ndarray  # [tokens], span after span
    token_type_ids: np.ndarray  # [tokens]
    # [spans]: how many leading tokens run on the base, as those before an activated LoRA's
    # invocation do. None if no span has any.
    base_lens: np.ndarray | None = field(default=None, kw_only=True)
    images: ImageTokens | None = field(default=None, kw_only=True)
    # [3, tokens]: what M-RoPE adds to each token's position. None if that is all zeros.
    position_offsets: np.ndarray | None = field(default=None, kw_only=True)

    def pieces(self) -> tuple[np.ndarray, np.ndarray]:
        """The slots and lengths of consecutive pieces, each of which runs on one slot's weights."""
        if self.base_lens is None:
            return self.slots, self.query_lens
        slots = np.stack([np.full_like(self.slots, BASE_SLOT), self.slots], axis=1)
        lengths = np.stack([self.base_lens, self.query_lens - self.base_lens], axis=1)
        return slots[lengths > 0], lengths[lengths > 0]

    @classmethod
    def alike(cls, slots: list[int], tokens: list[int], cached: int, paged: bool) -> "Spans":
        """For trial steps: the same tokens under each slot, and span i in block i."""
        zeros, ids = np.zeros(len(slots), np.int32), np.tile(tokens, len(slots))
        tables = np.arange(len(slots), dtype=np.int32)[:, None] if paged else None
        lengths = zeros + len(tokens), zeros + cached
        return cls(*lengths, tables, np.array(slots, np.int32), zeros, ids, 0 * ids)


@dataclass(frozen=True, eq=False)
class SlotWeights:
    """What one slot of the device holds. It keeps none of the adapter's host memory alive."""

    digest: str | None
    vocab_size: int
    weights: torch.Tensor
    patches: Mapping[str, Patch]

    def patch(self, module: str) -> dict[str, torch.Tensor]:
        """The tensors of the patch to a module; empty if it has none."""
        regions = self.patches[module].tensors if module in self.patches else {}
        return {name: region.view(self.weights) for name, region in regions.items()}


class Run(NamedTuple):
    """Rows `start:stop`, which all have one slot."""

    start: int
    stop: int
    slot: int
    held: SlotWeights


@dataclass(frozen=True)
class Step:
    # Each is int64 [1, tokens], but M-RoPE's positions are [3, 1, tokens].
    token_ids: torch.Tensor
    positions: torch.Tensor
    rope_lengths: torch.Tensor
    token_type_ids: torch.Tensor
    # The kernel backend's plans.
    lora: Any
    attention: Mapping[AttentionShape, Any]
    states: Any
    # By module name, the rows whose adapter patches that module.
    patches: Mapping[str, list[Run]]
    # Its runs, and the length of its longest span, for a family that `reads_runs`.
    runs: Sequence[Run] = ()
    longest: int = 0
    # Pooling may leave a KV cache out of a step.
    paged: bool = True
    images: StepImages | None = None

    @classmethod
    def of(
        cls, tables: StepTables, runs: Sequence[Run] = (), longest: int = 0, paged: bool = True
    ) -> "Step":
        (ids, lengths, types), positions = tables.per_token[:3, None], tables.per_token[3:, None]
        positions = positions[0] if len(positions) == 1 else positions
        plans = tables.lora, tables.attention, tables.states
        return cls(ids, positions, lengths, types, *plans, patches_of(runs), runs, longest, paged)


class ForwardContext:
    """Gives a model's layers the step that is running. Without one they refuse to run."""

    plan_lora: Callable[[Segments], Any]

    def __init__(self, group: Group = ALONE) -> None:
        self.group = group
        self._step: Step | None = None

    @property
    def step(self) -> Step:
        if self._step is None:
            raise RuntimeError("a LoRA layer ran outside a step, where no row has its adapter")
        return self._step

    @contextmanager
    def to(self, step: Step) -> Iterator[None]:
        outer, self._step = self._step, step
        try:
            yield
        finally:
            self._step = outer

    def for_each_run(self, rows: int) -> AbstractContextManager[None]:
        """For a table that is computed once under each run's adapter: every run has `rows` rows."""
        runs = [
            run._replace(start=index * rows, stop=(index + 1) * rows)
            for index, run in enumerate(self.step.runs)
        ]
        lora = self.plan_lora(segments_of(runs))
        return self.to(replace(self.step, lora=lora, patches=patches_of(runs), runs=runs))


def joined(slots: np.ndarray, lengths: np.ndarray) -> Segments:
    """Joins neighbouring pieces that share a slot."""
    firsts = np.flatnonzero(np.concatenate([[True], slots[1:] != slots[:-1]]))
    return Segments(
        np.add.reduceat(lengths, firsts, dtype=np.int32), slots[firsts].astype(np.int32)
    )


def segments_of(runs: Sequence[Run]) -> Segments:
    return Segments(
        lengths=np.array([run.stop - run.start for run in runs], np.int32),
        slots=np.array([run.slot for run in runs], np.int32),
    )


def patches_of(runs: Sequence[Run]) -> dict[str, list[Run]]:
    patches: dict[str, list[Run]] = {}
    for run in runs:
        for module in run.held.patches:
            patches.setdefault(module, []).append(run)
    return patches


def token_table(spans: Spans, pad_id: int | None, mrope: bool) -> np.ndarray:
    """int64 [fields, tokens]: ids, RoPE lengths, token types, and one position or M-RoPE's three.

    With `pad_id`, positions count as RoBERTa's do: from pad_id + 1, skipping pad tokens.
    """
    ids, lens = spans.token_ids, spans.query_lens
    starts = lens.cumsum() - lens
    positions = np.arange(len(ids)) + (spans.cached_lens - starts).repeat(lens)
    rope_lengths = np.maximum(spans.rope_lengths.repeat(lens), positions + 1)
    if pad_id is not None:
        real = ids != pad_id
        seen = np.cumsum(real)
        positions = (seen - np.repeat((seen - real)[starts], lens)) * real + pad_id
    axes = [positions] * (3 if mrope else 1)
    table = np.array([ids, rope_lengths, spans.token_type_ids, *axes], np.int64)
    if spans.position_offsets is not None:
        table[3:] += spans.position_offsets
    return table
