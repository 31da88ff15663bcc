"""`raylora run` when its Ray dies under it. Each test has a Ray of its own to lose."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raylora import ConfigError, RayLoRAError
from raylora.pipeline.connect import connect
from tests.support.stage_jobs import GREEDY, job_for


def named(name, processes):
    def has_name(process):
        with suppress(psutil.NoSuchProcess):
            return process.name() == name

    (process,) = filter(has_name, processes)
    return process


@pytest.fixture(autouse=True)
def no_ray_here():
    """`connect` would use it."""
    assert not ("ray" in sys.modules and sys.modules["ray"].is_initialized())


def test_a_killed_raylet_is_status_2_with_the_cause_and_the_results_so_far(tmp_path):
    job = job_for("generate")
    rows = job.rows(5000)
    input, output = tmp_path / "in.parquet", tmp_path / "out"
    pq.write_table(pa.Table.from_pylist(rows), input)
    words = ["run", input, output, "--model", job.model, "--adapters", job.root]
    words += ["--sampling-params", json.dumps(GREEDY), "--chat-template-kwargs", '{"a": 1}']
    words += ["--batch-size", "8", "--max-num-seqs", "1", "--commit-seconds", "0"]

    command = psutil.Popen(
        [sys.executable, "-m", "raylora", *words], stderr=subprocess.PIPE, text=True
    )
    try:
        # Long enough for the engine's warning to arrive.
        while len(list(output.glob("*.parquet"))) < 20:
            assert command.poll() is None, command.stderr.read()
            time.sleep(0.05)
        its_ray = command.children(recursive=True)
        named("raylet", its_ray).kill()
        _, said = command.communicate(timeout=120)
    finally:
        with suppress(psutil.NoSuchProcess):
            command.kill()

    assert command.returncode == 2, said
    assert "raylet" in said.splitlines()[-1] and "Traceback" not in said
    assert said.count("chat_template_kwargs is ignored") == 1
    saved = pq.read_table(output).to_pylist()
    assert 0 < len(saved) < len(rows) and f"{len(saved):,} of 5,000 rows are saved" in said
    job.assert_exact(saved[0], saved[0]["model"])


def test_a_killed_gcs_is_named_without_waiting_for_ray_to_miss_it():
    others = set(psutil.Process().children(recursive=True))
    with connect(None, verbose=False) as infer_stream:
        named("gcs_server", set(psutil.Process().children(recursive=True)) - others).kill()
        with pytest.raises(RayLoRAError, match=r"Ray's GCS died \(signal 9\).*gcs_server.out"):
            next(infer_stream(list, 1, model="/no/such/model"))


class EndsItsReader:
    """Ends the process that unpickles it, as Ray's C++ ends a driver."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_driver_that_ends_with_status_1_is_an_error_and_takes_its_ray_along(capfd):
    others = set(psutil.Process().children(recursive=True))
    with connect("local", verbose=False) as infer_stream:
        raylet = named("raylet", set(psutil.Process().children(recursive=True)) - others)
        with pytest.raises(RayLoRAError, match=r"Ray ended its driver \(status 1\).*logs are in /"):
            next(infer_stream(EndsItsReader(), 1))
    with suppress(psutil.NoSuchProcess):
        while raylet.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    assert capfd.readouterr() == ("", "")


def test_a_client_address_is_refused():
    with (
        pytest.raises(ConfigError, match="cannot run Ray Data"),
        connect("ray://127.0.0.1:1", False),
    ):
        pass
