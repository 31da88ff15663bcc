"""Where a row's images stand in its messages, by the rules of docs/images.md."""

from collections.abc import Mapping, Sequence
from typing import Any

MARKER = "<image>"
_IMAGE_TYPES = ("image", "image_url", "input_image", "image_pil")
_BARE = {"type": "image"}

Turns = list[dict[str, Any]]


def is_image(part: object) -> bool:
    """In vLLM, a part's one field may stand for its type."""
    if not isinstance(part, Mapping):
        return False
    return any(kind in _IMAGE_TYPES for kind in ([part["type"]] if "type" in part else part))


def image_parts(turns: Turns) -> list[dict[str, Any]]:
    contents = (turn.get("content") for turn in turns)
    return [p for parts in contents if isinstance(parts, list) for p in parts if is_image(p)]


def with_bare_parts(turns: Turns, images: Sequence[object]) -> tuple[Turns, list[object]]:
    """The turns as transformers' templates read them, and their images in order."""
    if images and all(_source(part) is not None for part in image_parts(turns)):
        turns = _placed(turns, len(images))
    spare = list(images)
    sources = [spare.pop(0) if (own := _source(p)) is None else own for p in image_parts(turns)]
    bare = [
        turn | {"content": [dict(_BARE) if is_image(part) else part for part in _parts(turn)]}
        if image_parts([turn])
        else turn
        for turn in turns
    ]
    return bare, sources


def _source(part: Mapping[str, Any]) -> object:
    if part.get("base64") is not None:
        text = part["base64"]
        return text if text.startswith("data:") else f"data:image/*;base64,{text}"
    given = (part.get(key) for key in ("image_url", "image_pil", "image", "url", "path"))
    source = next((each for each in given if each is not None), None)
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def _parts(turn: Mapping[str, Any]) -> list[dict[str, Any]]:
    content = turn.get("content") or []
    parts: list[Any] = [content] if isinstance(content, str) else content
    texts = (part if isinstance(part, str) else part.get("text") for part in parts)
    return [
        part if is_image(part) else {"type": "text", "text": text}
        for part, text in zip(parts, texts, strict=True)
    ]


def _placed(turns: Turns, count: int) -> Turns:
    """With a bare part at each marker, or else `count` of them before the first user's text."""
    marked = [turn | {"content": _at_markers(turn)} for turn in turns]
    if len(image_parts(marked)) > len(image_parts(turns)):
        return [new if image_parts([new]) else old for old, new in zip(turns, marked, strict=True)]
    first = next(index for index, turn in enumerate(turns) if turn["role"] == "user")
    opened = turns[first] | {"content": [_BARE] * count + _parts(turns[first])}
    return [*turns[:first], opened, *turns[first + 1 :]]


def _at_markers(turn: Mapping[str, Any]) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for part in _parts(turn):
        if is_image(part):
            parts.append(part)
            continue
        for index, text in enumerate(part["text"].split(MARKER)):
            parts += [_BARE] * bool(index) + [{"type": "text", "text": text}] * bool(text)
    return parts
