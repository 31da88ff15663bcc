"""Turns scheduled chunks into forward passes, and their results into tokens or vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Protocol, cast

import numpy as np
import torch

from raylora.engine.completion import Completion
from raylora.engine.execution.forward import Forward
from raylora.engine.request import JobSequence
from raylora.engine.sampling.sampler import Sampled, Sampler, score_prompt
from raylora.engine.scheduling.scheduler import Chunk, Scheduler
from raylora.errors import RequestError
from raylora.kernels.transfer import Download, upload
from raylora.model.heads.pooling import PoolingHead
from raylora.model.packed import PackedModel
from raylora.model.step import Run, Span, runs_of
from raylora.outputs import EngineStats
from raylora.params import PoolingParams, SamplingParams

# Prompt logprobs take logits for at most this many (position, token) pairs at a time.
_PROMPT_LOGITS = 1 << 23

# Called with a sequence that is over, and the error that ended it if one did.
Finish = Callable[[JobSequence, RequestError | None], None]


class Runner(Protocol):
    """On a GPU a step's results are read only once the next step is launched, so it never idles."""

    def run(self, chunks: list[Chunk], finish: Finish) -> None: ...

    def drain(self, finish: Finish) -> None:
        """Read the results of the step that is under way, if one is."""


def _sequence(chunk: Chunk) -> JobSequence:
    return cast(JobSequence, chunk.sequence)


def _completion(sequence: JobSequence) -> Completion:
    assert sequence.completion is not None
    return sequence.completion


def _spans(chunks: list[Chunk], stats: EngineStats) -> list[Span]:
    """The one place where a step's tokens meet their weights, for every task."""
    spans = []
    for chunk in chunks:
        sequence = _sequence(chunk)
        token_ids = sequence.token_ids[chunk.start : chunk.stop]
        if chunk.stop > len(sequence.token_ids):
            token_ids.append(0)  # Stands for the token that only the device knows yet.
        span = Span(
            lease=chunk.lease,
            token_ids=token_ids,
            cached_len=chunk.start,
            blocks=sequence.blocks,
            rope_length=sequence.rope_length,
            token_type_ids=sequence.job.prompt.token_type_ids,
        )
        sequence.job.digests.add(span.lease.variant.digest)
        stats.step_tokens += len(span.token_ids)
        spans.append(span)
    stats.steps += 1
    return spans


class PoolingRunner:
    def __init__(
        self,
        forward: Forward,
        head: PoolingHead,
        scheduler: Scheduler,
        runs_ahead: bool,
        stats: EngineStats,
    ) -> None:
        self._forward = forward
        self._head = head
        self._scheduler = scheduler
        self._runs_ahead = runs_ahead
        self._stats = stats
        self._unread: tuple[list[Chunk], Download] | None = None

    def run(self, chunks: list[Chunk], finish: Finish) -> None:
        spans = _spans(chunks, self._stats)
        hidden = self._forward.hidden(spans, None)
        runs = runs_of((span.lease, len(span.token_ids)) for span in spans)
        groups = groupby(spans, key=lambda span: span.lease)
        vectors = [
            self._head.vectors(hidden[run.start : run.stop], list(group))
            for run, (_, group) in zip(runs, groups, strict=True)
        ]
        launched = (chunks, Download(vectors))
        self._scheduler.prefetch()
        self.drain(finish)
        self._unread = launched
        if not self._runs_ahead:
            self.drain(finish)

    # The results go to callers, who may change them or train on them.
    @torch.inference_mode(False)
    def drain(self, finish: Finish) -> None:
        if self._unread is None:
            return
        (chunks, download), self._unread = self._unread, None
        vectors = (vector for group in download.tensors() for vector in group.numpy())
        for chunk, vector in zip(chunks, vectors, strict=True):
            sequence = _sequence(chunk)
            if sequence.over:
                continue
            if not np.isfinite(vector).all():
                finish(sequence, RequestError("the model's output for this row is NaN or infinite"))
                continue
            params = cast(PoolingParams, sequence.job.submission.params)
            sequence.job.pooled = self._head.finish(vector, chunk.lease.variant, params)
            finish(sequence, None)


@dataclass
class _Launched:
    """A step whose sampled tokens the host has not read."""

    sequences: list[JobSequence]
    sampled: Sampled


