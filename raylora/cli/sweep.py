"""Rank every adapter under a root, and the base, on one evaluation file.

The file's columns pick the metric: `completion`, or `messages` that end with the assistant's turn
(loss); `choices` and `answer`, or `label` under --task classify (accuracy); `answer` alone
(exact_match). Run it again after new checkpoints appear, and only those are computed.

  raylora sweep eval.jsonl results/ --model org/base --adapters ./run --report sweep.html
"""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from raylora.cli.input_options import add_input_arguments, add_model_arguments
from raylora.cli.job_options import add_files, add_job_arguments, connector, read_job
from raylora.errors import ConfigError, some_of
from raylora.values import as_count, as_settings

if TYPE_CHECKING:
    from raylora.jobs.sweep.job import SweepOutcome
    from raylora.storage.paths import StoragePath

_NO_BEARING = ("temperature", "top_p", "top_k", "seed", "n", "logprobs", "dimensions")
_AFTER_FAILURES = (
    "Rows are numbered from 0. A rerun tries an adapter again once its files have changed, and any "
    "failed row with --retry-failed. A mended input needs a new output."
)
_SHOWN_ADAPTERS = 40
_SHOWN_CAUSES = 10
_MESSAGE_CHARS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser, "the rows, as for `raylora run` but with no `model` column")
    add_model_arguments(parser, rows_name_them=False)
    parser.add_argument(
        "--adapters",
        required=True,
        action="append",
        metavar="ROOT",
        help="a trainer's run folder, or any folder or URI with adapters under it; repeatable",
    )
    parser.add_argument(
        "--include", action="append", metavar="GLOB", help="only these adapters; repeatable"
    )
    parser.add_argument("--report", metavar="FILE.html", help="write a page with the chart")
    parser.add_argument("--json", action="store_true", help="print the ranking as JSON")
    group = parser.add_argument_group("the metric")
    group.add_argument("--task", choices=("likelihood", "generate", "classify"))
    group.add_argument(
        "--metric", choices=("loss", "accuracy", "exact_match"), help="if the columns fit several"
    )
    group.add_argument(
        "--score-prompt",
        action="store_true",
        help="loss over whole rows, as TRL has it for `messages` and `text` data sets",
    )
    group.add_argument(
        "--eval-batch-size",
        type=int,
        metavar="N",
        help="average loss over batches of N rows, as a trainer's eval_loss does",
    )
    add_input_arguments(parser)
    add_job_arguments(parser, without=_NO_BEARING)


def run(args: argparse.Namespace) -> int:
    from raylora.adapters.checkpoints import find_checkpoints
    from raylora.cli.display import Display
    from raylora.jobs.sweep.job import run_sweep
    from raylora.jobs.sweep.plan import Sweep
    from raylora.jobs.sweep.report import report_page
    from raylora.storage.uris import public_name

    if args.eval_batch_size is not None:
        with as_settings():
            as_count("--eval-batch-size", args.eval_batch_size)
    job, report = read_job(args, {}), args.report and _report_location(args.report)
    with Display() as display:
        display.phase("looking for adapters")
        adapters = find_checkpoints(args.adapters, args.include)
        sweep = Sweep(job, adapters, args.metric, args.score_prompt, args.eval_batch_size)
        outcome = run_sweep(sweep, connector(args), display)
    if args.json:
        this_run = {"rows": outcome.this_run.rows, "seconds": outcome.seconds}
        print(json.dumps({**outcome.ranking.to_json(), "this_run": this_run}, indent=1))
    else:
        _print_ranking(outcome)
    if report:
        about = public_name(args.model), public_name(args.input)
        report.write(report_page(outcome.ranking, outcome.contrast, *about), report.parent)
    return 1 if outcome.has_failures else 0


def _report_location(text: str) -> StoragePath:
    """Checked before the work, and by its name, so that a slip cannot replace the input."""
    from raylora.storage.paths import StoragePath

    location = StoragePath.parse(text)
    if not location.name.lower().endswith((".html", ".htm")):
        raise ConfigError(f"--report {location} must end in .html")
    if location.is_local:
        location.filesystem.create_dir(location.parent.path)
    return location


def _print_ranking(outcome: SweepOutcome) -> None:
    from raylora.cli.terminal import plain
    from raylora.cli.verdicts import grepable_console, new_table

    ranking, console = outcome.ranking, grepable_console()
    table = new_table(
        ("adapter", ranking.metric.name, "95% interval", "failed", "digest", "verdict")
    )
    for place, entry in enumerate(ranking.entries):
        if place < _SHOWN_ADAPTERS or entry is ranking.base:
            score, interval, standing = ranking.cells(entry)
            failed = f"{entry.failed:,} of {entry.rows:,}" if entry.failed else "0"
            style = "red" if entry.score is None else "green" if entry.tied_with_best else ""
            cells = (entry.label, score, interval, failed, (entry.digest or "")[:12])
            table.add_row(*map(plain, cells), plain(standing, style))
    console.print(table)
    if hidden := len(ranking.entries) - table.row_count:
        console.print(plain(f"({hidden:,} more, which --json and --report list)", "dim"))

    lines = [(ranking.about, "dim")]
    for failure in ranking.failures[:_SHOWN_CAUSES]:
        text = f"{some_of(failure.labels, 3)}, {failure.where}: {failure.example[:_MESSAGE_CHARS]}"
        lines.append((text, "red"))
    if rest := ranking.failures[_SHOWN_CAUSES:]:
        lines.append((f"There are {len(rest):,} more causes, which --report lists.", "red"))
    if ranking.failures:
        lines.append((_AFTER_FAILURES, ""))
    lines += [(note, "yellow") for note in ranking.notes]
    run = outcome.this_run
    done = f"This run: {run.rows:,} rows in {outcome.seconds:,.1f} s with the engines' start-up."
    lines.append((done if run.rows else "Nothing was left to compute.", "dim"))
    lines += [(line, "bold") for line in ranking.verdict()]
    console.print()
    for text, style in lines:
        console.print(plain(text, style), soft_wrap=True)
