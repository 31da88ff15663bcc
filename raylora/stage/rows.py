"""Turns a batch's rows into requests for the engine."""

import copy
import os
import pickle
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np

from raylora.adapters.naming import name_in
from raylora.errors import AdapterError, RequestError, unknown_name, warning_once
from raylora.images.slots import image_slots
from raylora.params import LikelihoodParams
from raylora.requests import (
    IMAGE_COLUMNS,
    IMAGE_SETTINGS_COLUMN,
    INPUT_COLUMNS,
    LIKELIHOOD_COLUMNS,
    MEDIA_DATA_COLUMNS,
    OPTION_COLUMNS,
    PROMPT_COLUMNS,
    TOOL_COLUMNS,
    LoRARequest,
    Prompt,
)
from raylora.stage.batch import Batch
from raylora.stage.images import (
    image_settings,
    listed_images,
    only_images,
    without_pixels,
)
from raylora.stage.prompt_template import NO_FIELDS
from raylora.stage.settings import StageSettings
from raylora.values import as_dict, as_text, native, parse_json, shown

# A completion of token ids or turns, as JSON, from a table whose `completion` holds only text.
LISTED_COMPLETION = "__listed_completion__"
_ID_COLUMNS = ("id", "custom_id", "row_id")
_IMAGE_SOURCES = (*MEDIA_DATA_COLUMNS, *IMAGE_COLUMNS)
_PAIR = ("text_1", "text_2")
_BY_PRECEDENCE = ("tokenized_prompt", "messages", *_PAIR, "prompt")


class RowRequest(NamedTuple):
    prompt: Prompt
    params: Any
    lora_request: LoRARequest | None
    tokenization_kwargs: dict[str, Any] | None


