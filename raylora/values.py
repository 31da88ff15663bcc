"""Checks the values in requests and settings, as Python, JSON, Arrow and numpy deliver them."""

import json
import math
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral, Real
from operator import countOf
from typing import Any

from raylora.errors import ConfigError, RequestError, unknown_name

# Past this a float no longer holds every whole number, so the value has already been changed.
_EXACT_FLOATS = 2**53
_LISTS = (list, tuple, set, frozenset, range)

# From a value's name and the value as it was given, to its usual form. Raises RequestError.
Check = Callable[[str, Any], Any]


def check_fields(holder: Any, checks: Mapping[str, Check]) -> None:
    """Replaces each of a dataclass's fields by its checked form, and None by its default."""
    fields, defaults = vars(holder), vars(type(holder))
    for name, check in checks.items():
        value, default = fields[name], defaults[name]
        if value is not default:
            fields[name] = default if value is None else check(name, value)


@contextmanager
def as_settings() -> Iterator[None]:
    """A bad value in here is the whole job's, and not one request's."""
    try:
        yield
    except RequestError as error:
        raise ConfigError(str(error)) from None


def shown(value: object) -> str:
    """A value as an error message quotes it: short, whatever its size."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"a number of {value.bit_length()} bits"
    return reprlib.repr(value)


def native(value: Any) -> Any:
    """A numpy or torch value as Python's own; any other as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_whole(name: str, value: Any, low: float, high: int | None = None) -> int:
    if type(value) is not int:
        value = native(value)
        if isinstance(value, float) and value.is_integer():
            if abs(value) >= _EXACT_FLOATS:
                raise RequestError(
                    f"{name} arrived as the float {value!r}, which has lost digits; pass an "
                    'integer (in Ray Data, use batch_format="pyarrow")'
                )
        elif isinstance(value, bool) or not isinstance(value, Integral):
            raise RequestError(f"{name} must be a whole number, not {shown(value)}")
        value = int(value)
    if value < low or (high is not None and value > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise RequestError(f"{name} must be {bounds}, not {shown(value)}")
    return value


as_count = partial(as_whole, low=1)


def as_real(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """A number in [low, high], or with `above` in (low, high]."""
    value = native(value)
    if isinstance(value, bool) or not isinstance(value, float | int | Real):
        raise RequestError(f"{name} must be a number, not {shown(value)}")
    number: Any = value
    if not low <= number <= high or (above and number == low):
        opening = "(" if above else "["
        raise RequestError(f"{name} must be in {opening}{low:g}, {high:g}], not {shown(value)}")
    return float(number)


def as_switch(name: str, value: Any) -> bool:
    value = native(value)
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {shown(value)}")
    return value


def as_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be text, not {'null' if is_null(value) else shown(value)}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"{name} is not valid Unicode: character {error.start} is the lone surrogate "
                f"{value[error.start]!a}"
            ) from None
    return str(value)


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise RequestError(unknown_name(name, value, choices))
    return value


def as_list(name: str, value: Any, max_length: int | None = None) -> list[Any]:
    if type(value) is not list and not isinstance(value := native(value), _LISTS):
        raise RequestError(f"{name} must be a list, not {shown(value)}")
    if max_length is not None and len(value) > max_length:
        raise RequestError(f"{name} has {len(value)} entries; the limit is {max_length}")
    return list(value)


def as_token_ids(name: str, value: Any, high: int | None = None) -> list[int]:
    ids = as_list(name, value)
    plain = 0 < len(ids) == countOf(map(type, ids), int)
    if plain and min(ids) >= 0 and (high is None or max(ids) <= high):
        return ids
    return [as_whole(f"{name}[{index}]", item, 0, high) for index, item in enumerate(ids)]


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None


def as_dict(name: str, value: Any) -> dict[Any, Any]:
    """A mapping, a JSON object or an Arrow map (a list of pairs). Null is empty."""
    if isinstance(value, str):
        value = parse_json(name, value) if value.strip() else None
    value = native(value)
    if value is None:
        return {}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        pairs = [_as_pair(entry) for entry in value]
        if None not in pairs:
            return dict(filter(None, pairs))
    raise RequestError(f"{name} must be a mapping, not {shown(value)}")


def _as_pair(entry: Any) -> tuple[Any, Any] | None:
    entry = native(entry)
    if isinstance(entry, Mapping) and entry.keys() == {"key", "value"}:
        entry = (entry["key"], entry["value"])
    if isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str | Real):
        return entry[0], entry[1]
    return None


def as_options(name: str, value: Any, known: Collection[str]) -> dict[str, Any]:
    """The entries of a mapping that are not null, each with a known name.

    Nulls go first: one row's misspelt key is a null field of every other row in its Arrow column.
    """
    options = {key: item for key, item in as_dict(name, value).items() if item is not None}
    for key in options:
        if key not in known:
            raise RequestError(unknown_name(f"{name} key", key, known))
    return options
