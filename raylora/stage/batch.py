"""One view of Ray Data's three batch formats: pyarrow, pandas and a dict of numpy arrays."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylora.errors import ConfigError
from raylora.requests import INPUT_COLUMNS, OPTION_COLUMNS
from raylora.stage.schema import renamed_inputs

_WHOLE_OPTIONS = {
    "n",
    "top_k",
    "seed",
    "max_tokens",
    "min_tokens",
    "logprobs",
    "prompt_logprobs",
    "dimensions",
    "max_length",
    "truncate_prompt_tokens",
}
_ARROW = (pa.Array, pa.ChunkedArray)
_NO_ARROW_TYPE = (pa.ArrowException, TypeError, ValueError, OverflowError)


class Batch:
    """Reads a batch's cells as Python values, and passes its columns on."""

    def __init__(self, batch: Any) -> None:
        if isinstance(batch, pa.RecordBatch):
            batch = pa.Table.from_batches([batch])
        self._table = batch if isinstance(batch, pa.Table) else None
        self._columns = _columns(batch)
        lengths = {name: len(values) for name, values in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise ConfigError(f"a batch's columns must have one length, not {lengths}")
        self.num_rows = next(iter(lengths.values()), 0)
        self.names = list(self._columns)

    def cells(self, name: str) -> list[Any]:
        """A column's values, with None for every kind of null and for a missing column."""
        values = self._columns.get(name)
        if values is None:
            return [None] * self.num_rows
        if not isinstance(values, _ARROW):
            return _cells(values)
        cells = values.to_pylist()
        return _cells(cells) if pa.types.is_floating(values.type) else cells

    def cell(self, name: str, index: int) -> Any:
        values = self._columns.get(name)
        if isinstance(values, _ARROW):
            scalar = values[index]
            # Its `as_py` is a flat list.
            is_tensor = isinstance(scalar, pa.FixedShapeTensorScalar) and scalar.is_valid
            return scalar.to_numpy() if is_tensor else scalar.as_py()
        if getattr(values, "ndim", 1) > 1:
            return values[index]  # type: ignore[index]
        return None if values is None else _cells(values[index : index + 1])[0]

    def extended(self, results: pa.Table, replace: Collection[str]) -> pa.Table | dict[str, Any]:
        """The input columns, less those in `replace`, and then `results`.

        The answer is an Arrow table, since nothing else keeps the type of an all-null column. Where
        an input column has no plain Arrow type (tensors, Python objects), it is a dict of columns,
        which Ray Data stores in its own extension types.
        """
        kept = {name: name for name in self.names if name not in replace}
        kept |= renamed_inputs(kept, results.column_names, "input_{}")
        if self._table is not None:
            table = self._table.select(list(kept)).rename_columns(list(kept.values()))
            return pa.Table.from_arrays(
                [*table.columns, *results.columns],
                schema=pa.schema([*table.schema, *results.schema], self._table.schema.metadata),
            )
        columns = {new: _as_arrow(name, self._columns[name]) for name, new in kept.items()}
        columns.update(zip(results.column_names, results.columns, strict=True))
        if all(isinstance(values, _ARROW) for values in columns.values()):
            return pa.table(columns)
        return columns


def _columns(batch: Any) -> dict[str, Any]:
    if isinstance(batch, pa.Table):
        if len(set(batch.column_names)) < batch.num_columns:
            raise ConfigError(f"a batch's columns need distinct names, not {batch.column_names}")
        return dict(zip(batch.column_names, batch.columns, strict=True))
    if isinstance(batch, Mapping):
        for name, values in batch.items():
            if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
                raise ConfigError(
                    f"the stage takes batches, but {name!r} holds one value: use map_batches"
                )
        return dict(batch)
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(batch, pandas.DataFrame):
        return {str(name): _from_series(series) for name, series in batch.items()}
    raise ConfigError(
        "a batch must be a pyarrow Table, a pandas DataFrame or a dict of arrays, "
        f"not {type(batch).__name__}"
    )


def _from_series(series: Any) -> Any:
    # pandas' own types (nullable, zoned, categorical, Arrow-backed) convert with nothing lost.
    if not isinstance(series.dtype, np.dtype):
        try:
            return pa.array(series)
        except _NO_ARROW_TYPE:
            pass
    return series.to_numpy()


def _cells(values: Any) -> list[Any]:
    cells = values.tolist() if isinstance(values, np.ndarray) else values
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    return [
        None
        if cell is missing or (isinstance(cell, float | np.floating) and cell != cell)
        else cell
        for cell in cells
    ]


def _as_arrow(name: str, values: Any) -> Any:
    """The column in Arrow, undoing what numpy did to it; or as it is, if Arrow has no type."""
    if isinstance(values, _ARROW) or getattr(values, "ndim", 1) > 1:
        return values
    try:
        if isinstance(values, np.ndarray) and values.dtype != object:
            if values.dtype.kind != "f" or name not in INPUT_COLUMNS:
                return pa.array(values)
            # In a column of the stage's own, a NaN was a null. Elsewhere it may be meant.
            array = pa.array(values, from_pandas=True)
            return pa.nulls(len(array)) if array.null_count == len(array) else _whole(array)
        cells = _cells(values)
        if all(isinstance(cell, float) for cell in values):
            return pa.array(cells if name in INPUT_COLUMNS else values)
        array = pa.array(cells, _map_type(cells))
    except _NO_ARROW_TYPE:
        return values
    return _whole_options(array) if name in OPTION_COLUMNS else array


def _whole(array: pa.Array) -> pa.Array:
    """Whole numbers again, where a null among them made numpy turn them into floats."""
    if not (pa.types.is_floating(array.type) and array.null_count):
        return array
    try:
        return array.cast(pa.int64())
    except pa.ArrowInvalid:
        return array


def _whole_options(array: pa.Array) -> pa.Array:
    if not pa.types.is_struct(array.type) or not array.type.num_fields:
        return array
    names = [field.name for field in array.type]
    fields = [
        _whole(values) if name in _WHOLE_OPTIONS else values
        for name, values in zip(names, array.flatten(), strict=True)
    ]
    return pa.StructArray.from_arrays(fields, names, mask=pc.is_null(array))


def _map_type(cells: list[Any]) -> pa.DataType | None:
    """An Arrow map reaches numpy as lists of pairs, which inference would take for lists."""
    first = next((cell for cell in cells if isinstance(cell, list) and cell), None)
    if first is None or not (isinstance(first[0], tuple) and len(first[0]) == 2):
        return None
    keys, items = zip(*(pair for cell in cells for pair in cell or ()), strict=True)
    return pa.map_(pa.array(keys).type, pa.array(items).type)
