"""A queue that gives out its oldest item and lets any item leave."""

import heapq
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class OldestFirst(Generic[T]):
    def __init__(self) -> None:
        self._items: dict[int, T] = {}
        self._tickets: dict[T, int] = {}
        # (arrival, ticket). An item that leaves is only dropped from the two tables.
        self._heap: list[tuple[int, int]] = []
        self._next_ticket = count()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[T]:
        return iter(self._tickets)

    def add(self, item: T, arrival: int) -> None:
        ticket = next(self._next_ticket)
        self._items[ticket], self._tickets[item] = item, ticket
        heapq.heappush(self._heap, (arrival, ticket))

    def discard(self, item: T) -> None:
        if item in self._tickets:
            del self._items[self._tickets.pop(item)]
            if len(self._heap) > 2 * len(self._items):
                self._heap = [pair for pair in self._heap if pair[1] in self._items]
                heapq.heapify(self._heap)

    def peek(self) -> T:
        while self._heap[0][1] not in self._items:
            heapq.heappop(self._heap)
        return self._items[self._heap[0][1]]

    def pop(self) -> T:
        item = self.peek()
        self.discard(item)
        return item
