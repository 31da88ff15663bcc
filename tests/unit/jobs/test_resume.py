"""A job's output and its state, with results committed by hand. None of this starts Ray."""

import errno
import json
import os
import queue
import random
import resource
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raylora.cli.main import main
from raylora.jobs.inputs.reading import ROW
from raylora.jobs.resume import output as output_module
from raylora.jobs.resume.committer import Committer
from raylora.jobs.resume.summary import has_failed
from raylora.jobs.writing.order import in_row_order
from raylora.stage.schema import ERROR_COLUMN
from tests.support.committed_jobs import (
    NUM_ROWS,
    RayWanted,
    commit,
    committed,
    opened,
    results,
    run,
)
from tests.support.committed_jobs import job as job


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("*.parquet")}


def test_progress_is_what_the_parts_hold():
    commit("out", [4, 1], [2], errors={2: "AdapterError: gone"})
    Path("out/_raylora/left-by-a-kill.tmp").write_bytes(b"PAR1 half")
    assert committed() == [1, 2, 4]
    with opened() as owned:
        pending, summary = owned.parts.progress(NUM_ROWS)
    assert pending.nonzero()[0].tolist() == [0, 3, 5]
    assert (summary.rows, summary.failed_rows, summary.generated_tokens) == (3, 1, 6)
    assert not list(Path("out/_raylora").glob("*.tmp"))
    with pytest.raises(RayWanted):
        run()


def test_a_rerun_after_success_adds_nothing(capsys):
    commit("out", range(NUM_ROWS))
    before = snapshot("out")
    shutil.copytree("model", "elsewhere")
    shutil.copy("in.csv", "copy.csv")
    # Copies, and settings that bear only on speed, are the same job.
    flags = ["--model", "elsewhere", "--max-num-seqs", "2", "--batch-size", "1", "--retry-failed"]
    assert run("out", *flags, input="copy.csv") == 0
    assert snapshot("out") == before
    assert "Nothing was left to compute" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "edit", "difference"),
    [
        ([], "in.csv", "the input file in.csv has changed"),
        ([], "model/model.safetensors", "/model has changed"),
        ([], "adapters/alice/adapter_model.safetensors", "the adapter 'alice' has changed"),
        (["--temperature", "0"], None, "sampling_params.temperature was not set and is 0.0"),
        (["--task", "embed"], None, "task was 'generate' and is 'embed'"),
        (["--quantization", "int8"], None, "quantization was not set and is 'int8'"),
        (["--dtype", "bfloat16"], None, "dtype was 'auto' and is 'bfloat16'"),
        (["--quantization", "bitsandbytes"], None, "quantization was not set and is 'bitsandb"),
        (["--prompt-column", "model", "--model-column", "prompt"], None, "input.columns was {}"),
        (["--adapters", "."], None, "adapters was '"),
        (["--lora-module", "alice=./model"], None, "the adapter 'alice' can no longer be read"),
    ],
)
@pytest.mark.parametrize("rows", [[0, 1], range(NUM_ROWS)], ids=["stopped", "finished"])
def test_another_job_is_refused_with_the_difference(capsys, rows, flags, edit, difference):
    commit("out", rows)
    before = snapshot("out")
    if edit:
        Path(edit).write_text(Path(edit).read_text().replace("a", "b"))
    assert run("out", *flags) == 2
    assert difference in capsys.readouterr().err
    assert snapshot("out") == before


def test_a_job_that_committed_nothing_leaves_no_claim():
    commit("out")
    with pytest.raises(RayWanted):
        run("out", "--temperature", "0")


def test_rows_of_a_changed_adapter_can_be_redone():
    commit("out", range(NUM_ROWS), errors={3: "RequestError: too long"})
    Path("adapters/alice/adapter_model.safetensors").write_text("retrained")
    with pytest.raises(RayWanted):
        run("out", "--redo-changed-adapters")
    assert committed() == [3]


def test_a_retry_that_is_stopped_loses_no_good_row(monkeypatch, capsys):
    commit("out", [0, 1], [2], [3, 4, 5], errors=dict.fromkeys([1, 2, 4], "AdapterError: gone"))
    assert run() == 1
    replace = os.replace

    def fail_on_the_last_part(source, target):
        if "part-000002" in target:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail_on_the_last_part)
        assert run("out", "--retry-failed") == 2
    assert "No space left on device" in capsys.readouterr().err
    assert committed() == [0, 3, 4, 5]
    with pytest.raises(RayWanted):
        run("out", "--retry-failed")
    assert committed() == [0, 3, 5]


def test_a_write_that_the_disk_cuts_short_leaves_nothing():
    commit("out", [0])
    table, limits = results([1, 2]), resource.getrlimit(resource.RLIMIT_FSIZE)
    with opened() as owned, pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            owned.parts.commit(table)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert committed() == [0]
    assert not list(Path("out").rglob("*.tmp"))


def test_a_second_run_on_a_disk_is_refused(capsys):
    with opened() as first:
        assert run() == 2
        first.parts.commit(results([0]))
    assert "another run is writing to out" in capsys.readouterr().err
    assert committed() == [0]


