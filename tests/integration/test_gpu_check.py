"""`make gpu-check`'s code, at toy size on a CPU."""

import json
import os
import subprocess
import sys
import time

from benchmarks.gpu_check import ROOT, Child, run_tests


def test_the_check_writes_a_whole_report(tmp_path):
    output = tmp_path / "report.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--toy", "--output", output]
    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, cwd=ROOT, env=without_gpu, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

    report = json.loads(output.read_text())
    assert report["passed"] and report["tests"]["skipped"] > 100
    model = report["benchmark"]["models"]["toy"]
    assert model["check"]["from_peft"] < 1e-4 < model["check"]["from_base"]
    assert list(model["cases"]) == ["0 uniform", "3 uniform", "9 zipf"]
    for case in model["cases"].values():
        assert case["graph_replays"] > 0 and case["share_of_roofline"] > 0
        assert case["peft"]["rows_timed"] > 0
    timed = {entry["kernel"] for entry in model["kernels"]}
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


def test_a_process_that_overruns_is_ended(tmp_path):
    child = Child(tmp_path / "log", "timeit", "import time; time.sleep(600)")
    assert child.finish(time.monotonic())["status"] == "out of time"
