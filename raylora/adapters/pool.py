"""The adapters on the device, and the leases that keep them there."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from raylora.adapters.adapter import BASE, Adapter, Variant
from raylora.kernels.interface import BASE_SLOT, AdapterBank


@dataclass(eq=False, slots=True)
class Lease:
    """The right to compute with a variant's weights. Its users share one object."""

    variant: Variant
    slot: int
    # The adapter's flat weights, on the device.
    weights: torch.Tensor
    users: int = 0

    def patch(self, module: str) -> dict[str, torch.Tensor]:
        """The tensors of this variant's patch to a module; empty if it has none."""
        if not isinstance(self.variant, Adapter) or module not in self.variant.patches:
            return {}
        regions = self.variant.patches[module].tensors
        return {name: region.view(self.weights) for name, region in regions.items()}


class AdapterPool:
    """Slots by digest. When room runs out, the adapter that has been idle longest leaves."""

    def __init__(self, bank: AdapterBank, slots: int) -> None:
        self._bank = bank
        self._free_slots = list(reversed(range(slots)))
        self._leased: dict[str | None, Lease] = {None: Lease(BASE, BASE_SLOT, torch.empty(0))}
        # Only the slot and the device's weights, so that the host cache is free to drop its own.
        self._idle: OrderedDict[str, tuple[int, torch.Tensor]] = OrderedDict()
        self.loads = 0
        self.evictions = 0
        self.leases = 0
        self.bytes = 0

    def is_resident(self, variant: Variant) -> bool:
        return variant.digest in self._leased or variant.digest in self._idle

    def acquire(self, variant: Variant) -> Lease | None:
        """A lease on the variant, or None while leased adapters leave it no room."""
        if isinstance(variant, Adapter) and variant.digest not in self._leased:
            if not self._make_resident(variant, spare=set()):
                return None
            self._leased[variant.digest] = Lease(variant, *self._idle.pop(variant.digest))
        lease = self._leased[variant.digest]
        lease.users += 1
        self.leases += 1
        return lease

    def release(self, lease: Lease) -> None:
        lease.users -= 1
        self.leases -= 1
        if lease.users == 0 and isinstance(lease.variant, Adapter):
            del self._leased[lease.variant.digest]
            self._idle[lease.variant.digest] = (lease.slot, lease.weights)

    def prefetch(self, variants: Sequence[Variant]) -> None:
        """Put these on the device in order, while that evicts none of the others."""
        wanted = {variant.digest for variant in variants}
        for variant in variants:
            if isinstance(variant, Adapter) and not self._make_resident(variant, spare=wanted):
                return

    def _make_resident(self, adapter: Adapter, spare: set[str | None]) -> bool:
        while not self.is_resident(adapter) and not self._place(adapter):
            victim = next((digest for digest in self._idle if digest not in spare), None)
            if victim is None:
                return False
            self._evict(*self._idle.pop(victim))
        return True

    def _place(self, adapter: Adapter) -> bool:
        if not self._free_slots:
            return False
        weights = self._bank.place(self._free_slots[-1], adapter.weights, adapter.table)
        if weights is None:
            return False
        self._idle[adapter.digest] = (self._free_slots.pop(), weights)
        self.loads += 1
        self.bytes += weights.nbytes
        return True

    def _evict(self, slot: int, weights: torch.Tensor) -> None:
        self._bank.clear(slot)
        self._free_slots.append(slot)
        self.evictions += 1
        self.bytes -= weights.nbytes
