"""Schedules a model that generates: sequences keep a seat and KV blocks from step to step."""

import math
from dataclasses import replace

import numpy as np

from raylora.engine.plan import Samples, StepOutput, StepPlan, TokenScores
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.limits import StepLimits
from raylora.engine.scheduling.running import RunningRows
from raylora.engine.scheduling.sampling_plan import plan_sampling
from raylora.engine.scheduling.scheduler import NONE_ADMITTED, NOT_FINITE, Planned, Scheduler
from raylora.engine.scheduling.sequence import Sequence, int_array
from raylora.engine.scheduling.slots import AdapterSlots
from raylora.engine.scheduling.states import StateManager
from raylora.errors import RequestError
from raylora.model.rope import RopeRule


class GenerationScheduler(Scheduler):
    _blocks: BlockManager

    def __init__(
        self,
        limits: StepLimits,
        slots: AdapterSlots,
        blocks: BlockManager,
        rope: RopeRule,
        states: StateManager | None = None,
    ) -> None:
        super().__init__(limits, slots, blocks, rope)
        self._states = states
        self._running = RunningRows(limits.max_sequences)
        # Whether the last step's token budget left prompt tokens behind.
        self._backlogged = False

    @property
    def only_decoding(self) -> bool:
        return not self._backlogged and len(self._running.with_work()) > 0

    @property
    def _num_running(self) -> int:
        return len(self._running)

    def schedule(self, admit: bool = True) -> StepPlan | None:
        running, self._backlogged = self._running, False
        preempted = self._make_room()
        # A prompt that is partly computed was the last admitted, so decodes come first.
        seats = running.with_work()
        starts = running.num_computed_tokens[seats]
        counts = running.num_tokens[seats] - starts
        if counts.sum() > self._limits.tokens:
            counts = np.diff(np.minimum(counts.cumsum(), self._limits.tokens), prepend=0)
            cut = counts.nonzero()[0][-1]
            stop = running.sequences[seats[cut]].step_end(int(starts[cut] + counts[cut]))
            counts[cut] = stop - starts[cut]
        running.num_scheduled_tokens.fill(0)
        running.num_scheduled_tokens[seats] = counts
        running.num_computed_tokens[seats] = starts + counts
        # Others may find a prompt's blocks at once, and an output's when it stops.
        for seat in seats[starts < running.num_given_tokens[seats]].tolist():
            self._blocks.publish(running.sequences[seat], int(running.num_computed_tokens[seat]))
        if self._states:
            self._states.begin_step()
            self._states.take_snapshots(running, seats)
        # A sequence that was preempted just now may still have a token in flight.
        if admit and not preempted:
            self._admit(int(counts.sum()))
        seats = running.seats()
        seats = seats[running.num_scheduled_tokens[seats] > 0]
        if not len(seats):
            return None
        self._stats.multi_step_decodes += not admit
        return self._plan(seats[running.slots[seats].argsort(kind="stable")])

    def _take(self, step: Planned, output: StepOutput) -> list[Sequence]:
        news = self._take_scores(step, output.prompt_scores)
        news += self._take_samples(step, output.samples) if output.samples else []
        for span in news:
            step.sequences[span].digest = output.digests[span]
        return [step.sequences[span] for span in news]

    def _make_room(self) -> bool:
        """Give every running sequence a block for its next token, preempting the youngest."""
        running, blocks, before = self._running, self._blocks, self._stats.preemptions
        seats = running.with_work()
        if self._rope.kind != "fixed":
            lengths = self._rope.length(running.num_prompt_tokens[seats], running.num_tokens[seats])
            for sequence in running.sequences[seats[lengths != running.rope_lengths[seats]]]:
                self._preempt(sequence)
            seats = running.with_work()
        short = seats[running.num_tokens[seats] > running.num_blocks[seats] * blocks.block_size]
        while len(short) > blocks.available:
            youngest = running.youngest()
            short = short[short != youngest.seat]
            self._preempt(youngest)
        if len(short):
            running.grow(short, blocks.take(len(short)))
        return self._stats.preemptions > before

    def _admit(self, tokens: int) -> None:
        """Add waiting sequences to a step that has this many tokens so far."""
        running, limits, decodes = self._running, self._limits, tokens
        while (self._preempted or self._waiting) and len(running) < limits.sequences:
            if tokens >= limits.tokens:
                self._backlogged = True
                return
            sequence, cached = self._lease_next()
            computed = None if sequence is None else self._open(sequence, cached)
            if sequence is None or computed is None:
                if not running:
                    raise RuntimeError(NONE_ADMITTED)
                return
            count = len(sequence.token_ids) - computed
            if limits.chunked:
                count = sequence.step_end(computed + min(count, limits.tokens - tokens)) - computed
            # A prompt that cannot be cut may pass the budget if it is the step's only prompt. In a
            # shrunk step it must be quite alone, so that it is plain whether it fits at all.
            elif tokens + count > limits.tokens and tokens > (0 if limits.shrunk else decodes):
                self._backlogged = True
                self._release(sequence)
                return
            self._dequeue(sequence)
            self._count_prompt(sequence, computed)
            self._blocks.publish(sequence, computed + count)
            seat = running.add(sequence, computed + count)
            running.num_scheduled_tokens[seat] = count
            if self._states:
                self._states.start(sequence, computed, self._waiting.next_of(sequence.variant))
                self._states.take_snapshots(running, np.array([seat]))
            tokens += count

    def _lease_next(self) -> tuple[Sequence | None, list[bytes]]:
        """The best waiting sequence that can start, and the hashes of the blocks it can reuse."""
        candidates = [self._preempted[0]] if self._preempted else self._waiting.candidates()
        may_claim = True
        for sequence in candidates:
            # Only the best may claim room; others pass it on adapters that are there already.
            if may_claim or self._slots.is_resident(sequence.variant):
                sequence.lease = self._slots.acquire(sequence.variant)
                if sequence.lease is None:
                    may_claim = False
                elif (cached := self._reusable(sequence)) is not None:
                    return sequence, cached
                else:
                    self._backlogged = True
                    self._release(sequence)
        return None, []

    def _reusable(self, sequence: Sequence) -> list[bytes] | None:
        """None if it should wait a step, for a snapshot that this one writes."""
        sequence.rope_length = self._rope.length(sequence.prompt_len, len(sequence.token_ids))
        hashes = self._blocks.cached_prefix(sequence)
        sequence.known_prefix = len(hashes) * self._blocks.block_size
        count = self._states.usable(hashes) if self._states else len(hashes)
        return None if count is None else hashes[:count]

    def _open(self, sequence: Sequence, cached: list[bytes]) -> int | None:
        """How many of its tokens are cached. None, and it loses its lease, if there is no room."""
        # Headroom lets running sequences grow, so that a newcomer is not preempted at once.
        computed = self._blocks.open(sequence, cached, len(self._running) // 2)
        if computed is None:
            self._release(sequence)
        return computed

    def _plan(self, seats: np.ndarray) -> StepPlan:
        running, sequences = self._running, self._running.sequences[seats]
        spans, scoring = running.spans(seats)
        if self._states:
            spans = replace(spans, states=self._states.table[seats])
        ending = (running.num_computed_tokens[seats] == running.num_tokens[seats]).nonzero()[0]
        sampling, at_once = None, bool(scoring)
        if len(sampled := ending[running.samples[seats[ending]]]):
            drawing = seats[sampled]
            special = running.has_logits_processors[drawing].nonzero()[0].tolist()
            rows = {row: running.sequences[drawing[row]].completion for row in special}
            positions = running.num_tokens[drawing] - running.num_prompt_tokens[drawing]
            sampling = plan_sampling(sampled, running.sampling.take(drawing), positions, rows)
            at_once |= any(completion.needs_history for completion in rows.values())
            running.await_tokens(drawing)
        plan = StepPlan(spans, *self._moves(), sampling, scoring, [], at_once)
        step = Planned(plan, sequences, running.digests[seats].tolist(), seats)
        self._backlogged |= len(ending) < len(seats)
        self._stats.prefill_chunks += len(seats) - len(ending)
        return self._expect(step)

    def _take_scores(self, step: Planned, scores: list[list[TokenScores]]) -> list[int]:
        """The spans that were only to be scored, and now are."""
        news = []
        for asked, new in zip(step.plan.prompt_scoring, scores, strict=True):
            sequence = step.sequences[asked.span]
            sequence.scoring.scores += new
            if sequence.completion is None and sequence.scoring.done and not sequence.finished:
                if not all(math.isfinite(each.logprob) for each in sequence.scoring.scores):
                    sequence.error = RequestError(NOT_FINITE)
                self.finish(sequence)
                news.append(asked.span)
        return news

    def _take_samples(self, step: Planned, samples: Samples) -> list[int]:
        """The spans that have news. Only rows whose token may matter are visited."""
        assert step.plan.sampling is not None
        running, spans = self._running, step.plan.sampling.spans
        seats, sequences = step.seats[spans], step.sequences[spans]
        seated = (running.sequences[seats] == sequences).nonzero()[0]
        token_ids, finite = int_array([samples.token_ids]), np.isfinite(samples.peaks)
        gathered = seated[running.receive_tokens(seats[seated], token_ids[seated], finite[seated])]
        self._stats.generated_tokens += len(gathered)
        if len(gathered) == len(spans):
            return []
        news = []
        for row in np.delete(np.arange(len(spans)), gathered).tolist():
            sequence, token_id = sequences[row], samples.token_ids[row]
            if sequence.finished:
                continue
            if sequence.seat is not None and not sequence.completion.reads_each_token:
                running.catch_up(sequence)
            try:
                sequence.completion.append(token_id, samples.peaks[row], samples.scores.get(row))
                sequence.token_ids.append(token_id)
                self._stats.generated_tokens += 1
            except RequestError as error:
                sequence.error = error.with_traceback(None)
            if sequence.error or sequence.completion.finish_reason:
                self.finish(sequence)
            if sequence.finished or sequence.streams:
                news.append(spans[row])
        return news

    def _start_over(self, failed: Planned) -> None:
        while self._running:
            self._preempt(self._running.youngest())
        self._blocks.forget()
        if self._states:
            self._states.forget()

    def _forget_prefixes(self, hashes: list[bytes]) -> None:
        if self._states:
            self._states.discard(hashes)

    def _stop(self, sequence: Sequence) -> None:
        computed = int(self._running.num_computed_tokens[sequence.seat])
        self._running.remove(sequence)
        self._blocks.publish(sequence, computed)
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._blocks.close(sequence)
        self._end_lease(sequence)
