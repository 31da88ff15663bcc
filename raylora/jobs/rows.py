"""The columns of a file job's rows, on the way to the stage and on the way back.

The input's own columns travel under a prefix, so they come out as they went in, whatever they are
called and whichever of them the request was built from.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylora.errors import RequestError
from raylora.jobs.inputs.reading import READ_ERROR, ROW, Chunk, Source
from raylora.stage.schema import (
    ERROR_COLUMN,
    TOKEN_BYTES,
    TOKEN_BYTES_COLUMN,
    output_schema,
    renamed_inputs,
)

_PREFIX = "input:"
# The summary reads these by name, whatever the task.
_ALWAYS_RESERVED = {ROW, "outputs", "num_generated_tokens"}


class JobRows:
    def __init__(
        self, source: Source, token_bytes: bool = False, committed: pa.Schema | None = None
    ) -> None:
        """A job with `committed` rows gets no result column that they lack."""
        self._source, self._inputs = source, source.schema.names
        results = [*output_schema(source.task)]
        if token_bytes:
            results.append(pa.field(TOKEN_BYTES_COLUMN, TOKEN_BYTES))
        had = None if committed is None else committed.names[len(self._inputs) :]
        self._results = pa.schema(field for field in results if had is None or field.name in had)
        self.left_out = [
            name for name in output_schema(source.task).names if had and name not in had
        ]
        reserved = _ALWAYS_RESERVED | set(self._results.names)
        self.renamed = renamed_inputs(self._inputs, reserved, "{}_")
        inputs = (
            field.with_name(self.renamed.get(field.name, field.name)) for field in source.schema
        )
        self.schema = pa.schema([*inputs, *self._results, (ROW, pa.int64())])

    def pending(self, packed_bits: np.ndarray, quote_strings: bool) -> Iterator[pa.Table]:
        """The rows whose bit is set, as the stage reads them."""
        wanted = np.unpackbits(packed_bits, count=self._source.num_rows).view(bool)
        return map(self.for_stage, self._source.chunks(wanted, quote_strings))

    def for_stage(self, chunk: Chunk) -> pa.Table:
        columns = dict(zip(chunk.requests.column_names, chunk.requests.columns, strict=True))
        if self._source.base_name:
            is_base = pc.equal(columns["model"], self._source.base_name)
            columns["model"] = pc.if_else(is_base, None, columns["model"])
        if TOKEN_BYTES_COLUMN in self._results.names:
            columns[TOKEN_BYTES_COLUMN] = pa.nulls(len(chunk.requests), TOKEN_BYTES)
        return pa.table({_PREFIX + name: chunk.inputs[name] for name in self._inputs} | columns)

    def from_stage(self, table: pa.Table) -> pa.Table:
        """A malformed row reaches the stage with no prompt and fails. This says why it had none."""
        malformed = pc.binary_join_element_wise(RequestError.__name__, table[READ_ERROR], ": ")
        errors = pc.coalesce(malformed, table[ERROR_COLUMN])
        columns = [
            *(table[_PREFIX + name] for name in self._inputs),
            *(errors if name == ERROR_COLUMN else table[name] for name in self._results.names),
            table[ROW],
        ]
        return pa.Table.from_arrays(columns, schema=self.schema)
