"""The columns of a file job's rows, on the way to the stage and on the way back.

The input's own columns travel under a prefix, so they come out as they went in, whatever they are
called and whichever of them the request was built from.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylora.errors import RequestError
from raylora.jobs.images import carrying
from raylora.jobs.inputs.reading import READ_ERROR, ROW, Chunk, Source
from raylora.jobs.inputs.stage_rows import PICTURE_COLUMNS
from raylora.openai.answers import HAS_TOOLS_COLUMN
from raylora.requests import TOOL_COLUMNS
from raylora.stage.images import OWN_PREFIX
from raylora.stage.schema import (
    ERROR_COLUMN,
    TOKEN_BYTES,
    TOKEN_BYTES_COLUMN,
    output_schema,
    renamed_inputs,
    renamed_results,
)

# The summary reads these by name, whatever the task.
_ALWAYS_RESERVED = {ROW, "outputs", "num_generated_tokens"}
_NO_TOOLS = (
    "an earlier raylora began this job, whose results have no place for tool calls; run requests "
    "with tools into a new output"
)


class JobRows:
    def __init__(
        self,
        source: Source,
        token_bytes: bool = False,
        committed: pa.Schema | None = None,
        return_token_ids: bool = False,
    ) -> None:
        """A job with `committed` rows gets no result column that they lack."""
        self._source, self._inputs = source, source.schema.names
        public = output_schema(source.task, return_token_ids)
        results = [*public]
        if token_bytes:  # The answers are to be in OpenAI's format.
            results.append(pa.field(TOKEN_BYTES_COLUMN, TOKEN_BYTES))
            results.append(pa.field(HAS_TOOLS_COLUMN, pa.bool_()))
        aside = renamed_results(self._inputs, public.names)
        had = None if committed is None else committed.names[len(self._inputs) :]
        self._results = pa.schema(
            field for field in results if had is None or aside.get(field.name, field.name) in had
        )
        self.left_out = [name for name in public.names if name not in self._results.names]
        self.renamed_results = {old: new for old, new in aside.items() if old not in self.left_out}
        results = [field.with_name(aside.get(field.name, field.name)) for field in self._results]
        reserved = _ALWAYS_RESERVED | {field.name for field in results}
        self.renamed = renamed_inputs(self._inputs, reserved, "{}_")
        inputs = (
            field.with_name(self.renamed.get(field.name, field.name)) for field in source.schema
        )
        self.schema = pa.schema([*inputs, *results, (ROW, pa.int64())])

    def pending(self, packed_bits: np.ndarray, quote_strings: bool) -> Iterator[pa.Table]:
        """The rows whose bit is set, as the stage reads them."""
        wanted = np.unpackbits(packed_bits, count=self._source.num_rows).view(bool)
        for chunk in self._source.chunks(wanted, quote_strings):
            yield from map(self.for_stage, carrying(chunk, self._source.pictures))

    def for_stage(self, chunk: Chunk) -> pa.Table:
        columns = dict(zip(chunk.requests.column_names, chunk.requests.columns, strict=True))
        for name in () if self._source.pictures else PICTURE_COLUMNS:
            del columns[name]
        if self._source.base_name:
            is_base = pc.equal(columns["model"], self._source.base_name)
            columns["model"] = pc.if_else(is_base, None, columns["model"])
        if TOKEN_BYTES_COLUMN in self._results.names:
            columns[TOKEN_BYTES_COLUMN] = pa.nulls(len(chunk.requests), TOKEN_BYTES)
        has_tools = columns["tools"].is_valid()
        if HAS_TOOLS_COLUMN in self._results.names:
            columns[HAS_TOOLS_COLUMN] = has_tools
        if "tool_calls" in self.left_out:
            # As when the job began: these are the input's own columns, or the request is refused.
            columns |= dict.fromkeys(TOOL_COLUMNS, pa.nulls(len(has_tools), pa.string()))
            if self._source.is_openai:
                columns[READ_ERROR] = pc.if_else(has_tools, _NO_TOOLS, columns[READ_ERROR])
                columns["messages"] = pc.if_else(has_tools, None, columns["messages"])
        return pa.table({OWN_PREFIX + name: chunk.inputs[name] for name in self._inputs} | columns)

    def from_stage(self, table: pa.Table) -> pa.Table:
        """A malformed row reaches the stage with no prompt and fails. This says why it had none."""
        malformed = pc.binary_join_element_wise(RequestError.__name__, table[READ_ERROR], ": ")
        errors = pc.coalesce(malformed, table[ERROR_COLUMN])
        columns = [
            *(table[OWN_PREFIX + name] for name in self._inputs),
            *(errors if name == ERROR_COLUMN else table[name] for name in self._results.names),
            table[ROW],
        ]
        return pa.Table.from_arrays(columns, schema=self.schema)
