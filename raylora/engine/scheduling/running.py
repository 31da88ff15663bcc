"""The running sequences, as arrays that each step updates in place. Each has a seat: its index."""

from dataclasses import replace

import numpy as np
import numpy.typing as npt

from raylora.engine.plan import SAMPLING_ROW, PromptScoring
from raylora.engine.scheduling.sequence import Sequence
from raylora.model.step import Spans


class RunningRows:
    def __init__(self, seats: int) -> None:
        def column(dtype: npt.DTypeLike = np.int32) -> np.ndarray:
            return np.zeros(seats, dtype)

        self.sequences, self.digests = column(object), column(object)
        self.slots, self.rope_lengths = column(), column()
        self.num_prompt_tokens, self.active_from = column(), column()
        # These count the token that a step under way has sampled, and the host has not read.
        self.num_tokens, self.num_inflight_tokens = column(), column()
        # Tokens whose KV is computed, or will be by steps already planned; and where that stops.
        self.num_computed_tokens, self.max_computed_tokens = column(), column()
        self.num_scheduled_tokens = column()
        # As in `StepPlan.spans`, this is negative while the token is in flight.
        self.last_token_ids = column()
        self.sampling = column(SAMPLING_ROW)
        self.samples, self.has_logits_processors = column(bool), column(bool)
        self.num_blocks, self.num_published_blocks = column(), column()
        # Widened as sequences grow.
        self.block_tables = np.zeros((seats, 0), np.int32)
        self._free = list(reversed(range(seats)))
        # Oldest first.
        self._taken: dict[int, None] = {}

    def __len__(self) -> int:
        return len(self._taken)

    def youngest(self) -> Sequence:
        return self.sequences[next(reversed(self._taken))]

    def seats(self) -> np.ndarray:
        """Oldest first."""
        return np.fromiter(self._taken, np.intp, len(self._taken))

    def with_work(self) -> np.ndarray:
        """The seats, oldest first, that steps already planned will not finish."""
        seats = self.seats()
        return seats[self.num_computed_tokens[seats] < self.max_computed_tokens[seats]]

    def add(self, sequence: Sequence, computed: int) -> int:
        assert sequence.lease is not None
        seat = sequence.seat = self._free.pop()
        self._taken[seat] = None
        self.sequences[seat], self.digests[seat] = sequence, sequence.variant.digest
        self.slots[seat], self.rope_lengths[seat] = sequence.lease.slot, sequence.rope_length
        self.num_prompt_tokens[seat] = self.max_computed_tokens[seat] = sequence.prompt_len
        self.num_tokens[seat], self.num_inflight_tokens[seat] = len(sequence.token_ids), 0
        self.num_computed_tokens[seat], self.active_from[seat] = computed, sequence.active_from
        self.last_token_ids[seat] = sequence.token_ids[-1]
        self.samples[seat] = sequence.completion is not None
        if (completion := sequence.completion) is not None:
            # The last token is sampled, and never computed.
            self.max_computed_tokens[seat] += completion.max_tokens - 1
            self.sampling[seat] = completion.sampling_row
            self.has_logits_processors[seat] = completion.has_logits_processors
        if sequence.blocks:
            self.num_blocks[seat] = 0
            self.copy_blocks(sequence)
        return seat

    def remove(self, sequence: Sequence) -> None:
        seat, sequence.seat = sequence.seat, None
        assert seat is not None
        del self._taken[seat]
        self._free.append(seat)
        self.sequences[seat] = None
        self.block_tables[seat, : self.num_blocks[seat]] = 0

    def copy_blocks(self, sequence: Sequence) -> None:
        """Call when a sequence's blocks have grown or been published."""
        seat, count = sequence.seat, len(sequence.blocks)
        if count > self.block_tables.shape[1]:
            self.block_tables = np.pad(self.block_tables, ((0, 0), (0, count)))
        known = self.num_blocks[seat]
        self.block_tables[seat, known:count] = sequence.blocks[known:]
        self.num_blocks[seat], self.num_published_blocks[seat] = count, len(sequence.block_hashes)

    def spans(self, seats: np.ndarray) -> tuple[Spans, list[PromptScoring]]:
        """The scheduled tokens of these seats. Only rows that are not decoding are visited."""
        counts = self.num_scheduled_tokens[seats]
        starts, firsts = self.num_computed_tokens[seats] - counts, np.cumsum(counts) - counts
        token_ids = np.repeat(self.last_token_ids[seats], counts)
        types, scoring = np.zeros_like(token_ids), []
        reading = (starts < self.num_tokens[seats] - 1) | (starts == 0)
        for span in np.flatnonzero(reading).tolist():
            sequence = self.sequences[seats[span]]
            start, first = int(starts[span]), int(firsts[span])
            stop = start + int(counts[span])
            rows = slice(first, first + stop - start)
            token_ids[rows] = sequence.token_ids[start:stop]
            if sequence.token_type_ids is not None:
                types[rows] = sequence.token_type_ids[start:stop]
            # After a preemption, some are scored already.
            if (asked := sequence.scoring) and not asked.done and asked.position < stop:
                actual = asked.token_ids[asked.position + 1 : stop + 1]
                row = first + asked.position - start
                scoring.append(PromptScoring(span, row, actual, asked.top))
        width = self.num_blocks[seats].max()
        tables = self.block_tables[seats, :width] if width else None
        slots, rope_lengths = self.slots[seats], self.rope_lengths[seats]
        spans = Spans(counts, starts, tables, slots, rope_lengths, token_ids, types)
        if (ahead := self.active_from[seats] - starts).max() > 0:
            spans = replace(spans, base_lens=np.clip(ahead, 0, counts))
        return spans, scoring

    def await_tokens(self, seats: np.ndarray) -> None:
        """A step is about to sample for these seats, in this order."""
        self.num_tokens[seats] += 1
        self.num_inflight_tokens[seats] += 1
        self.last_token_ids[seats] = -1 - np.arange(len(seats))

    def receive_tokens(self, seats: np.ndarray, token_ids: np.ndarray) -> None:
        self.num_inflight_tokens[seats] -= 1
        is_last = self.num_inflight_tokens[seats] == 0
        self.last_token_ids[seats[is_last]] = token_ids[is_last]
