"""From an input row to the columns that the stage reads, which have one schema for any input."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import pyarrow as pa

from raylora.adapters.naming import name_in
from raylora.errors import AdapterError, RequestError
from raylora.jobs.inputs.options import MAX_ROW_CHARS, ReadOptions
from raylora.jobs.inputs.text import TOO_LONG
from raylora.params import PoolingParams, SamplingParams
from raylora.requests import INPUT_COLUMNS
from raylora.values import as_dict, as_text, as_token_ids, is_null, parse_json

# Nested values travel as JSON text, which keeps each row's own keys, their order and their types.
STAGE_SCHEMA = pa.schema(
    (name, pa.list_(pa.int64()) if name == "tokenized_prompt" else pa.string())
    for name in INPUT_COLUMNS
)
# A parameter -> the stage column that it belongs in.
PARAM_HOMES = {field.name: "sampling_params" for field in fields(SamplingParams)} | {
    field.name: "pooling_params" for field in fields(PoolingParams)
}

_MAX_TOKEN_ID = 2**31 - 1
_COUNTS = {"n", "max_tokens", "min_tokens", "top_k", "seed", "dimensions"}
# `0,7` and `1,25`, but not `1,250`.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,\d{1,2})")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def stage_row(values: Mapping[str, Any], options: ReadOptions, cells: bool) -> dict[str, Any]:
    """`cells`: the values come from a CSV, where everything is text. Raises RequestError."""
    row: dict[str, Any] = {
        name: value
        for name, source in options.sources.items()
        if not is_null(value := values.get(source))
    }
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


def typed(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row as STAGE_SCHEMA holds it. Raises RequestError."""
    converted = {name: _CONVERTERS.get(name, _json_text)(name, row[name]) for name in row}
    if sum(map(len, converted.values())) > MAX_ROW_CHARS:
        raise RequestError(TOO_LONG)
    return converted


def _parse_cell(param: str, cell: str) -> Any:
    """What cannot be read stays text, and the parameter's own check then names it."""
    text = cell.strip()
    if param == "stop" and not text.startswith('["'):
        return cell or None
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


def _adapter_name(name: str, value: Any) -> str:
    try:
        return value if isinstance(value, str) else name_in(value)
    except AdapterError as error:
        raise RequestError(f"{name}: {error}") from None


def _token_ids(name: str, value: Any) -> list[int]:
    ids = parse_json(name, value) if isinstance(value, str) else value
    return as_token_ids(name, ids, _MAX_TOKEN_ID)


def _json_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value)
    except TypeError as error:
        raise RequestError(f"{name} holds a value that is not JSON: {error}") from None


_CONVERTERS: dict[str, Any] = {
    "model": _adapter_name,
    "prompt": as_text,
    "text_1": as_text,
    "text_2": as_text,
    "tokenized_prompt": _token_ids,
}
