"""Jobs that a release began, killed halfway, are finished by this version."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from raylora.cli.main import main
from tests.support.parity import reference
from tests.support.ray_cluster import ROOT, one_node

# The command that wrote them. Each has a result for rows 0 to 5, and row 1 is malformed.
FLAGS = ["--model", "model", "--temperature", "0", "--max-tokens", "4", "--logprobs", "1"]
FLAGS += ["--sampling-params", '{"ignore_eos": true}']
NAMES = ["adapters/alice", "adapters/bob", None]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released") / "job"
    shutil.copytree(ROOT / "tests/released/job-format-1", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with one_node():
            yield folder


def finish(output, capsys):
    assert main(["run", "rows.jsonl", output, *FLAGS, "--json"]) == 1
    summary = json.loads(capsys.readouterr().out)
    assert (summary["rows"], summary["failed_rows"], summary["this_run"]["rows"]) == (12, 1, 6)
    # One digest for each name, so the old rows' digests are today's.
    assert sorted(str(each["name"]) for each in summary["adapters"]) == sorted(map(str, NAMES))


def assert_whole(job, rows):
    assert [row["id"] for row in rows] == list(range(12))
    assert all(row.keys() == rows[0].keys() for row in rows)
    assert "prompt must be text" in rows.pop(1)["__inference_error__"]
    base = reference(job / "model", None)
    for row in rows:
        name = NAMES[row["id"] % 3]
        assert (row["lora_name"], row["input_finish_reason"]) == (name, "mine")
        prompt = AutoTokenizer.from_pretrained(job / "model")(f"row {row['id']} says café")[
            "input_ids"
        ]
        tokens, logprob = row["generated_tokens"], row["logprobs"][-1][0]["logprob"]
        own, plain = (
            float(each.logprobs(prompt + tokens[:-1])[-1, tokens[-1]])
            for each in (reference(job / "model", name and job / name), base)
        )
        assert logprob == pytest.approx(own, abs=1e-3)
        assert name is None or logprob != pytest.approx(plain, abs=3e-3)


def test_a_folder_is_finished_to_one_schema(job, capsys):
    (old,) = job.glob("results/*.parquet")
    kept = pq.read_table(old)
    finish("results", capsys)
    schemas = [pq.read_schema(part) for part in job.glob("results/*.parquet")]
    assert len(schemas) > 1 and all(schema.equals(schemas[0]) for schema in schemas)
    table = pq.read_table("results").sort_by("__row__")
    assert table.select(kept.column_names)[:6].equals(kept)
    assert_whole(job, table.to_pylist())


def test_one_file_is_finished(job, capsys):
    finish("results.jsonl", capsys)
    rows = [json.loads(line) for line in (job / "results.jsonl").read_text().splitlines()]
    assert [row["extra"] for row in rows[4:8]] == [{"j": "x"}, {"k": 5}, {"j": "x"}, {"k": 7}]
    assert_whole(job, rows)
