"""Runs release tests on a cluster, through the Ray Jobs API."""

import os
import shlex
import time
from collections.abc import Sequence

from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from raylora.errors import ConfigError
from release_tests.manifest import CHECKOUT
from release_tests.report import Report, report_in


def submit(address: str, run_arguments: Sequence[str]) -> tuple[int, Report]:
    """Upload this checkout, follow the job's log, and return its exit status and report."""
    client = _connect(address)
    job = client.submit_job(
        entrypoint=shlex.join(
            ["python", "-m", "release_tests", "run", "--address", "auto", *run_arguments]
        ),
        runtime_env={"working_dir": str(CHECKOUT), "excludes": [".git"]},
    )
    print(f"submitted {job} to {address}", flush=True)
    log = ""
    try:
        while True:
            # The status is read first, so the log that follows a final status is whole.
            info = client.get_job_info(job)
            shown, log = len(log), client.get_job_logs(job)
            print(log[shown:], end="", flush=True)
            if info.status.is_terminal():
                break
            time.sleep(1)
    except KeyboardInterrupt:
        client.stop_job(job)
        raise

    print(f"{job}: {info.status}")
    succeeded = info.status == JobStatus.SUCCEEDED
    report = report_in(log)
    if report is None:
        print(info.message)
        report = {"tests": {}, "perf_metrics": []}
    report |= {"success": succeeded, "job_id": job, "job_status": str(info.status)}
    # A job that was stopped, killed or never started has no exit status of its own to pass on.
    return 0 if succeeded else max(info.driver_exit_code or 1, 1), report


def _connect(address: str) -> JobSubmissionClient:
    # Ray prefers these to its argument, which would send the job to a cluster nobody named.
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    try:
        return JobSubmissionClient(address)
    except (ConnectionError, AuthenticationError, RuntimeError, ValueError) as error:
        raise ConfigError(f"cannot use the Ray Jobs API at {address}: {error}") from error
