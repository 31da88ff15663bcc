"""Results, as the JSON that Ray's release tooling reads from $TEST_OUTPUT_JSON."""

import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
OUTPUT_VARIABLE = "TEST_OUTPUT_JSON"
# A job's files stay on the cluster, so its report comes back as a line of its log.
_LOG_MARK = "release test report: "

Report = dict[str, Any]


def write_report(report: Report) -> None:
    if name := os.environ.get(OUTPUT_VARIABLE):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, **report}, indent=2) + "\n")


def log_line(report: Report) -> str:
    return _LOG_MARK + json.dumps(report)


def report_in(log: str) -> Report | None:
    lines = [line for line in log.splitlines() if line.startswith(_LOG_MARK)]
    return json.loads(lines[-1].removeprefix(_LOG_MARK)) if lines else None
