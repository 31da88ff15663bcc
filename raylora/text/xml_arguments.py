"""Arguments as Qwen3-Coder writes them: a tag for each, which holds bare text or else JSON.

Only a tool's schema tells the text `5` from the number, so reading and enforcing both go by it.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raylora.errors import RequestError
from raylora.text.lark import Lark, json_value, literal

_OPENING = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
_CLOSING = "</parameter>"
# Several of the templates write these as Python does.
_PYTHONS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {dict: "object", list: "array", bool: "boolean", type(None): "null", str: "string"}
_MAX_BRANCHES = 64

Schema = Mapping[str, Any]


def read_arguments(text: str, at: int, parameters: Schema) -> tuple[str, int]:
    """JSON text, and where the tags end. Raises ValueError."""
    members = {}
    while opening := _OPENING.match(text, at):
        end, key = text.index(_CLOSING, opening.end()), opening[1]
        value = text[opening.end() : end].removesuffix("\n")
        if key in members or "\n<parameter=" in value:
            raise ValueError("a parameter is repeated, or left open")
        schema = _properties(parameters).get(key, {"type": "string"})
        members[key] = f"{literal(key)}: {_typed(value, _branches(schema, parameters))}"
        at = end + len(_CLOSING)
    return f"{{{', '.join(members.values())}}}", at


def arguments_grammar(lark: Lark, parameters: Schema) -> str:
    if combined := parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        raise RequestError(f"this model's format cannot enforce {min(combined)!r} on all arguments")
    definitions = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
    required = parameters.get("required", ())
    tags = []
    for key, schema in _properties(parameters).items():
        values = (_value(lark, each, definitions) for each in _branches(schema, parameters))
        opening = literal(f"<parameter={key}>\n")
        tag = lark.rule(f'{opening} ({" | ".join(values)}) "\\n"')
        tags.append(tag if key in required else f"{tag}?")
    return " ".join(tags)


def _value(lark: Lark, schema: Schema, definitions: Schema) -> str:
    closing = f"\n{_CLOSING}"
    if "const" in schema:
        value = schema["const"]
        return literal((value if isinstance(value, str) else json.dumps(value)) + closing)
    if schema.get("type") == "boolean":
        return f"/[Tt]rue|[Ff]alse/ {literal(closing)}"
    if schema.get("type") != "string":
        return f"{lark.rule(json_value({**schema, **definitions}))} {literal(closing)}"
    if "pattern" in schema:
        raise RequestError("this model's format cannot enforce 'pattern' on an argument")
    length = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    return lark.until(closing, f"/(?s:.){{{length}}}/")


def _typed(value: str, branches: list[Schema]) -> str:
    """The value as JSON text. It is a string unless the schema allows what else it spells."""
    kinds = [_kind(each["const"]) if "const" in each else each.get("type") for each in branches]
    kinds = ["number" if kind == "integer" else kind for kind in kinds]
    spelt = _PYTHONS.get(value.strip(), value.strip())
    with suppress(ValueError, RecursionError):
        kind = _kind(json.loads(spelt, parse_constant=int))
        if None in kinds or (kind != "string" and kind in kinds):
            return spelt
    return literal(value)


def _kind(value: Any) -> str:
    return _TYPES.get(type(value), "number")


def _properties(parameters: Schema) -> Schema:
    found = parameters.get("properties")
    return found if isinstance(found, dict) else {}


def _branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema as alternatives, each of which has one value, one type or none."""
    pending = [schema]
    found: list[Schema] = []
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return found
        each = pending.pop()
        each = dict(each) if isinstance(each, dict) else {}
        if each.pop("nullable", False):
            found.append({"const": None})
        if isinstance(values := each.get("enum"), list):
            found += ({"const": value} for value in values)
        elif (target := _referred(each.get("$ref"), root)) is not None:
            pending.append(target)
        elif isinstance(options := each.pop("anyOf", None) or each.pop("oneOf", None), list):
            pending += (each | option for option in options if isinstance(option, dict))
        elif isinstance(kinds := each.get("type"), list):
            pending += (each | {"type": kind} for kind in kinds)
        else:
            found.append(each)
    return [schema]


def _referred(reference: Any, root: Schema) -> Any:
    group, _, name = str(reference).removeprefix("#/").partition("/")
    return root[group].get(name) if isinstance(root.get(group), dict) else None
