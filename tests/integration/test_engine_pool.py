"""One `EnginePool` of two engines, on a real two-CPU Ray. The last tests break it, and end it."""

import gc
import time
from types import SimpleNamespace

import psutil
import pytest
import ray
from peft import get_peft_model_state_dict
from ray._private.internal_api import memory_summary

from raylora import AdapterError, ConfigError, EngineDeadError, EnginePool, RequestError, cause_of
from raylora.errors import EngineAsleepError
from raylora.pipeline.pool.dispatch import roll_call
from tests.support.faulty_actors import ObedientInAPool
from tests.support.parity import assert_exact
from tests.support.ray_cluster import ray_session  # noqa: F401
from tests.support.stage_jobs import generation_of, job_for
from tests.support.tiny import adapted, load_base, save_adapter

JOB = job_for("generate")


class Pool(EnginePool):
    _actor_class = ObedientInAPool


@pytest.fixture(scope="module")
def pool(ray_session):  # noqa: F811
    """It asks for every CPU, which would leave none for Ray Data's tasks."""
    settings = {"concurrency": 2, "num_cpus": 1, "batch_size": 2, "max_concurrent_batches": 2}
    with Pool(**JOB.arguments(return_token_ids=True), max_batch_retries=0, **settings) as pool:
        yield pool


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two PEFT models, each with the folder that PEFT saves of it."""
    models = [adapted(load_base(JOB.model), seed) for seed in (10, 11)]
    return [
        SimpleNamespace(model=model, folder=save_adapter(model, tmp_path_factory.mktemp("saved")))
        for model in models
    ]


def infer(pool, rows):
    return pool.infer(ray.data.from_items(rows, override_num_blocks=2))


def assert_ran_on(version, results, count):
    assert sorted(row["id"] for row in results) == list(range(count))
    assert len({(row["lora_name"], row["lora_digest"]) for row in results}) == 1
    for row in results:
        assert row["lora_name"] == row["model"]
        assert_exact(generation_of(row), JOB.model, version.folder)


def error_of(ds):
    with pytest.raises(ray.exceptions.RayError) as failure:
        ds.take_all()
    return cause_of(failure.value)


def eventually(holds):
    deadline = time.monotonic() + 90
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_for_both(pool):
    eventually(lambda: len(pool.stats()) == 2)


def test_calls_share_the_engines_and_equal_peft(pool, caplog):
    rows = [row | {"text_2": "unread"} for row in JOB.rows(20)]
    first, second = (infer(pool, rows).map(lambda row: row).take_all() for _ in range(2))
    JOB.assert_each_once(first, rows)
    JOB.assert_each_once(second, rows)
    assert len({row["pid"] for row in first + second}) == 2
    assert sum(stats.generated_tokens for stats in pool.stats()) == 2 * 20 * 4
    assert "'text_2' is ignored" in caplog.text
    assert pool.infer(ray.data.from_items(rows).filter(lambda row: False)).take_all() == []


def test_a_dataset_has_the_version_that_was_loaded_when_it_was_made(pool, versions):
    old, new = versions
    rows = JOB.rows(8, ["alice"])
    from_folder = infer(pool, rows)
    stale = pool.load_adapter("alice", old.model)
    on_old = infer(pool, rows)
    state_dict, config = get_peft_model_state_dict(new.model), new.model.peft_config["default"]
    pool.load_adapter("alice", state_dict, config)
    pool.unload_adapter(stale)
    on_new = infer(pool, rows)
    pool.unload_adapter("alice")

    # In one job, so that the engines have all three at once.
    tagged = (
        ds.map(lambda row, tag=tag: row | {"tag": tag})
        for tag, ds in enumerate([on_old, on_new, from_folder, infer(pool, rows)])
    )
    results = next(tagged).union(*tagged).take_all()
    by_tag = [[row for row in results if row["tag"] == tag] for tag in range(4)]
    assert_ran_on(old, by_tag[0], 8)
    assert_ran_on(new, by_tag[1], 8)
    JOB.assert_each_once(by_tag[2], rows)
    JOB.assert_each_once(by_tag[3], rows)
    assert stale.lora_path.endswith(by_tag[0][0]["lora_digest"])


def test_a_bad_adapter_is_refused_and_the_former_one_stays(pool, versions):
    good = versions[0]
    pool.load_adapter("policy", good.model)
    halved = {key: value[:, :2] for key, value in get_peft_model_state_dict(good.model).items()}
    with pytest.raises(AdapterError, match=r"^adapter policy") as failure:
        pool.load_adapter("policy", halved, good.model.peft_config["default"])
    assert type(failure.value) is AdapterError
    for name in ("", None, JOB.model):
        with pytest.raises(AdapterError, match="name"):
            pool.load_adapter(name, good.model)
    with pytest.raises(AdapterError, match="no adapter of that name"):
        pool.unload_adapter("polcy")
    assert_ran_on(good, infer(pool, JOB.rows(4, ["policy"])).take_all(), 4)


def test_a_bad_row_fails_its_job_and_not_the_pool(pool):
    unknown = error_of(infer(pool, JOB.rows(12, ["alice", "alice", "polcy"])))
    assert isinstance(unknown, AdapterError) and "model='polcy'" in str(unknown)
    assert isinstance(error_of(infer(pool, [{"model": None, "prompt": ""}])), RequestError)
    with pytest.raises(ConfigError, match="no 'model' column"):
        infer(pool, [{"prompt": "a"}])
    with pytest.raises(ConfigError, match="did you mean 'concurrency'"):
        EnginePool(JOB.model, concurency=2)
    JOB.assert_each_once(infer(pool, JOB.rows(4)).take_all(), JOB.rows(4))


def test_former_versions_leave_the_engines_and_the_object_store(pool, versions, request):
    # Python's own collections would hide a leak that takes many rounds to be undone.
    gc.disable()
    request.addfinalizer(gc.enable)
    stored = []
    for version in versions * 5:
        pool.load_adapter("policy", version.model)
        stored.append(pool._manifest.versions["policy"].weights.hex())
        infer(pool, JOB.rows(4, ["policy"])).take_all()

    def still_stored():
        objects = memory_summary(ray.get_runtime_context().gcs_address, line_wrap=False)
        return {each for each in stored if each in objects}

    eventually(lambda: len(still_stored()) <= 5)
    assert stored[-1] in still_stored()
    actors = pool._members.started
    eventually(lambda: ray.get([actor.versions_held.remote() for actor in actors]) == [1, 1])


def test_adapters_outlast_a_sleep(pool, versions):
    pool.load_adapter("policy", versions[0].model)
    pool.sleep()
    assert [stats.device_adapter_bytes for stats in pool.stats()] == [0, 0]
    assert isinstance(error_of(infer(pool, JOB.rows(1))), EngineAsleepError)
    pool.load_adapter("policy", versions[1].model)
    pool.wake_up()
    assert_ran_on(versions[1], infer(pool, JOB.rows(4, ["policy"])).take_all(), 4)


def test_a_killed_actor_loses_no_row_and_gets_the_adapters_again(pool, versions):
    pool.load_adapter("policy", versions[0].model)
    rows = JOB.rows(16, ["policy"])
    doomed, other = {row["pid"] for row in infer(pool, rows).take_all()}
    results = infer(pool, [row | {"fault": f"kill {doomed}"} for row in rows]).take_all()
    assert_ran_on(versions[0], results, 16)

    wait_for_both(pool)
    results = infer(pool, rows).take_all()
    assert_ran_on(versions[0], results, 16)
    assert len({row["pid"] for row in results} - {doomed, other}) == 1


def test_a_batch_that_keeps_killing_engines_fails_its_job_and_the_pool_recovers(pool, versions):
    pool.load_adapter("policy", versions[1].model)
    rows = JOB.rows(1, ["policy"])
    ds = infer(pool, [rows[0] | {"fault": "device"}])
    # Ray does not restart this one. It leaves the job one engine to kill.
    ray.kill(pool._members.started[0])
    eventually(lambda: roll_call(pool._members.started).dead)

    error = error_of(ds)
    assert isinstance(error, EngineDeadError)
    assert "died 1 time" in str(error) and "the device fell off the bus" in str(error)
    assert_ran_on(versions[1], infer(pool, rows).take_all(), 1)
    wait_for_both(pool)


def test_no_actor_outlives_the_pool(pool):
    ds = infer(pool, JOB.rows(8))
    processes = [psutil.Process(pid) for pid in {row["pid"] for row in ds.take_all()}]
    late = infer(pool, JOB.rows(8))
    pool.shutdown()

    assert len(processes) == 2
    eventually(lambda: not any(process.is_running() for process in processes))
    assert "materialize it while the pool is open" in str(error_of(late))
    with pytest.raises(EngineDeadError, match="has been shut down"):
        infer(pool, JOB.rows(1))
