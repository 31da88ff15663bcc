"""`infer`: the `map_batches` call, with everything around the stage chosen for the cluster."""

import math
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import ActorPoolStrategy, Dataset

from raylora.errors import ConfigError, RayLoRAError
from raylora.pipeline import ray_internals
from raylora.pipeline.actor import LoRAEngineActor
from raylora.pipeline.pacing import pace
from raylora.pipeline.placement import Placement, plan_placement
from raylora.pipeline.relay import relay_logs
from raylora.stage.rows import RowReader
from raylora.stage.settings import StageSettings, check_argument_names
from raylora.values import (
    Check,
    as_count,
    as_dict,
    as_real,
    as_settings,
    as_switch,
    as_text,
    as_whole,
    check_fields,
)

# Rows per batch, by (generating, on a GPU). A batch is also what a dead actor has to redo.
_BATCH_SIZES = {(True, False): 64, (True, True): 256, (False, False): 256, (False, True): 1024}
# A batch holds its place until its slowest row ends, so the engine needs several steps' worth
# of rows to stay full, and it groups by adapter better the more it sees.
_BATCHES_IN_FLIGHT = 8
_ROWS_PER_RUNNING_REQUEST = 4
_MAX_CONCURRENT_BATCHES = 128


def _actor_counts(name: str, value: Any) -> tuple[int, ...]:
    given = value if isinstance(value, tuple | list) else (value, value)
    counts = tuple(as_count(name, count) for count in given)
    if len(counts) != 2 or counts[0] > counts[1]:
        raise ConfigError(f"{name} must be n or (min, max), not {value!r}")
    return counts


def _resources(name: str, value: Any) -> dict[str, float]:
    return {
        as_text(f"each name in {name}", key): as_real(f"{name}[{key!r}]", amount, 0, math.inf)
        for key, amount in as_dict(name, value).items()
    }


_CHECKS: dict[str, Check] = {
    "resources": _resources,
    "accelerator_type": as_text,
    "concurrency": _actor_counts,
    "batch_size": as_count,
    "group_by_adapter": as_switch,
    "max_concurrent_batches": as_count,
    "max_tasks_in_flight_per_actor": as_count,
    "max_batch_retries": partial(as_whole, low=0),
    **dict.fromkeys(("num_cpus", "num_gpus"), partial(as_real, low=0, high=1e6)),
}


@dataclass(frozen=True)
class PipelineSettings:
    """The arguments of `infer` that are not the stage's. None leaves the choice to `infer`."""

    # A number, or (min, max). It is kept as the pair.
    concurrency: Any = None
    batch_size: int | None = None
    group_by_adapter: bool | None = None
    max_concurrent_batches: int | None = None
    max_tasks_in_flight_per_actor: int | None = None
    max_batch_retries: int = 3
    num_cpus: float | None = None
    num_gpus: float | None = None
    accelerator_type: str | None = None
    resources: Mapping[str, float] | None = None
    runtime_env: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        with as_settings():
            check_fields(self, _CHECKS)
        if (self.num_gpus or 0) > 1:
            raise ConfigError(
                f"num_gpus={self.num_gpus:g} cannot be honoured: an engine runs on one GPU; "
                "use concurrency for more engines"
            )


def infer(
    ds: Dataset,
    model: str | os.PathLike[str],
    *,
    concurrency: int | tuple[int, int] | None = None,
    batch_size: int | None = None,
    group_by_adapter: bool | None = None,
    **arguments: Any,
) -> Dataset:
    """Adds each row's result, computed with the adapter that its `model` column names.

    `arguments` are the stage's, and the other fields of `PipelineSettings`; docs/stage.md lists
    both. All are checked here, before any actor starts. Rows may come out in another order.
    """
    names = tuple(field.name for field in fields(PipelineSettings))
    own = {name: arguments.pop(name) for name in names if name in arguments}
    check_argument_names(arguments, names)
    pipeline = PipelineSettings(concurrency, batch_size, group_by_adapter, **own)
    return add_stage(ds, LoRAEngineActor, StageSettings(model, **arguments), pipeline)


