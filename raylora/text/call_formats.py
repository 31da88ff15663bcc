"""How each family of models writes a tool call: to read one, and to enforce one."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from raylora.text.lark import BLANKS, Lark, json_value, literal
from raylora.text.xml_arguments import arguments_grammar, read_arguments

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
CALL_MARKERS = (_OPEN, _CLOSE, _PYTHON_TAG, _CALLS, _CALL_ID, _ARGS)

# `int` refuses NaN and Infinity, which JSON does not have. `float` takes any number of digits.
_decode = json.JSONDecoder(parse_constant=int, parse_int=float).raw_decode

# Each tool's name, and the schema of its arguments.
Schemas = Mapping[str, Mapping[str, Any]]


class Call(NamedTuple):
    name: str
    # JSON text of an object.
    arguments: str


class CallFormat(ABC):
    # Where a block of calls may start.
    opening: re.Pattern[str]
    # What must follow its calls, unless the model ended its turn there.
    closing = re.compile("")
    id_prefix, id_chars = "call_", 24

    @abstractmethod
    def read(self, text: str, opening: re.Match[str], tools: Schemas) -> tuple[list[Call], int]:
        """The block's calls, and where they end. Raises ValueError if it is malformed."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        """One call, or with `parallel` one or more."""


class _Hermes(CallFormat):
    opening = re.compile(rf"{_OPEN}\s*")
    closing = re.compile(rf"\s*{_CLOSE}")

    def read(self, text: str, opening: re.Match[str], tools: Schemas) -> tuple[list[Call], int]:
        call, end = _json_call(text, opening.end())
        return [call], end

    def grammar(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        body = self._body(lark, tools)
        call = lark.rule(f'{lark.marker(_OPEN)} "\\n" {body} "\\n" {lark.marker(_CLOSE)}')
        return f'{call} ("\\n" {call})*' if parallel else call

    def _body(self, lark: Lark, tools: Schemas) -> str:
        return _json_call_grammar(lark, tools, "arguments")


class _QwenXml(_Hermes):
    opening = re.compile(rf"{_OPEN}\s*<function=([^>\n]+)>")

    def read(self, text: str, opening: re.Match[str], tools: Schemas) -> tuple[list[Call], int]:
        arguments, end = read_arguments(text, opening.end(), tools.get(opening[1], {}))
        return [Call(opening[1], arguments)], _past(r"\s*</function>", text, end)

    def _body(self, lark: Lark, tools: Schemas) -> str:
        calls = (
            literal(f"<function={name}>\n") + f" {arguments_grammar(lark, schema)}"
            for name, schema in tools.items()
        )
        return f'{lark.rule(" | ".join(calls))} "</function>"'


class _Llama(CallFormat):
    opening = re.compile(rf"(?:\A|(?P<tag>{re.escape(_PYTHON_TAG)}))\s*(?=\{{)")
    _next = re.compile(r"\s*[;,]?\s*(?=\{)")

    def read(self, text: str, opening: re.Match[str], tools: Schemas) -> tuple[list[Call], int]:
        call, end = _json_call(text, opening.end())
        calls = [call]
        while following := self._next.match(text, end):
            try:
                call, end = _json_call(text, following.end())
            except ValueError:
                break
            calls.append(call)
        # With no marker, only the name tells a call from an answer in JSON.
        if not opening["tag"] and any(call.name not in tools for call in calls):
            raise ValueError("no such tool")
        return calls, end

    def grammar(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        # Its templates refuse a turn that has several calls.
        tag = f"{lark.marker(_PYTHON_TAG)}? " if lark.has_token(_PYTHON_TAG) else ""
        return tag + _json_call_grammar(lark, tools, "parameters")


class _Mistral(CallFormat):
    opening = re.compile(
        rf"{re.escape(_CALLS)}\s*([^\s\[]+)(?:{re.escape(_CALL_ID)}\w*)?{re.escape(_ARGS)}\s*"
    )
    # Its templates take back only an id of this length.
    id_prefix, id_chars = "", 9

    def read(self, text: str, opening: re.Match[str], tools: Schemas) -> tuple[list[Call], int]:
        _, end = _object(text, opening.end())
        return [Call(opening[1], text[opening.end() : end])], end

    def grammar(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        named = (
            f"{literal(name)} {lark.marker(_ARGS)} {lark.rule(json_value(schema))}"
            for name, schema in tools.items()
        )
        call = lark.rule(f"{lark.marker(_CALLS)} ({' | '.join(named)})")
        return f"{call}+" if parallel else call


class _MistralList(_Mistral):
    opening = re.compile(rf"{re.escape(_CALLS)}\s*\[\s*")

    def read(self, text: str, opening: re.Match[str], tools: Schemas) -> tuple[list[Call], int]:
        calls, at = [], opening.end()
        while True:
            call, at = _json_call(text, at)
            calls.append(call)
            at = _past(r"\s*(\]|,\s*)", text, at)
            if text[at - 1] == "]":
                return calls, at

    def grammar(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        call = _json_call_grammar(lark, tools, "arguments")
        more = f'(", " {call})*' if parallel else ""
        return f'{lark.marker(_CALLS)} {BLANKS} "[" {call} {more} "]"'


@lru_cache(128)
def call_format(template: str) -> CallFormat | None:
    """By the markers that a chat template writes, or tells the model to write."""
    if _OPEN in template and "<arg_key>" not in template:
        return _QwenXml() if "<parameter=" in template else _Hermes()
    if _CALLS in template:
        return _Mistral() if _ARGS in template else _MistralList()
    # It writes a call's arguments under this key, where others write only a tool's schema.
    return _Llama() if re.search(r'"parameters":(?s:.){0,80}\barguments\b', template) else None


def find_calls(
    form: CallFormat, text: str, tools: Schemas, whole: bool, parallel: bool
) -> tuple[Sequence[Call], str]:
    """The well-formed calls, and all other text. `whole`: the sample was not cut off."""
    calls: list[Call] = []
    rest, taken = [], 0
    for opening in form.opening.finditer(text):
        if opening.start() < taken:
            continue
        try:
            found, end = form.read(text, opening, tools)
        except (ValueError, RecursionError):
            continue
        closing = form.closing.match(text, end)
        if not closing and not (whole and not text[end:].strip()):
            continue
        calls += found if parallel else found[:1]
        if parallel or len(found) == 1:
            rest.append(text[taken : opening.start()])
            taken = closing.end() if closing else end
        if not parallel:
            break
    return calls, "".join([*rest, text[taken:]])


def _past(pattern: str, text: str, at: int) -> int:
    if match := re.compile(pattern).match(text, at):
        return match.end()
    raise ValueError(f"expected {pattern}")


def _object(text: str, at: int) -> tuple[dict[str, Any], int]:
    value, end = _decode(text, at)
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value, end


def _json_call(text: str, at: int) -> tuple[Call, int]:
    """Its arguments are the model's own text, so no number is rounded."""
    call, end = _object(text, at)
    name, given = call.get("name"), call.keys() - {"name", "id", "type"}
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ValueError("no name")
    if given not in (set(), {"arguments"}, {"parameters"}):
        raise ValueError("not a call")
    arguments = "{}"
    for _ in call:
        key, at = _decode(text, _past(r"\s*[{,]\s*", text, at))
        start = _past(r"\s*:\s*", text, at)
        value, at = _decode(text, start)
        if key in given:  # Some models quote them, as OpenAI's format does.
            arguments = value.strip() if isinstance(value, str) else text[start:at]
    arguments.encode()  # A lone surrogate is no text.
    if text[at:end].strip() != "}" or _object(arguments, 0)[1] != len(arguments):
        raise ValueError("a repeated key, or text after the arguments")
    return Call(name, arguments), end


def _json_call_grammar(lark: Lark, tools: Schemas, key: str) -> str:
    calls = (
        literal(f'{{"name": {literal(name)}, "{key}":') + f' " " {lark.rule(json_value(schema))}'
        for name, schema in tools.items()
    )
    return lark.rule(f'({" | ".join(calls)}) "}}"')
