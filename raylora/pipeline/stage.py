"""The stage as `raylora` exports it: in a Ray worker, it reports through `ray.util.metrics`."""

import os
from typing import Any

import ray

from raylora.pipeline.metrics import StageMetrics
from raylora.stage import stage


class LoRAEngineStage(stage.LoRAEngineStage):
    """Computes each row with the adapter that its `model` column names.

    Pass it to `Dataset.map_batches`. docs/stage.md lists the arguments, columns and metrics.
    """

    def __init__(
        self, model: str | os.PathLike[str], task_type: str = "generate", **arguments: Any
    ) -> None:
        super().__init__(model, task_type, **arguments)
        self._metrics = None
        if self._settings.log_engine_metrics and ray.is_initialized():
            self._metrics = StageMetrics(os.fspath(model), task_type)

    def _batch_ended(self, rows: list[stage.Row]) -> None:
        if self._metrics is not None:
            self._metrics.report(self.stats(), rows)