def add_stage(
    ds: Dataset,
    actor: type[LoRAEngineActor],
    stage: StageSettings,
    pipeline: PipelineSettings,
    **more_arguments: Any,
) -> Dataset:
    """`more_arguments` are those that `actor` takes besides the stage's."""
    if not isinstance(ds, Dataset):
        raise ConfigError(
            f"infer takes a ray.data.Dataset, not {type(ds).__name__}; ray.data.from_items, "
            "from_pandas and read_parquet make one"
        )
    _check_columns(ds, stage)
    # The driver may lack the actors' access to a store.
    stage.check_default_adapter(remote=False)
    if not ray.is_initialized():
        ray.init()
    relay_logs(ds.context)
    engine = stage.engine_config()
    placement = _place(engine.device, pipeline)
    if not placement.reserved_gpus:
        pace(ds.context)

    usual = _BATCH_SIZES[stage.task.generates, bool(placement.reserved_gpus)]
    batch_size = pipeline.batch_size or usual
    rows = max(usual * _BATCHES_IN_FLIGHT, (engine.max_num_seqs or 0) * _ROWS_PER_RUNNING_REQUEST)
    calls = pipeline.max_concurrent_batches or min(
        max(2, math.ceil(rows / batch_size)), _MAX_CONCURRENT_BATCHES
    )
    # With several actors, any block of more than one batch is shared out among them.
    seen_whole = batch_size * (calls if placement.max_actors == 1 else 1)
    ds = _grouped(ds, pipeline.group_by_adapter, seen_whole)

    # With Ray's default, twice `calls`, the first actor to start takes a small job whole. But Ray
    # only enlarges a pool whose actors have nearly that many.
    in_flight = calls + 2 if placement.min_actors == placement.max_actors else 2 * calls
    resources = dict(pipeline.resources or {})
    if placement.one_per_node:
        resources[ray_internals.one_per_node(f"raylora-{uuid.uuid4().hex}")] = 1
    avoid = ",".join(placement.nodes_to_avoid)
    # One block is one call, and only separate calls overlap or go to separate actors.
    return ds.repartition(target_num_rows_per_block=batch_size).map_batches(
        actor,
        fn_constructor_args=(vars(stage) | more_arguments, placement, pipeline.max_batch_retries),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(
            min_size=placement.min_actors,
            max_size=placement.max_actors,
            max_concurrent_calls_per_actor=calls,
            max_tasks_in_flight_per_actor=pipeline.max_tasks_in_flight_per_actor or in_flight,
        ),
        num_cpus=placement.reserved_cpus,
        num_gpus=placement.reserved_gpus,
        memory=placement.reserved_memory,
        accelerator_type=pipeline.accelerator_type,
        resources=resources or None,
        runtime_env=pipeline.runtime_env and dict(pipeline.runtime_env),
        label_selector={"ray.io/node-id": f"!in({avoid})"} if avoid else None,
    )


def _check_columns(ds: Dataset, stage: StageSettings) -> None:
    """Only where the schema is known already: fetching it would run the job's first part."""
    schema = ds.schema(fetch_if_missing=False)
    if schema is not None and schema.names:
        try:
            RowReader(stage).check_columns(schema.names)
        except RayLoRAError as error:
            raise ConfigError(str(error)) from None


def _place(device: str, pipeline: PipelineSettings) -> Placement:
    return plan_placement(
        {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]},
        device,
        pipeline.concurrency,
        pipeline.num_cpus,
        pipeline.num_gpus,
        pipeline.resources,
        pipeline.accelerator_type,
        joined=not ray_internals.own_processes(),
    )


def _grouped(ds: Dataset, group_by_adapter: bool | None, seen_whole: int) -> Dataset:
    if group_by_adapter:
        return ds.sort("model")
    if group_by_adapter is False or ds.context.execution_options.preserve_order:
        return ds
    return ds.map_batches(
        group_block, fn_args=(seen_whole,), batch_size=None, batch_format="pyarrow"
    )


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
