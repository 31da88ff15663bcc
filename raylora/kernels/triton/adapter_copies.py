"""Copies adapters to the card beside the steps, from threads and streams of their own.

A copy waits only for the steps that read what lay there before, and a step only for the copies of
its own adapters.
"""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from queue import SimpleQueue

import numpy as np
import torch

from raylora.kernels.transfer import side_stream

# One thread fills pinned memory at a fraction of the rate that the bus empties it.
_LANES = 4
_PIECE_BYTES = 8 << 20


class _Lane:
    """A stream and two pinned pieces: one travels while the other is filled."""

    def __init__(self, arena: torch.Tensor) -> None:
        # The allocator may have handed over memory that queued work still uses.
        self._stream = side_stream(arena.device)
        arena.record_stream(self._stream)
        self._size = min(_PIECE_BYTES, len(arena))
        pieces = torch.empty((2, self._size), dtype=torch.uint8, pin_memory=True)
        self._pieces = cycle([(piece, torch.cuda.Event(blocking=True)) for piece in pieces])

    def copy(
        self, target: torch.Tensor, source: np.ndarray, after: list[torch.cuda.Event]
    ) -> torch.cuda.Event:
        for event in after:
            self._stream.wait_event(event)
        with torch.cuda.stream(self._stream):
            for start in range(0, len(source), self._size):
                (piece, sent), part = next(self._pieces), source[start : start + self._size]
                sent.synchronize()
                piece.numpy()[: len(part)] = part
                target[start : start + len(part)].copy_(piece[: len(part)], non_blocking=True)
                sent.record(self._stream)
        return self._stream.record_event()


class AdapterCopies:
    """Its methods belong to the thread that launches the steps. Only `use` comes inside a step."""

    def __init__(self, arena: torch.Tensor) -> None:
        self._arena = arena.view(torch.uint8)
        self._lanes: SimpleQueue[_Lane] = SimpleQueue()
        for _ in range(_LANES):
            self._lanes.put(_Lane(self._arena))
        self._threads = ThreadPoolExecutor(_LANES, "raylora-copies")
        self._extents: dict[int, tuple[int, int]] = {}
        self._travelling: dict[int, Future[torch.cuda.Event]] = {}
        self._used: set[int] = set()
        self._last_read: dict[int, torch.cuda.Event] = {}
        self._retired: list[tuple[int, int, torch.cuda.Event]] = []
        self._lowest = len(self._arena)

    def start(self, slot: int, offset: int, weights: torch.Tensor) -> None:
        self._mark_reads()
        end = offset + weights.nbytes
        if offset < self._lowest:  # There may have been KV blocks here until now.
            self._retired.append((offset, self._lowest, self._steps().record_event()))
            self._lowest = offset
        self._retired = [entry for entry in self._retired if not entry[2].query()]
        after = [read for first, last, read in self._retired if first < end and offset < last]
        target, source = self._arena[offset:end], weights.view(torch.uint8).numpy()
        self._travelling[slot] = self._threads.submit(self._copy, target, source, after)
        self._extents[slot] = (offset, end)

    def use(self, slots: Iterable[int]) -> None:
        """The work that is launched next reads these."""
        self._used.update(slots)
        for slot in self._used.intersection(self._travelling):
            self._steps().wait_event(self._travelling.pop(slot).result())

    def retire(self, slot: int) -> None:
        if slot in self._travelling:
            self.use([slot])
        self._mark_reads()
        self._retired.append((*self._extents.pop(slot), self._last_read.pop(slot)))

    def _mark_reads(self) -> None:
        if self._used:
            self._last_read |= dict.fromkeys(self._used, self._steps().record_event())
            self._used.clear()

    def _copy(
        self, target: torch.Tensor, source: np.ndarray, after: list[torch.cuda.Event]
    ) -> torch.cuda.Event:
        lane = self._lanes.get()
        try:
            with torch.inference_mode():
                return lane.copy(target, source, after)
        finally:
            self._lanes.put(lane)

    def _steps(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._arena.device)
