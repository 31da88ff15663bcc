"""The running sequences, as arrays that each step updates in place. Each has a seat: its index."""

from dataclasses import replace

import numpy as np
import numpy.typing as npt

from raylora.engine.plan import SAMPLING_ROW, PromptScoring
from raylora.engine.scheduling.sequence import Sequence, int_array
from raylora.images.placement import with_images
from raylora.model.step import Spans

# A quiet row's tokens gather in an array, and reach its lists this many at a time.
_GATHERED_TOKENS = 64
# A row that more ids than this could end is not quiet.
_ENDING_IDS = 8


class RunningRows:
    def __init__(self, seats: int) -> None:
        def column(dtype: npt.DTypeLike = np.int32) -> np.ndarray:
            return np.zeros(seats, dtype)

        self.sequences, self.digests = column(object), column(object)
        self.slots, self.rope_lengths = column(), column()
        self.num_prompt_tokens, self.active_from = column(), column()
        self._has_images, self._position_shifts = column(bool), column()
        # Those that it was admitted with: after a preemption, more than its prompt.
        self.num_given_tokens = column()
        # These count the token that a step under way has sampled, and the host has not read.
        self.num_tokens, self.num_inflight_tokens = column(), column()
        # Tokens whose KV is computed, or will be by steps already planned; and where that stops.
        self.num_computed_tokens, self.max_computed_tokens = column(), column()
        self.num_scheduled_tokens = column()
        # As in `StepPlan.spans`, this is negative while the token is in flight.
        self.last_token_ids = column()
        self.sampling = column(SAMPLING_ROW)
        self.samples, self.has_logits_processors = column(bool), column(bool)
        # Whether nothing has to see its tokens one by one, but for a token that may be its last.
        self._is_quiet, self._num_gathered = column(bool), column()
        self._gathered = np.zeros((seats, _GATHERED_TOKENS), np.int32)
        self._ending_ids = np.zeros((seats, _ENDING_IDS), np.int64)
        self.num_blocks = column()
        # Widened as sequences grow.
        self.block_tables = np.zeros((seats, 0), np.int32)
        self._free = list(reversed(range(seats)))
        # Oldest first.
        self._taken: dict[int, None] = {}
        self._seats: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._taken)

    def youngest(self) -> Sequence:
        return self.sequences[next(reversed(self._taken))]

    def seats(self) -> np.ndarray:
        """Oldest first."""
        if self._seats is None:
            self._seats = np.fromiter(self._taken, np.intp, len(self._taken))
        return self._seats

    def with_work(self) -> np.ndarray:
        """The seats, oldest first, that steps already planned will not finish."""
        seats = self.seats()
        return seats[self.num_computed_tokens[seats] < self.max_computed_tokens[seats]]

    def add(self, sequence: Sequence, computed: int) -> int:
        assert sequence.lease is not None
        seat = sequence.seat = self._free.pop()
        self._taken[seat] = self._seats = None
        self.sequences[seat], self.digests[seat] = sequence, sequence.variant.digest
        self.slots[seat], self.rope_lengths[seat] = sequence.lease.slot, sequence.rope_length
        self.num_prompt_tokens[seat] = self.max_computed_tokens[seat] = sequence.prompt_len
        self.num_tokens[seat] = self.num_given_tokens[seat] = len(sequence.token_ids)
        self.num_inflight_tokens[seat] = 0
        self.num_computed_tokens[seat], self.active_from[seat] = computed, sequence.active_from
        self.last_token_ids[seat] = sequence.token_ids[-1]
        self._has_images[seat] = sequence.images is not None
        self._position_shifts[seat] = sequence.images.shift if sequence.images else 0
        self.samples[seat] = sequence.completion is not None
        if (completion := sequence.completion) is not None:
            # The last token is sampled, and never computed.
            self.max_computed_tokens[seat] += completion.max_tokens - 1
            self.sampling[seat] = completion.sampling_row
            self.has_logits_processors[seat] = completion.has_logits_processors
            endings = completion.ending_ids.tolist()
            watched = sequence.streams or completion.reads_each_token
            self._is_quiet[seat] = not watched and len(endings) <= _ENDING_IDS
            self._ending_ids[seat] = (endings + [-1] * _ENDING_IDS)[:_ENDING_IDS]
        count = self.num_blocks[seat] = len(sequence.blocks)
        self._widen(count)
        self.block_tables[seat, :count] = sequence.blocks
        return seat

    def remove(self, sequence: Sequence) -> None:
        self.catch_up(sequence)
        seat, sequence.seat = sequence.seat, None
        assert seat is not None
        del self._taken[seat]
        self._free.append(seat)
        self.sequences[seat] = self._seats = None
        self.block_tables[seat, : self.num_blocks[seat]] = 0

    def grow(self, seats: np.ndarray, blocks: list[int]) -> None:
        """Gives each of these seats one more block."""
        for sequence, block in zip(self.sequences[seats].tolist(), blocks, strict=True):
            sequence.blocks.append(block)
        held = self.num_blocks[seats]
        self._widen(held.max() + 1)
        self.block_tables[seats, held], self.num_blocks[seats] = blocks, held + 1

    def _widen(self, blocks: int) -> None:
        if blocks > self.block_tables.shape[1]:
            self.block_tables = np.pad(self.block_tables, ((0, 0), (0, blocks)))

    def spans(self, seats: np.ndarray) -> tuple[Spans, list[PromptScoring]]:
        """The scheduled tokens of these seats. Only rows that are not decoding are visited."""
        counts = self.num_scheduled_tokens[seats]
        starts = self.num_computed_tokens[seats] - counts
        token_ids, scoring = self.last_token_ids[seats].repeat(counts), []
        reading = (starts < self.num_given_tokens[seats]).nonzero()[0].tolist()
        firsts = counts.cumsum() - counts
        for span in reading:
            sequence = self.sequences[seats[span]]
            start, first = int(starts[span]), int(firsts[span])
            stop = start + int(counts[span])
            token_ids[first : first + stop - start] = int_array([sequence.token_ids[start:stop]])
            # After a preemption, some are scored already.
            if (asked := sequence.scoring) and not asked.done and asked.position < stop:
                actual = asked.token_ids[asked.position + 1 : stop + 1]
                row = first + asked.position - start
                scoring.append(PromptScoring(span, row, actual, asked.top))
        tables = self.block_tables[seats, : self.num_blocks[seats].max()]
        slots, rope_lengths = self.slots[seats], self.rope_lengths[seats]
        types = np.zeros(len(token_ids), np.int32)  # No model that generates reads them.
        spans = Spans(counts, starts, tables, slots, rope_lengths, token_ids, types)
        if reading and (ahead := self.active_from[seats] - starts).max() > 0:
            spans = replace(spans, base_lens=np.clip(ahead, 0, counts))
        if self._has_images[seats].any():
            own = ((span, self.sequences[seats[span]].images) for span in reading)
            spans = with_images(spans, own, self._position_shifts[seats])
        return spans, scoring

    def await_tokens(self, seats: np.ndarray) -> None:
        """A step is about to sample for these seats, in this order."""
        self.num_tokens[seats] += 1
        self.num_inflight_tokens[seats] += 1
        self.last_token_ids[seats] = -1 - np.arange(len(seats))

    def receive_tokens(
        self, seats: np.ndarray, token_ids: np.ndarray, finite: np.ndarray
    ) -> np.ndarray:
        """Returns which of the tokens were gathered. The others are the caller's to append."""
        inflight = self.num_inflight_tokens[seats] = self.num_inflight_tokens[seats] - 1
        is_last = inflight == 0
        self.last_token_ids[seats[is_last]] = token_ids[is_last]
        held = self._num_gathered[seats]
        quiet = self._is_quiet[seats] & finite & (held < _GATHERED_TOKENS)
        quiet &= self.num_tokens[seats] - inflight <= self.max_computed_tokens[seats]
        quiet[(self._ending_ids.take(seats, 0) == token_ids[:, None]).nonzero()[0]] = False
        seats, held = seats[quiet], held[quiet]
        self._gathered[seats, held], self._num_gathered[seats] = token_ids[quiet], held + 1
        return quiet

    def catch_up(self, sequence: Sequence) -> None:
        """Append to a seated sequence the tokens that have gathered for it."""
        seat = sequence.seat
        if sequence.completion and (count := self._num_gathered[seat]):
            token_ids, self._num_gathered[seat] = self._gathered[seat, :count].tolist(), 0
            sequence.token_ids += token_ids
            sequence.completion.extend(token_ids)
