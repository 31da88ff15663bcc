"""The actor of `infer`, serving any number of jobs, each with its own manifest."""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import pyarrow as pa
from ray.data import DataContext

from raylora.pipeline.actor import LoRAEngineActor
from raylora.pipeline.faults import name_batch
from raylora.pipeline.placement import Placement
from raylora.pipeline.pool.versions import LoadedVersions, Manifest
from raylora.pipeline.stage import LoRAEngineStage
from raylora.stage.batch import Batch
from raylora.stage.rows import RowReader, RowRequest

# Calls overlap, and may differ in what a name means.
_READER = ContextVar[RowReader]("reader")


class PoolActor(LoRAEngineActor):
    """`call` is the same each time that a call is sent again, and tells it from any other."""

    _ends_with_its_job = False

    def __init__(
        self,
        arguments: Mapping[str, Any],
        placement: Placement,
        max_batch_retries: int,
        max_concurrent_batches: int,
        context: DataContext,
    ) -> None:
        with DataContext.current(context):
            super().__init__(arguments, placement, max_batch_retries)
        self._versions = LoadedVersions(self._engine)
        self._room = asyncio.Semaphore(max_concurrent_batches)
        self._unfinished_rows = 0

    def unfinished_rows(self) -> int:
        return self._unfinished_rows

    async def run(self, call: str, manifest: Manifest, batch: pa.Table) -> Any:
        work = f"running {name_batch(Batch(batch))}, in call {call}"
        self._unfinished_rows += len(batch)
        try:
            async with (
                self._room,
                self._restarting(work),
                self._versions.holding(manifest) as loaded,
            ):
                _READER.set(self._reader.with_adapters(loaded))
                return await LoRAEngineStage.__call__(self, batch)
        finally:
            self._unfinished_rows -= len(batch)

    async def update(self, call: str, manifest: Manifest) -> None:
        """Loads what is new and frees what is old."""
        async with (
            self._restarting(f"loading an adapter, in call {call}"),
            self._versions.holding(manifest),
        ):
            await self._engine.check_health()

    async def control(self, call: str, method: str, *arguments: Any) -> None:
        async with self._restarting(f"running {method}, in call {call}"):
            await getattr(self._engine, method)(*arguments)

    def _requests(self, batch: Batch) -> Callable[[int], RowRequest]:
        return _READER.get().over(batch)
