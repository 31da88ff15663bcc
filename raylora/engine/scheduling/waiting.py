"""The order in which waiting sequences are admitted."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

from raylora.adapters.adapter import Variant
from raylora.engine.scheduling.sequence import Sequence

# Sorting by tokens puts prompts that share a prefix side by side.
_prefix_order = attrgetter("token_ids")
_arrival = attrgetter("arrival")


class WaitingQueue(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def add(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def remove(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def groups(self) -> Iterator[list[Sequence]]:
        """What may be admitted now, best first. Within a group, none passes another."""

    @abstractmethod
    def next_of(self, variant: Variant) -> Sequence | None: ...

    def candidates(self) -> Iterator[Sequence]:
        return (group[0] for group in self.groups())

    def next_variants(self, tokens: int) -> list[Variant]:
        """The weights that a step of this many tokens may admit next."""
        variants = []
        for sequence in self._upcoming():
            variants.append(sequence.variant)
            if (tokens := tokens - sequence.prompt_len) <= 0:
                break
        return variants

    def _upcoming(self) -> Iterable[Sequence]:
        return self.candidates()


class ArrivalQueue(WaitingQueue):
    """First come, first served."""

    def __init__(self) -> None:
        self._sequences: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def add(self, sequence: Sequence) -> None:
        insort(self._sequences, sequence, key=_arrival)

    def remove(self, sequence: Sequence) -> None:
        start = bisect_left(self._sequences, sequence.arrival, key=_arrival)
        del self._sequences[self._sequences.index(sequence, start)]

    def groups(self) -> Iterator[list[Sequence]]:
        if self._sequences:
            yield self._sequences

    def next_of(self, variant: Variant) -> Sequence | None:
        return next((s for s in self._sequences if s.variant.digest == variant.digest), None)

    def _upcoming(self) -> Iterable[Sequence]:
        return self._sequences


class WaveQueue(WaitingQueue):
    """Arrivals are cut into waves; a wave is served adapter by adapter, and prefix by prefix.

    Only the two oldest waves are offered, so fewer than two waves of later arrivals can ever
    overtake a sequence, however rare its adapter.
    """

    def __init__(self, wave_size: int) -> None:
        self._wave_size = wave_size
        self._waves: dict[int, dict[str | None, list[Sequence]]] = {}
        self._arrivals = 0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = self._arrivals
        self._arrivals += 1
        wave = self._waves.setdefault(sequence.arrival // self._wave_size, {})
        insort(wave.setdefault(sequence.variant.digest, []), sequence, key=_prefix_order)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        number, digest = sequence.arrival // self._wave_size, sequence.variant.digest
        wave = self._waves[number]
        group = wave[digest]
        index = 0
        if group[0] is not sequence:
            index = group.index(sequence, bisect_left(group, sequence.token_ids, key=_prefix_order))
        del group[index]
        self._length -= 1
        if not group:
            del wave[digest]
        if not wave:
            del self._waves[number]

    def groups(self) -> Iterator[list[Sequence]]:
        oldest = next(iter(self._waves), 0)
        for number, wave in islice(self._waves.items(), 2):
            if number <= oldest + 1:
                yield from wave.values()

    def next_of(self, variant: Variant) -> Sequence | None:
        groups = (wave.get(variant.digest) for wave in islice(self._waves.values(), 2))
        return next((group[0] for group in groups if group), None)
