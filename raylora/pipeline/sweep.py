"""`sweep`: every row under every adapter, and under the base."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import Dataset

from raylora.adapters.checkpoints import find_checkpoints
from raylora.errors import ConfigError, RayLoRAError
from raylora.pipeline.settings import PipelineSettings
from raylora.pipeline.streaming import infer_read
from raylora.stage.evaluation import fitting_metrics
from raylora.stage.rows import RowReader
from raylora.stage.settings import StageSettings, check_argument_names

_DECIDED = ("dynamic_lora_loading_path", "lora_modules", "default_adapter", "require_adapter")


def sweep(
    ds: Dataset,
    model: str | os.PathLike[str],
    adapters: Any,
    *,
    include: str | Sequence[str] | None = None,
    **arguments: Any,
) -> Dataset:
    """A result for each row under each adapter and the base, which a new `model` column names.

    `adapters` is a root, a list of locations, or locations by name. `arguments` are `infer`'s.
    `ds` is computed once, now; its copies are streamed an adapter at a time.
    """
    if not isinstance(ds, Dataset):
        raise ConfigError(f"sweep takes a ray.data.Dataset, not {type(ds).__name__}")
    for name in filter(arguments.get, _DECIDED):
        raise ConfigError(f"{name} has no meaning in a sweep, whose `adapters` say what runs")
    tuned = tuple(field.name for field in fields(PipelineSettings))
    tuning = {name: arguments.pop(name) for name in tuned if name in arguments}
    check_argument_names(arguments, tuned)
    modules = find_checkpoints(adapters, include)
    # One broken checkpoint must not cost the results of the others.
    arguments = {"should_continue_on_error": True, **arguments, "lora_modules": modules}

    ds = ds.materialize()
    columns, blocks = ds.columns() or [], ds.to_arrow_refs()
    if "model" in columns:
        raise ConfigError(
            "a sweep gives every row every adapter; drop or rename its 'model' column"
        )
    if not arguments.get("task_type"):
        arguments = _by_columns(columns, blocks, arguments)
    try:
        if columns:
            RowReader(StageSettings(model, **arguments)).check_columns([*columns, "model"])
    except RayLoRAError as error:
        raise ConfigError(str(error)) from None
    names = [None, *modules]
    tuning.setdefault("group_by_adapter", False)
    read = partial(_fan_out, blocks, names)
    return infer_read(read, ds.count() * len(names), model=model, **arguments, **tuning)


def _by_columns(columns: list[str], blocks: list[Any], arguments: dict[str, Any]) -> dict[str, Any]:
    chats = (pc.drop_null(block["messages"]) for block in map(ray.get, blocks) if len(block))
    first = (
        next((each[0].as_py() for each in chats if each), None) if "messages" in columns else None
    )
    for metric in fitting_metrics(columns, first):
        if metric.task != "classify":
            return metric.stage_arguments(arguments)
    return arguments | {"task_type": "likelihood" if "choices" in columns else "generate"}


def _fan_out(blocks: list[Any], names: list[str | None]) -> Iterator[pa.Table]:
    """An adapter's rows come together, so that each engine needs it once."""
    for name in names:
        for block in filter(len, map(ray.get, blocks)):
            yield block.append_column("model", pa.repeat(pa.scalar(name, pa.string()), len(block)))
