"""Which adapters are on the device, and the leases that keep them there.

These are only the accounts. The runner moves the weights, as each plan tells it to.
"""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raylora.adapters.adapter import BASE, Adapter, Variant
from raylora.engine.plan import Evict, Load
from raylora.kernels.operands import BANK_ALIGNMENT, BASE_SLOT


@dataclass(eq=False, slots=True)
class Lease:
    """The right to compute with a variant's weights. Its users share one object."""

    variant: Variant
    slot: int
    users: int = 0


class _Extent(NamedTuple):
    start: int
    end: int


class SharedArena(NamedTuple):
    """Holds KV blocks from its start and adapters from its end. Blocks give way to adapters."""

    size: int
    block_bytes: int
    # `BlockManager.shrink`
    shrink_cache: Callable[[int], bool]

    def claim(self, from_end: int) -> int | None:
        """That place's offset, or None until running sequences have left the blocks past it."""
        offset = self.size - from_end
        return offset if self.shrink_cache(offset // self.block_bytes) else None


class AdapterSlots:
    """Slots by digest. When room runs out, the adapter that has been idle longest leaves."""

    def __init__(self, slots: int, budget_bytes: int, shared: SharedArena | None = None) -> None:
        self._shared = shared
        self._free_slots = list(reversed(range(slots)))
        # In order, and never touching.
        self._gaps = [_Extent(0, budget_bytes)]
        self._extents: dict[int, _Extent] = {}
        self._leased: dict[str | None, Lease] = {None: Lease(BASE, BASE_SLOT)}
        # Only the slot, so that the host cache is free to drop the adapter.
        self._idle: OrderedDict[str, int] = OrderedDict()
        self._moves: list[Load | Evict] = []
        self.loads = self.evictions = self.leases = self.bytes = 0

    def is_resident(self, variant: Variant) -> bool:
        return variant.digest in self._leased or variant.digest in self._idle

    def acquire(self, variant: Variant) -> Lease | None:
        """A lease on the variant, or None while leased adapters leave it no room."""
        if isinstance(variant, Adapter) and variant.digest not in self._leased:
            if not self._make_resident(variant, spare=set()):
                return None
            self._leased[variant.digest] = Lease(variant, self._idle.pop(variant.digest))
        lease = self._leased[variant.digest]
        lease.users += 1
        self.leases += 1
        return lease

    def release(self, lease: Lease) -> None:
        lease.users -= 1
        self.leases -= 1
        if lease.users == 0 and isinstance(lease.variant, Adapter):
            del self._leased[lease.variant.digest]
            self._idle[lease.variant.digest] = lease.slot

    def discard(self, digest: str) -> bool:
        """Evicts it now, if it is here. False if it is leased, and so stays."""
        if digest in self._idle:
            self._evict(self._idle.pop(digest))
        return digest not in self._leased

    def prefetch(self, variants: Sequence[Variant]) -> None:
        """Put these on the device in order, while that evicts none of the others."""
        wanted = {variant.digest for variant in variants}
        for variant in variants:
            if isinstance(variant, Adapter) and not self._make_resident(variant, spare=wanted):
                return

    def take_moves(self) -> list[Load | Evict]:
        """What the device must do to agree with these accounts."""
        moves, self._moves = self._moves, []
        return moves

    def _make_resident(self, adapter: Adapter, spare: set[str | None]) -> bool:
        while not self.is_resident(adapter) and not self._place(adapter):
            victim = next((digest for digest in self._idle if digest not in spare), None)
            if victim is None:
                return False
            self._evict(self._idle.pop(victim))
        return True

    def _place(self, adapter: Adapter) -> bool:
        """In the first gap that fits."""
        size, gaps = adapter.weights.nbytes, self._gaps
        index = next((i for i, gap in enumerate(gaps) if gap.start + size <= gap.end), None)
        if index is None or not self._free_slots:
            return False
        start, limit = gaps[index]
        end = min(start + size + -size % BANK_ALIGNMENT, limit)
        offset = self._shared.claim(end) if self._shared else start
        if offset is None:
            return False
        slot = self._free_slots.pop()
        gaps[index : index + 1] = [_Extent(end, limit)] if end < limit else []
        self._extents[slot], self._idle[adapter.digest] = _Extent(start, end), slot
        self._moves.append(Load(slot, offset, adapter))
        self.loads += 1
        self.bytes += end - start
        return True

    def _evict(self, slot: int) -> None:
        freed, gaps = self._extents.pop(slot), self._gaps
        index = bisect(gaps, freed)
        start, end = freed
        if index < len(gaps) and gaps[index].start == end:
            end = gaps.pop(index).end
        if index and gaps[index - 1].end == start:
            index -= 1
            start = gaps.pop(index).start
        gaps.insert(index, _Extent(start, end))
        self._free_slots.append(slot)
        self._moves.append(Evict(slot))
        self.evictions += 1
        self.bytes -= freed.end - freed.start
