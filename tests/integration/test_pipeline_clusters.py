"""`infer` on clusters of awkward shapes. Each test starts its own."""

import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import ray

from raylora import infer
from raylora.pipeline.infer import add_stage
from raylora.pipeline.settings import PipelineSettings
from raylora.stage.settings import StageSettings
from tests.support.faulty_actors import HeldUntilTwo, StuckOnce
from tests.support.ray_cluster import OBJECT_STORE_BYTES, one_node, several_nodes
from tests.support.stage_jobs import job_for


def test_parquet_to_parquet_on_one_cpu_with_one_schema(tmp_path):
    job = job_for("generate")
    rows = job.rows(48)
    for index, row in enumerate(rows):
        # A file of good greedy rows, one of failures, and one of rows that sample.
        row["model"] = "nobody" if index // 16 == 1 else row["model"]
        row["sampling_params"] = {"temperature": 0.7 if index >= 32 else 0}
    (tmp_path / "in").mkdir()
    table = pa.Table.from_pylist(rows)
    for start in (0, 16, 32):
        pq.write_table(table.slice(start, 16), tmp_path / "in" / f"{start}.parquet")

    with one_node(num_cpus=1):
        ds = ray.data.read_parquet(str(tmp_path / "in"))
        ds = infer(ds, batch_size=4, **job.arguments(should_continue_on_error=True))
        ds.write_parquet(str(tmp_path / "out"))

    schemas = [pq.read_schema(path) for path in (tmp_path / "out").iterdir()]
    assert len(schemas) > 3 and all(schema.equals(schemas[0]) for schema in schemas)
    results = pq.read_table(tmp_path / "out").sort_by("id").to_pylist()
    assert [result["id"] for result in results] == list(range(48))
    job.assert_each_once(results[:16], rows[:16])
    assert all("nobody" in result["__inference_error__"] for result in results[16:32])
    assert [result["lora_name"] for result in results[32:]] == [row["model"] for row in rows[32:]]


def test_a_lost_node_loses_and_duplicates_nothing(tmp_path, monkeypatch, caplog):
    job = job_for("generate")
    rows = job.rows(40)
    stuck = tmp_path / "stuck"
    monkeypatch.setenv("FAULT_MARKER", str(stuck))
    quick_to_notice = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}

    with (
        ThreadPoolExecutor(1) as threads,
        several_nodes(num_cpus=0, _system_config=quick_to_notice) as cluster,
    ):
        doomed = cluster.add_node(num_cpus=1)
        ds = add_stage(
            ray.data.from_items(rows, override_num_blocks=1),
            StuckOnce,
            StageSettings(**job.arguments()),
            PipelineSettings(batch_size=4, max_concurrent_batches=2, group_by_adapter=False),
        )
        running = threads.submit(ds.take_all)
        while not (stuck.exists() or running.done()):
            time.sleep(0.1)
        cluster.remove_node(doomed, allow_graceful=False)
        while not ("Ray lost the node" in caplog.text or running.done()):
            time.sleep(0.1)
        replacement = cluster.add_node(num_cpus=1)
        results = running.result()

    job.assert_each_once(results, rows)
    nodes = {result["node"] for result in results}
    assert replacement.node_id in nodes and nodes <= {doomed.node_id, replacement.node_id}
    assert caplog.text.count(f"Ray lost the node {doomed.node_id[:8]}") == 1


def test_a_job_that_starts_before_the_workers_says_so_and_grows(tmp_path, monkeypatch, caplog):
    job = job_for("embed")
    rows = job.rows(64)
    monkeypatch.setenv("FAULT_MARKER", str(tmp_path))
    small = {"object_store_memory": OBJECT_STORE_BYTES}

    with ThreadPoolExecutor(1) as threads, several_nodes(num_cpus=0, **small) as cluster:
        ds = add_stage(
            ray.data.from_items(rows, override_num_blocks=1),
            HeldUntilTwo,
            StageSettings(**job.arguments(engine_kwargs={"adapter_refresh_seconds": 0})),
            PipelineSettings(batch_size=1, max_concurrent_batches=8),
        )
        assert "no worker node yet; the job waits" in caplog.text
        running = threads.submit(ds.take_all)
        first = cluster.add_node(num_cpus=1, **small)
        while not (any(tmp_path.iterdir()) or running.done()):
            time.sleep(0.1)
        second = cluster.add_node(num_cpus=1, **small)
        results = running.result()

    job.assert_each_once(results, rows)
    assert {result["node"] for result in results} == {first.node_id, second.node_id}
    assert len({result["pid"] for result in results}) == 2
    assert {result["refresh_seconds"] for result in results} == {0}
