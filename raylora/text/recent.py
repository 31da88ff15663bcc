"""A bounded, thread-safe memo for things that are slow to build."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from raylora.errors import RayLoRAError

T = TypeVar("T")


class _Entry(Generic[T]):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: T | None = None
        self.failure: tuple[type[RayLoRAError], str] | None = None


class Recent(Generic[T]):
    """Builds each key once, however many threads ask, and keeps the last `capacity` used.

    A refusal is kept too, so that a thousand rows with one bad schema compile it once.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, _Entry[T]] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        with self._lock:
            entry = self._entries.pop(key, None) or _Entry()
            self._entries[key] = entry
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        with entry.lock:
            if entry.failure:
                kind, message = entry.failure
                raise kind(message)
            if entry.value is None:
                try:
                    entry.value = build()
                except RayLoRAError as error:
                    entry.failure = type(error), str(error)
                    raise
            return entry.value
