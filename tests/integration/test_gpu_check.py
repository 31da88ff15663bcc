"""`make gpu-check`'s code, at toy size on a CPU."""

import json
import os
import subprocess
import sys
import time

import pytest

from benchmarks.gpu_check import ROOT, Child, run_tests
from benchmarks.gpu_steps import CHOICES

NOT_NEEDED = ("ray", "pydantic", "numba", "llguidance", "openai", "sentence_transformers", "trl")


def check(folder, *options):
    """As on a machine that has only what the check is said to need."""
    hidden = f"import sys; sys.modules.update(dict.fromkeys({NOT_NEEDED}))"
    (folder / "sitecustomize.py").write_text(hidden)
    output = folder / "report.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--toy", "--output", output, *options]
    bare = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(folder)}
    run = subprocess.run(command, cwd=ROOT, env=bare, capture_output=True, text=True)
    report = json.loads(output.read_text())
    assert run.returncode == (not report["passed"]), run.stdout + run.stderr
    return report


def test_the_check_writes_a_whole_report(tmp_path):
    report = check(tmp_path)
    assert report["passed"], report
    assert report["tests"]["skipped"] > 100 and not report["tests"]["unfinished"]
    models = report["benchmark"]["models"]
    assert list(models["toy-bert"]["cases"]) == ["0", "2", "9 zipf"]
    assert list(models["toy"]["cases"]) == ["0", "2", "9 zipf", "0 top-p"]
    for name, model in models.items():
        assert model["check"]["from_peft"] < 1e-4 < model["check"]["from_base"]
        for case in model["cases"].values():
            assert case["graph_replays"] > 0 and case["share_of_roofline"] > 0
            assert case["peft"]["rows_timed"] > 0
        choices = report["steps"]["models"][name]
        assert list(choices) == list(CHOICES)
        assert all(min(each["microseconds"].values()) > 0 for each in choices.values())
    timed = {entry["kernel"] for entry in models["toy"]["kernels"]}
    assert timed >= {
        "lora_shrink",
        "lora_expand",
        "write_kv",
        "paged_attention",
        "rms_norm",
        "act_and_mul",
        "rope",
    }


def test_a_failing_test_is_named_in_the_report(tmp_path):
    file = tmp_path / "test_sample.py"
    file.write_text("def test_good(): pass\ndef test_bad(): assert 1 == 2\n")
    report = run_tests([(str(file), "")], tmp_path, time.monotonic() + 120)
    ((name, text),) = report["failed"].items()
    assert name.endswith("test_bad") and "1 == 2" in text
    assert report["passed"] == 1 and report["processes"][0]["status"] == 1


def test_results_survive_a_process_that_is_killed(tmp_path):
    file = tmp_path / "test_sample.py"
    file.write_text(
        "import os\n"
        "def test_good(): pass\n"
        "def test_bad(): assert 1 == 2\n"
        "def test_killed(): os.kill(os.getpid(), 9)\n"
        "def test_later(): pass\n"
    )
    report = run_tests([(str(file), "")], tmp_path, time.monotonic() + 120)
    assert report["processes"][0]["status"] == -9
    assert report["passed"] == 1 and "1 == 2" in str(report["failed"])
    assert [name.partition("::")[2] for name in report["unfinished"]] == [
        "test_killed",
        "test_later",
    ]


@pytest.mark.parametrize("part", ["tests", "benchmark"])
def test_a_part_runs_alone_and_reports_when_it_is_out_of_time(tmp_path, part):
    report = check(tmp_path, "--only", part, "--seconds", "0")
    assert report.keys() & {"tests", "benchmark"} == {part}
    assert not report["passed"] and "out of time" in str(report[part])


def test_a_process_that_overruns_is_ended(tmp_path):
    child = Child(tmp_path / "log", "timeit", "import time; time.sleep(600)")
    assert child.finish(time.monotonic())["status"] == "out of time"
