"""Plans each step, and takes its output in. It never touches the device."""

import logging
import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raylora.engine.plan import Samples, StepOutput, StepPlan, TokenScores
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.limits import StepLimits
from raylora.engine.scheduling.running import RunningRows
from raylora.engine.scheduling.sampling_plan import plan_sampling
from raylora.engine.scheduling.sequence import Sequence
from raylora.engine.scheduling.slots import AdapterSlots
from raylora.engine.scheduling.states import StateManager
from raylora.engine.scheduling.waiting import WaitingQueue
from raylora.errors import RequestError
from raylora.model.rope import RopeRule
from raylora.outputs import EngineStats

logger = logging.getLogger("raylora")

# A wave is this many times the seats: long enough to group well, short enough to finish soon.
_WAVE_FACTOR = 4
# A lone prompt this long may itself be why memory ran out; a shorter one is not to blame.
_LONG_PROMPT = 256
_NOT_FINITE = (
    "the model's output is NaN or infinite; the weights hold NaN or overflow this dtype (try "
    "bfloat16 or float32)"
)


class _Planned(NamedTuple):
    """A step whose output has not come, with each span's seat, sequence and expected digest."""

    plan: StepPlan
    seats: np.ndarray
    sequences: np.ndarray
    digests: list[str | None]


