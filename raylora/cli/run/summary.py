"""What `raylora run` prints at the end. It fits a screen whatever the number of adapters."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from raylora.cli.terminal import plain
from raylora.jobs.job import Outcome

_SHOWN_ADAPTERS = 20
_SHOWN_CAUSES = 10
_MESSAGE_CHARS = 500


def print_summary(outcome: Outcome, as_json: bool) -> None:
    job, run = outcome.whole_job.to_json(), outcome.this_run
    if as_json:
        this_run = {
            "rows": run.rows,
            "seconds": outcome.seconds,
            "input_tokens": run.input_tokens,
            "generated_tokens": run.generated_tokens,
        }
        print(json.dumps({**job, **asdict(outcome.advice), "this_run": this_run}, indent=1))
        return
    console = Console(soft_wrap=True)
    succeeded = job["rows"] - job["failed_rows"]
    totals = f"{job['rows']:,} rows: {succeeded:,} succeeded, {job['failed_rows']:,} failed"
    if job["empty_answers"] or job["cut_off_answers"]:
        totals += f"; answers: {job['empty_answers']:,} empty, {job['cut_off_answers']:,} cut off"
    console.print(plain(totals, "bold"))
    console.print(plain(_speed(outcome)))
    if job["adapters"]:
        _print_adapters(console, job["adapters"])
    if job["failures"]:
        _print_failures(console, job["failures"])
    if outcome.advice.advice:
        console.print()
        for sentence in outcome.advice.advice:
            console.print(plain(sentence, "yellow"))
    if len(job["adapters"]) > _SHOWN_ADAPTERS or len(job["failures"]) > _SHOWN_CAUSES:
        console.print()
        console.print(plain(f"The full lists are in {outcome.summary_file}"))


def _speed(outcome: Outcome) -> str:
    run, seconds = outcome.this_run, outcome.seconds
    if not run.rows:
        return "Nothing was left to compute."
    rates = f"{run.input_tokens / seconds:,.1f} input tokens/s"
    if run.generated_tokens:
        rates += f", {run.generated_tokens / seconds:,.1f} generated tokens/s"
    return f"This run: {run.rows:,} rows in {seconds:,.1f} s with the engines' start-up; {rates}"


def _print_adapters(console: Console, adapters: list[dict[str, Any]]) -> None:
    table = Table(
        Column("adapter", overflow="fold", max_width=50),
        Column("rows", justify="right"),
        Column("digest", min_width=12),
        box=None,
        pad_edge=False,
    )
    for adapter in adapters[:_SHOWN_ADAPTERS]:
        name = plain(adapter["name"]) if adapter["name"] else plain("(base model)", "dim")
        table.add_row(name, f"{adapter['rows']:,}", plain((adapter["digest"] or "")[:12]))
    if rest := adapters[_SHOWN_ADAPTERS:]:
        rows = sum(adapter["rows"] for adapter in rest)
        table.add_row(plain(f"({len(rest):,} more)", "dim"), f"{rows:,}")
    console.print()
    console.print(table, soft_wrap=False)
    digests = Counter(adapter["name"] for adapter in adapters)
    if changed := [name for name, count in digests.items() if count > 1]:
        warning = (
            f"{len(changed):,} adapter(s), such as {changed[0]!r}, changed during the job. "
            "--redo-changed-adapters computes the older rows again."
        )
        console.print(plain(warning, "yellow"))


def _print_failures(console: Console, failures: list[dict[str, Any]]) -> None:
    console.print()
    console.print(plain("Failed rows by cause, with the first of each:", "bold"))
    for failure in failures[:_SHOWN_CAUSES]:
        example = failure["example"]
        example = example if len(example) <= _MESSAGE_CHARS else f"{example[:_MESSAGE_CHARS]}..."
        count = plain(f"{failure['rows']:>8,}", "red")
        console.print(count, plain(f" {example} (row {failure['first_row']})"))
    if rest := failures[_SHOWN_CAUSES:]:
        count = plain(f"{sum(failure['rows'] for failure in rest):>8,}", "red")
        console.print(count, plain(f" from {len(rest):,} more causes"))
    console.print(plain("The same command with --retry-failed computes only these rows again."))
