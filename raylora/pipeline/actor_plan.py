"""The engines' actors, as `infer` and `EnginePool` both ask Ray for them and feed them."""

import math
import uuid
from dataclasses import dataclass
from typing import Any

import ray

from raylora.pipeline import ray_internals
from raylora.pipeline.placement import Placement, plan_placement
from raylora.pipeline.settings import PipelineSettings
from raylora.stage.settings import StageSettings

# Rows per batch, by (generating, on a GPU). A batch is also what a dead actor has to redo.
_BATCH_SIZES = {(True, False): 64, (True, True): 256, (False, False): 256, (False, True): 1024}
# A batch holds its place until its slowest row ends, so the engine needs several steps' worth
# of rows to stay full, and it groups by adapter better the more it sees.
_BATCHES_IN_FLIGHT = 8
_ROWS_PER_RUNNING_REQUEST = 4
_MAX_CONCURRENT_BATCHES = 128


@dataclass(frozen=True)
class ActorPlan:
    placement: Placement
    batch_size: int
    # Batches that overlap in one actor.
    calls: int

    @property
    def rows_seen_whole(self) -> int:
        """With several actors, any block of more than one batch is shared out among them."""
        return self.batch_size * (self.calls if self.placement.max_actors == 1 else 1)


def plan_actors(stage: StageSettings, pipeline: PipelineSettings) -> ActorPlan:
    """For the cluster as it is now. It starts Ray if need be."""
    if not ray.is_initialized():
        ray.init()
    placement = place(stage, pipeline, joined=not ray_internals.own_processes())
    usual = _BATCH_SIZES[stage.task.generates, bool(placement.reserved_gpus)]
    batch_size = pipeline.batch_size or usual
    running = stage.engine_config().max_num_seqs or 0
    rows = max(usual * _BATCHES_IN_FLIGHT, running * _ROWS_PER_RUNNING_REQUEST)
    calls = pipeline.max_concurrent_batches or min(
        max(2, math.ceil(rows / batch_size)), _MAX_CONCURRENT_BATCHES
    )
    return ActorPlan(placement, batch_size, calls)


def place(stage: StageSettings, pipeline: PipelineSettings, joined: bool) -> Placement:
    engine = stage.engine_config()
    return plan_placement(
        {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]},
        engine.device,
        pipeline.concurrency,
        pipeline.num_cpus,
        pipeline.num_gpus,
        pipeline.resources,
        pipeline.accelerator_type,
        joined,
        engine.tensor_parallel_size,
    )


def actor_options(placement: Placement, pipeline: PipelineSettings) -> dict[str, Any]:
    """Ray's options, for all the actors of one job or pool."""
    resources = dict(pipeline.resources or {})
    if placement.one_per_node:
        resources[ray_internals.one_per_node(f"raylora-{uuid.uuid4().hex}")] = 1
    avoid = ",".join(placement.nodes_to_avoid)
    return {
        "num_cpus": placement.reserved_cpus,
        "num_gpus": placement.reserved_gpus,
        "memory": placement.reserved_memory,
        "accelerator_type": pipeline.accelerator_type,
        "resources": resources or None,
        "runtime_env": pipeline.runtime_env and dict(pipeline.runtime_env),
        "label_selector": {"ray.io/node-id": f"!in({avoid})"} if avoid else None,
    }
