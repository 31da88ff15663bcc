"""Real Rays for tests, each on loopback and each the test's own."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

ROOT = Path(__file__).parents[2]
OBJECT_STORE_BYTES = 200 * 2**20


@contextmanager
def _workers_import_tests():
    """Functions and classes defined in test modules reach the workers by name."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        yield


@contextmanager
def one_node(num_cpus=2, **init_kwargs):
    from raylora.pipeline.local_ray import local_ray

    with (
        _workers_import_tests(),
        local_ray(num_cpus, object_store_memory=OBJECT_STORE_BYTES, **init_kwargs) as context,
    ):
        yield context


@contextmanager
def several_nodes(**head_arguments):
    """A `ray.cluster_utils.Cluster` with its head started and this process connected to it."""
    import ray
    from ray.cluster_utils import Cluster

    from raylora.pipeline.local_ray import loopback_environment

    with _workers_import_tests(), loopback_environment():
        cluster = Cluster(shutdown_at_exit=False)
        try:
            cluster.add_node(include_dashboard=False, **head_arguments)
            ray.init(address=cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture(scope="module")
def ray_session():
    """A two-CPU Ray shared by a module's tests."""
    with one_node() as context:
        yield context
