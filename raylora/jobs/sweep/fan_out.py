"""An input's rows once for each adapter, numbered so that a later run can add adapters.

Row `r` under the adapter in place `p` is row `p * rows + r`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylora.jobs.inputs.reading import READ_ERROR, REQUEST_SCHEMA, ROW, Chunk, Source
from raylora.jobs.sweep.places import Places
from raylora.requests import PROMPT_COLUMNS
from raylora.stage.evaluation import Metric
from raylora.stage.rows import LISTED_COMPLETION

# A smaller input is read once, and a larger one again for each adapter.
_KEPT_BYTES = 256 << 20
_READ_BY = {"completion": ("completion", LISTED_COMPLETION), "choices": ("choices",)}


@dataclass(frozen=True, kw_only=True)
class FanOut(Source):
    """Its `schema` starts with `model`. Its other fields are those of `original`."""

    original: Source
    places: Places
    # Of a likelihood's two columns, the one to compute.
    reads: str | None
    # By input row. Such a row is not computed.
    errors: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, source: Source, places: Places, metric: Metric, errors: Mapping[int, str]
    ) -> "FanOut":
        own = {"schema": source.schema.insert(0, pa.field("model", pa.string()))}
        given = vars(source) | own
        return cls(**given, original=source, places=places, reads=metric.reads, errors=errors)

    @property
    def num_rows(self) -> int:
        return self.original.num_rows * len(self.places)

    def chunks(
        self, pending: np.ndarray | None = None, quote_strings: bool = False
    ) -> Iterator[Chunk]:
        """An adapter's rows come together, so that each engine needs it once."""
        count = self.original.num_rows
        pending = np.ones(self.num_rows, bool) if pending is None else pending
        by_place: Any = pending.reshape(len(self.places), count)
        needed = by_place.any(axis=0)
        kept: list[Chunk] | None = None
        for place in np.flatnonzero(by_place.any(axis=1)).tolist():
            seen, size = [], 0
            read = self.original.chunks(needed, quote_strings)
            for chunk in kept or map(self._tidied, read):
                size += chunk.inputs.nbytes + chunk.requests.nbytes
                seen += [chunk] if size < _KEPT_BYTES else []
                if (wanted := by_place[place][chunk.requests[ROW].to_numpy()]).any():
                    yield self._under(place, Chunk(*(table.filter(wanted) for table in chunk)))
            kept = seen if size < _KEPT_BYTES else None

    def _tidied(self, chunk: Chunk) -> Chunk:
        given = chunk.requests
        columns = {name: given[name] for name in given.column_names}
        own = pa.array(map(self.errors.get, given[ROW].to_pylist()), pa.string())
        columns[READ_ERROR] = pc.coalesce(given[READ_ERROR], own)
        for name in PROMPT_COLUMNS:
            columns[name] = pc.if_else(own.is_null(), given[name], None)
        for read, names in _READ_BY.items():
            if read != self.reads:
                columns |= dict.fromkeys(names, pa.nulls(len(given), pa.string()))
        return Chunk(chunk.inputs, pa.table(columns, REQUEST_SCHEMA))

    def _under(self, place: int, chunk: Chunk) -> Chunk:
        inputs, requests = chunk
        model = pa.repeat(pa.scalar(self.places[place], pa.string()), len(inputs))
        numbers = pc.add(requests[ROW], place * self.original.num_rows)
        for name, values in (("model", model), (ROW, numbers)):
            requests = requests.set_column(requests.column_names.index(name), name, values)
        return Chunk(inputs.add_column(0, "model", model), requests)
