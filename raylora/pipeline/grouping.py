"""Puts rows that share an adapter next to each other, so that one load serves many rows."""

import pyarrow as pa
import pyarrow.compute as pc


def group_block(block: pa.Table, rows_in_flight: int) -> pa.Table:
    """Each adapter's rows together, in their own order.

    A block that the engine sees whole is left alone: the engine groups its own queue.
    """
    if block.num_rows <= rows_in_flight or "model" not in block.column_names:
        return block
    try:
        codes = pc.dictionary_encode(block["model"]).combine_chunks().indices
    except pa.ArrowNotImplementedError:
        # Lists, structs and the like name no adapter, which the stage reports row by row.
        return block
    return block.take(pc.sort_indices(codes))
