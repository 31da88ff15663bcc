"""Schedules a task that pools: a prompt is computed in one step, and so needs no seat."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from raylora.engine.plan import StepOutput, StepPlan
from raylora.engine.scheduling.scheduler import NONE_ADMITTED, NOT_FINITE, Planned, Scheduler
from raylora.engine.scheduling.sequence import Sequence, token_array
from raylora.errors import RequestError
from raylora.model.step import Spans


class PoolingScheduler(Scheduler):
    @property
    def _num_running(self) -> int:
        return self._slots.leases

    def schedule(self, admit: bool = True) -> StepPlan | None:
        sequences = self._admit()
        for sequence in sequences:
            self._dequeue(sequence)
            self._count_prompt(sequence, 0)
        if not sequences:
            if (self._waiting or self._preempted) and not self._planned:
                raise RuntimeError(NONE_ADMITTED)
            return None
        sequences.sort(key=_slot)
        poolings = [sequence.pooling for sequence in sequences if sequence.pooling]
        plan = StepPlan(self._spans(sequences), *self._moves(), None, [], poolings, False)
        return self._expect(Planned(plan, sequences, [each.variant.digest for each in sequences]))

    def _admit(self) -> list[Sequence]:
        """The next step's sequences, each with a lease. They are still queued."""
        admitted: list[Sequence] = []
        slots, seats, room = self._slots, self._limits.sequences, self._limits.tokens
        may_claim = True
        for group in self._groups():
            # Only the best may claim room; others pass it on adapters that are there already.
            if not (may_claim or slots.is_resident(group[0].variant)):
                continue
            for sequence in group:
                # A prompt may pass the budget if it is the step's only one.
                if admitted and (sequence.prompt_len > room or len(admitted) == seats):
                    return admitted
                sequence.lease = slots.acquire(sequence.variant)
                if sequence.lease is None:
                    may_claim = False
                    break
                admitted.append(sequence)
                room -= sequence.prompt_len
        return admitted

    def _groups(self) -> Iterator[list[Sequence]]:
        return chain(([sequence] for sequence in self._preempted), self._waiting.groups())

    def _spans(self, sequences: list[Sequence]) -> Spans:
        columns = [(each.prompt_len, _slot(each), each.active_from) for each in sequences]
        lengths, slots, active_from = np.array([*zip(*columns, strict=True)], np.int32)
        token_ids = token_array([each.token_ids for each in sequences])
        types = np.zeros_like(token_ids)
        if any(each.token_type_ids for each in sequences):
            types = token_array(
                [each.token_type_ids or [0] * each.prompt_len for each in sequences]
            )
        rope_lengths = self._rope.length(lengths, lengths).astype(np.int32)
        base_lens = active_from if active_from.any() else None
        cached = np.zeros_like(lengths)
        return Spans(
            lengths, cached, None, slots, rope_lengths, token_ids, types, base_lens=base_lens
        )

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


def _slot(sequence: Sequence) -> int:
    assert sequence.lease is not None
    return sequence.lease.slot
