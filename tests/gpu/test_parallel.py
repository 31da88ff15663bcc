"""Two cards on NCCL, in the cases that tests/integration/parallel runs on gloo."""

import psutil
import pytest
import torch

from raylora import LLM, EngineDeadError, SamplingParams
from tests.support import parallel
from tests.support.invariance import check_invariance, mixed_adapters
from tests.support.parallel import OWN_KINDS, PLANNED, SMALL
from tests.support.scheduling import EVERY_MIX, describe, run_with, scheduled_adapters
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


@pytest.fixture(scope="module", autouse=True)
def ranks():
    with parallel.shared_ranks():
        yield


@pytest.mark.parametrize("family", [*OWN_KINDS, "odd"])
def test_every_kind_of_adapter_in_one_batch(family, tmp_path):
    parallel.check_kinds(*parallel.train_kinds(family, tmp_path), 2, device="cuda")


@pytest.mark.parametrize("family", PLANNED)
def test_every_family_that_has_a_plan(family, tmp_path):
    parallel.check_family(tmp_path, family, 2, device="cuda")


@pytest.mark.parametrize("switches", EVERY_MIX, ids=describe)
def test_every_mix_of_scheduling_features(switches, tmp_path):
    adapters = scheduled_adapters(tmp_path)
    settings = {"device": "cuda", "dtype": "float32", "tensor_parallel_size": 2}
    assert run_with(tiny_model(), adapters, "triton", 18, switches, **settings).graph_replays


def test_steps_replay_from_graphs(tmp_path, dtype):
    parallel.check_graphs(tmp_path, "cuda", dtype)


def test_heads_of_different_sizes(tmp_path):
    parallel.check_heads(tmp_path, 2, device="cuda")


def test_live_adapters_through_sleep(tmp_path):
    parallel.check_sleeping(tmp_path, device="cuda")


def test_batch_invariance(tmp_path):
    paths = mixed_adapters("llama", tiny_model(), tmp_path)
    settings = {"device": "cuda", "dtype": "float32", "tensor_parallel_size": 2}
    check_invariance(tiny_model(), paths, schedules=1, **settings)


@pytest.mark.parametrize("where", ["a layer", "the head"])
@pytest.mark.parametrize("rank", [0, 1])
def test_all_ranks_shrink_a_step_that_one_has_no_room_for(rank, where, tmp_path):
    parallel.check_out_of_memory(tmp_path, 2, rank, where, device="cuda")


def test_ranks_listen_on_loopback_and_a_lost_one_is_an_error():
    with LLM(tiny_model(), device="cuda", tensor_parallel_size=2, **SMALL) as llm:
        llm.generate("Hi")
        rank = parallel.rank_of(llm)
        sockets = rank.net_connections() + psutil.Process().net_connections()
        assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1"}
        rank.kill()
        with pytest.raises(EngineDeadError, match="rank 1 was killed"):
            llm.generate("Hi", SamplingParams(max_tokens=100, ignore_eos=True))
