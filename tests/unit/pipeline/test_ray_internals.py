"""A Ray that lacks one of its private names loses one part of raylora, and says which."""

import importlib
import sys
from unittest.mock import MagicMock, Mock

import pytest
import ray
import ray.data

import raylora
from raylora import ConfigError
from raylora.pipeline import ray_internals


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.services.start_api_server",
        "ray._private.worker.connect",
        "ray._raylet.AuthenticationTokenLoader",
    ],
)
def test_local_ray_starts_nothing_without_the_names_that_keep_it_local(monkeypatch, name):
    monkeypatch.delattr(name)
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    cause = rf"local_ray needs .*{name.rpartition('.')[2]}, which Ray {ray.__version__} lacks"
    with pytest.raises(ConfigError, match=cause), raylora.local_ray():
        pass
    assert ray_internals.cluster_store()


def test_only_the_plugin_needs_rays_registry(monkeypatch):
    importlib.import_module("ray.data.llm")
    monkeypatch.delattr("ray.llm._internal.batch.processor.base.ProcessorBuilder")
    monkeypatch.delitem(sys.modules, "raylora.pipeline.plugin.processor", raising=False)
    with pytest.raises(ConfigError, match=r"ProcessorBuilder.*use raylora\.infer"):
        raylora.LoRAEngineProcessorConfig  # noqa: B018
    assert callable(raylora.infer) and callable(raylora.LoRAEngineStage)


def test_pacing_finds_rays_figures_and_does_without_them():
    from ray.data._internal.execution.interfaces.op_runtime_metrics import OpRuntimeMetrics
    from ray.data._internal.execution.operators.actor_pool_map_operator import _ActorPool

    pool = Mock(
        _ActorPool, **{"num_tasks_in_flight.return_value": 7, "current_size.return_value": 2}
    )
    operator = MagicMock(**{"get_autoscaling_actor_pools.return_value": [pool]})
    operator.metrics = OpRuntimeMetrics(operator)
    operator.metrics.num_tasks_submitted = 9
    assert ray_internals.job_progress(Mock(_topology=[operator])) == (9, 3)
    assert ray_internals.job_progress(object()) == (0, 0)


def test_a_death_is_reported_even_if_rays_account_cannot_be_read(monkeypatch):
    monkeypatch.delattr("ray._private.state.GlobalState._connect_and_get_accessor")
    assert ray.__version__ in ray_internals.worker_exit_detail("0" * 56)


def test_a_pool_does_without_the_names_that_only_save_time():
    assert hasattr(ray.data.Dataset, "_meta_count")
    assert ray_internals.known_row_count(object()) is None
    ray_internals.ask_again_for_a_budget(object())
