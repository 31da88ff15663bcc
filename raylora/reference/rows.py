"""What an input row asks for, read from its own cells."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raylora.reference.parts import image_parts

_OPTION_COLUMNS = ("tokenization_kwargs", "chat_template_kwargs", "pooling_params")
# Qwen's older spelling of an image's `size`, which outranks it.
PIXEL_BOUNDS = ("min_pixels", "max_pixels")


@dataclass(frozen=True)
class Row:
    """One of `token_ids`, `messages` and `texts` is set."""

    token_ids: list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    # A text, or a pair.
    texts: tuple[str, ...] = ()
    tokenization_kwargs: Mapping[str, Any] = field(default_factory=dict)
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    pooling_params: Mapping[str, Any] = field(default_factory=dict)
    # The prompt columns that are filled in. The first is the one that counts.
    columns: tuple[str, ...] = ()
    # Text, token ids or turns.
    completion: Any = None
    choices: list[str] | None = None
    # Their sources. The parts of `messages` may name more.
    images: Sequence[object] = ()
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_images(self) -> bool:
        return bool(self.images or image_parts(self.messages or []))

    @classmethod
    def read(cls, cells: Mapping[str, Any], defaults: Mapping[str, Any], pairs: bool) -> "Row":
        """Nested cells may be JSON text. `defaults` has the stage's arguments."""
        order = ("tokenized_prompt", "messages", *(["text_1"] if pairs else []), "prompt")
        columns = tuple(name for name in order if cells.get(name) is not None)
        fields: dict[str, Any] = {
            name: _parsed(defaults.get(name) or {}) | _parsed(cells.get(name) or {})
            for name in _OPTION_COLUMNS
        }
        if columns[0] == "tokenized_prompt":
            fields["token_ids"] = _parsed(cells["tokenized_prompt"])
        elif columns[0] == "messages":
            fields["messages"] = _parsed(cells["messages"])
        elif columns[0] == "text_1":
            fields["texts"] = (cells["text_1"], cells["text_2"])
        else:
            fields["texts"] = (cells["prompt"],)
        system = defaults.get("system_prompt")
        if columns[0] == "prompt" and (defaults.get("chat") or system is not None):
            fields["messages"] = [{"role": "user", "content": fields.pop("texts")[0]}]
        if turns := fields.get("messages"):
            if system is not None and turns[0]["role"] not in ("system", "developer"):
                turns.insert(0, {"role": "system", "content": system})
            if tools := json.loads(cells.get("tools") or "[]"):
                fields["chat_template_kwargs"]["tools"] = tools
        fields["images"] = cells.get("images") or ()
        holders = (defaults.get("engine_kwargs") or {}, cells)
        settings = (_parsed(each.get("mm_processor_kwargs") or {}) for each in holders)
        fields["mm_processor_kwargs"] = layered(*settings)
        choices = _parsed(cells.get("choices"))
        return cls(**fields, columns=columns, completion=cells.get("completion"), choices=choices)


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """An image processor's settings, each layer over those before it."""
    settings: dict[str, Any] = {}
    for given in layers:
        layer = {**given, **given.get("images_kwargs", {})}
        layer.pop("images_kwargs", None)
        outranked = PIXEL_BOUNDS if layer.get("size") else ()
        settings = {key: settings[key] for key in settings if key not in outranked} | layer
    return settings


def _parsed(cell: Any) -> Any:
    return _without_nulls(json.loads(cell) if isinstance(cell, str) else cell)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each row the keys of every other, so a null field is no field."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
