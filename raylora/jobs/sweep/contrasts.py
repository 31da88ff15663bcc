"""The rows on which an adapter and the base differ most, with what each made of them."""

import json
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylora.images.slots import image_kind
from raylora.jobs.inputs.reading import ROW
from raylora.jobs.resume.parts import Parts
from raylora.jobs.sweep.fan_out import FanOut
from raylora.jobs.sweep.ranking import Ranking
from raylora.jobs.sweep.scores import Scores
from raylora.jobs.sweep.truths import Truths
from raylora.stage.evaluation import CHOICE_ACCURACY, LABEL_ACCURACY, LOSS
from raylora.stage.rows import LISTED_COMPLETION
from raylora.stage.schema import ERROR_COLUMN

_ROWS_EACH_WAY = 10


@dataclass(frozen=True)
class ContrastedRow:
    number: int
    prompt: str
    expected: str
    # A loss, or an answer.
    adapter: str
    base: str


@dataclass(frozen=True)
class Contrast:
    adapter: str
    # Each the furthest apart first, and then how many rows there are of its kind.
    better: list[ContrastedRow]
    num_better: int
    worse: list[ContrastedRow]
    num_worse: int


def contrast(
    ranking: Ranking, scores: Scores, source: FanOut, parts: Parts, truths: Truths
) -> Contrast | None:
    """Of the best adapter. None unless both it and the base have a score."""
    best = next((entry for entry in ranking.ranked if entry.name is not None), None)
    if best is None or ranking.base.score is None:
        return None
    pair, count = [best.index, ranking.base.index], source.original.num_rows
    values = scores.amounts[pair] / np.maximum(scores.weights[pair], 1)
    gains = (values[0] - values[1]) * (-1 if ranking.metric.lower_is_better else 1)
    better, worse = (
        np.argsort(-each, kind="stable")[: (each > 0).sum()] for each in (gains, -gains)
    )
    rows = np.concatenate([better[:_ROWS_EACH_WAY], worse[:_ROWS_EACH_WAY]])

    chunks = source.original.chunks(np.isin(np.arange(count), rows))
    requests = {row[ROW]: row for chunk in chunks for row in chunk.requests.to_pylist()}
    offset = source.places.index(best.name) * count
    wanted = pa.array(np.concatenate([rows + offset, rows]))
    tables = (
        () if truths.metric == LOSS else parts.tables([ROW, ERROR_COLUMN, *truths.result_columns])
    )
    picked = (table.filter(pc.is_in(table[ROW], wanted)) for table in tables)
    results = {row[ROW]: row for table in picked for row in table.to_pylist()}

    def described(row: int) -> ContrastedRow:
        request = requests[row]
        if truths.metric == LOSS:
            return ContrastedRow(
                row, *_scored(request), *(f"{each:.3f}" for each in values[:, row])
            )
        accepted = sorted(truths.accepted[row])
        if truths.metric == CHOICE_ACCURACY:
            accepted = [json.loads(request["choices"])[at] for at in accepted]
        answers = (_answer(results[at], request, truths) for at in (row + offset, row))
        return ContrastedRow(row, _prompt(request), " | ".join(accepted), *answers)

    def first(numbers: np.ndarray) -> list[ContrastedRow]:
        return [*map(described, numbers[:_ROWS_EACH_WAY].tolist())]

    return Contrast(best.label, first(better), len(better), first(worse), len(worse))


def _answer(result: Mapping[str, Any], request: Mapping[str, Any], truths: Truths) -> str:
    if result[ERROR_COLUMN]:
        return result[ERROR_COLUMN]
    if truths.metric == CHOICE_ACCURACY:
        return json.loads(request["choices"])[result["best_choice"]]
    return result["label" if truths.metric == LABEL_ACCURACY else "generated_text"]


def _scored(request: Mapping[str, Any]) -> tuple[str, str]:
    """A row's prompt and its completion."""
    if request["completion"] is None and request[LISTED_COMPLETION] is None and request["messages"]:
        *turns, last = json.loads(request["messages"])
        return _prompt({**request, "messages": json.dumps(turns)}), _chat([last]).removeprefix(
            "assistant: "
        )
    listed = request[LISTED_COMPLETION] and _chat(json.loads(request[LISTED_COMPLETION]))
    return _prompt(request), request["completion"] or listed or ""


def _prompt(request: Mapping[str, Any]) -> str:
    if request["tokenized_prompt"]:
        return str(request["tokenized_prompt"])
    text = _chat(json.loads(request["messages"])) if request["messages"] else request["prompt"]
    return "".join(f"{_picture(image['path'])} " for image in request["images"] or ()) + text


def _chat(turns: list[Any]) -> str:
    with suppress(TypeError, AttributeError):  # They are token ids.
        return "\n".join(f"{t['role']}: {_said(t) or t.get('tool_calls')}" for t in turns)
    return str(turns)


def _said(turn: Mapping[str, Any]) -> Any:
    if not isinstance(parts := turn.get("content"), list):
        return parts
    parts = [part if isinstance(part, dict) else {"text": part} for part in parts]
    return " ".join(_picture(None) if image_kind(p) else str(p.get("text")) for p in parts)


def _picture(path: str | None) -> str:
    """Its file's name, and never its content or a URL, which may be signed."""
    return f"<{posixpath.basename(path)[:100]}>" if path and path[0] == "/" else "<image>"
