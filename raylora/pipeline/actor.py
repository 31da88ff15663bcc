"""The stage as `infer` runs it: sized to its node, and restarted when its engine dies."""

import asyncio
import gc
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import ray

from raylora.config import JOB_REFRESH_SECONDS
from raylora.errors import EngineDeadError
from raylora.pipeline.faults import DeathLedger, name_batch
from raylora.pipeline.placement import Placement
from raylora.pipeline.stage import LoRAEngineStage
from raylora.stage.batch import Batch

logger = logging.getLogger("raylora")

_LOADING = "loading the model"


class LoRAEngineActor(LoRAEngineStage):
    # Whether a batch that has used up its retries is the end of the actor, or only of its call.
    _ends_with_its_job = True

    def __init__(
        self, arguments: Mapping[str, Any], placement: Placement, max_batch_retries: int
    ) -> None:
        self._ledger = DeathLedger(max_batch_retries)
        self._ledger.check(None if self._ends_with_its_job else _LOADING)
        self._one_suspect = asyncio.Lock()
        given = {k: v for k, v in (arguments.get("engine_kwargs") or {}).items() if v is not None}
        defaults = placement.engine_defaults(_own_node())
        engine_kwargs = {"adapter_refresh_seconds": JOB_REFRESH_SECONDS, **defaults, **given}
        with self._ledger.running(_LOADING):
            super().__init__(**{**arguments, "engine_kwargs": engine_kwargs})
        _collect_garbage_seldom()

    async def __call__(self, batch: Any) -> Any:
        inputs = Batch(batch)
        if not inputs.num_rows:
            return await super().__call__(batch)
        async with self._restarting(f"running {name_batch(inputs)}"):
            return await super().__call__(batch)

    @asynccontextmanager
    async def _restarting(self, work: str) -> AsyncIterator[None]:
        """A death in here, of the engine or the process, counts against `work`."""
        # Batches that were running at a death take turns, so that the guilty one stands out.
        async with self._one_suspect if self._ledger.deaths[work] else nullcontext():
            self._ledger.check(work)
            with self._ledger.running(work):
                try:
                    yield
                except EngineDeadError as error:
                    # Only a new process recovers from, say, a broken CUDA context.
                    logger.error("restarting an engine's actor: %s", error, exc_info=error)
                    self._ledger.note_cause(str(error))
                    os._exit(1)


def _collect_garbage_seldom() -> None:
    """A collection stalls the steps while it walks torch's objects and every waiting row's."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 2, 2)


def _own_node() -> Mapping[str, float]:
    node_id = ray.get_runtime_context().get_node_id()
    return next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
