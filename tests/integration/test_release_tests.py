"""The release tests' manifest and command, and their submission to a real Ray head."""

import json
import os
import shlex
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import ray
import yaml

from raylora.cli.main import build_parser as raylora_parser
from raylora.pipeline.local_ray import loopback_environment
from release_tests.__main__ import build_parser, main
from release_tests.manifest import CHECKOUT, load_tests
from release_tests.run import run_tests


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def jobs_address():
    """A head with the Jobs API and one more node, on loopback, with no GPU."""
    # Not `ray start`, which refuses to join a second node to a Ray that is kept on loopback.
    from ray.cluster_utils import Cluster

    port = free_port()
    head = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
    # A job's entrypoint is a shell command, whose `python` must be this one.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with patch.dict(os.environ, PATH=path, RAY_AUTH_MODE="token"), loopback_environment():
        ray._config.initialize("")  # Ray 2.60 has read RAY_AUTH_MODE already.
        cluster = Cluster(shutdown_at_exit=False)
        try:
            for name, role in {"head": head, "worker": {}}.items():
                cluster.add_node(
                    num_cpus=2,
                    num_gpus=0,
                    dashboard_agent_listen_port=free_port(),
                    # In one folder, the worker would unpack the upload over the running job's.
                    runtime_env_dir_name=f"{name}_runtime_resources",
                    **role,
                )
            yield f"http://127.0.0.1:{port}"
        finally:
            cluster.shutdown()  # Ends the processes that it started, by their ids.


def submit(address, folder, *arguments, **environment):
    output = folder / "results.json"
    finished = subprocess.run(
        [sys.executable, "-m", "release_tests", "submit", "--address", address, *arguments],
        cwd=CHECKOUT,
        env={**os.environ, "TEST_OUTPUT_JSON": str(output), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert output.exists(), finished.stdout
    return finished, json.loads(output.read_text())


@pytest.mark.timeout(900)
def test_the_smoke_run_passes_as_a_submitted_job(jobs_address, tmp_path):
    from release_tests.test_effects import MATRIX

    finished, report = submit(jobs_address, tmp_path, "--smoke")

    assert finished.returncode == 0, finished.stdout
    assert (report["success"], report["job_status"]) == (True, "SUCCEEDED")
    cases = report["tests"]["adapter_effects.any"]["cases"]
    covered = {word for name in cases for word in name.partition("[")[2][:-1].split("-")}
    assert covered == {word for case in MATRIX for word in case}
    for case in cases.values():
        assert case["distance_from_peft"] <= case["tolerance"] < case["distance_from_base"]
    (throughput,) = report["tests"]["two_node_throughput.any"]["cases"].values()
    assert (throughput["outcome"], throughput["nodes"]) == ("passed", 2)
    assert {m["perf_metric_type"] for m in report["perf_metrics"]} == {"THROUGHPUT", "LATENCY"}
    assert all(metric["perf_metric_value"] > 0 for metric in report["perf_metrics"])


def test_a_job_that_requires_a_missing_gpu_fails_and_so_does_the_command(jobs_address, tmp_path):
    # Ray's client would rather use RAY_ADDRESS than the address that it is given.
    elsewhere = {"RAY_ADDRESS": f"http://127.0.0.1:{free_port()}"}
    finished, report = submit(jobs_address, tmp_path, "--smoke", "two_node*.gpu", **elsewhere)

    assert finished.returncode == 1
    assert "this Ray cluster has no GPU" in finished.stdout
    assert (report["success"], report["job_status"]) == (False, "FAILED")
    assert report["tests"]["two_node_throughput.gpu"]["status"] == "failed"


def test_a_script_that_fails_or_overruns_fails_the_run():
    template = load_tests(smoke=True)[0]
    report = run_tests(
        [
            replace(template, name="slow", script="sleep 600", timeout=0.2),
            replace(template, name="bad", script="python -c 'raise SystemExit(3)'"),
            replace(template, name="good", script="python -c pass"),
        ],
        [],
    )
    statuses = {name: result["status"] for name, result in report["tests"].items()}
    assert statuses == {"slow": "timed out", "bad": "failed", "good": "passed"}
    assert not report["success"]


def test_list_applies_variations_and_smoke_overrides(capsys):
    assert main(["list", "adapter_effects.*", "--smoke"]) == 0
    anywhere, gpu = capsys.readouterr().out.splitlines()
    assert "900 s" in anywhere and anywhere.endswith("test_effects.py --smoke-test")
    assert "900 s" in gpu and gpu.endswith("test_effects.py --require-gpu --smoke-test")


def test_an_unknown_test_name_is_refused_with_the_nearest(capsys):
    assert main(["run", "adapter_effect.any"]) == 2
    assert "did you mean 'adapter_effects.any'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "parser"),
    [
        ("release_tests/anyscale/release_tests.yaml", build_parser),
        ("examples/anyscale_job.yaml", raylora_parser),
    ],
)
def test_anyscale_accepts_the_job_file_and_we_accept_its_command(file, parser):
    from anyscale.job.models import JobConfig

    job = JobConfig.from_yaml(str(CHECKOUT / file))

    arguments = parser().parse_args(shlex.split(job.entrypoint)[3:])
    assert (arguments.command, arguments.address) == ("run", "auto")


def test_anyscale_accepts_each_tests_cluster():
    from anyscale.compute_config.models import ComputeConfig

    for test in load_tests(smoke=False):
        settings = yaml.safe_load((test.working_dir / test.cluster_compute).read_text())
        assert ComputeConfig.from_dict(settings).worker_nodes[0].min_nodes == 2
