"""The stage as `infer` runs it: sized to its node, and restarted when its engine dies."""

import asyncio
import gc
import logging
import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import ray

from raylora.config import JOB_REFRESH_SECONDS
from raylora.errors import EngineDeadError
from raylora.pipeline.faults import DeathLedger, name_batch
from raylora.pipeline.placement import Placement
from raylora.pipeline.stage import LoRAEngineStage
from raylora.stage.batch import Batch

logger = logging.getLogger("raylora")


class LoRAEngineActor(LoRAEngineStage):
    def __init__(
        self, arguments: Mapping[str, Any], placement: Placement, max_batch_retries: int
    ) -> None:
        self._ledger = DeathLedger(max_batch_retries)
        self._ledger.check()
        self._one_suspect = asyncio.Lock()
        given = {k: v for k, v in (arguments.get("engine_kwargs") or {}).items() if v is not None}
        defaults = placement.engine_defaults(_own_node())
        engine_kwargs = {"adapter_refresh_seconds": JOB_REFRESH_SECONDS, **defaults, **given}
        with self._ledger.running("loading the model"):
            super().__init__(**{**arguments, "engine_kwargs": engine_kwargs})
        _collect_garbage_seldom()

    async def __call__(self, batch: Any) -> Any:
        inputs = Batch(batch)
        if not inputs.num_rows:
            return await super().__call__(batch)
        work = f"running {name_batch(inputs)}"
        # Batches that were running at a death take turns, so that the guilty one stands out.
        async with self._one_suspect if self._ledger.deaths[work] else nullcontext():
            with self._ledger.running(work):
                try:
                    return await super().__call__(batch)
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
