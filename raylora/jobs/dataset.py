"""A file job's pending rows as a Ray Dataset, and their results as a stream."""

from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.data.datasource import Datasource, ReadTask

from raylora.errors import RayLoRAError
from raylora.jobs.inputs.reading import Source
from raylora.jobs.rows import JobRows
from raylora.pipeline.faults import cause_of
from raylora.pipeline.infer import infer

# Ray holds a task's rows back until they fill a block, and its default is 128 MiB.
_BLOCK_BYTES = 8 << 20


class _PendingRows(Datasource):
    """One streaming task on the driver's node, where the input is known to be readable."""

    def __init__(self, source: Source, pending: np.ndarray, quote_strings: bool) -> None:
        super().__init__()
        self._source, self._quote_strings = source, quote_strings
        self._pending_bits, self._count = np.packbits(pending), int(pending.sum())

    @property
    def supports_distributed_reads(self) -> bool:
        return False

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        metadata = BlockMetadata(
            num_rows=self._count, size_bytes=None, input_files=None, exec_stats=None
        )
        return [ReadTask(self._read, metadata)]

    def _read(self) -> Iterator[pa.Table]:
        pending = np.unpackbits(self._pending_bits, count=self._source.num_rows).view(bool)
        chunks = self._source.chunks(pending, self._quote_strings)
        return map(JobRows(self._source).for_stage, chunks)


def results(
    source: Source, pending: np.ndarray, quote_strings: bool, arguments: Mapping[str, Any]
) -> Generator[pa.Table, None, None]:
    """The pending rows' results, in no order. `arguments` are those of `infer`."""
    context = ray.data.DataContext.get_current().copy()
    context.target_max_block_size = _BLOCK_BYTES
    with ray.data.DataContext.current(context):
        # It waits on the engine for most of the job, so it must not hold a CPU.
        dataset = ray.data.read_datasource(
            _PendingRows(source, pending, quote_strings), num_cpus=0, override_num_blocks=1
        )
        dataset = infer(dataset, **arguments)
    rows = JobRows(source)
    try:
        for table in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            if len(table):
                # A copy: the block is in Ray's object store, which must not wait for a commit.
                yield rows.from_stage(table).take(np.arange(len(table)))
    except Exception as error:
        # Ray's wrapper puts the worker's whole traceback in the message.
        cause = getattr(error, "cause", None) or error
        stopped = RayLoRAError(f"the job stopped: {type(cause).__name__}: {cause}")
        raise cause_of(error) or stopped from error
