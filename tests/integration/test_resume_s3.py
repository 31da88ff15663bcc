"""A job's output and its state on an object store."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

from raylora import ConfigError
from tests.support.committed_jobs import NUM_ROWS, commit, committed, opened, results, run
from tests.support.committed_jobs import job as job


def test_on_an_object_store_the_newer_run_takes_over(bucket):
    uri = bucket.uri("jobs/out")
    with opened(uri) as older:
        older.parts.commit(results([0, 1, 2]))
        with opened(uri) as newer:
            # As if the older run's part had landed after the newer one looked.
            newer.parts.commit(results([2, 3, 4, 5]))
        with pytest.raises(ConfigError, match="another run has taken over"):
            older.parts.commit(results([3]))
    assert run(uri, input=bucket.put("in", {"in.csv": Path("in.csv").read_bytes()})) == 0
    assert committed(uri) == list(range(NUM_ROWS))


def test_one_file_on_an_object_store(bucket):
    uri = bucket.uri("out.parquet")
    commit(uri, [5, 3, 1], [0, 2, 4])
    assert (run(uri), run(uri)) == (0, 0)
    assert pq.read_table(uri)["prompt"].to_pylist() == [f"p{row}" for row in range(NUM_ROWS)]
