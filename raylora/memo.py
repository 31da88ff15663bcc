"""A memo for slow work whose refusals are worth remembering too."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import LRUCache, cached, keys

from raylora.errors import RayLoRAError

T = TypeVar("T")


def memoized(
    build: Callable[..., T], capacity: int, key: Callable[..., Hashable] = keys.hashkey
) -> Callable[..., T]:
    """Builds each key once, however many threads ask. So one bad schema is compiled only once."""

    @cached(LRUCache(capacity), key, condition=threading.Condition())
    def attempt(*arguments: Any) -> Any:
        try:
            return build(*arguments)
        except RayLoRAError as error:
            # A copy, since the error's frames hold the arguments.
            return type(error)(str(error))

    def recall(*arguments: Any) -> T:
        if isinstance(outcome := attempt(*arguments), RayLoRAError):
            raise type(outcome)(str(outcome))
        return outcome

    return recall
