"""A rank that dies, hangs or fails never hangs its engine, and never outlives it."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raylora import LLM, AsyncLLM, ConfigError, EngineDeadError, SamplingParams
from raylora.engine.parallel import watchdog
from tests.support.adapter_files import request
from tests.support.parallel import on_others, rank_of
from tests.support.quantized import edited
from tests.support.stage_jobs import GREEDY, job_for
from tests.support.steering import wait_until
from tests.support.tiny import make_adapter, tiny_model

LONG = SamplingParams(max_tokens=400, ignore_eos=True)


def ranks_under(process):
    def is_rank(child):
        with suppress(psutil.Error):
            return "raylora.engine.parallel.process" in child.cmdline()

    return list(filter(is_rank, process.children(recursive=True)))


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kill", "rank 1 was killed by SIGKILL"), ("suspend", "rank 1 has not answered for 1")],
)
def test_every_waiter_hears_of_a_lost_rank(fault, cause, tmp_path, caplog):
    """One row is in a step, and the other's adapter is being handed out."""
    adapter = make_adapter(tiny_model(), tmp_path, use_dora=True)

    async def outcome(llm, lora_request):
        async for output in llm.generate("Hi", LONG, str(lora_request), lora_request):
            return output

    async def main(llm):
        running = asyncio.ensure_future(outcome(llm, None))
        while not (llm.stats().steps or running.done()):
            await asyncio.sleep(0.001)
        getattr(rank, fault)()
        return await asyncio.gather(running, outcome(llm, request(adapter)), return_exceptions=True)

    with AsyncLLM(tiny_model(), tensor_parallel_size=2) as llm:
        rank = rank_of(llm)
        errors = asyncio.run(main(llm))
        wait_until(lambda: is_gone(rank))
        assert llm.errored
    assert [type(error) for error in errors] == [EngineDeadError] * 2
    assert all(cause in str(error) for error in errors) and cause in caplog.text


def fail_with(follower, how):
    def spin(*_, **__):
        while True:
            pass

    def fail(*_, **__):
        raise ValueError("a planted fault")

    follower.runner.model.layers.backbone.layers[1].forward = {"spin": spin, "fail": fail}[how]


@pytest.mark.parametrize(
    ("how", "cause"),
    [("spin", "rank 1 has not answered"), ("fail", "ValueError on rank 1: a planted fault")],
)
def test_a_rank_that_goes_wrong_within_a_step(how, cause, monkeypatch):
    with LLM(tiny_model(), tensor_parallel_size=2) as llm:
        rank = rank_of(llm)
        on_others(llm, fail_with, how)
        monkeypatch.setattr(watchdog, "STEPPING", watchdog.Patience(2, 2))
        with pytest.raises(EngineDeadError, match=cause):
            llm.generate("Hi", LONG)
        wait_until(lambda: is_gone(rank))


def relabel(follower):
    slots = follower.runner.model.slots
    slots[0] = replace(slots[0], digest="another")


def test_no_row_runs_unless_the_ranks_agree_on_its_digest(tmp_path):
    adapter = request(make_adapter(tiny_model(), tmp_path))
    with LLM(tiny_model(), tensor_parallel_size=2) as llm:
        llm.generate("Hi", lora_request=adapter)
        on_others(llm, relabel)
        with pytest.raises(EngineDeadError, match="disagree on the digests"):
            llm.generate("Hi", lora_request=adapter)


def test_a_start_that_fails_leaves_no_process(tmp_path):
    def without_a_weight(tensors):
        del tensors["model.layers.1.mlp.up_proj.weight"]

    model = edited(tiny_model(), tmp_path / "model", without_a_weight)
    before = ranks_under(psutil.Process())
    with pytest.raises(ConfigError, match=r"has no weights for layers\.1\.mlp\.up_proj"):
        LLM(model, tensor_parallel_size=2)
    assert ranks_under(psutil.Process()) == before


SCRIPT = """
import sys, threading, raylora

engines = []
def start():
    engines.append(raylora.LLM(sys.argv[1], tensor_parallel_size=2))

thread = threading.Thread(target=start)  # The ranks outlast it.
thread.start(), thread.join()
print(len(engines[0].generate("Hi")), "ray" in sys.modules, flush=True)
input()
"""


def test_a_plain_script_listens_on_loopback_and_takes_its_ranks_with_it(tmp_path):
    """It has no `__main__` guard. A rank that is stopped cannot notice anything by itself."""
    (tmp_path / "script.py").write_text(SCRIPT)
    words = [sys.executable, str(tmp_path / "script.py"), tiny_model()]
    with psutil.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == "1 False\n"
            (rank,) = ranks_under(script)
            sockets = script.net_connections() + rank.net_connections()
            rank.suspend()
        finally:
            script.kill()
    wait_until(lambda: is_gone(rank))
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_a_rank_that_is_killed_during_a_run_loses_and_repeats_no_row(tmp_path):
    job = job_for("generate")
    rows = job.rows(96)
    input, output = tmp_path / "in.parquet", tmp_path / "out"
    pq.write_table(pa.Table.from_pylist(rows), input)
    words = [sys.executable, "-m", "raylora", "run", str(input), str(output), "-tp", "2"]
    words += ["--model", job.model, "--adapters", str(job.root)]
    words += ["--sampling-params", json.dumps(GREEDY)]
    words += ["--batch-size", "8", "--max-num-seqs", "2", "--commit-seconds", "0"]

    with psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            while not any(rank.net_connections() for rank in ranks_under(run)):
                assert run.poll() is None, run.stdout.read()
                time.sleep(0.2)
            (first,) = ranks_under(run)
            # It runs a quarter of the time, so that most rows are left at the first commit.
            while not list(output.glob("*.parquet")):
                first.resume()
                time.sleep(0.05)
                first.suspend()
                time.sleep(0.15)
            first.kill()
            while not (second := set(ranks_under(run)) - {first}):
                assert run.poll() is None, "the engine was not started again"
                time.sleep(0.2)
            said, _ = run.communicate()
        finally:
            if run.poll() is None:
                run.terminate()
    assert run.returncode == 0, said
    job.assert_each_once(pq.read_table(output).to_pylist(), rows)
    wait_until(lambda: all(map(is_gone, second)))