class RowReader:
    """Holds what every batch of a job shares."""

    def __init__(self, settings: StageSettings, takes_images: bool = True) -> None:
        """Without `takes_images`, a column of pictures is the user's own."""
        self._settings = settings
        self._image_columns = _IMAGE_SOURCES if takes_images else ()
        self._names = settings.adapter_names()
        self._pairs = settings.task.scores_pairs
        self._warn = warning_once()
        self._defaults = {name: settings.defaults(name) for name in OPTION_COLUMNS}
        self._template = settings.template()
        self._loaded: Mapping[str, Any] = {}

    def with_adapters(self, loaded: Mapping[str, Any]) -> Self:
        """A reader to which these names mean these `LoRARequest`s, before anything else."""
        reader = copy.copy(self)
        reader._loaded = loaded
        return reader

    def check_columns(self, names: Collection[str]) -> None:
        """Raises the error that every row under these columns would get."""
        there = f"the columns are: {', '.join(map(repr, names))}"
        needs_names = self._names.configured or self._loaded or self._settings.require_adapter
        if needs_names and "model" not in names and self._settings.default_adapter is None:
            raise AdapterError(
                f"there is no 'model' column to say which adapter each row needs; {there}. To "
                "give all rows one adapter, set default_adapter"
            )
        prompts = PROMPT_COLUMNS if self._pairs else PROMPT_COLUMNS[:3]
        has_images = any(name in names for name in self._image_columns)
        if self._template:
            if missing := self._template.missing_from(names):
                raise RequestError(f"{missing}; {there}")
            if not (self._template.columns or has_images):
                raise RequestError(f"{NO_FIELDS}, and there is no 'images' column; {there}")
        elif not any(name in names for name in prompts):
            remedy = ". To ask the same of each picture, set prompt_template" * has_images
            raise RequestError(f"there is no prompt column ({', '.join(prompts)}); {there}{remedy}")

    def over(self, batch: Batch, ignore: Collection[str] = ()) -> Callable[[int], RowRequest]:
        """A function from a row's index to its request. It raises that row's error."""
        names = [name for name in batch.names if name not in ignore]
        nulls: list[Any] = [None] * batch.num_rows
        cells = {name: batch.cells(name) if name in names else nulls for name in INPUT_COLUMNS}
        adapter = _once_per_value(self._adapter, cells["model"])
        column = self._settings.task.params_column
        params = _once_per_value(self._params, cells[column]) if column else _to_score(batch)
        parts = (
            {name: batch.cells(name) for name in self._template.columns} if self._template else {}
        )
        if self._template:
            cells |= dict.fromkeys(PROMPT_COLUMNS, nulls) | {"prompt": list(nulls)}
        tokenization, template = (
            _once_per_value(self._options(name), cells[name])
            for name in ("tokenization_kwargs", "chat_template_kwargs")
        )
        image_columns = [name for name in self._image_columns if name in names]
        has_settings = self._image_columns and IMAGE_SETTINGS_COLUMN in names
        settings = batch.cells(IMAGE_SETTINGS_COLUMN) if has_settings else nulls
        columns_checked = False

        def read(index: int) -> RowRequest:
            nonlocal columns_checked
            if not columns_checked:
                self.check_columns(names)
                columns_checked = True
            found = {name: listed_images(name, batch.cell(name, index)) for name in image_columns}
            has_images = any(found.values())
            if self._template:
                own = {name: column[index] for name, column in parts.items()}
                cells["prompt"][index] = self._template.fill(own, has_images)
            prompt = self._prompt(cells, index, template, has_images)
            if has_images or settings[index] is not None:
                prompt = self._with_images(prompt, found, image_settings(settings[index]))
            return RowRequest(prompt, params(index), adapter(index), tokenization(index))

        return read

    def _prompt(
        self,
        cells: dict[str, list[Any]],
        index: int,
        template: Callable[[int], Any],
        has_images: bool,
    ) -> Prompt:
        given = [name for name in _BY_PRECEDENCE if cells[name][index] is not None]
        readable = [name for name in given if self._pairs or name not in _PAIR]
        if not readable:
            raise RequestError("the row has no prompt: it is null in every prompt column")
        used = readable[0]
        cell = cells[used][index]
        if used == "tokenized_prompt" and "messages" in given and self._image_columns:
            turns = cells["messages"][index]
            with suppress(RequestError):
                # Ids cannot hold the pictures of the chat that they were made from.
                if image_slots(turns := _listed("messages", turns)):
                    return {"prompt_token_ids": _listed(used, cell), "messages": turns}
        for name in given:
            if name != used and not (name in _PAIR and used in _PAIR):
                self._warn(
                    f"a row has both {used!r} and {name!r}, so {name!r} is ignored. To use it, "
                    f"drop {used!r} or make it null"
                    if name in readable
                    else f"{name!r} is ignored: only task_type='score' reads a pair"
                )
        tools = {name: own for name in TOOL_COLUMNS if (own := cells[name][index]) is not None}
        if (turns := self._turns(used, cell)) is not None:
            return {"messages": turns, "chat_template_kwargs": template(index), **tools}
        if has_images and used == "prompt":
            # The engine makes a chat of it, unless the text has its own placeholders.
            options = {"chat_template_kwargs": template(index)} if template(index) else {}
            return {"prompt": as_text(used, cell), **options, **tools}
        if tools:
            self._warn(
                f"tools reach only a chat, and a row has {used!r}; give messages or set chat"
            )
        if self._settings.chats:
            self._warn(f"a row that has {used!r} is not made into a chat")
        if template(index):
            self._warn(f"chat_template_kwargs is ignored in a row that has {used!r}, not messages")
        if used == "tokenized_prompt":
            return {"prompt_token_ids": _listed(used, cell)}
        if used in _PAIR:
            first, second = (as_text(name, cells[name][index]) for name in _PAIR)
            return first, second
        return as_text(used, cell)

    def _with_images(
        self, prompt: Prompt, found: dict[str, list[Any]], settings: dict[str, Any]
    ) -> Prompt:
        turns = prompt.get("messages") if isinstance(prompt, Mapping) else None
        slots = [key for _, key in image_slots(turns)]
        images = self._images(found, slots, turns is not None)
        if not (images or slots):
            return prompt
        if not isinstance(prompt, Mapping):
            raise RequestError("a pair takes no images; give a prompt or messages in its place")
        more = {"images": images, IMAGE_SETTINGS_COLUMN: settings}
        return {**prompt, **{name: value for name, value in more.items() if value}}

    def _images(
        self, found: dict[str, list[Any]], slots: list[str | None], is_chat: bool
    ) -> list[Any]:
        """`slots` has an entry for each of the chat's image parts, which is None for a bare one."""
        # Most often it is the dataset's own column, from which the chat was built.
        if found.get("image") and slots and all(slots):
            self._warn(
                "a row's messages hold their own images, so its 'image' is not added to them"
            )
            found = found | {"image": []}
        if any(isinstance(image, np.ndarray) for image in found.get("image", ())):
            self._warn(
                "'image' holds arrays, which are read as they are. Those of ray.data.read_images "
                "have lost their EXIF rotation, palette and CMYK colours; read_binary_files keeps "
                "them. If the arrays are right, name the column 'images'"
            )
        return only_images(found)

    def _turns(self, column: str, cell: Any) -> Any:
        """The row's chat, if it is one. The engine refuses what is malformed."""
        settings = self._settings
        # In TRL's conversational data sets, the turns before a completion are called `prompt`.
        may_be_turns = column == "prompt" and (settings.chats or settings.task.scores_completions)
        if column == "messages" or (may_be_turns and isinstance(native(cell), list)):
            turns = _listed(column, cell)
        elif column == "prompt" and settings.chats:
            if not as_text(column, cell):
                raise RequestError("the prompt is empty")
            turns = [{"role": "user", "content": cell}]
        else:
            return None
        if settings.system_prompt is None or not (isinstance(turns, list) and turns):
            return [] if turns is None else turns
        if isinstance(turns[0], Mapping) and turns[0].get("role") in ("system", "developer"):
            return turns
        return [{"role": "system", "content": settings.system_prompt}, *turns]

    def _adapter(self, cell: Any) -> LoRARequest | None:
        name = name_in(cell) or name_in(self._settings.default_adapter)
        if name in self._loaded:
            return self._loaded[name]
        # A bare word that is no folder can only have been meant for a loaded adapter.
        is_word = "/" not in name and name not in ("", self._settings.model)
        if self._loaded and is_word and not (self._names.configured or os.path.isdir(name)):
            problem = unknown_name("adapter", name, self._loaded)
            raise AdapterError(f"{problem} (a Dataset has those loaded before `infer` made it)")
        lora_request = self._names.resolve(name)
        if lora_request is None and self._settings.require_adapter:
            raise AdapterError(
                f"the row names no adapter (model is {shown(cell)}), and require_adapter is set"
            )
        return lora_request

    def _params(self, cell: Any) -> Any:
        task = self._settings.task
        return task.params_type.from_mapping(cell, self._defaults[str(task.params_column)])

    def _options(self, column: str) -> Callable[[Any], dict[str, Any] | None]:
        def merged(cell: Any) -> dict[str, Any] | None:
            own = {key: value for key, value in as_dict(column, cell).items() if value is not None}
            return self._defaults[column] | own or None

        return merged


