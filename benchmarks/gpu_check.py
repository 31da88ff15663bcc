"""Runs tests/gpu and a short GPU benchmark, with no Ray and no downloads, into one JSON report."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from raylora.local_only import keep_local

FORMAT_VERSION = 1
ROOT = Path(__file__).parent.parent
# The tests' time goes on compiling, which takes one core. Each test matches exactly one of these.
SHARDS = [
    ("tests/gpu", f"{file} and {dtype}")
    for file in ("test_kernels", "not test_kernels")
    for dtype in ("bf16", "fp16", "not bf16 and not fp16")
]
_TESTS_SHARE = 0.4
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
            *(f"--junitxml={folder}/{index}.xml", f"--basetemp={folder}/{index}"),
            OMP_NUM_THREADS="2",
        )
        for index, (file, keyword) in enumerate(shards)
    ]
    report: dict = {"passed": 0, "skipped": 0, "failed": {}}
    report["processes"] = [child.finish(deadline) for child in children]
    for results in folder.glob("*.xml"):
        for case in ElementTree.parse(results).iter("testcase"):
            if faults := [*case.iter("failure"), *case.iter("error")]:
                name = f"{case.get('classname')}::{case.get('name')}"
                report["failed"][name] = (faults[0].text or "")[-2000:]
            else:
                report["passed" if case.find("skipped") is None else "skipped"] += 1
    return report


def run_benchmark(options: list[object], folder: Path, deadline: float) -> dict:
    output, seconds = folder / "benchmark.json", deadline - time.monotonic() - _SLACK_SECONDS
    child = Child(
        folder / "benchmark.log",
        *("benchmarks.gpu", "--output", output, "--repeats", 1, "--seconds", seconds),
        *options,
    )
    process = child.finish(deadline)
    return process | (json.loads(output.read_text()) if output.exists() else {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=465, help="the limit for the whole run")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, on a CPU: tests this code")
    args = parser.parse_args()
    keep_local()
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        options = ["--folder", folder / "models", "--peft-seconds", 0.1 if args.toy else 4]
        options += ["--toy"] if args.toy else []
        # The benchmark's models are written while the tests run.
        writer = Child(folder / "writer.log", "benchmarks.gpu", "--write-only", *options)
        shards = [("tests/gpu", "")] if args.toy else SHARDS
        tests = run_tests(shards, folder, start + _TESTS_SHARE * args.seconds)
        writer.finish(start + args.seconds)
        benchmark = run_benchmark(options, folder, start + args.seconds)
    statuses = [process["status"] for process in (*tests["processes"], benchmark)]
    passed = all(status == 0 for status in statuses)
    seconds = time.monotonic() - start
    report = {"format_version": FORMAT_VERSION, "passed": passed, "seconds": seconds}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(report | {"tests": tests, "benchmark": benchmark}, indent=1))

    print(benchmark["log"])
    counts = f"{tests['passed']} passed, {len(tests['failed'])} failed, {tests['skipped']} skipped"
    print(f"tests/gpu: {counts}", *tests["failed"], sep="\n  ")
    verdict = "Passed" if passed else f"FAILED (the processes ended with {statuses})"
    print(f"{verdict} in {seconds:.0f} s; the report is {args.output}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