class GenerationRunner:
    def __init__(
        self,
        model: PackedModel,
        forward: Forward,
        scheduler: Scheduler,
        steps: int,
        runs_ahead: bool,
        stats: EngineStats,
    ) -> None:
        self._model = model
        self._forward = forward
        self._scheduler = scheduler
        self._steps = steps
        self._runs_ahead = runs_ahead
        self._stats = stats
        self._device = model.kernels.device
        self._sampler = Sampler(self._device)
        self._unread: _Launched | None = None

    def run(self, chunks: list[Chunk], finish: Finish) -> None:
        """The scheduled step, then up to `steps - 1` decode steps for the same sequences."""
        sequences = self._step(chunks, finish)
        for _ in range(0 if self._scheduler.backlogged else self._steps - 1):
            if not (chunks := self._scheduler.extend(sequences)):
                return
            sequences = self._step(chunks, finish)
            self._stats.multi_step_decodes += 1

    def drain(self, finish: Finish) -> None:
        if self._unread is None:
            return
        launched, self._unread = self._unread, None
        for sequence, token in zip(launched.sequences, launched.sampled.read(), strict=True):
            if sequence.over:
                continue
            completion = _completion(sequence)
            try:
                completion.append(token)
            except RequestError as error:
                finish(sequence, error)
                continue
            sequence.token_ids.append(completion.token_ids[-1])
            sequence.unread -= 1
            self._stats.generated_tokens += 1
            if completion.finish_reason is not None:
                finish(sequence, None)

    def _step(self, chunks: list[Chunk], finish: Finish) -> list[JobSequence]:
        """Launch one forward pass, and return the sequences that it samples for."""
        launched = self._launch(chunks)
        self._scheduler.prefetch()
        self.drain(finish)
        self._unread = launched
        sequences = launched.sequences if launched else []
        for sequence in sequences:
            sequence.unread += 1
        if not self._runs_ahead or any(_completion(s).needs_history for s in sequences):
            self.drain(finish)
        return sequences

    def _launch(self, chunks: list[Chunk]) -> _Launched | None:
        spans = _spans(chunks, self._stats)
        stops = list(accumulate(len(span.token_ids) for span in spans))
        hidden = self._forward.hidden(spans, self._token_ids(chunks, spans, stops))
        sampling, last_rows = [], []
        for chunk, stop in zip(chunks, stops, strict=True):
            if chunk.sequence.skips_cache:
                self._score_prompt(chunk, hidden[stop - (chunk.stop - chunk.start) : stop])
            if chunk.stop == chunk.sequence.length:
                sampling.append(chunk)
                last_rows.append(stop - 1)
        if not sampling:
            return None
        if len(last_rows) < len(hidden):
            hidden = hidden[upload(last_rows, self._device)]
        logits = self._model.logits(hidden, runs_of((chunk.lease, 1) for chunk in sampling))
        sequences = [_sequence(chunk) for chunk in sampling]
        positions = [chunk.stop - chunk.sequence.prompt_len for chunk in sampling]
        completions = [_completion(sequence) for sequence in sequences]
        return _Launched(sequences, self._sampler.sample(logits, completions, positions))

    def _token_ids(
        self, chunks: list[Chunk], spans: list[Span], stops: list[int]
    ) -> torch.Tensor | None:
        """The step's tokens with the unread ones filled in on the device, if it has any."""
        if self._unread is None:
            return None
        rows = {sequence: row for row, sequence in enumerate(self._unread.sequences)}
        # -1 - row marks a token that is in that row of the last step's samples.
        ids = [token for span in spans for token in span.token_ids]
        for chunk, stop in zip(chunks, stops, strict=True):
            if chunk.stop > len(chunk.sequence.token_ids):
                ids[stop - 1] = -1 - rows[_sequence(chunk)]
        marked = upload(ids, self._device)
        sampled = self._unread.sampled.token_ids[(-1 - marked).clamp(min=0)]
        return torch.where(marked < 0, sampled, marked)

    def _score_prompt(self, chunk: Chunk, hidden: torch.Tensor) -> None:
        sequence = _sequence(chunk)
        job = sequence.job
        scores, top = (
            job.prompt_logprobs,
            cast(SamplingParams, job.submission.params).prompt_logprobs,
        )
        assert scores is not None and top is not None
        # Position i scores token i + 1. After a preemption, some are scored already.
        stop = min(chunk.stop, sequence.prompt_len - 1)
        stride = max(1, _PROMPT_LOGITS // self._model.vocab_size(chunk.lease.variant))
        for start in range(len(scores) - 1, stop, stride):
            rows = hidden[start - chunk.start : min(start + stride, stop) - chunk.start]
            logits = self._model.logits(rows, [Run(0, len(rows), chunk.lease)])
            actual = sequence.token_ids[start + 1 : start + 1 + len(rows)]
            scores += score_prompt(logits, actual, top, job.processor)
        sequence.skips_cache = len(scores) < sequence.prompt_len