def _to_score(batch: Batch) -> Callable[[int], LikelihoodParams]:
    completions, choices, listed = map(batch.cells, (*LIKELIHOOD_COLUMNS, LISTED_COMPLETION))

    def read(index: int) -> LikelihoodParams:
        own = completions[index] if listed[index] is None else _listed("completion", listed[index])
        return LikelihoodParams(own, choices[index])

    return read


def describe_row(batch: Batch, index: int) -> str:
    """Enough of a row to find it in the dataset. A batch does not know its own position."""
    shown_cells = [
        f"{name}={shown(native(without_pixels(cell)))}"
        for name in (*_ID_COLUMNS, "model", *PROMPT_COLUMNS, *IMAGE_COLUMNS)
        if (cell := batch.cell(name, index)) is not None
    ]
    return f"row {index} of its batch" + (f" ({', '.join(shown_cells)})" if shown_cells else "")


def _listed(name: str, cell: Any) -> Any:
    """Files with no list type, such as CSV, hold a list as JSON text."""
    return parse_json(name, cell) if isinstance(cell, str) else native(cell)


def _once_per_value(read: Callable[[Any], Any], cells: list[Any]) -> Callable[[int], Any]:
    """Most rows repeat another's adapter and parameters, so each distinct cell is read once."""
    known: dict[Any, Any] = {}

    def read_at(index: int) -> Any:
        cell = cells[index]
        # Pickled, a dict is hashable and 1, 1.0 and True stay apart.
        key = cell if cell is None or type(cell) is str else pickle.dumps(cell)
        if key not in known:
            known[key] = read(cell)
        return known[key]

    return read_at
