"""The stage as `raylora` exports it: in a Ray worker, it reports through `ray.util.metrics`."""

import os
from collections import Counter
from typing import Any

import ray
from ray.data import DataContext
from ray.util import metrics

from raylora.outputs import EngineStats
from raylora.stage import stage

# In a job's `DataContext`: a function that sends this process's log records to the driver.
START_RELAY = "raylora_start_relay"
# By the field of EngineStats that each one follows.
_TOTALS = {
    "prompt_tokens": "Prompt tokens taken in.",
    "generated_tokens": "Tokens generated.",
    "prefix_hit_tokens": "Prompt tokens served from the prefix cache.",
    "steps": "Forward passes.",
    "preemptions": "Requests put back in the queue for want of KV cache.",
    "out_of_memory_steps": "Steps that ran out of memory and were made smaller.",
    "adapter_reads": "Adapters read from storage.",
    "adapter_loads": "Adapters loaded onto the device.",
    "adapter_evictions": "Adapters evicted from the device.",
    "images_encoded": "Passes through the vision tower.",
}
_LEVELS = {
    "batch_fill": "Tokens per step since the last report, over max_num_batched_tokens.",
    "kv_cache_usage": "The share of KV cache blocks in use.",
    "requests_running": "Requests being computed.",
    "requests_waiting": "Requests in the engine's queue.",
}


class LoRAEngineStage(stage.LoRAEngineStage):
    """Computes each row with the adapter that its `model` column names.

    Pass it to `Dataset.map_batches`. docs/stage.md lists the arguments, columns and metrics.
    """

    def __init__(
        self, model: str | os.PathLike[str], task_type: str = "generate", **arguments: Any
    ) -> None:
        if ray.is_initialized() and (start := DataContext.get_current().get_config(START_RELAY)):
            start()
        super().__init__(model, task_type, **arguments)
        reports = self._settings.log_engine_metrics and ray.is_initialized()
        self._metrics = StageMetrics(os.fspath(model), task_type) if reports else None

    def _batch_ended(self, rows: list[stage.Row]) -> None:
        if self._metrics is not None:
            self._metrics.report(self.stats(), rows)


class StageMetrics:
    def __init__(self, model: str, task: str) -> None:
        tags = {"model": model, "task": task}

        def metric(kind: Any, name: str, description: str, *more_tags: str) -> Any:
            made = kind(f"raylora_{name}", description, tag_keys=(*tags, *more_tags))
            return made.set_default_tags(tags)

        self._totals = {name: metric(metrics.Counter, name, text) for name, text in _TOTALS.items()}
        self._levels = {name: metric(metrics.Gauge, name, text) for name, text in _LEVELS.items()}
        self._rows = metric(metrics.Counter, "rows", "Rows computed.")
        self._errors = metric(metrics.Counter, "row_errors", "Rows that failed.", "error")
        self._last = EngineStats()

    def report(self, stats: EngineStats, rows: list[stage.Row]) -> None:
        last, self._last = self._last, stats
        for name, counter in self._totals.items():
            _add(counter, getattr(stats, name) - getattr(last, name))
        _add(self._rows, sum(row.output is not None for row in rows))
        kinds = Counter(row.error_type for row in rows if row.error_type)
        for kind, count in kinds.items():
            self._errors.inc(count, {"error": kind})

        if room := (stats.steps - last.steps) * stats.max_num_batched_tokens:
            self._levels["batch_fill"].set((stats.step_tokens - last.step_tokens) / room)
        self._levels["kv_cache_usage"].set(stats.kv_blocks_used / max(stats.kv_blocks, 1))
        self._levels["requests_running"].set(stats.running)
        self._levels["requests_waiting"].set(stats.waiting)


def _add(counter: Any, amount: int) -> None:
    # Ray refuses an increment of zero.
    if amount > 0:
        counter.inc(amount)
