"""One Arrow type for each column of rows whose JSON types differ from one to the next.

A column keeps an Arrow type when every value fits it unchanged. Otherwise it is JSON text: a
struct would give each row every other row's keys.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from raylora.errors import ConfigError
from raylora.jobs.inputs.options import MAX_COLUMNS

# None (only nulls so far), a key of _ARROW_TYPES, [item shape] or {key: shape}.
Shape = Any

_ARROW_TYPES = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    # A whole number that a float would round.
    "long": pa.int64(),
    "float": pa.float64(),
    "str": pa.string(),
    "json": pa.string(),
}
_SCALARS = {type(None): None, bool: "bool", float: "float", str: "str"}
_WIDER = {("float", "int"): "float", ("int", "long"): "long"}
_MAX_TYPED_DEPTH = 6
_JSON_TEXT = {b"raylora": b"json"}


class ColumnTypes:
    def __init__(self) -> None:
        self._shapes: dict[str, Shape] = {}

    def add(self, values: Mapping[str, Any]) -> None:
        shapes = self._shapes
        for name, value in values.items():
            known = shapes.setdefault(name, None)
            if known != "json" and (shape := _shape(value, 0)) != known:
                shapes[name] = _merge(known, shape)
        if len(shapes) > MAX_COLUMNS:
            raise ConfigError(f"the input has more than the limit of {MAX_COLUMNS:,} columns")

    def schema(self) -> pa.Schema:
        return pa.schema(
            pa.field(name, _arrow_type(shape), metadata=_JSON_TEXT if shape == "json" else None)
            for name, shape in self._shapes.items()
        )


def is_json_text(field: pa.Field) -> bool:
    return _JSON_TEXT.items() <= (field.metadata or {}).items()


def to_table(rows: Sequence[Mapping[str, Any]], schema: pa.Schema, quote_strings: bool) -> pa.Table:
    """With `quote_strings`, JSON text can be decoded again. Without, strings stay readable."""
    arrays = []
    for field in schema:
        values = [row.get(field.name) for row in rows]
        if is_json_text(field):
            values = [
                value
                if value is None or (isinstance(value, str) and not quote_strings)
                else json.dumps(value, ensure_ascii=False)
                for value in values
            ]
        arrays.append(pa.array(values, field.type))
    return pa.Table.from_arrays(arrays, schema=schema)


def _shape(value: Any, depth: int) -> Shape:
    kind = type(value)
    if kind in _SCALARS:
        return _SCALARS[kind]
    if kind is int:
        return "int" if abs(value) <= 2**53 else "long" if abs(value) < 2**63 else "json"
    if depth == _MAX_TYPED_DEPTH:
        return "json"
    if kind is list:
        item = None
        for child in value:
            if (shape := _shape(child, depth + 1)) != item:
                item = _merge(item, shape)
        return _unless_json([item], [item])
    fields = {key: _shape(child, depth + 1) for key, child in value.items()}
    # Parquet has no empty struct.
    return _unless_json(fields, fields.values()) if fields else "json"


def _merge(left: Shape, right: Shape) -> Shape:
    if left is None or right is None or left == right:
        return right if left is None else left
    if isinstance(left, str) and isinstance(right, str):
        return _WIDER.get((min(left, right), max(left, right)), "json")
    if isinstance(left, list) and isinstance(right, list):
        item = _merge(left[0], right[0])
        return _unless_json([item], [item])
    if isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
        fields = {key: _merge(shape, right[key]) for key, shape in left.items()}
        return _unless_json(fields, fields.values())
    return "json"


def _unless_json(shape: Shape, children: Iterable[Shape]) -> Shape:
    return "json" if "json" in children else shape


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):
        return pa.struct({key: _arrow_type(child) for key, child in shape.items()})
    return _ARROW_TYPES[shape or "str"]