class Scheduler:
    """Each plan's output goes to `update`, in order. One may be outstanding at `schedule`."""

    def __init__(
        self,
        limits: StepLimits,
        slots: AdapterSlots,
        blocks: BlockManager | None,
        rope: RopeRule,
        states: StateManager | None = None,
    ) -> None:
        """`blocks` is None for pooling, where a sequence is computed whole, once."""
        self._limits = limits
        self._slots = slots
        self._blocks = blocks
        self._rope = rope
        self._states = states
        self._stats = EngineStats()
        self._waiting = WaitingQueue(_WAVE_FACTOR * limits.max_sequences)
        self._preempted: deque[Sequence] = deque()
        self._running = RunningRows(limits.max_sequences)
        self._planned: deque[_Planned] = deque()
        # Whether the last step's token budget left prompt tokens behind.
        self._backlogged = False

    @property
    def has_work(self) -> bool:
        return bool(self._planned or self._running or self._waiting or self._preempted)

    @property
    def only_decoding(self) -> bool:
        """Whether a step that admits nothing would hold decodes, and leave no prompt behind."""
        return not self._backlogged and len(self._running.with_work()) > 0

    def stats(self) -> EngineStats:
        return replace(
            self._stats,
            adapter_loads=self._slots.loads,
            adapter_evictions=self._slots.evictions,
            max_num_batched_tokens=self._limits.tokens,
            waiting=len(self._waiting) + len(self._preempted),
            running=len(self._running),
            kv_blocks=self._blocks.count if self._blocks else 0,
            kv_blocks_used=self._blocks.used if self._blocks else 0,
            leases=self._slots.leases,
            device_adapter_bytes=self._slots.bytes,
        )

    def reset_prefix_cache(self) -> None:
        """Any thread may call this."""
        if self._blocks is not None:
            self._blocks.epoch += 1

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Take a sequence out, wherever it is. A second call does nothing."""
        if sequence.seat is not None:
            self._stop(sequence)
        elif not sequence.finished:
            self._dequeue(sequence)
        sequence.finished = True

    def schedule(self, admit: bool = True) -> StepPlan | None:
        """The next step, or None if this pass found nothing to compute."""
        running, self._backlogged = self._running, False
        preempted = self._make_room()
        # A prompt that is partly computed was the last admitted, so decodes come first.
        seats = running.with_work()
        wanted = np.cumsum(running.num_tokens[seats] - running.num_computed_tokens[seats])
        counts = np.diff(np.minimum(wanted, self._limits.tokens), prepend=0)
        running.num_scheduled_tokens[:] = 0
        running.num_scheduled_tokens[seats] = counts
        running.num_computed_tokens[seats] += counts
        self._publish(seats)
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
        return self._plan(seats[np.argsort(running.slots[seats], kind="stable")])

    def update(self, output: StepOutput) -> list[Sequence]:
        """Take in the oldest plan's output. Returns the sequences that finished, or that stream."""
        step = self._planned.popleft()
        if output.out_of_memory is not None:
            return self._shrink(step, output.out_of_memory)
        if output.digests != step.digests:
            raise RuntimeError("a step ran on other weights than its rows had leased")
        self._limits.count_step()
        self._stats.graph_replays += output.replayed
        news = self._take_scores(step, output.prompt_scores)
        news += self._take_samples(step, output.samples) if output.samples else []
        for span, pooled in enumerate(output.pooled):
            if not (sequence := step.sequences[span]).finished:
                sequence.pooled = pooled
                if pooled is None:
                    sequence.error = RequestError(_NOT_FINITE)
                self.finish(sequence)
                news.append(span)
        for span in news:
            step.sequences[span].digest = output.digests[span]
        return step.sequences[news].tolist()

    def _make_room(self) -> bool:
        """Give every running sequence a block for its next token, preempting the youngest."""
        running, blocks, before = self._running, self._blocks, self._stats.preemptions
        if blocks is None:
            return False
        seats = running.with_work()
        lengths = running.num_tokens[seats]
        rope_lengths = self._rope.length(running.num_prompt_tokens[seats], lengths)
        outgrown = rope_lengths != running.rope_lengths[seats]
        short = lengths > running.num_blocks[seats] * blocks.block_size
        needy = zip(running.sequences[seats[short]], lengths[short].tolist(), strict=True)
        for sequence in running.sequences[seats[outgrown]]:
            self._preempt(sequence)
        for sequence, length in needy:
            while sequence.seat is not None and not blocks.grow(sequence, length):
                self._preempt(running.youngest())
            if sequence.seat is not None:
                running.copy_blocks(sequence)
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
                    raise RuntimeError("requests are waiting, but an empty engine cannot admit one")
                return
            count = len(sequence.token_ids) - computed
            if limits.chunked:
                count = min(count, limits.tokens - tokens)
            # A prompt that cannot be cut may pass the budget if it is the step's only prompt. In a
            # shrunk step it must be quite alone, so that it is plain whether it fits at all.
            elif tokens + count > limits.tokens and tokens > (0 if limits.shrunk else decodes):
                self._backlogged = True
                self._release(sequence)
                return
            self._dequeue(sequence)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = computed
                self._stats.prefix_hit_tokens += computed
                self._stats.prompt_tokens += sequence.prompt_len
            if self._blocks is not None:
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
        if self._blocks is None:
            return []
        hashes = self._blocks.cached_prefix(sequence)
        sequence.known_prefix = len(hashes) * self._blocks.block_size
        count = self._states.usable(hashes) if self._states else len(hashes)
        return None if count is None else hashes[:count]

    def _open(self, sequence: Sequence, cached: list[bytes]) -> int | None:
        """How many of its tokens are cached. None, and it loses its lease, if there is no room."""
        if self._blocks is None:
            return 0
        # Headroom lets running sequences grow, so that a newcomer is not preempted at once.
        computed = self._blocks.open(sequence, cached, len(self._running) // 2)
        if computed is None:
            self._release(sequence)
        return computed

    def _publish(self, seats: np.ndarray) -> None:
        """Let others find the blocks that these seats have just filled."""
        running, blocks = self._running, self._blocks
        if blocks is None:
            return
        known = running.num_tokens[seats] - running.num_inflight_tokens[seats]
        full = np.minimum(running.num_computed_tokens[seats], known) // blocks.block_size
        for seat in seats[full > running.num_published_blocks[seats]]:
            blocks.publish(running.sequences[seat], running.num_computed_tokens[seat])
            running.copy_blocks(running.sequences[seat])

    def _plan(self, seats: np.ndarray) -> StepPlan:
        running, sequences = self._running, self._running.sequences[seats]
        spans, scoring = running.spans(seats)
        if self._states:
            spans = replace(spans, states=self._states.table[seats])
        ending = np.flatnonzero(running.num_computed_tokens[seats] == running.num_tokens[seats])
        sampling, at_once = None, bool(scoring)
        if len(sampled := ending[running.samples[seats[ending]]]):
            drawing = seats[sampled]
            special = np.flatnonzero(running.has_logits_processors[drawing]).tolist()
            rows = {row: running.sequences[drawing[row]].completion for row in special}
            positions = running.num_tokens[drawing] - running.num_prompt_tokens[drawing]
            sampling = plan_sampling(sampled, running.sampling[drawing], positions, rows)
            at_once |= any(completion.needs_history for completion in rows.values())
            running.await_tokens(drawing)
        pooling = [sequence.pooling for sequence in sequences] if self._blocks is None else []
        moves = self._slots.take_moves()
        self._slots.prefetch(self._waiting.next_variants(self._limits.tokens))
        plan = StepPlan(spans, moves, self._slots.take_moves(), sampling, scoring, pooling, at_once)
        self._planned.append(_Planned(plan, seats, sequences, running.digests[seats].tolist()))
        self._backlogged |= len(ending) < len(seats)
        self._stats.prefill_chunks += len(seats) - len(ending)
        self._stats.step_tokens += len(spans.token_ids)
        self._stats.steps += 1
        return plan

    def _take_scores(self, step: _Planned, scores: list[list[TokenScores]]) -> list[int]:
        """The spans that were only to be scored, and now are."""
        news = []
        for asked, new in zip(step.plan.prompt_scoring, scores, strict=True):
            sequence = step.sequences[asked.span]
            sequence.scoring.scores += new
            if sequence.completion is None and sequence.scoring.done and not sequence.finished:
                if not all(math.isfinite(each.logprob) for each in sequence.scoring.scores):
                    sequence.error = RequestError(_NOT_FINITE)
                self.finish(sequence)
                news.append(asked.span)
        return news

    def _take_samples(self, step: _Planned, samples: Samples) -> list[int]:
        """The spans that have news. This is a decode step's one visit to each row."""
        assert step.plan.sampling is not None
        spans, news = step.plan.sampling.spans, []
        seats, sequences = step.seats[spans], step.sequences[spans]
        seated = self._running.sequences[seats] == sequences
        self._running.receive_tokens(seats[seated], np.array(samples.token_ids)[seated])
        drawn = zip(sequences.tolist(), samples.token_ids, samples.peaks, strict=True)
        for row, (sequence, token_id, peak) in enumerate(drawn):
            if sequence.finished:
                continue
            try:
                sequence.completion.append(token_id, peak, samples.scores.get(row))
                sequence.token_ids.append(token_id)
                self._stats.generated_tokens += 1
            except RequestError as error:
                sequence.error = error.with_traceback(None)
            if sequence.error or sequence.completion.finish_reason:
                self.finish(sequence)
            if sequence.finished or sequence.streams:
                news.append(spans[row])
        return news

    def _shrink(self, step: _Planned, cause: str) -> list[Sequence]:
        """After a step that failed half-way, trust no KV: all start over, in smaller steps."""
        limits, tokens = self._limits, len(step.plan.spans.token_ids)
        self._stats.out_of_memory_steps += 1
        while self._running:
            self._preempt(self._running.youngest())
        if self._blocks is not None:
            self._blocks.forget()
        if self._states:
            self._states.forget()
        if len(step.seats) > 1 or (limits.chunked and tokens > 1):
            logger.warning("a step of %d tokens ran out of memory; trying smaller steps", tokens)
            limits.set_tokens(min(tokens, limits.tokens) // 2)
            return []
        if tokens < _LONG_PROMPT:
            raise MemoryError(cause)
        (sequence,) = step.sequences
        sequence.error = RequestError(f"out of memory on a prompt of {tokens} tokens")
        self.finish(sequence)
        limits.set_tokens(limits.max_tokens)
        return [sequence]

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._preempted.appendleft(sequence)
        self._stats.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        if self._blocks is not None:
            self._blocks.publish(sequence, int(self._running.num_computed_tokens[sequence.seat]))
        self._running.remove(sequence)
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.lease is not None
        if self._blocks is not None:
            self._blocks.close(sequence)
        self._slots.release(sequence.lease)
        sequence.lease = None

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence in self._preempted:
            self._preempted.remove(sequence)
        else:
            self._waiting.remove(sequence)
