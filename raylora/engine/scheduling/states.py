"""A hybrid model's recurrent states: one for each seat, and snapshots that let prefixes be reused.

A cached KV block is of no use without the state at its end, and a state is too large to keep for
every block. So a sequence leaves one snapshot, where others are likeliest to part from it.
"""

from collections import OrderedDict

import numpy as np

from raylora.engine.scheduling.running import RunningRows
from raylora.engine.scheduling.sequence import Sequence
from raylora.kernels.operands import NO_STATE, StateColumn

# With no other sequence to go by, the last quarter of a prompt, up to this, is taken for its own.
_OWN_TOKENS = 128


class StateManager:
    def __init__(self, seats: int, states: int, block_size: int) -> None:
        """The states from `seats` on hold snapshots."""
        self._block_size = block_size
        self._indices = range(seats, states)
        # Each seat's row of `Spans.states`, in the step being planned.
        self.table = np.full((seats, len(StateColumn)), NO_STATE, np.int32)
        self.table[:, StateColumn.WRITE] = np.arange(seats)
        # After how many tokens each seat is to leave its snapshot; 0 for none.
        self._points = np.zeros(seats, np.int32)
        self._is_guess = np.zeros(seats, bool)
        self.forget()

    def forget(self) -> None:
        self._free = list(reversed(self._indices))
        # By the hash of the block that each follows, the longest unused first.
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        # Those that no other sequence is known to want.
        self._guesses: dict[bytes, None] = {}
        self.begin_step()

    def discard(self, hashes: list[bytes]) -> None:
        """Between steps, frees the snapshots that follow these blocks."""
        for key in filter(self._snapshots.__contains__, hashes):
            self._guesses.pop(key, None)
            self._free.append(self._snapshots.pop(key))

    def begin_step(self) -> None:
        self.table[:, StateColumn.READ] = self.table[:, StateColumn.WRITE]
        self.table[:, StateColumn.SNAPSHOT] = NO_STATE
        self._read: set[bytes] = set()
        self._written: set[bytes] = set()

    def usable(self, hashes: list[bytes]) -> int | None:
        """How many of these cached blocks lead up to a snapshot. None: ask after this step."""
        for count in range(len(hashes), 0, -1):
            if hashes[count - 1] in self._snapshots:
                return None if hashes[count - 1] in self._written else count
        return 0

    def start(self, sequence: Sequence, computed: int, follower: Sequence | None) -> None:
        """Seats a sequence that resumes after `computed` tokens. `follower` waits behind it."""
        seat, size = sequence.seat, self._block_size
        self.table[seat, StateColumn.READ] = NO_STATE
        if computed:
            key = sequence.block_hashes[computed // size - 1]
            self.table[seat, StateColumn.READ] = self._snapshots[key]
            self._snapshots.move_to_end(key)
            self._guesses.pop(key, None)
            self._read.add(key)
        shared = sequence.known_prefix
        if shared <= computed and follower and follower.cache_scope == sequence.cache_scope:
            shared = _common_tokens(sequence, follower) // size * size
        self._is_guess[seat] = shared <= computed
        if shared <= computed and not sequence.cache_scope:
            shared = sequence.prompt_len - 1 - min(sequence.prompt_len // 4, _OWN_TOKENS)
        self._points[seat] = shared // size * size

    def take_snapshots(self, running: RunningRows, seats: np.ndarray) -> None:
        """For the seats whose scheduled tokens reach their point. Their blocks have hashes."""
        stops, points = running.num_computed_tokens[seats], self._points[seats]
        starts = stops - running.num_scheduled_tokens[seats]
        for at in np.flatnonzero((starts < points) & (points <= stops)):
            seat = seats[at]
            key = running.sequences[seat].block_hashes[points[at] // self._block_size - 1]
            if key not in self._snapshots and (index := self._take()) is not None:
                self.table[seat, StateColumn.SNAPSHOT :] = index, points[at] - starts[at]
                self._snapshots[key] = index
                self._written.add(key)
                if self._is_guess[seat]:
                    self._guesses[key] = None

    def _take(self) -> int | None:
        """Guesses may crowd out each other, but only half of the rest."""
        if self._free:
            return self._free.pop()
        crowded = 2 * len(self._guesses) >= len(self._indices)
        for key in (*(self._guesses if crowded else ()), *self._snapshots):
            if key not in self._read and key not in self._written:
                self._guesses.pop(key, None)
                return self._snapshots.pop(key)
        return None


def _common_tokens(sequence: Sequence, follower: Sequence) -> int:
    most = min(len(sequence.token_ids), follower.reusable_tokens)
    if sequence.images:
        most = int(min(most, sequence.images.common_tokens(follower.images)))
    differing = np.flatnonzero(np.not_equal(sequence.token_ids[:most], follower.token_ids[:most]))
    return int(differing[0]) if len(differing) else most
