"""An OpenAI Batch file's lines as rows, and what only the whole file shows about them."""

import hashlib
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raylora.errors import RequestError
from raylora.jobs.inputs.stage_rows import typed
from raylora.jobs.inputs.text import Record
from raylora.openai import requests as openai

_DIGEST_BYTES = 16


class OpenAIRow(NamedTuple):
    columns: dict[str, Any]
    # The stage's row, or why there is none.
    request: dict[str, Any] | str


def openai_rows(
    record: Record, task: str, job_limits_tokens: bool = False, repeats: int | None = None
) -> list[OpenAIRow]:
    """`repeats` is the earlier row that has the same custom_id."""
    if record.error is not None:
        return [OpenAIRow(openai.identity(record.values), record.error)]
    try:
        expanded = openai.expand(record.values, task, job_limits_tokens)
        rows = [OpenAIRow(columns, typed(row)) for columns, row in expanded]
    except RequestError as refusal:
        return [OpenAIRow(openai.identity(record.values), str(refusal))]
    if repeats is None:
        return rows
    error = f"row {repeats} has this custom_id already; give each request its own"
    return [OpenAIRow(row.columns, error) for row in rows]


class BatchSurvey:
    """Takes every line in order, and keeps 24 bytes of each."""

    def __init__(self, task: str, note: Callable[[str], None]) -> None:
        self._task, self._note = task, note
        self._rows = 0
        self._digests, self._starts = bytearray(), array("q")
        self._noted: set[str] = set()

    def add(self, record: Record) -> int:
        """The number of rows that the line makes."""
        rows = openai_rows(record, self._task)
        if custom_id := rows[0].columns.get("custom_id"):
            self._digests += hashlib.blake2b(custom_id.encode(), digest_size=_DIGEST_BYTES).digest()
            self._starts.append(self._rows)
        for remark in openai.without_effect(record.values):
            if remark not in self._noted:
                self._noted.add(remark)
                self._note(f"row {self._rows}: {remark}")
        self._rows += len(rows)
        return len(rows)

    def repeats(self) -> dict[int, int]:
        """From the first row of each request whose custom_id is taken, to the row that took it."""
        digests, starts = np.frombuffer(self._digests, f"S{_DIGEST_BYTES}"), np.array(self._starts)
        _, first, which = np.unique(digests, return_index=True, return_inverse=True)
        owners = starts[first[which]]
        again = owners != starts
        return dict(zip(starts[again].tolist(), owners[again].tolist(), strict=True))
