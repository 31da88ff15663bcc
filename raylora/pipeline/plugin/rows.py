"""Rows as a job written for `ray.data.llm` expects them. Workers need no part of that package."""

import itertools
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from raylora.pipeline.actor import LoRAEngineActor
from raylora.pipeline.plugin.requests import RayRowReader
from raylora.pipeline.stage import LoRAEngineStage
from raylora.stage.batch import Batch
from raylora.stage.results import activated, column
from raylora.stage.schema import ASIDE, ERROR_COLUMN, TOKEN_IDS, VECTOR, holds_results
from raylora.stage.stage import Row

RowFunction = Callable[[dict[str, Any]], dict[str, Any]]

# Ray's stage writes no such column, so to `postprocess` one of these in the input is the user's.
_NOT_RAYS = ("finish_reason", "outputs", "probs", "label", "score", "logits")
_request_ids = itertools.count()


class LoRAEngineProcessorStage(LoRAEngineStage):
    """Reads rows as Ray's stages do, and adds the columns of its vLLM stage to raylora's own."""

    def __init__(self, chat_template_stage: bool, detokenize_stage: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._reader = RayRowReader(
            self._settings, self._takes_images, chat_template_stage, detokenize_stage
        )

    def _new_rows(self, batch: Batch) -> list[Row]:
        # A row that failed in an earlier processor keeps that error and is not computed.
        return [Row(error=error or "") for error in batch.cells(ERROR_COLUMN)]

    def _results(self, batch: Batch, rows: list[Row]) -> pa.Table:
        results = super()._results(batch, rows)
        users = self._users_columns(batch)
        results = results.rename_columns(
            [ASIDE + name if name in users else name for name in results.column_names]
        )
        outputs = [row.output for row in rows]
        done = [None if row.output is None else row for row in rows]
        added = {
            "prompt": pa.array(map(_prompt_text, outputs, batch.cells("prompt")), pa.string()),
            "prompt_token_ids": column(outputs, lambda output: output.prompt_token_ids, TOKEN_IDS),
            "metrics": pa.nulls(len(rows), pa.map_(pa.string(), pa.float64())),
            "params": column(done, lambda row: str(row.request.params), pa.string()),
            "request_id": column(done, lambda row: next(_request_ids), pa.int64()),
            "batch_uuid": pa.array([uuid.uuid4().hex] * len(rows), pa.string()),
            "time_taken_llm": column(done, lambda row: row.seconds, pa.float64()),
        }
        if self._settings.task.head == "classifier":
            added["embeddings"] = column(outputs, activated, VECTOR)
        for name, values in added.items():
            results = results.append_column(name, values)
        return results

    def _users_columns(self, batch: Batch) -> set[str]:
        """Of an earlier processor's columns, only those that it found there are the user's."""
        again = holds_results(self._settings.task_type, [*batch.names, ERROR_COLUMN])
        present = set(_NOT_RAYS).intersection(batch.names)
        return {name for name in present if not again or ASIDE + name in batch.names}

    def _replaced(self, batch: Batch, results: pa.Table) -> set[str]:
        # Ray's stage overwrites input columns that have its results' names.
        rays = set(results.column_names) - {"lora_name", "lora_digest"}
        return rays | super()._replaced(batch, results)


class LoRAEngineProcessorActor(LoRAEngineActor, LoRAEngineProcessorStage):
    """That stage, as `infer` runs its own."""


def _prompt_text(output: Any, given: Any) -> str | None:
    """The templated text where the engine reports it, and otherwise the row's own."""
    text = getattr(output, "prompt", None) or given
    return None if text is None else str(text).encode(errors="backslashreplace").decode()


def with_preprocess(preprocess: RowFunction) -> RowFunction:
    def _preprocess(row: dict[str, Any]) -> dict[str, Any]:
        row.update(preprocess(row))
        return row

    return _preprocess


def with_postprocess(
    postprocess: RowFunction, generating: bool, keep_error_column: bool
) -> RowFunction:
    def _postprocess(row: dict[str, Any]) -> dict[str, Any]:
        if row[ERROR_COLUMN]:
            return row
        result = postprocess(_in_rays_shapes(row, generating))
        return {**result, ERROR_COLUMN: ""} if keep_error_column else result

    return _postprocess


def _in_rays_shapes(row: dict[str, Any], generating: bool) -> dict[str, Any]:
    if generating:
        row = {"embeddings": None, **row}
        for name in ("logprobs", "prompt_logprobs"):
            if row[name] is not None:
                row[name] = [None if at is None else _by_token_id(at) for at in row[name]]
        return row
    blank = {"generated_text": "", "generated_tokens": [], "num_generated_tokens": 0}
    vector = np.asarray(row["embeddings"], dtype=np.float32)
    return {**blank, "logprobs": None, "prompt_logprobs": None, **row, "embeddings": vector}


def _by_token_id(candidates: Any) -> dict[int, dict[str, Any]]:
    return {
        candidate["token_id"]: {key: candidate[key] for key in ("logprob", "rank", "decoded_token")}
        for candidate in candidates
    }
