"""Reads a row's `tools` and `tool_choice`, as Python, JSON text and Arrow deliver them."""

import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import get_json_schema

from raylora.errors import NotQuickError, RequestError, unknown_name
from raylora.values import (
    as_choice,
    as_dict,
    as_list,
    as_options,
    as_switch,
    as_text,
    is_null,
    native,
    parse_json,
    shown,
)

MAX_TOOLS = 1024
MAX_TOOLS_CHARS = 1_000_000
MAX_TOOLS_VALUES = 100_000
_MAX_DEPTH = 100
_QUICK_VALUES = 5000
_MODES = ("auto", "none", "required")
_CHOICE_KEYS = ("type", "function", "name", "allowed_tools", "parallel_tool_calls")
# Under these keys, the keys are the user's own names; under the next, values are data.
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_LITERALS = {"const", "default", "enum", "example", "examples"}
_MAY_BE_NULL = {"const", "default", "example"}

# A tool without its wrapper: `name`, and perhaps `description` and `parameters`.
Function = Mapping[str, Any]


class ToolChoice(NamedTuple):
    mode: str = "auto"
    # The tools that may be called. None: all of them.
    names: tuple[str, ...] | None = None
    parallel: bool = True


def read_tools(given: Any, quick: bool) -> list[dict[str, Any]]:
    """As a template takes them. Empty if there are none."""
    if isinstance(given, str):
        given = _from_text("tools", given)
    listed = [] if is_null(given) else as_list("tools", given, MAX_TOOLS)
    copier, tools = _Copier(quick), []
    for index, tool in enumerate(listed):
        name = f"tools[{index}]"
        tool = _from_text(name, tool) if isinstance(tool, str) else _described(name, tool)
        if not isinstance(tool, Mapping):
            raise RequestError(f"{name} must be a mapping or a function, not {shown(tool)}")
        tools.append(copier.copy(tool))
    if _has_stray_null(tools):
        tools = _without_padding(tools)
    for index, tool in enumerate(tools):
        _check_tool(f"tools[{index}]", tool)
    return tools


def functions_of(tools: Any) -> list[Function]:
    """Tools in `chat_template_kwargs` are not checked, so any that has no name is passed over."""
    listed = tools if isinstance(tools, list) else []
    inner = (tool.get("function", tool) for tool in listed if isinstance(tool, dict))
    return [each for each in inner if isinstance(each, dict) and isinstance(each.get("name"), str)]


def read_tool_choice(given: Any, functions: Sequence[Function]) -> ToolChoice:
    choice = _choice(given)
    if choice.mode == "required" and not functions:
        raise RequestError("tool_choice asks for a call, which needs a row with messages and tools")
    known = {function["name"] for function in functions}
    for name in choice.names or ():
        if name not in known:
            raise RequestError(f"tool_choice: {unknown_name('tool', name[:200], known)}")
    return choice


def _choice(given: Any) -> ToolChoice:
    if isinstance(given, str) and given.lstrip().startswith(("{", '"')):
        given = _from_text("tool_choice", given)
    if isinstance(given, str):
        text = given.strip() or "auto"
        return ToolChoice(text) if text in _MODES else ToolChoice("required", (text,), False)
    options = {} if is_null(given) else as_options("tool_choice", given, _CHOICE_KEYS)
    parallel = as_switch("parallel_tool_calls", options.pop("parallel_tool_calls", True))
    kind = options.get("type", "function" if options else "auto")
    kind = as_choice("tool_choice type", kind, (*_MODES, "function", "allowed_tools"))
    if kind == "function":
        return ToolChoice("required", (_chosen_name(options),), False)
    if others := options.keys() - {"type", kind}:
        raise RequestError(f"tool_choice has {min(others)!r}, but its type is {kind!r}")
    if kind in _MODES:
        return ToolChoice(kind, None, parallel)
    allowed = as_options("allowed_tools", options.get("allowed_tools"), ("mode", "tools"))
    mode = as_choice("allowed_tools mode", allowed.get("mode"), ("auto", "required"))
    listed = as_list("allowed_tools.tools", allowed.get("tools"), MAX_TOOLS)
    if not listed:
        raise RequestError("allowed_tools.tools is empty")
    names = tuple(_chosen_name(as_dict("each allowed tool", tool)) for tool in listed)
    return ToolChoice(mode, names, parallel)


