"""From an input row to the columns that the stage reads, which have one schema for any input."""

import ast
import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

import pyarrow as pa

from raylora.adapters.naming import name_in
from raylora.errors import AdapterError, RequestError
from raylora.images.slots import image_slots
from raylora.jobs.inputs.options import MAX_ROW_CHARS, ReadOptions
from raylora.jobs.inputs.text import TOO_LONG
from raylora.params import PoolingParams, SamplingParams
from raylora.requests import (
    IMAGE_SETTINGS_COLUMN,
    INPUT_COLUMNS,
    LIKELIHOOD_COLUMNS,
    OPTION_COLUMNS,
)
from raylora.stage.rows import LISTED_COMPLETION
from raylora.values import as_dict, as_text, as_token_ids, is_null, parse_json, shown

# Nested values travel as JSON text, which keeps each row's own keys, their order and their types.
_TYPES = {
    "tokenized_prompt": pa.list_(pa.int64()),
    "images": pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})),
}
_TEXT_COLUMNS = (*INPUT_COLUMNS, *LIKELIHOOD_COLUMNS, LISTED_COMPLETION)
PICTURE_COLUMNS = ("images", IMAGE_SETTINGS_COLUMN)
STAGE_SCHEMA = pa.schema(
    (name, _TYPES.get(name, pa.string())) for name in (*_TEXT_COLUMNS, *PICTURE_COLUMNS)
)
# A parameter -> the stage column that it belongs in.
PARAM_HOMES = {field.name: "sampling_params" for field in fields(SamplingParams)} | {
    field.name: "pooling_params" for field in fields(PoolingParams)
}

TURNS = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")

_MAX_TOKEN_ID = 2**31 - 1
_COUNTS = {"n", "max_tokens", "min_tokens", "top_k", "seed", "dimensions"}
# `0,7` and `1,25`, but not `1,250`.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,\d{1,2})")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
# What pandas writes in a CSV for a list or a dict. No JSON starts so.
_PYTHON_REPR = re.compile(r"\s*[\[{]+'")
# Python's parser takes some hundred bytes of memory for each character.
_MAX_REPR_CHARS = 500_000
_AS_JSON = "save the column as JSON text, with json.dumps, or the table as JSONL or Parquet"


def stage_row(
    values: Mapping[str, Any], options: ReadOptions, cells: bool, has_images: bool = False
) -> dict[str, Any]:
    """`cells`: the values come from a CSV or a sheet, so all are text. Raises RequestError."""
    row: dict[str, Any] = {
        name: value
        for name, source in options.sources.items()
        if name in _TEXT_COLUMNS and not is_null(value := values.get(source))
    }
    if options.template:
        found = options.in_template(values)
        row["prompt"] = options.template.fill(
            {name: values[at] for name, at in found.items()}, has_images
        )
    if options.task_columns:
        _separate_lists(row, cells)
    if isinstance(tools := row.get("tools"), str) and _PYTHON_REPR.match(tools):
        with suppress(RequestError):  # Only a chat reads them, and it then says what is wrong.
            row["tools"] = _from_repr("tools", tools)
    for name in ("messages", "choices", LISTED_COMPLETION, *OPTION_COLUMNS):
        if name in row:
            row[name] = unless_repr(name, row[name])
    for param, source in options.param_columns.items():
        value = values.get(source)
        if isinstance(value, str):
            value = _parse_cell(param, value)
        if not is_null(value):
            home = PARAM_HOMES[param]
            row[home] = as_dict(home, row.get(home)) | {param: value}
    if cells and "model" in row:
        row["model"] = row["model"].strip()
    return typed(row)


def _separate_lists(row: dict[str, Any], cells: bool) -> None:
    """TRL's `prompt` and `completion` may hold turns, and the stage's columns hold one type."""

    def is_list(name: str) -> bool:
        return bool(TURNS.match(row[name])) if cells else isinstance(row[name], list)

    if "prompt" in row and "messages" not in row and is_list("prompt"):
        row["messages"] = row.pop("prompt")
    if "completion" in row and is_list("completion"):
        row[LISTED_COMPLETION] = row.pop("completion")


