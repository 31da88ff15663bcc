"""Decides which tokens of which sequences each step computes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.sequence import Sequence
from raylora.engine.scheduling.waiting import WaitingQueue
from raylora.model.rope import RopeRule
from raylora.outputs import EngineStats

if TYPE_CHECKING:
    from raylora.adapters.pool import AdapterPool, Lease

# A wave is this many times the seats: long enough to group well, short enough to finish soon.
_WAVE_FACTOR = 4


class Chunk(NamedTuple):
    """Tokens `start:stop` of a sequence, and the lease they are computed under."""

    sequence: Sequence
    lease: Lease
    start: int
    stop: int


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    tokens: int
    chunked: bool
    # Set while steps are kept small because one ran out of memory.
    shrunk: bool = False


class Scheduler:
    def __init__(
        self,
        limits: StepLimits,
        pool: AdapterPool,
        blocks: BlockManager | None,
        rope: RopeRule,
        stats: EngineStats,
    ) -> None:
        """`blocks` is None for pooling, where a sequence is computed whole, once."""
        self.limits = limits
        self.pool = pool
        self.blocks = blocks
        self._rope = rope
        self._stats = stats
        self._waiting = WaitingQueue(_WAVE_FACTOR * limits.sequences)
        self._preempted: deque[Sequence] = deque()
        # Oldest first.
        self.running: dict[Sequence, None] = {}
        # Whether the last step's token budget left prompt tokens behind.
        self.backlogged = False

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._preempted)

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take out a sequence that has finished or is cancelled, wherever it is."""
        if sequence in self.running:
            self._stop(sequence)
        else:
            self._dequeue(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step, with each adapter's chunks side by side.

        Empty only if there is no work, or if what is left waits for a step that is under way.
        """
        self.backlogged = False
        made_room = self._make_room()
        chunks: list[Chunk] = []
        budget = self.limits.tokens
        # A prompt that is partly computed was the last admitted, so decodes come first.
        for sequence in self.running:
            if budget and sequence.has_work:
                chunks.append(self._advance(sequence, budget))
                budget -= chunks[-1].stop - chunks[-1].start
        if not made_room or not chunks:
            self._admit(chunks, budget)
        return sorted(chunks, key=lambda chunk: chunk.lease.slot)

    def extend(self, sequences: Iterable[Sequence]) -> list[Chunk]:
        """One more decode step for those of these that go on; empty if it needs a new schedule."""
        assert self.blocks is not None
        sequences = [s for s in sequences if s in self.running and s.has_work]
        for sequence in sequences:
            if self._outgrew_rope(sequence) or not self.blocks.grow(sequence, sequence.length):
                return []
        return [self._advance(sequence, 1) for sequence in sequences]

    def prefetch(self) -> None:
        """Move the adapters that the next step may admit to the device, while this one runs."""
        variants, tokens = [], 0
        for sequence in self._waiting.candidates():
            variants.append(sequence.variant)
            tokens += sequence.length
            if tokens >= self.limits.tokens:
                break
        self.pool.prefetch(variants)

    def restart(self) -> None:
        """After a step that failed half-way, trust no KV: every sequence starts over."""
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)
        if self.blocks is not None:
            self.blocks.forget()

    def _make_room(self) -> bool:
        """Give every running sequence a block for its next token, preempting the youngest."""
        preempted = False
        for sequence in [sequence for sequence in self.running if sequence.has_work]:
            if sequence in self.running and self._outgrew_rope(sequence):
                self._preempt(sequence)
            while sequence in self.running and not self._has_room(sequence):
                self._preempt(next(reversed(self.running)))
                preempted = True
        return preempted

    def _has_room(self, sequence: Sequence) -> bool:
        return self.blocks is None or self.blocks.grow(sequence, sequence.length)

    def _admit(self, chunks: list[Chunk], budget: int) -> None:
        while self.waiting and len(self.running) < self.limits.sequences:
            if budget <= 0:
                self.backlogged = True
                return
            sequence = self._lease_next()
            if sequence is None:
                return
            if not self._open(sequence):
                self._release(sequence)
                return
            remaining = sequence.length - sequence.computed
            if not self.limits.chunked and remaining > budget and not self._can_exceed(chunks):
                self.backlogged = True
                self._release(sequence)
                return
            self._dequeue(sequence)
            self.running[sequence] = None
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
                self._stats.prefix_hit_tokens += sequence.computed
                self._stats.prompt_tokens += sequence.prompt_len
            chunks.append(self._advance(sequence, budget if self.limits.chunked else remaining))
            budget -= chunks[-1].stop - chunks[-1].start

    def _can_exceed(self, chunks: list[Chunk]) -> bool:
        """A prompt that cannot be cut may pass the budget if it is the step's only prompt."""
        if self.limits.shrunk:  # Quite alone, so that it is plain whether it fits at all.
            return not chunks
        return all(chunk.start >= chunk.sequence.prompt_len for chunk in chunks)

    def _lease_next(self) -> Sequence | None:
        """The best waiting sequence whose adapter is on the device or can be put there."""
        candidates = [self._preempted[0]] if self._preempted else self._waiting.candidates()
        for rank, sequence in enumerate(candidates):
            # Only the best may claim room; others pass it on adapters that are there already.
            if rank == 0 or self.pool.is_resident(sequence.variant):
                sequence.lease = self.pool.acquire(sequence.variant)
                if sequence.lease is not None:
                    return sequence
        return None

    def _open(self, sequence: Sequence) -> bool:
        sequence.rope_length = self._rope.length(sequence.prompt_len, sequence.length)
        # Headroom lets running sequences grow, so that a newcomer is not preempted at once.
        return self.blocks is None or self.blocks.open(sequence, headroom=len(self.running) // 2)

    def _advance(self, sequence: Sequence, budget: int) -> Chunk:
        assert sequence.lease is not None
        start = sequence.computed
        sequence.computed = min(sequence.length, start + budget)
        if sequence.computed < sequence.length:
            self._stats.prefill_chunks += 1
            self.backlogged = True
        if self.blocks is not None:
            self.blocks.publish(sequence)
        return Chunk(sequence, sequence.lease, start, sequence.computed)

    def _outgrew_rope(self, sequence: Sequence) -> bool:
        return self._rope.length(sequence.prompt_len, sequence.length) != sequence.rope_length

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._preempted.appendleft(sequence)
        self._stats.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence]
        if self.blocks is not None:
            self.blocks.publish(sequence)
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.lease is not None
        if self.blocks is not None:
            self.blocks.close(sequence)
        self.pool.release(sequence.lease)
        sequence.lease, sequence.computed = None, 0

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence in self._preempted:
            self._preempted.remove(sequence)
        else:
            self._waiting.remove(sequence)