def _chosen_name(choice: Mapping[str, Any]) -> str:
    function = as_dict("tool_choice.function", choice.get("function"))
    return as_text("the function's name in tool_choice", function.get("name") or choice.get("name"))


def _from_text(name: str, text: str) -> Any:
    _check_chars(name, len(text))
    return parse_json(name, text) if text.strip() else None


def _check_chars(name: str, count: int) -> None:
    if count > MAX_TOOLS_CHARS:
        raise RequestError(f"{name} has more than the limit of {MAX_TOOLS_CHARS:,} characters")


def _described(name: str, tool: Any) -> Any:
    if not inspect.isroutine(tool):
        return tool.model_dump(exclude_unset=True) if hasattr(tool, "model_dump") else tool
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers' own classes have no common base.
        raise RequestError(f"{name} cannot be described as a tool: {error}") from None


def _check_tool(name: str, tool: Mapping[str, Any]) -> None:
    if (kind := tool.get("type", "function")) != "function":
        raise RequestError(f"{name} has type {shown(kind)}; only functions are served")
    function = tool.get("function", tool)
    if not isinstance(function, dict) or not function.get("name"):
        raise RequestError(f"{name} has no function with a name: {shown(tool)}")
    if not as_text(f"{name}'s name", function["name"]).isprintable():
        raise RequestError(f"{name}'s name is not printable: {shown(function['name'])}")
    as_dict(f"{name}'s parameters", function.get("parameters"))


class _Copier:
    """Copies into JSON's types, within limits that hold for all of a row's tools together."""

    def __init__(self, quick: bool) -> None:
        self._quick, self._values, self._chars = quick, 0, 0

    def copy(self, value: Any, depth: int = 0) -> Any:
        self._values += 1
        if self._quick and self._values > _QUICK_VALUES:
            raise NotQuickError("many tools")
        if self._values > MAX_TOOLS_VALUES:
            raise RequestError(f"tools has more than the limit of {MAX_TOOLS_VALUES:,} values")
        if depth > _MAX_DEPTH:
            raise RequestError(f"tools is nested more than {_MAX_DEPTH} levels deep")
        value = native(value)
        if isinstance(value, str):
            self._chars += len(value)
            _check_chars("tools", self._chars)
            return str.__str__(value)
        if isinstance(value, Mapping):
            return {self.copy(key): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        if not isinstance(value, int | float | None):
            raise RequestError(f"tools holds a value that is not JSON: {shown(value)}")
        return None if is_null(value) else value


def _has_stray_null(node: Any, by_name: bool = False) -> bool:
    """A null that no schema would hold shows that Arrow gave these tools the keys of others."""
    if isinstance(node, list):
        return any(map(_has_stray_null, node))
    if not isinstance(node, dict):
        return False
    return any(
        by_name or key not in _MAY_BE_NULL
        if item is None
        else (by_name or key not in _LITERALS)
        and _has_stray_null(item, not by_name and key in _BY_NAME)
        for key, item in node.items()
    )


def _without_padding(node: Any, by_name: bool = False) -> Any:
    """Undoes what an Arrow struct does: other tools' keys as nulls, and ints as floats."""
    if isinstance(node, list):
        return [_without_padding(item) for item in node]
    if not isinstance(node, dict):
        return int(node) if isinstance(node, float) and node.is_integer() else node
    return {
        key: _without_padding(item, not by_name and key in _BY_NAME)
        for key, item in node.items()
        if item is not None or (not by_name and _means_null(node, key))
    }


def _means_null(schema: Mapping[str, Any], key: str) -> bool:
    if key == "const":
        return schema.get("type") == "null"
    kinds = [schema.get(name) for name in ("type", "anyOf", "oneOf")]
    return key == "default" and (schema.get("nullable") is True or '"null"' in json.dumps(kinds))
