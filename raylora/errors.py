"""Every error that raylora raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class RayLoRAError(Exception):
    """The base of all of raylora's errors."""


class ConfigError(RayLoRAError, ValueError):
    """A setting or a base model that cannot be used. Nothing has run."""


class RequestError(RayLoRAError, ValueError):
    """One request's prompt or parameters are unusable. Other requests go on."""


class AdapterError(RayLoRAError):
    """An adapter cannot be applied exactly. Only the requests that named it fail."""


class EngineDeadError(RayLoRAError):
    """The engine has stopped, and no request on it will finish."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a misspelt name: the nearest known one, or all of them."""
    choices = sorted(known)
    nearest = get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(choices)}"
    return f"unknown {kind} {name!r}; {hint}"
