"""One forward pass: the spans it is made of, and the tables derived from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from raylora.adapters.adapter import Adapter
from raylora.adapters.pool import Lease
from raylora.kernels.interface import Segments, Sequences


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence, and the weights to compute them with."""

    lease: Lease
    token_ids: Sequence[int]
    # How many of the sequence's tokens come before these, in `blocks`.
    cached_len: int = 0
    blocks: Sequence[int] = ()
    # The length that picks the frequencies of a length-dependent RoPE.
    rope_length: int = 0
    token_type_ids: Sequence[int] | None = None


class Run(NamedTuple):
    """Rows `start:stop`, which all have one lease."""

    start: int
    stop: int
    lease: Lease


@dataclass(frozen=True)
class Step:
    # Each is int64 [1, tokens].
    token_ids: torch.Tensor
    positions: torch.Tensor
    rope_lengths: torch.Tensor
    token_type_ids: torch.Tensor
    # The kernel backend's plans.
    lora: Any
    attention: Any
    # By module name, the rows whose adapter patches that module.
    patches: Mapping[str, list[Run]]


class ForwardContext:
    """Gives a model's layers the step that is running. Without one they refuse to run."""

    def __init__(self) -> None:
        self._step: Step | None = None

    @property
    def step(self) -> Step:
        if self._step is None:
            raise RuntimeError("a LoRA layer ran outside a step, where no row has its adapter")
        return self._step

    @contextmanager
    def to(self, step: Step) -> Iterator[None]:
        self._step = step
        try:
            yield
        finally:
            self._step = None


def runs_of(rows: Iterable[tuple[Lease, int]]) -> list[Run]:
    """Join neighbouring (lease, row count) pairs that share a lease."""
    runs: list[Run] = []
    stop = 0
    for lease, count in rows:
        start = runs.pop().start if runs and runs[-1].lease is lease else stop
        stop += count
        runs.append(Run(start, stop, lease))
    return runs


def segments_of(runs: Sequence[Run]) -> Segments:
    return Segments(
        lengths=np.array([run.stop - run.start for run in runs], np.int32),
        slots=np.array([run.lease.slot for run in runs], np.int32),
    )


def patches_of(runs: Sequence[Run]) -> dict[str, list[Run]]:
    patches: dict[str, list[Run]] = {}
    for run in runs:
        if isinstance(run.lease.variant, Adapter):
            for module in run.lease.variant.patches:
                patches.setdefault(module, []).append(run)
    return patches


def sequences_of(spans: Sequence[Span]) -> Sequences:
    tables = None
    if width := max(len(span.blocks) for span in spans):
        tables = np.zeros((len(spans), width), np.int32)
        for row, span in zip(tables, spans, strict=True):
            row[: len(span.blocks)] = span.blocks
    return Sequences(
        query_lens=np.array([len(span.token_ids) for span in spans], np.int32),
        cached_lens=np.array([span.cached_len for span in spans], np.int32),
        block_tables=tables,
    )


def token_table(spans: Sequence[Span], sequences: Sequences, pad_id: int | None) -> np.ndarray:
    """int64 [4, tokens]: ids, positions, RoPE lengths and token types.

    With `pad_id`, positions count as RoBERTa's do: from pad_id + 1, skipping pad tokens.
    """
    lens = sequences.query_lens
    starts = np.cumsum(lens) - lens
    table = np.zeros((4, int(lens.sum())), np.int64)
    ids, positions, rope_lengths, types = table
    ids[:] = [token for span in spans for token in span.token_ids]
    positions[:] = np.arange(len(ids)) + np.repeat(sequences.cached_lens - starts, lens)
    rope_lengths[:] = np.maximum(
        np.repeat([span.rope_length for span in spans], lens), positions + 1
    )
    for start, span in zip(starts, spans, strict=True):
        if span.token_type_ids is not None:
            types[start : start + len(span.token_ids)] = span.token_type_ids
    if pad_id is not None:
        real = ids != pad_id
        seen = np.cumsum(real)
        positions[:] = (seen - np.repeat((seen - real)[starts], lens)) * real + pad_id
    return table
