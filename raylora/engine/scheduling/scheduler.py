"""Plans each step, and takes its output in. It never touches the device."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

from raylora.engine.plan import Evict, Load, StepOutput, StepPlan
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.limits import StepLimits
from raylora.engine.scheduling.sequence import Sequence
from raylora.engine.scheduling.slots import AdapterSlots
from raylora.engine.scheduling.waiting import ArrivalQueue, WaitingQueue, WaveQueue
from raylora.errors import RequestError
from raylora.model.rope import RopeRule
from raylora.outputs import EngineStats

logger = logging.getLogger("raylora")

NOT_FINITE = (
    "the model's output is NaN or infinite; the weights hold NaN or overflow this dtype (try "
    "bfloat16 or float32)"
)
NONE_ADMITTED = "requests are waiting, but an empty engine cannot admit one"
# A wave is this many times the seats: long enough to group well, short enough to finish soon.
_WAVE_FACTOR = 4
# A lone prompt this long may itself be why memory ran out; a shorter one is not to blame.
_LONG_PROMPT = 256


class Planned(NamedTuple):
    """A step whose output has not come, with each span's sequence, expected digest and seat."""

    plan: StepPlan
    # A list, or an array beside `seats`.
    sequences: Any
    digests: list[str | None]
    seats: Any = None


class Scheduler(ABC):
    """Each plan's output goes to `update`, in order. One may be outstanding at `schedule`."""

    def __init__(
        self, limits: StepLimits, slots: AdapterSlots, blocks: BlockManager | None, rope: RopeRule
    ) -> None:
        self._limits = limits
        self._slots = slots
        self._blocks = blocks
        self._rope = rope
        self._stats = EngineStats()
        self._waiting: WaitingQueue = (
            ArrivalQueue() if limits.in_order else WaveQueue(_WAVE_FACTOR * limits.max_sequences)
        )
        self._preempted: deque[Sequence] = deque()
        self._planned: deque[Planned] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._planned or self._slots.leases or self._waiting or self._preempted)

    @property
    def only_decoding(self) -> bool:
        """Whether a step that admits nothing would hold decodes, and leave no prompt behind."""
        return False

    def stats(self) -> EngineStats:
        return replace(
            self._stats,
            adapter_loads=self._slots.loads,
            adapter_evictions=self._slots.evictions,
            max_num_batched_tokens=self._limits.tokens,
            waiting=len(self._waiting) + len(self._preempted),
            running=self._num_running,
            kv_blocks=self._blocks.count if self._blocks else 0,
            kv_blocks_used=self._blocks.used if self._blocks else 0,
            leases=self._slots.leases,
            device_adapter_bytes=self._slots.bytes,
        )

    def reset_prefix_cache(self) -> None:
        """Any thread may call this."""
        if self._blocks is not None:
            self._blocks.epoch += 1

    def discard(self, digest: str) -> list[Load | Evict]:
        """Frees what an adapter that will not come again has left. Returns the device's part."""
        if self._slots.discard(digest) and self._blocks is not None:
            self._forget_prefixes(self._blocks.discard(digest))
        return self._slots.take_moves()

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Take a sequence out, wherever it is. A second call does nothing."""
        if sequence.finished:
            return
        if sequence.lease is None:
            self._dequeue(sequence)
        else:
            self._stop(sequence)
        sequence.finished = True

    @abstractmethod
    def schedule(self, admit: bool = True) -> StepPlan | None:
        """The next step, or None if this pass found nothing to compute."""

    def update(self, output: StepOutput) -> list[Sequence]:
        """Take in the oldest plan's output. Returns the sequences that finished, or that stream."""
        step = self._planned.popleft()
        if output.out_of_memory is not None:
            return self._shrink(step, output.out_of_memory)
        if output.digests != step.digests:
            raise RuntimeError("a step ran on other weights than its rows had leased")
        self._limits.count_step()
        self._stats.graph_replays += output.replayed
        return self._take(step, output)

    @property
    @abstractmethod
    def _num_running(self) -> int: ...

    @abstractmethod
    def _take(self, step: Planned, output: StepOutput) -> list[Sequence]:
        """As `update`, for a step that ran as planned."""

    @abstractmethod
    def _stop(self, sequence: Sequence) -> None:
        """A running sequence gives up all that it holds."""

    @abstractmethod
    def _start_over(self, failed: Planned) -> None:
        """Preempt every running sequence, and forget all that was cached."""

    def _forget_prefixes(self, hashes: list[bytes]) -> None:  # noqa: B027
        """Those blocks have left the cache."""

    def _moves(self) -> tuple[list[Load | Evict], list[Load | Evict]]:
        """What the step being planned needs, and then what the next one is likely to."""
        moves = self._slots.take_moves()
        self._slots.prefetch(self._waiting.next_variants(self._limits.tokens))
        return moves, self._slots.take_moves()

    def _expect(self, step: Planned) -> StepPlan:
        self._planned.append(step)
        self._stats.step_tokens += len(step.plan.spans.token_ids)
        self._stats.steps += 1
        return step.plan

    def _count_prompt(self, sequence: Sequence, cached: int) -> None:
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self._stats.prefix_hit_tokens += cached
            self._stats.prompt_tokens += sequence.prompt_len

    def _shrink(self, step: Planned, cause: str) -> list[Sequence]:
        """After a step that failed half-way, trust no KV: all start over, in smaller steps."""
        limits, tokens = self._limits, len(step.plan.spans.token_ids)
        self._stats.out_of_memory_steps += 1
        self._start_over(step)
        if len(step.sequences) > 1 or (limits.chunked and min(tokens, limits.tokens) > 1):
            logger.warning("a step of %d tokens ran out of memory; trying smaller steps", tokens)
            limits.set_tokens(min(tokens, limits.tokens) // 2)
            return []
        (sequence,) = step.sequences
        tokens = sequence.prompt_len if sequence.pooling else tokens  # Cached ones are read too.
        if tokens < _LONG_PROMPT:
            raise MemoryError(cause)
        sequence.error = RequestError(f"out of memory on a prompt of {tokens} tokens")
        self.finish(sequence)
        limits.set_tokens(limits.max_tokens)
        return [sequence]

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._preempted.appendleft(sequence)
        self._stats.preemptions += 1

    def _end_lease(self, sequence: Sequence) -> None:
        assert sequence.lease is not None
        self._slots.release(sequence.lease)
        sequence.lease = None

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence in self._preempted:
            self._preempted.remove(sequence)
        else:
            self._waiting.remove(sequence)
