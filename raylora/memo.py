"""A memo for slow work whose refusals are worth remembering too."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache, cached, keys

from raylora.errors import RayLoRAError

T = TypeVar("T")


class memoized(Generic[T]):
    """Builds each key once, however many threads ask. So one bad schema is compiled only once."""

    def __init__(
        self, build: Callable[..., T], capacity: int, key: Callable[..., Hashable] = keys.hashkey
    ) -> None:
        self._key = key
        self._outcomes: LRUCache[Hashable, Any] = LRUCache(capacity)

        @cached(self._outcomes, key, condition=threading.Condition())
        def attempt(*arguments: Any) -> Any:
            try:
                return build(*arguments)
            except RayLoRAError as error:
                # A copy, since the error's frames hold the arguments.
                return type(error)(str(error))

        self._attempt = attempt

    def knows(self, *arguments: Any) -> bool:
        return self._key(*arguments) in self._outcomes

    def __call__(self, *arguments: Any) -> T:
        if isinstance(outcome := self._attempt(*arguments), RayLoRAError):
            raise type(outcome)(str(outcome))
        return outcome
