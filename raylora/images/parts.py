"""Takes the images out of a prompt, in any of its forms, and leaves a mark where each stood."""

import os
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from raylora.errors import RequestError
from raylora.images.slots import MARKER, image_kind, image_slots, parts_of, slot_of
from raylora.requests import IMAGE_COLUMNS
from raylora.text.chat import IMAGE_PART, MAX_MESSAGES
from raylora.values import as_dict, as_list, as_text, parse_json, shown

_KEYS = (*IMAGE_COLUMNS, "multi_modal_data", "mm_processor_kwargs")


class ImagePrompt(NamedTuple):
    # Without the keys about images. Each image in `messages` is an `IMAGE_PART`.
    fields: dict[str, Any]
    # In the prompt's order, as `ImageSources` takes them.
    sources: list[Any]
    settings: dict[str, Any]

    @property
    def likeness(self) -> Hashable:
        """Equal for most prompts that have the same images, without reading any."""
        return tuple(_likeness(_bare(source)) for source in self.sources)

    @property
    def has_urls(self) -> bool:
        texts = (source for source in map(_bare, self.sources) if isinstance(source, str))
        return any(text[:6].lower().startswith(("http:", "https:")) for text in texts)


def split_images(prompt: Any) -> ImagePrompt | None:
    """None for a prompt that says nothing of images, which is found out quickly."""
    if isinstance(prompt, str) or not isinstance(prompt, (dict, Mapping)):
        return None
    is_chat = prompt.get("prompt_token_ids") is None and prompt.get("messages") is not None
    turns = _turns_with_images(prompt["messages"]) if is_chat else None
    beside_ids = not is_chat and "messages" in prompt and _turns_with_images(prompt["messages"])
    if turns is None and not beside_ids and prompt.keys().isdisjoint(_KEYS):
        return None
    fields = {key: value for key, value in prompt.items() if key not in _KEYS}
    sources = _listed(prompt)
    if beside_ids:  # The ids were made from these.
        _, sources = _marked(beside_ids, sources)
    elif is_chat and (turns or sources):
        fields["messages"], sources = _marked(turns or _turns(prompt["messages"]), sources)
    settings = as_dict("mm_processor_kwargs", prompt.get("mm_processor_kwargs"))
    return ImagePrompt(fields, sources, {k: v for k, v in settings.items() if v is not None})


def with_placeholders(given: ImagePrompt, token: str, whole: str, chats: bool) -> dict[str, Any]:
    """A text that has no place for its images is a question about them.

    `token` is the model's placeholder, and `whole` is that with what must stand around it.
    """
    fields = given.fields
    if fields.get("messages") is not None or fields.get("prompt_token_ids") is not None:
        return fields
    text = as_text("the prompt", "" if fields.get("prompt") is None else fields["prompt"])
    if token in text:
        return fields
    if MARKER in text:
        return fields | {"prompt": text.replace(MARKER, whole)}
    if not chats:
        return fields | {"prompt": whole * len(given.sources) + text}
    content = [IMAGE_PART] * len(given.sources) + _text_parts(text)
    return fields | {"prompt": None, "messages": [{"role": "user", "content": content}]}


def _listed(prompt: Mapping[str, Any]) -> list[Any]:
    data = as_dict("multi_modal_data", prompt.get("multi_modal_data"))
    for kind in data.keys() - {"image"}:
        if _one_or_many(data[kind]):
            raise RequestError(
                f"multi_modal_data has {shown(kind)}, which is not supported; only 'image' is"
            )
    given = {key: prompt.get(key) for key in IMAGE_COLUMNS}
    given["multi_modal_data"] = data.get("image")
    filled = {key: listed for key, images in given.items() if (listed := _one_or_many(images))}
    if len(filled) > 1:
        first, second, *_ = filled
        raise RequestError(f"the prompt has both {first} and {second}; give one of them")
    return next(iter(filled.values()), [])


def _one_or_many(images: Any) -> list[Any]:
    is_array = isinstance(images, np.ndarray)
    if isinstance(images, list | tuple) or (is_array and images.ndim in (1, 4)):
        return list(images)
    return [] if images is None else [images]


def _turns(messages: Any) -> list[Any]:
    if isinstance(messages, str) and messages.lstrip().startswith("["):
        messages = parse_json("messages", messages)
    return as_list("messages", messages, MAX_MESSAGES)


def _turns_with_images(messages: Any) -> list[Any] | None:
    if messages is None or (isinstance(messages, str) and "image" not in messages):
        return None
    turns = messages if type(messages) is list else _turns(messages)
    return turns if image_slots(turns) else None


def _marked(turns: list[Any], listed: list[Any]) -> tuple[list[Any], list[Any]]:
    """The turns with an `IMAGE_PART` for each image, and the images in that order."""
    if listed and not image_slots(turns):
        turns = _with_places(turns, len(listed))
    marked, sources = [], []
    for at, turn in enumerate(turns):
        parts = parts_of(turn)
        for index, part in enumerate(parts):
            if kind := image_kind(part):
                sources.append(_source(f"messages[{at}].content[{index}]", kind, part))
                parts[index] = IMAGE_PART
        marked.append({**turn, "content": parts} if parts else turn)
    if (places := sum(source is None for source in sources)) != len(listed):
        raise RequestError(
            f"the messages have {places} place(s) for an image that they do not hold, and "
            f"{len(listed)} image(s) are given beside them; each needs exactly one, as an "
            f"{MARKER} in the text or an image part with no picture"
        )
    rest = iter(listed)
    return marked, [next(rest) if source is None else source for source in sources]


def _source(name: str, kind: str, part: Mapping[str, Any]) -> Any:
    """None for a bare part, which takes the next of the prompt's `images`."""
    holder, key = slot_of(kind, part)
    source = None if key is None else holder[key]
    if source is None and kind != "image":
        raise RequestError(f"{name} has type {kind!r} and no image; a file_id cannot be read")
    if key == "base64" and isinstance(source, str) and not source.startswith("data:"):
        return f"data:;base64,{source}"
    return source


def _with_places(turns: list[Any], count: int) -> list[Any]:
    """At each `MARKER`; or, if there is none, before the text of the user's first turn."""
    contents = [_as_parts(turn) for turn in turns]
    split = [[new for part in parts for new in _at_markers(part)] for parts in contents]
    if not any(part is IMAGE_PART for parts in split for part in parts):
        roles = [turn.get("role") if isinstance(turn, Mapping) else None for turn in turns]
        if "user" not in roles:
            raise RequestError("the row has images, but its messages have no user's turn for them")
        split[roles.index("user")][:0] = [IMAGE_PART] * count
    return [
        {**turn, "content": parts} if any(part is IMAGE_PART for part in parts) else turn
        for turn, parts in zip(turns, split, strict=True)
    ]


def _as_parts(turn: Any) -> list[Any]:
    content = turn.get("content") if isinstance(turn, Mapping) else None
    return _text_parts(content) if isinstance(content, str) else parts_of(turn)


def _at_markers(part: Any) -> list[Any]:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str) or MARKER not in text:
        return [part]
    return [new for piece in text.split(MARKER) for new in (IMAGE_PART, *_text_parts(piece))][1:]


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []


def _bare(source: Any) -> Any:
    if not isinstance(source, Mapping):
        return source
    return source.get("path") if source.get("bytes") is None else source["bytes"]


def _likeness(source: Any) -> Hashable:
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    if isinstance(source, str | bytes):
        return len(source), source[len(source) // 2 : len(source) // 2 + 64], source[-256:]
    return id(source)
