"""The release tests' flags, the Ray that they run on, and their report."""

from contextlib import ExitStack, contextmanager

import pytest
import ray
from ray.cluster_utils import Cluster

from raylora.pipeline.local_ray import local_ray, loopback_environment
from release_tests.report import write_report


def pytest_addoption(parser):
    group = parser.getgroup("release tests")
    group.addoption("--smoke-test", action="store_true", help="run the short form")
    group.addoption("--require-gpu", action="store_true", help="fail if the cluster has no GPU")
    group.addoption("--ray-address", help="use this running Ray, not a new local one")
    group.addoption(
        "--dtype",
        default="auto",
        choices=["auto", "float32", "float16", "bfloat16"],
        help="the engine's dtype in test_effects.py",
    )


@contextmanager
def connected(address):
    ray.init(address=address)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield
    finally:
        ray.shutdown()


@contextmanager
def two_local_nodes():
    """Two raylets on this machine. They share its cores, and take a GPU each if it has two."""
    import torch

    gpus = min(torch.cuda.device_count() // 2, 1)
    with loopback_environment(), ExitStack() as stack:
        cluster = Cluster(shutdown_at_exit=False)
        stack.callback(cluster.shutdown)
        for node in range(2):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("CUDA_VISIBLE_DEVICES", str(node) if gpus else "")
                cluster.add_node(num_cpus=2, num_gpus=gpus, include_dashboard=False)
        with connected(cluster.address):
            yield


def count_gpus(config):
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if not gpus and config.getoption("--require-gpu"):
        pytest.fail("--require-gpu was given, and this Ray cluster has no GPU", pytrace=False)
    return gpus


@pytest.fixture(scope="module")
def gpus(pytestconfig):
    """Connects to a Ray, and gives its number of GPUs."""
    address = pytestconfig.getoption("--ray-address")
    with connected(address) if address else local_ray():
        yield count_gpus(pytestconfig)


@pytest.fixture(scope="module")
def gpus_of_two_nodes(pytestconfig):
    """The same, but a Ray started here has two nodes."""
    address = pytestconfig.getoption("--ray-address")
    with connected(address) if address else two_local_nodes():
        yield count_gpus(pytestconfig)


def pytest_terminal_summary(terminalreporter):
    """Write each case's outcome, with what it gave to `record_property`."""
    cases, metrics = {}, []
    for outcome in ("passed", "skipped", "failed", "error"):
        for case in terminalreporter.getreports(outcome):
            recorded = dict(getattr(case, "user_properties", []))
            metrics += recorded.pop("perf_metrics", [])
            cases[case.nodeid.rpartition("::")[2]] = {"outcome": outcome, **recorded}
    for metric in metrics:
        terminalreporter.line(f"{metric['perf_metric_name']}: {metric['perf_metric_value']:.1f}")
    write_report({"cases": cases, "perf_metrics": metrics})
