"""What each row's answer should be, and whether a result is that."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raylora.errors import ConfigError, RequestError
from raylora.jobs.inputs.column_types import is_json_text
from raylora.jobs.inputs.reading import READ_ERROR, Source
from raylora.params import LikelihoodParams
from raylora.stage.evaluation import CHOICE_ACCURACY, LABEL_ACCURACY, Metric
from raylora.stage.schema import renamed_results
from raylora.values import is_null, shown

_INDEX = re.compile(r"(\d{1,9})(\.0)?")
_PAST_THE_END = ""
_PARSED = "parsed_outputs"


@dataclass
class Truths:
    metric: Metric
    # The result column that has a generated answer apart from its reasoning.
    parsed: str
    # For each row, what counts as right: texts, or the indexes of choices.
    accepted: list[frozenset[Any]] = field(default_factory=list)
    # By row: why it cannot be judged.
    errors: dict[int, str] = field(default_factory=dict)

    @property
    def result_columns(self) -> list[str]:
        if self.metric == CHOICE_ACCURACY:
            return ["best_choice"]
        return (
            ["label", "probs"] if self.metric == LABEL_ACCURACY else ["generated_text", self.parsed]
        )

    def is_right(self, row: int, result: Mapping[str, Any]) -> bool:
        accepted = self.accepted[row]
        if self.metric == CHOICE_ACCURACY:
            return result["best_choice"] in accepted
        if self.metric != LABEL_ACCURACY:
            content = (result[self.parsed] or [{}])[0].get("content")
            return (result["generated_text"] if content is None else content).strip() in accepted
        name, probs = result["label"].casefold(), result["probs"]
        # Where labels are named 1 to 5, a number is a name and not an index.
        index = name if name.isdecimal() else str(probs.index(max(probs)))
        return any(label.casefold() in (name, index) for label in accepted)


def read_truths(source: Source, metric: Metric) -> Truths:
    truths = Truths(metric, renamed_results(source.schema.names, [_PARSED]).get(_PARSED, _PARSED))
    if metric.truth is None:
        return truths
    # For choices: the rows whose answer is one choice's text and another's index.
    doubtful: dict[int, frozenset[int]] = {}
    ways: set[str] = set()
    indexes: set[str] = set()
    for row, (cell, request) in enumerate(_cells(source, metric.truth)):
        accepted: frozenset[Any] = frozenset()
        try:
            if request[READ_ERROR] is None:
                accepted = _texts(metric.truth, cell)
            if accepted and metric == CHOICE_ACCURACY:
                choices = LikelihoodParams(choices=request["choices"]).choices or ()
                if accepted.isdisjoint(map(str.strip, choices)):
                    indexes |= accepted | (
                        {_PAST_THE_END} if str(len(choices)) in accepted else set()
                    )
                by_text, by_index = _chosen(cell, accepted, choices)
                accepted = by_text or by_index
                if not (by_text and by_index):
                    ways.add("text" if by_text else "index")
                elif by_text != by_index:
                    doubtful[row] = by_index
        except RequestError as error:
            truths.errors[row] = str(error)
        truths.accepted.append(accepted)
    if _PAST_THE_END in indexes and "0" not in indexes:
        raise ConfigError(
            f"the answers in {source.name} seem to count the choices from 1: none is 0, and some "
            "are the number of choices. Count from 0, or give the choice's text"
        )
    # JSON and Parquet tell a number from a text. In a table, the other rows may tell.
    for row, by_index in doubtful.items() if source.has_cells else ():
        if ways == {"index"}:
            truths.accepted[row] = by_index
        elif ways != {"text"}:
            truths.errors[row] = (
                "the answer is one choice's text and another's index; save the rows "
                "as JSONL, where an index is a number and a text is in quotes"
            )
    return truths


def _cells(source: Source, truth: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    column = source.options.sources[truth]
    is_json = is_json_text(source.schema.field(column))
    for inputs, requests in source.chunks(quote_strings=True):
        cells = (
            json.loads(cell) if is_json and cell else cell for cell in inputs[column].to_pylist()
        )
        yield from zip(cells, requests.select(["choices", READ_ERROR]).to_pylist(), strict=True)


def _texts(name: str, cell: Any) -> frozenset[str]:
    """A list holds several answers that are each right."""
    texts = set()
    for value in cell if isinstance(cell, list) else [cell]:
        if isinstance(value, dict | list | bytes):
            raise RequestError(f"{name} must be text or a number, not {shown(value)}")
        is_whole = isinstance(value, float) and value.is_integer()
        texts.add("" if is_null(value) else str(int(value) if is_whole else value).strip())
        if isinstance(value, bool):
            texts |= {str(value).lower(), str(int(value))}
    if not (texts := texts - {""}):
        raise RequestError(f"the row has no {name}")
    return frozenset(texts)


def _chosen(
    cell: Any, texts: frozenset[str], choices: Sequence[str]
) -> tuple[frozenset[int], frozenset[int]]:
    """The choices that the answer names by their text, and by their index."""
    if not choices:
        raise RequestError("the row has no choices")
    by_text = frozenset(at for at, choice in enumerate(choices) if choice.strip() in texts)
    by_index: frozenset[int] = frozenset()
    with suppress(IndexError):
        named = {choices[int(match[1])] for match in map(_INDEX.fullmatch, texts) if match}
        by_index = frozenset(at for at, choice in enumerate(choices) if choice in named)
    if not (by_text or by_index):
        raise RequestError(
            f"the answer {shown(cell)} is neither one of the choices nor an index from 0 to "
            f"{len(choices) - 1}"
        )
    is_number = not isinstance(cell[0] if isinstance(cell, list) else cell, str)
    return frozenset() if is_number and by_index else by_text, by_index
