"""Runs tests/gpu and a short GPU benchmark, with no Ray and no downloads, into one JSON report."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import gpu_results
from raylora.local_only import keep_local

FORMAT_VERSION = 2
ROOT = Path(__file__).parent.parent
# The tests' time goes on compiling, which takes one core. Each test matches exactly one of these.
SHARDS = [
    ("tests/gpu", f"{file} and {dtype}")
    for file in (
        "TestCompiled",
        "test_kernels and not TestCompiled",
        "test_generation",
        "not test_kernels and not test_generation",
    )
    for dtype in ("bf16", "fp16", "not bf16 and not fp16")
]
# When the benchmark runs too.
_TESTS_SHARE = 0.35
# For the benchmark to start, and to end the case that it has begun.
_SLACK_SECONDS = 30


class Child:
    """A Python process whose output goes to a file."""

    def __init__(self, log: Path, *arguments: object, **environment: str) -> None:
        self._log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | environment,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def finish(self, deadline: float) -> dict:
        try:
            status: int | str = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            status = "out of time"
        return {"status": status, "log": self._log.read_text(errors="replace")[-6000:]}


def run_tests(shards: list[tuple[str, str]], folder: Path, deadline: float) -> dict:
    children = [
        Child(
            folder / f"{index}.log",
            *("pytest", file, "-q", "--tb=short", "-k", keyword, "-p", "no:cacheprovider"),
            *("-p", gpu_results.__name__, f"--basetemp={folder}/{index}"),
            **{"OMP_NUM_THREADS": "2", gpu_results.VARIABLE: f"{folder}/{index}.jsonl"},
        )
        for index, (file, keyword) in enumerate(shards)
    ]
    processes = [child.finish(deadline) for child in children]
    return gpu_results.read_results(sorted(folder.glob("*.jsonl"))) | {"processes": processes}


def run_module(name: str, options: list[object], folder: Path, deadline: float) -> dict:
    output = folder / f"{name}.json"
    child = Child(folder / f"{name}.log", f"benchmarks.{name}", "--output", output, *options)
    process = child.finish(deadline)
    return process | (json.loads(output.read_text()) if output.exists() else {})


def run_parts(args: argparse.Namespace, folder: Path, start: float) -> Iterator[tuple[str, dict]]:
    options = ["--folder", folder / "models", "--peft-seconds", 0.1 if args.toy else 4]
    options += (toy := ["--toy"] if args.toy else [])
    shards, deadline = [("tests/gpu", "")] if args.toy else SHARDS, start + args.seconds
    if args.only == "tests":
        yield "tests", run_tests(shards, folder, deadline)
        return
    # The benchmark's models are written while the tests run.
    writer = Child(folder / "writer.log", "benchmarks.gpu", "--write-only", *options)
    if args.only is None:
        yield "tests", run_tests(shards, folder, start + _TESTS_SHARE * args.seconds)
    writer.finish(deadline)
    yield "steps", run_module("gpu_steps", toy, folder, deadline)
    seconds = deadline - time.monotonic() - _SLACK_SECONDS
    options += ["--repeats", 1, "--seconds", seconds]
    yield "benchmark", run_module("gpu", options, folder, deadline)


def summary(tests: dict) -> str:
    failed, unfinished = tests["failed"], tests["unfinished"]
    counts = f"{tests['passed']} passed, {len(failed)} failed, {tests['skipped']} skipped"
    lines = [f"tests/gpu: {counts}, {len(unfinished)} unfinished", *failed]
    if any(process["status"] == "out of time" for process in tests["processes"]):
        lines.append("`make gpu-check-tests` gives them all the time, and reuses compiled kernels")
    return "\n  ".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=570, help="the limit for the whole run")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, on a CPU: tests this code")
    args = parser.parse_args()
    keep_local()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    start, statuses = time.monotonic(), []
    report: dict = {"format_version": FORMAT_VERSION, "passed": False}

    def save() -> None:
        report["seconds"] = time.monotonic() - start
        args.output.write_text(json.dumps(report, indent=1))

    save()
    with tempfile.TemporaryDirectory() as scratch:
        for name, part in run_parts(args, Path(scratch), start):
            report[name] = part
            statuses += [process["status"] for process in part.get("processes", [part])]
            save()
            print(summary(part) if name == "tests" else part["log"], flush=True)
    report["passed"] = all(status == 0 for status in statuses)
    save()
    verdict = "Passed" if report["passed"] else f"FAILED (the processes ended with {statuses})"
    print(f"{verdict} in {report['seconds']:.0f} s; the report is {args.output}")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
