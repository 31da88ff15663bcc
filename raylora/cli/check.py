"""Check adapters against a base model, without loading the base's weights.

Each adapter is "ok", has "no effect", or is "refused" with the cause that a job would give.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from raylora.cli.engine_flags import add_ranks_flag
from raylora.cli.verdicts import print_verdicts
from raylora.tasks import TASKS

if TYPE_CHECKING:
    from raylora.audit.check import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "adapters",
        nargs="+",
        metavar="ADAPTER_OR_ROOT",
        help="a folder, URI or Hub id: one adapter, or a root with adapters at any depth",
    )
    parser.add_argument("--model", required=True, help="the base model: a Hub id, folder or URI")
    parser.add_argument("--task", choices=TASKS, default="generate", help="default: generate")
    parser.add_argument("--revision", help="of the base model, on the Hub")
    add_ranks_flag(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")


def run(args: argparse.Namespace) -> int:
    from raylora.audit.check import Checker

    checker = Checker(args.model, args.task, args.revision, args.tensor_parallel_size)
    findings = list(checker.check(args.adapters))
    if args.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        _print_table(findings)
    return 0 if all(finding.verdict == "ok" for finding in findings) else 1


def _print_table(findings: list[Finding]) -> None:
    rows = [
        (
            finding.name,
            _span(finding.ranks),
            ", ".join(finding.modules),
            ", ".join(finding.features),
            (finding.digest or "")[:12],
            finding.verdict,
        )
        for finding in findings
    ]
    notes = [(f.name, note) for f in findings for note in (f.reason, *f.warnings) if note]
    print_verdicts(("adapter", "rank", "modules", "features", "digest", "verdict"), rows, notes)


def _span(ranks: list[int]) -> str:
    return "-".join(map(str, sorted({*ranks[:1], *ranks[-1:]})))
