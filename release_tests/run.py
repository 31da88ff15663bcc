"""Runs release tests from this process, one script after another."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from release_tests.manifest import ReleaseTest
from release_tests.report import OUTPUT_VARIABLE, Report

_CLEAN_UP_SECONDS = 30


def run_tests(tests: Sequence[ReleaseTest], script_flags: Sequence[str]) -> Report:
    results = {test.name: _run(test, script_flags) for test in tests}
    for name, result in results.items():
        print(f"{name}: {result['status']} in {result['seconds']:.0f} s")
    return {
        "success": all(result["status"] == "passed" for result in results.values()),
        "tests": results,
        "perf_metrics": [m for result in results.values() for m in result.get("perf_metrics", [])],
    }


def _run(test: ReleaseTest, script_flags: Sequence[str]) -> Report:
    program, *arguments = shlex.split(test.script)
    command = [sys.executable if program == "python" else program, *arguments, *script_flags]
    print(f"{test.name}: {shlex.join([program, *command[1:]])}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "output.json"
        environment = {**os.environ, OUTPUT_VARIABLE: str(output)}
        start = time.monotonic()
        script = subprocess.Popen(
            command, cwd=test.working_dir, env=environment, preexec_fn=_heed_interrupts
        )
        try:
            status = "passed" if script.wait(test.timeout) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            _stop(script)
        details = json.loads(output.read_text()) if output.exists() else {}
    details.pop("format_version", None)
    return {"status": status, "seconds": round(time.monotonic() - start, 1), **details}


def _heed_interrupts() -> None:
    """A shell's background job ignores SIGINT, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _stop(script: subprocess.Popen[bytes]) -> None:
    """Interrupt the script, so that it stops its own Ray, then end whatever it left."""
    root = psutil.Process(script.pid)
    family = [root, *root.children(recursive=True)]
    script.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        script.wait(_CLEAN_UP_SECONDS)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    script.wait()
