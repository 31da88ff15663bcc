"""Putting committed results in input order, in level memory."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from raylora.jobs.inputs.reading import ROW


def in_row_order(
    tables: Iterable[pa.Table], schema: pa.Schema, window_rows: int, scratch: str | None
) -> Iterator[pa.Table]:
    """Deal the rows into windows of consecutive numbers on disk, then sort one window at a time.

    The file has no name, so a kill leaves nothing behind in `scratch`.
    """
    batches_of: dict[int, list[int]] = defaultdict(list)
    written = 0
    with tempfile.TemporaryFile(dir=scratch) as spill:
        options = pa.ipc.IpcWriteOptions(compression="lz4")
        with pa.ipc.new_file(spill, schema, options=options) as writer:
            for table in tables:
                table = table.sort_by(ROW)
                windows = table[ROW].to_numpy() // window_rows
                for window, start, count in zip(
                    *np.unique(windows, return_index=True, return_counts=True), strict=True
                ):
                    for batch in table.slice(start, count).to_batches():
                        writer.write_batch(batch)
                        batches_of[int(window)].append(written)
                        written += 1
        spill.flush()
        reader = pa.ipc.open_file(spill)
        for window in sorted(batches_of):
            yield pa.Table.from_batches(map(reader.get_batch, batches_of[window])).sort_by(ROW)