@pytest.mark.parametrize(
    ("output", "existing"),
    [
        ("out", "out/part-000000-aa.parquet"),
        ("out", "out"),
        ("out.jsonl", "out.jsonl"),
        ("out.parquet", "out.parquet/0.parquet"),
    ],
)
def test_an_unrelated_output_is_left_alone(capsys, output, existing):
    Path(existing).parent.mkdir(exist_ok=True)
    Path(existing).write_text("mine")
    before = sorted(Path().rglob("*"))
    assert run(output) == 2
    assert "is not this job's output" in capsys.readouterr().err
    assert (Path(existing).read_text(), sorted(Path().rglob("*"))) == ("mine", before)


def test_one_file_is_in_input_order_and_stays_the_users(capsys, monkeypatch):
    monkeypatch.setattr(output_module, "_WINDOW_BYTES", 300)
    commit("out.jsonl", [5, 0], [3], [4, 1, 2])
    assert not Path("out.jsonl").exists()
    assert run("out.jsonl") == 0
    text = Path("out.jsonl").read_text()
    rows = list(map(json.loads, text.splitlines()))
    assert [row["prompt"] for row in rows] == [f"p{row}" for row in range(NUM_ROWS)]
    assert ROW not in rows[0]
    assert not snapshot(".out.jsonl.raylora")
    assert (run("out.jsonl"), run("out.jsonl", "--n", "2")) == (0, 2)
    assert Path("out.jsonl").read_text() == text

    Path("out.jsonl").write_text("edited")
    assert run("out.jsonl") == 2
    assert "is not this job's output" in capsys.readouterr().err
    Path("out.jsonl").unlink()
    with pytest.raises(RayWanted):
        run("out.jsonl", "--n", "2")


@pytest.mark.parametrize("step", range(6))
def test_publishing_one_file_can_stop_at_any_write(monkeypatch, step):
    commit("out.parquet", [5, 0, 3], [4, 1, 2])
    replace, steps = os.replace, iter(range(100))

    def replace_then_stop(source, target):
        replace(source, target)
        if next(steps) == step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_then_stop)
        assert run("out.parquet") == 130
    assert run("out.parquet") == 0
    assert pq.read_table("out.parquet")["prompt"].to_pylist() == [f"p{n}" for n in range(NUM_ROWS)]


def test_one_file_with_failed_rows_keeps_what_a_retry_needs():
    commit("out.jsonl", range(NUM_ROWS), errors={2: "AdapterError: gone"})
    assert (run("out.jsonl"), run("out.jsonl")) == (1, 1)
    with pytest.raises(RayWanted):
        run("out.jsonl", "--retry-failed")
    assert len(Path("out.jsonl").read_text().splitlines()) == NUM_ROWS
    commit("out.jsonl", [2])
    assert run("out.jsonl") == 0
    lines = Path("out.jsonl").read_text().splitlines()
    assert [json.loads(line)[ERROR_COLUMN] for line in lines] == [""] * NUM_ROWS


def test_ordering_any_parts():
    rows = list(range(500))
    random.Random(0).shuffle(rows)
    tables = [pa.table({ROW: rows[at : at + 37]}) for at in range(0, 500, 37)]
    windows = list(in_row_order(tables, tables[0].schema, 64, None))
    assert max(map(len, windows)) == 64
    assert pa.concat_tables(windows)[ROW].to_pylist() == sorted(rows)


FORMAT_1 = """{
 "format": 1,
 "raylora": "0.1.0",
 "identity": {
  "input": {
   "name": "in.csv",
   "files": [{"name": "in.csv", "partition": {}, "rows": 6,
              "sha256": "ee30414faf1ea5be7bfaaed6a03292c303b476252518ddf8afff0f9e83cab322"}]
  },
  "model": {"name": "/data/model",
            "content": "sha256:67e566ce39b3c889942a7048281a059c23e2372f81a07246a5eac8bd213cb2be"},
  "settings": {
   "task": "generate", "adapters": null, "require_adapter": false,
   "input.format": null, "input.encoding": null, "input.delimiter": null, "input.quoting": true,
   "input.columns": {}, "input.param_columns": {},
   "dtype": "auto", "max_model_len": null, "seed": null, "revision": null, "tokenizer": null,
   "trust_remote_code": false, "sampling_params.max_tokens": 8
  },
  "lora_modules": {}
 },
 "written": ["5f10e60dd5f8a5e21a05e6054b0c90183b95739c21a6710c29384113c2e57bb6"],
 "published": {
  "rows": 6, "failed_rows": 1, "input_tokens": 10, "generated_tokens": 40,
  "adapters": [{"name": null, "digest": null, "rows": 5}],
  "failures": [{"cause": "RequestError: x", "rows": 1, "first_row": 2,
                "example": "RequestError: x"}]
 }
}"""


