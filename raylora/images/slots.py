"""Where a chat holds its images. The driver reads this too, so it imports no transformers."""

from collections.abc import Mapping
from typing import Any

from raylora.values import is_null

# How LLaVA's and LLaMA-Factory's data mark an image's place in a text.
MARKER = "<image>"
# By a part's type, the fields that may hold its image.
_SOURCE_FIELDS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "path", "base64", "image_url"),
}


def image_slots(turns: Any) -> list[tuple[Any, str | None]]:
    """For each image part, the mapping and the key that hold its source. A bare part has no key.

    The chat may be malformed, which the engine then says.
    """
    return [
        slot_of(kind, part)
        for turn in _entries(turns)
        for part in parts_of(turn)
        if (kind := image_kind(part))
    ]


def image_kind(part: Any) -> str | None:
    """An image part's type. vLLM lets its one field stand for that."""
    if not isinstance(part, Mapping):
        return None
    if is_null(kind := part.get("type")):
        return next((key for key in _SOURCE_FIELDS if _is_given(part.get(key))), None)
    return kind if isinstance(kind, str) and kind in _SOURCE_FIELDS else None


def slot_of(kind: str, part: Mapping[str, Any]) -> tuple[Any, str | None]:
    key = next((key for key in _SOURCE_FIELDS[kind] if _is_given(part.get(key))), None)
    if key == "image_url" and isinstance(inner := part[key], Mapping):
        return inner, None if is_null(inner.get("url")) else "url"
    return part, key


def parts_of(turn: Any) -> list[Any]:
    """Empty unless its content is a list. The chat's reader names whatever is malformed."""
    return _entries(turn.get("content")) if isinstance(turn, (dict, Mapping)) else []


def _entries(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) or getattr(items, "ndim", 0) == 1 else []


def _is_given(value: Any) -> bool:
    """Arrow gives every part the fields of all, and a struct may be there with only nulls."""
    return any(map(_is_given, value.values())) if isinstance(value, Mapping) else not is_null(value)
