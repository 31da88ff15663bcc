"""What each row adds to each adapter's score, from the committed results."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raylora.jobs.inputs.reading import ROW
from raylora.jobs.resume.parts import Parts
from raylora.jobs.resume.summary import Summary, has_failed
from raylora.jobs.sweep.truths import Truths
from raylora.stage.evaluation import LOSS
from raylora.stage.schema import ERROR_COLUMN

_LOSS_COLUMNS = ["completion_logprob", "num_completion_tokens"]
_TALLIED = [ROW, ERROR_COLUMN, "lora_name", "lora_digest", "num_input_tokens"]


@dataclass(frozen=True)
class Scores:
    """Arrays of [adapters, rows]. A score is the sum of `amounts` over the sum of `weights`."""

    # For loss, nats and tokens. Otherwise 1 or 0, and 1. A failed row's amount is 0.
    amounts: np.ndarray
    weights: np.ndarray
    failed: np.ndarray
    summaries: list[Summary]


def read_scores(parts: Parts, places: list[int], num_rows: int, truths: Truths) -> Scores:
    """Of the adapters in these places, in that order."""
    shape, is_loss = (len(places), num_rows), truths.metric == LOSS
    scores = Scores(
        np.zeros(shape, np.float32),
        np.full(shape, not is_loss, np.float32),
        np.ones(shape, bool),
        [Summary() for _ in places],
    )
    index_of = {place: index for index, place in enumerate(places)}
    columns = _LOSS_COLUMNS if is_loss else truths.result_columns
    for table in parts.tables(_TALLIED + columns):
        of_row = table[ROW].to_numpy() // num_rows
        for place in index_of.keys() & np.unique(of_row).tolist():
            index, own = index_of[place], table.filter(of_row == place)
            rows = own[ROW].to_numpy() % num_rows
            scores.summaries[index].add(own.select(_TALLIED).set_column(0, ROW, pa.array(rows)))
            good = ~has_failed(own).to_numpy()
            rows, own = rows[good], own.select(columns).filter(good)
            scores.failed[index, rows] = False
            if is_loss:
                scores.amounts[index, rows] = -own["completion_logprob"].to_numpy()
                scores.weights[index, rows] = own["num_completion_tokens"].to_numpy()
            else:
                scores.amounts[index, rows] = [*map(truths.is_right, rows, own.to_pylist())]
    return scores
