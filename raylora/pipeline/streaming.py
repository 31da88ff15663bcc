"""`infer` from a stream of tables to a stream of results, for callers that know nothing of Ray."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.data.datasource import Datasource, ReadTask

from raylora.errors import RayLoRAError
from raylora.pipeline.faults import cause_of
from raylora.pipeline.infer import infer

# Ray holds a task's rows back until they fill a block, and its default is 128 MiB.
_BLOCK_BYTES = 8 << 20


class _OneTask(Datasource):
    """One streaming task on the driver's node, where the input is known to be readable."""

    supports_distributed_reads = False

    def __init__(self, task: ReadTask) -> None:
        super().__init__()
        self._task = task

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        return [self._task]


def infer_read(
    read: Callable[[], Iterator[pa.Table]], num_rows: int, **arguments: Any
) -> ray.data.Dataset:
    """The results of the rows that `read` gives in a worker, in no order."""
    metadata = BlockMetadata(num_rows=num_rows, size_bytes=None, input_files=None, exec_stats=None)
    context = ray.data.DataContext.get_current().copy()
    context.target_max_block_size = _BLOCK_BYTES
    with ray.data.DataContext.current(context):
        source = _OneTask(ReadTask(read, metadata))
        # It waits on the engine for most of the job, so it must not hold a CPU.
        ds = ray.data.read_datasource(source, num_cpus=0, override_num_blocks=1)
        return infer(ds, **arguments)


def infer_stream(*stream: Any, **arguments: Any) -> Generator[pa.Table, None, None]:
    """`infer_read`, as tables."""
    ds = infer_read(*stream, **arguments)
    try:
        for table in ds.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            if len(table):
                # A copy: the block is in Ray's object store, which must not wait for a commit.
                yield table.take(np.arange(len(table)))
    except Exception as error:
        # Ray's wrapper puts the worker's whole traceback in the message.
        cause = getattr(error, "cause", None) or error
        stopped = RayLoRAError(f"the job stopped: {type(cause).__name__}: {cause}")
        raise cause_of(error) or stopped from error