def typed(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row as STAGE_SCHEMA holds it. Raises RequestError."""
    converted = {name: _CONVERTERS.get(name, json_text)(name, row[name]) for name in row}
    if sum(map(len, converted.values())) > MAX_ROW_CHARS:
        raise RequestError(TOO_LONG)
    return converted


def _parse_cell(param: str, cell: str) -> Any:
    """What cannot be read stays text, and the parameter's own check then names it."""
    text = cell.strip()
    if param == "prompt_name":
        return text or None
    if param == "stop" and text.startswith("['") and text.endswith("']"):
        raise RequestError(f"stop is {shown(text)}, which may be a list or one string; {_AS_JSON}")
    if param == "stop" and not text.startswith('["'):
        return cell or None
    if _PYTHON_REPR.match(text):
        return _from_repr(param, text)
    if param in _COUNTS and _MAYBE_THOUSANDS.fullmatch(text):
        raise RequestError(f"{param} is {text!r}, which reads two ways; write digits only")
    if _DECIMAL_COMMA.fullmatch(text):
        return float(text.replace(",", "."))
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (int, float, json.loads):
        try:
            return parse(text)
        except (ValueError, RecursionError):
            continue
    return text or None


def unless_repr(name: str, cell: Any) -> Any:
    """The cell, or the value that it spells in Python's notation."""
    return _from_repr(name, cell) if isinstance(cell, str) and _PYTHON_REPR.match(cell) else cell


def _from_repr(name: str, text: str) -> Any:
    if len(text) > _MAX_REPR_CHARS:
        raise RequestError(
            f"{name} is in Python's notation, which is read up to {_MAX_REPR_CHARS:,} characters; "
            f"{_AS_JSON}"
        )
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        value = ast.literal_eval(text.strip())
        # numpy writes `['a' 'b']`, which Python would take for `['ab']`.
        if "".join(repr(value).split()) == "".join(text.split()):
            return value
    raise RequestError(f"{name} is in Python's or numpy's notation, and cannot be read; {_AS_JSON}")


def _prompt(name: str, value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        raise RequestError(
            "prompt must be text; to read a column of chat turns, pass --column messages=COLUMN"
        )
    return as_text(name, value)


def _adapter_name(name: str, value: Any) -> str:
    try:
        return value if isinstance(value, str) else name_in(value)
    except AdapterError as error:
        raise RequestError(f"{name}: {error}") from None


def _token_ids(name: str, value: Any) -> list[int]:
    try:
        ids = parse_json(name, value) if isinstance(value, str) else value
    except RequestError as error:
        raise RequestError(f"{error}; {_AS_JSON}") from None
    return as_token_ids(name, ids, _MAX_TOKEN_ID)


def data_url(content: bytes | str) -> str:
    """Text is a picture's base64 already."""
    text = content if isinstance(content, str) else base64.b64encode(content).decode()
    return f"data:image/*;base64,{text}"


def _messages(name: str, turns: Any) -> str:
    """Parquet can hold a picture's bytes in a chat, and JSON cannot."""
    for holder, key in image_slots(turns):
        source = holder.get(key)
        content = source.get("bytes") if isinstance(source, dict) else source
        if isinstance(content, bytes):
            holder[key] = data_url(content)
    return json_text(name, turns)


def json_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value)
    except TypeError as error:
        raise RequestError(f"{name} holds a value that is not JSON: {error}") from None


_CONVERTERS: dict[str, Any] = {
    "model": _adapter_name,
    "prompt": _prompt,
    "messages": _messages,
    "completion": as_text,
    "text_1": as_text,
    "text_2": as_text,
    "tokenized_prompt": _token_ids,
}
