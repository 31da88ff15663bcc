"""An engine keeps one OpenMP team: with more, every kernel launch has to wake its workers."""

import subprocess
import sys

import pytest

from raylora.kernels.openmp import parallel_entry
from tests.support.tiny import make_adapter, tiny_model

# Prints how many native threads an engine has after a run, for a given size of team.
PROGRAM = """
import sys, threading, time, psutil, torch
from raylora import LLM, LoRARequest, SamplingParams

team, model, *adapters = sys.argv[1:]
torch.set_num_threads(int(team))
with LLM(model, device="cpu", num_threads=int(team)) as llm:
    torch.ones(1 << 20).sum()
    requests = [LoRARequest(path, 1, path) for path in adapters]
    llm.generate([{"prompt_token_ids": [5, 6]}] * len(requests), SamplingParams(), requests)
    time.sleep(0.5)
    print(psutil.Process().num_threads() - threading.active_count())
"""


@pytest.mark.skipif(parallel_entry() is None, reason="this torch has no OpenMP")
def test_only_the_stepping_thread_keeps_a_team(tmp_path):
    adapters = [make_adapter(tiny_model(), tmp_path / str(i), seed=i, r=1024) for i in range(3)]

    def threads(team):
        command = [sys.executable, "-c", PROGRAM, str(team), tiny_model(), *adapters]
        return int(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    # Each further member is a thread in the team, and may be one in torch's other pool.
    assert threads(6) - threads(2) <= 2 * 4


FORKING = """
import os, signal, sys, torch

torch.set_num_threads(2)
torch.ones(1 << 20).sum()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(240)
torch.set_num_threads(1)
from raylora import LLM, SamplingParams

with LLM(sys.argv[1], device="cpu") as llm:
    (output,) = llm.generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True))
print(len(output.outputs[0].token_ids))
"""


def test_an_engine_runs_in_the_fork_of_a_process_that_had_a_team():
    assert subprocess.check_output([sys.executable, "-c", FORKING, tiny_model()]) == b"3\n"