def test_state_of_format_1_opens_and_a_later_format_is_refused(capsys):
    Path(".out.jsonl.raylora").mkdir()
    Path(".out.jsonl.raylora/job.json").write_text(FORMAT_1)
    Path("out.jsonl").write_text("results\n")
    command = ["run", "in.csv", "out.jsonl", "--model", "model", "--max-tokens", "8", "--json"]
    assert main(command) == 1
    assert json.loads(capsys.readouterr().out).items() >= json.loads(FORMAT_1)["published"].items()
    Path(".out.jsonl.raylora/job.json").write_text(FORMAT_1.replace('"format": 1', '"format": 2'))
    assert main(command) == 2
    assert "has format 2" in capsys.readouterr().err


def test_a_damaged_part_is_named(capsys):
    commit("out", [0, 1])
    [part] = snapshot("out")
    part.write_bytes(part.read_bytes()[:100])
    assert run() == 2
    assert f"{part} is damaged" in capsys.readouterr().err


def test_results_are_committed_without_waiting_for_more_and_on_the_way_out():
    parts = queue.Queue()
    with pytest.raises(KeyboardInterrupt), Committer(parts.put, longest_wait=60) as committer:
        for row in (0, 1):
            committer.add(pa.table({ROW: [row]}))
            assert parts.get(timeout=60)[ROW].to_pylist() == [row]
        committer.add(pa.table({ROW: [2]}))
        raise KeyboardInterrupt
    assert parts.get_nowait()[ROW].to_pylist() == [2]


def test_a_failed_commit_ends_the_run():
    def commit(table):
        raise OSError(errno.ENOSPC, "full")

    with pytest.raises(OSError, match="full"), Committer(commit, longest_wait=60) as committer:
        committer.add(pa.table({ROW: [0]}))


def test_the_summary_of_2000_adapters_fits_a_screen_and_shows_text_as_text(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr("raylora.jobs.job.changed_adapters", lambda *arguments: {})
    Path("in.csv").write_text("model,prompt\n" + "a,x\n" * 2500)
    names = ["[/bold]\x1b]0;title\x07"] * 2 + [f"tenant-{number}" for number in range(1999)]
    errors = {
        row: f"AdapterError: adapter /adapters/t{row}: no such folder"
        if row % 5
        else f"RequestError: in.csv, line {row}: not [red]{row}\x1b[2J"
        for row in range(2001, 2500)
    }
    with opened() as owned:
        owned.parts.commit(results(range(2500), errors, names))
    assert run() == 1
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) < 40
    for text in (
        "2,001 succeeded",
        "(1,980 more)",
        r"[/bold]\x1b]0;title\x07",
        r"[red]2005\x1b[2J",
    ):
        assert text in shown
    assert "\x07" not in shown
    assert "\x1b[2J" not in shown
    saved = json.loads(Path("out/_raylora/summary.json").read_text())
    assert len(saved["adapters"]) == 2000
    assert [(each["rows"], each["first_row"]) for each in saved["failures"]] == [
        (400, 2001),
        (99, 2005),
    ]
    assert sum(has_failed(pq.read_table("out")).to_pylist()) == 499


@pytest.mark.parametrize("output", ["out", "out.parquet"])
def test_an_empty_input_gives_an_empty_output(output):
    Path("in.csv").write_text("model,prompt\n")
    assert (run(output), run(output)) == (0, 0)
    assert pq.read_table(output)["generated_text"].to_pylist() == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone.csv", "out"], "the input gone.csv does not exist"),
        (["in.csv", "out.xls"], "ends in one of .parquet, .jsonl, .csv"),
        ([".", "out"], "is inside the input"),
        (["in.csv", "out", "--n", "100000"], "n must be from 1 to 4096"),
        (["in.csv", "out", "--sampling-params", '{"temprature": 0}'], "did you mean 'temperature'"),
        (["in.csv", "out", "--engine-kwargs", "{oops"], "--engine-kwargs is not valid JSON"),
        (["in.csv", "out", "--n", "2", "--sampling-params", '{"n": 3}'], "two values"),
        (["in.csv", "out", "--task", "embed", "--max-tokens", "1"], "no meaning"),
        (["in.csv", "out", "--model-column", "tenant"], "no column named 'tenant'"),
        (["in.csv", "out", "--prompt-column", "model", "--require-adapter"], "--model-column"),
        (["in.csv", "out", "--param-column", "max_token"], "did you mean 'max_tokens'"),
        (["in.csv", "out", "--batch-size", "0"], "batch_size must be"),
        (["\x1b[2J.csv", "out"], r"the input \x1b[2J.csv"),
    ],
)
def test_what_cannot_run_is_one_line_and_status_2(capsys, arguments, cause):
    assert main(["run", *arguments, "--model", "model"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not Path("out").exists()


def test_rows_of_an_adapter_that_cannot_be_read_are_never_discarded():
    commit("out", [0, 1])
    shutil.move("adapters/alice", "elsewhere")
    with pytest.raises(RayWanted):
        run("out", "--redo-changed-adapters")
    assert committed() == [0, 1]


def test_a_local_ray_does_not_wait_for_an_accelerator(capsys):
    assert run("out", "--accelerator-type", "A10G") == 2
    assert "--address" in capsys.readouterr().err
