"""Schedules a task that pools: a prompt is computed in one step, and so needs no seat."""

import math
from itertools import chain
from operator import attrgetter

import numpy as np

from raylora.engine.plan import StepOutput, StepPlan
from raylora.engine.scheduling.limits import StepLimits
from raylora.engine.scheduling.prefixes import SharedPrefixes
from raylora.engine.scheduling.scheduler import NONE_ADMITTED, NOT_FINITE, Planned, Scheduler
from raylora.engine.scheduling.sequence import Sequence, int_array
from raylora.engine.scheduling.slots import AdapterSlots
from raylora.errors import RequestError
from raylora.images.placement import with_images
from raylora.model.rope import RopeRule
from raylora.model.step import Spans

_slot = attrgetter("lease.slot")


class PoolingScheduler(Scheduler):
    """A step is paged or it is not: either all its prompts go through the KV cache, or none."""

    def __init__(
        self,
        limits: StepLimits,
        slots: AdapterSlots,
        prefixes: SharedPrefixes | None,
        rope: RopeRule,
    ) -> None:
        super().__init__(limits, slots, prefixes.blocks if prefixes else None, rope)
        self._prefixes = prefixes

    @property
    def _num_running(self) -> int:
        return self._slots.leases

    def add(self, sequence: Sequence) -> None:
        if self._prefixes:
            self._prefixes.note(sequence)
        self._waiting.add(sequence)

    def schedule(self, admit: bool = True) -> StepPlan | None:
        cached = self._admit()
        if not cached:
            if (self._waiting or self._preempted) and not self._planned:
                raise RuntimeError(NONE_ADMITTED)
            return None
        dequeue = self._dequeue if self._preempted else self._waiting.remove
        for sequence, count in cached.items():
            dequeue(sequence)
            self._count_prompt(sequence, count)
        sequences = sorted(cached, key=_slot)
        spans = self._spans(sequences, [cached[each] for each in sequences])
        if self._blocks and spans.block_tables is not None:
            # Steps run in order, so the next one may have these blocks already.
            for sequence in cached:
                self._blocks.close(sequence)
        poolings = [sequence.pooling for sequence in sequences if sequence.pooling]
        plan = StepPlan(spans, *self._moves(), None, [], poolings, False)
        return self._expect(Planned(plan, sequences, [each.variant.digest for each in sequences]))

    def _admit(self) -> dict[Sequence, int]:
        """The next step's sequences, each with its cached tokens. They are still queued."""
        admitted: dict[Sequence, int] = {}
        slots, prefixes, seats = self._slots, self._prefixes, self._limits.sequences
        left, may_claim, paged = self._limits.tokens, True, False
        for group in chain(([each] for each in self._preempted), self._waiting.groups()):
            # Only the best may claim room; others pass it on adapters that are there already.
            if not (may_claim or slots.is_resident(group[0].variant)):
                continue
            for sequence in group:
                # A prompt may pass the budget if it is the step's only one.
                room = left if admitted else math.inf
                if prefixes and not paged and prefixes.wants(sequence):
                    if admitted:
                        return admitted
                    paged = True
                if len(admitted) == seats or (1 if paged else sequence.prompt_len) > room:
                    return admitted
                sequence.lease = slots.acquire(sequence.variant)
                if sequence.lease is None:
                    may_claim = False
                    break
                cached = self._open(sequence, room) if paged else 0
                if cached is None:
                    self._end_lease(sequence)
                    return admitted
                admitted[sequence] = cached
                left -= sequence.prompt_len - cached
            paged = paged and bool(admitted)
        return admitted

    def _open(self, sequence: Sequence, room: float) -> int | None:
        assert self._prefixes is not None
        sequence.rope_length = self._rope.length(sequence.prompt_len, sequence.prompt_len)
        return self._prefixes.open(sequence, room)

    def _spans(self, sequences: list[Sequence], cached: list[int]) -> Spans:
        totals = [each.prompt_len for each in sequences]
        columns = totals, cached, [*map(_slot, sequences)], [each.active_from for each in sequences]
        lengths, starts, slots, active_from = int_array(columns).reshape(len(columns), -1)
        counts, tables, given = lengths - starts, None, [each.token_ids for each in sequences]
        if sequences[0].blocks:
            given = [ids[start:] for ids, start in zip(given, cached, strict=True)]
            widths = np.array([len(each.blocks) for each in sequences])
            tables = np.zeros((len(widths), widths.max()), np.int32)
            own = np.arange(tables.shape[1]) < widths[:, None]
            tables[own] = int_array(each.blocks for each in sequences)
        token_ids = int_array(given)
        types = np.zeros(len(token_ids), np.int32)
        if any(each.token_type_ids for each in sequences):
            types = int_array(
                (each.token_type_ids or [0] * each.prompt_len)[start:]
                for each, start in zip(sequences, cached, strict=True)
            )
        rope_lengths = self._rope.length(lengths, lengths).astype(np.int32)
        base_lens = np.clip(active_from - starts, 0, counts) if active_from.any() else None
        fields = counts, starts, tables, slots, rope_lengths, token_ids, types
        spans, images = Spans(*fields, base_lens=base_lens), [each.images for each in sequences]
        if not any(images):
            return spans
        shifts = np.array([each.shift if each else 0 for each in images])
        return with_images(spans, enumerate(images), shifts)

    def _take(self, step: Planned, output: StepOutput) -> list[Sequence]:
        news = []
        for sequence, pooled, digest in zip(
            step.sequences, output.pooled, output.digests, strict=True
        ):
            if sequence.finished:
                continue
            sequence.pooled, sequence.digest, sequence.finished = pooled, digest, True
            if pooled is None:
                sequence.error = RequestError(NOT_FINITE)
            self._end_lease(sequence)
            news.append(sequence)
        return news

    def _stop(self, sequence: Sequence) -> None:
        self._end_lease(sequence)

    def _start_over(self, failed: Planned) -> None:
        for sequence in reversed(failed.sequences):
            if not sequence.finished:
                self._preempt(sequence)
        if self._blocks:
            self._blocks.forget()
