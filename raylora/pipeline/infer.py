"""`infer`: the `map_batches` call, with everything around the stage chosen for the cluster."""

import os
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from ray.data import ActorPoolStrategy, Dataset

from raylora.errors import ConfigError, RayLoRAError
from raylora.pipeline.actor import LoRAEngineActor
from raylora.pipeline.actor_plan import actor_options, plan_actors
from raylora.pipeline.pacing import pace
from raylora.pipeline.ray_internals import known_row_bytes
from raylora.pipeline.relay import relay_logs
from raylora.pipeline.settings import PipelineSettings, read_arguments
from raylora.stage.images import tuning_for
from raylora.stage.rows import RowReader
from raylora.stage.settings import StageSettings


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
    arguments.update(
        concurrency=concurrency, batch_size=batch_size, group_by_adapter=group_by_adapter
    )
    return add_stage(ds, LoRAEngineActor, *read_arguments(model, **arguments))


def add_stage(
    ds: Dataset,
    actor: type[LoRAEngineActor],
    stage: StageSettings,
    pipeline: PipelineSettings,
    **more_arguments: Any,
) -> Dataset:
    """`more_arguments` are those that `actor` takes besides the stage's."""
    check_input(ds, RowReader(stage))
    # The driver may lack the actors' access to a store.
    stage.check_default_adapter(remote=False)
    tuned: dict[str, Any] = tuning_for(known_row_bytes(ds))
    pipeline = replace(pipeline, **{name: getattr(pipeline, name) or tuned[name] for name in tuned})
    plan = plan_actors(stage, pipeline)
    placement, calls = plan.placement, plan.calls
    relay_logs(ds.context)
    if not placement.reserved_gpus:
        pace(ds.context)
    ds = grouped(ds, pipeline.group_by_adapter, plan.rows_seen_whole)

    # With Ray's default, twice `calls`, the first actor to start takes a small job whole. But Ray
    # only enlarges a pool whose actors have nearly that many.
    in_flight = calls + 2 if placement.min_actors == placement.max_actors else 2 * calls
    # One block is one call, and only separate calls overlap or go to separate actors.
    return ds.repartition(target_num_rows_per_block=plan.batch_size).map_batches(
        actor,
        fn_constructor_args=(vars(stage) | more_arguments, placement, pipeline.max_batch_retries),
        batch_size=plan.batch_size,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(
            min_size=placement.min_actors,
            max_size=placement.max_actors,
            max_concurrent_calls_per_actor=calls,
            max_tasks_in_flight_per_actor=pipeline.max_tasks_in_flight_per_actor or in_flight,
        ),
        **actor_options(placement, pipeline),
    )


def check_input(ds: Dataset, reader: RowReader) -> None:
    if not isinstance(ds, Dataset):
        raise ConfigError(
            f"infer takes a ray.data.Dataset, not {type(ds).__name__}; ray.data.from_items, "
            "from_pandas and read_parquet make one"
        )
    # Only where the schema is known already: fetching it would run the job's first part.
    schema = ds.schema(fetch_if_missing=False)
    if schema is not None and schema.names:
        try:
            reader.check_columns(schema.names)
        except RayLoRAError as error:
            raise ConfigError(str(error)) from None


def grouped(ds: Dataset, group_by_adapter: bool | None, seen_whole: int) -> Dataset:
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
