"""The arguments that `infer` and `EnginePool` take besides the stage's."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from raylora.errors import ConfigError
from raylora.pipeline.placement import check_gpus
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


def read_arguments(
    model: str | os.PathLike[str], **arguments: Any
) -> tuple[StageSettings, PipelineSettings]:
    names = tuple(field.name for field in fields(PipelineSettings))
    own = {name: arguments.pop(name) for name in names if name in arguments}
    check_argument_names(arguments, names)
    pipeline, stage = PipelineSettings(**own), StageSettings(model, **arguments)
    check_gpus(pipeline.num_gpus, stage.engine_config().tensor_parallel_size)
    return stage, pipeline
