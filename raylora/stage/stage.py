"""What `Dataset.map_batches` runs: a batch of rows in, the same rows and their results out."""

import asyncio
import itertools
import math
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raylora.errors import (
    AdapterError,
    ConfigError,
    EngineDeadError,
    RequestError,
    error_text,
    warning_once,
)
from raylora.outputs import EngineStats
from raylora.stage.batch import Batch
from raylora.stage.images import media_columns, media_refusal
from raylora.stage.prompt_template import NO_FIELDS
from raylora.stage.results import column, result_table, token_bytes
from raylora.stage.rows import RowReader, RowRequest, describe_row
from raylora.stage.schema import (
    ERROR_COLUMN,
    TOKEN_BYTES,
    TOKEN_BYTES_COLUMN,
    holds_results,
    renamed_results,
)
from raylora.stage.settings import StageSettings, check_argument_names

# With no batch_size, a batch is a whole block. Its rows go to the engine in calls that overlap.
_ROWS_PER_CALL = 4096
_CALLS_IN_FLIGHT = 2


@dataclass(slots=True)
class Row:
    """What became of one row."""

    request: RowRequest | None = None
    output: Any = None
    error: str = ""
    # Empty for a row that came with its error.
    error_type: str = ""
    seconds: float = 0.0


class LoRAEngineStage:
    """Computes each row with the adapter that its `model` column names.

    docs/stage.md lists the arguments and the columns. Calls may overlap: their rows share the
    engine's steps.
    """

    def __init__(
        self, model: str | os.PathLike[str], task_type: str = "generate", **arguments: Any
    ) -> None:
        check_argument_names(arguments)
        settings = self._settings = StageSettings(model, task_type, **arguments)
        self._warn = warning_once()

        # Imported here, so that a driver can name this class without loading torch.
        from raylora.engine.llm import AsyncLLM

        self._engine = AsyncLLM(model, settings.task_type, **settings.engine_kwargs or {})
        self._takes_images = self._engine.takes_images
        self._reader = RowReader(settings, self._takes_images)
        if (template := settings.template()) and not (template.columns or self._takes_images):
            self.shutdown()
            raise ConfigError(f"{NO_FIELDS}, and the model takes no images to ask it of")

    async def __call__(self, batch: Any) -> pa.Table | dict[str, Any]:
        inputs = Batch(batch)
        rows = self._new_rows(inputs)
        try:
            await self._compute(inputs, rows)
        finally:
            self._batch_ended(rows)
        results = self._results(inputs, rows)
        replaced = self._replaced(inputs, results)
        if ERROR_COLUMN not in replaced and any(inputs.cells(ERROR_COLUMN)):
            self._warn(
                f"rows that had failed in an earlier stage were computed. That error is kept in "
                f"'input_{ERROR_COLUMN}'"
            )
        if TOKEN_BYTES_COLUMN in inputs.names and self._settings.task.samples:
            filled = column([row.output for row in rows], token_bytes, TOKEN_BYTES)
            results = results.append_column(TOKEN_BYTES_COLUMN, filled)
            replaced.add(TOKEN_BYTES_COLUMN)
        return inputs.extended(results, replaced)

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def shutdown(self) -> None:
        """Frees the engine now, not at exit. Batches still running fail with EngineDeadError."""
        self._engine.shutdown()

    def _new_rows(self, batch: Batch) -> list[Row]:
        """A row that starts with an error is not computed."""
        return [Row() for _ in range(batch.num_rows)]

    def _requests(self, batch: Batch) -> Callable[[int], RowRequest]:
        return self._reader.over(batch)

    def _batch_ended(self, rows: list[Row]) -> None:
        """Called once for each batch, whether it succeeded or not."""

    def _results(self, batch: Batch, rows: list[Row]) -> pa.Table:
        outputs, errors = [row.output for row in rows], [row.error for row in rows]
        settings = self._settings
        results = result_table(settings.task_type, outputs, errors, settings.return_token_ids)
        renamed = renamed_results(batch.names, results.column_names)
        for name, new in renamed.items():
            self._warn(f"the input has a column {name!r} of its own, so that result is {new!r}")
        return results.rename_columns([renamed.get(name, name) for name in results.column_names])

    def _replaced(self, batch: Batch, results: pa.Table) -> set[str]:
        """An earlier run of this task is replaced, but for its errors. Another task's stays."""
        again = holds_results(self._settings.task_type, batch.names)
        return set(results.column_names) - {ERROR_COLUMN} if again else set()

    def _media_refusal(self, batch: Batch) -> Callable[[int], None] | None:
        if self._engine.is_multimodal:
            return media_refusal(batch, self._takes_images)
        # As in a job that embeds the captions beside its pictures.
        for name in media_columns(batch).values():
            self._warn(f"the model takes only text, so the column {name!r} is only passed through")
        return None

    async def _compute(self, batch: Batch, rows: list[Row]) -> None:
        read, goes_on = self._requests(batch), self._settings.should_continue_on_error
        refuse_media = self._media_refusal(batch)
        pending = (index for index, row in enumerate(rows) if not row.error)

        def request(index: int) -> RowRequest | Exception:
            try:
                fields = rows[index].request = read(index)
                if refuse_media is not None:
                    refuse_media(index)
            # Only these two are about the row. Any other would be true of the next row too.
            except (RequestError, AdapterError) as error:
                return error.with_traceback(None)
            return fields

        async def work() -> None:
            while indices := list(itertools.islice(pending, _ROWS_PER_CALL)):
                outcomes = await self._engine.compute_each(map(request, indices), goes_on)
                for index, outcome, seconds in zip(indices, *outcomes, strict=True):
                    row = rows[index]
                    row.seconds = seconds
                    if not isinstance(outcome, Exception):
                        row.output = outcome
                        continue
                    row.error, row.error_type = error_text(outcome), type(outcome).__name__
                    if not goes_on:
                        raise _naming_row(outcome, describe_row(batch, index)) from outcome

        await _run_together(work, min(math.ceil(len(rows) / _ROWS_PER_CALL), _CALLS_IN_FLIGHT))


async def _run_together(work: Callable[[], Coroutine[Any, Any, None]], count: int) -> None:
    """Runs `count` copies. The first failure cancels the rest, which frees their requests."""
    tasks = [asyncio.create_task(work()) for _ in range(count)]
    try:
        await asyncio.gather(*tasks)
    except BaseException as error:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        caller = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and not (caller and caller.cancelling()):
            # Nobody cancelled this call, and Ray would report the error as a TypeError.
            raise EngineDeadError("a row's request was cancelled before it finished") from error
        raise


def _naming_row(error: Exception, row: str) -> Exception:
    kind = AdapterError if isinstance(error, AdapterError) else RequestError
    return kind(f"{row}: {error}\nSet should_continue_on_error=True to go on past such rows.")
