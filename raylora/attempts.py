"""Work on many rows at once, in which a row's error takes that row's place."""

import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from raylora.errors import NotQuickError, RayLoRAError

T = TypeVar("T")
Attempt: TypeAlias = T | BaseException


def attempt_each(
    work: Callable[..., T], items: Iterable[Any], *more: Iterable[Any]
) -> list[Attempt[T]]:
    """As `map`. An item that is an error already stays one."""
    results: list[Attempt[T]] = []
    for row in zip(items, *more, strict=True):
        try:
            results.append(row[0] if isinstance(row[0], BaseException) else work(*row))
        except BaseException as error:  # A Rust extension's panic is not an Exception.
            results.append(_without_frames(error))
    return results


def only(attempts: list[Attempt[T]]) -> T:
    """The result of a single row, or its error raised."""
    if isinstance(attempts[0], BaseException):
        raise attempts.pop()  # type: ignore[misc]
    return attempts[0]


def _without_frames(error: BaseException) -> BaseException:
    """A caller may keep the error, and its frames hold the adapter and the other rows."""
    if not isinstance(error, RayLoRAError | NotQuickError):
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
    chain: list[BaseException | None] = [error]
    while chain:
        if (link := chain.pop()) is not None and link.__traceback__ is not None:
            link.__traceback__ = None
            chain += [link.__cause__, link.__context__]
    return error
