"""What a job's committed rows add up to."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raylora.jobs.inputs.reading import ROW
from raylora.stage.schema import ERROR_COLUMN

# Parquet columns, and leaves of a nested one. Those that a task lacks are passed over.
SUMMARY_COLUMNS = [
    ROW,
    ERROR_COLUMN,
    "lora_name",
    "lora_digest",
    "num_input_tokens",
    "num_generated_tokens",
    "generated_text",
    "finish_reason",
    "outputs.list.element.token_ids",
    "outputs.list.element.text",
    "outputs.list.element.finish_reason",
]

_MAX_CAUSES = 1000
_OTHER_CAUSES = "other causes"
_PLACE = re.compile(r"^(\w+: )?.*?, (?:line|row) \d+: ")
# Quoted names, paths and numbers: what differs between rows that fail for one reason.
_PARTICULARS = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")|[^\s'"(]*/[^\s'"]*|\d[\d,.]*""")


@dataclass
class Failure:
    rows: int
    first_row: int
    # The whole message of that row.
    example: str


@dataclass
class Summary:
    rows: int = 0
    failed_rows: int = 0
    input_tokens: int = 0
    generated_tokens: int = 0
    # Rows that succeeded, by the adapter's name and digest. Both are None for the base model.
    adapters: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)
    failures: dict[str, Failure] = field(default_factory=dict)
    # Each of a row's `n` samples is an answer. None in what 0.1.0 saved, which has no count.
    empty_answers: int | None = 0
    cut_off_answers: int | None = 0

    def add(self, table: pa.Table) -> None:
        failed = has_failed(table)
        self.rows += len(table)
        self.input_tokens += _total(table["num_input_tokens"])
        if "num_generated_tokens" in table.column_names:
            self._add_answers(table)
        labels = table.select(["lora_name", "lora_digest"]).filter(pc.invert(failed))
        for group in (
            labels.group_by(labels.column_names).aggregate([([], "count_all")]).to_pylist()
        ):
            self.adapters[group["lora_name"], group["lora_digest"]] += group["count_all"]
        for row in table.select([ROW, ERROR_COLUMN]).filter(failed).to_pylist():
            self._add_failure(row[ROW], row[ERROR_COLUMN])

    def _add_answers(self, table: pa.Table) -> None:
        several, is_single = pc.list_flatten(table["outputs"]), table["outputs"].is_null()
        text, reason, tokens = (
            table[name].filter(is_single)
            for name in ("generated_text", "finish_reason", "num_generated_tokens")
        )
        texts, reasons, token_ids = (
            pc.struct_field(several, name) for name in ("text", "finish_reason", "token_ids")
        )
        self.generated_tokens += _total(tokens) + _total(pc.list_value_length(token_ids))
        empty = sum(_total(pc.equal(pc.utf8_trim_whitespace(each), "")) for each in (text, texts))
        cut_off = sum(_total(pc.equal(each, "length")) for each in (reason, reasons))
        self.empty_answers = (self.empty_answers or 0) + empty
        self.cut_off_answers = (self.cut_off_answers or 0) + cut_off

    def _add_failure(self, row: int, message: str) -> None:
        self.failed_rows += 1
        cause = _PARTICULARS.sub("...", _PLACE.sub(r"\1", message[:1000]))
        if cause not in self.failures and len(self.failures) >= _MAX_CAUSES:
            cause = _OTHER_CAUSES
        failure = self.failures.setdefault(cause, Failure(0, row, message))
        failure.rows += 1
        if row < failure.first_row:
            failure.first_row, failure.example = row, message

    def to_json(self) -> dict[str, Any]:
        """Both lists have the most rows first."""
        adapters = sorted(self.adapters.items(), key=lambda item: (-item[1], str(item[0])))
        failures = sorted(
            self.failures.items(), key=lambda item: (-item[1].rows, item[1].first_row)
        )
        return {
            **vars(self),
            "adapters": [
                {"name": name, "digest": digest, "rows": rows} for (name, digest), rows in adapters
            ],
            "failures": [{"cause": cause, **asdict(failure)} for cause, failure in failures],
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Summary:
        return cls(
            saved["rows"],
            saved["failed_rows"],
            saved["input_tokens"],
            saved["generated_tokens"],
            Counter({(each["name"], each["digest"]): each["rows"] for each in saved["adapters"]}),
            {
                each["cause"]: Failure(each["rows"], each["first_row"], each["example"])
                for each in saved["failures"]
            },
            saved.get("empty_answers"),
            saved.get("cut_off_answers"),
        )


def has_failed(table: pa.Table) -> pa.ChunkedArray:
    return pc.not_equal(table[ERROR_COLUMN], "")


def _total(counts: pa.ChunkedArray) -> int:
    return pc.sum(counts).as_py() or 0
