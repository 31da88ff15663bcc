"""A pytest plugin that writes each result as it comes. A JUnit report is lost with its process."""

import json
import os
from pathlib import Path

VARIABLE = "RAYLORA_TEST_RESULTS"


def pytest_collection_finish(session):
    for item in session.items:
        _write(item.nodeid, "unfinished")


def pytest_collectreport(report):
    if report.failed:
        _write(report.nodeid, "failed", report.longreprtext)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _write(report.nodeid, report.outcome, report.longreprtext)


def read_results(files: list[Path]) -> dict:
    latest = {}
    for file in files:
        # What follows the last newline was cut off.
        for name, outcome, text in map(json.loads, file.read_text().split("\n")[:-1]):
            latest[name] = outcome, text
    outcomes = [outcome for outcome, _ in latest.values()]
    return {
        "passed": outcomes.count("passed"),
        "skipped": outcomes.count("skipped"),
        "failed": {name: text for name, (outcome, text) in latest.items() if outcome == "failed"},
        "unfinished": [name for name, (outcome, _) in latest.items() if outcome == "unfinished"],
    }


def _write(name: str, outcome: str, text: str = "") -> None:
    with open(os.environ[VARIABLE], "a") as file:
        print(json.dumps([name, outcome, text[-2000:]]), file=file)
