"""Sleeping gives the card's memory back, and waking takes it again."""

import gc

import pytest
import torch

from raylora import ConfigError
from tests.support import device_cases
from tests.support.adapter_files import train
from tests.support.device_cases import GREEDY, prompts_of, triton_engine
from tests.support.tiny import tiny_model

GIB = 1 << 30
# cuBLAS keeps a workspace for each thread and stream that has used it.
STAYS = GIB // 4


def test_results_after_waking_equal_those_before(tmp_path, dtype):
    device_cases.check_sleeping(tmp_path, "cuda", dtype)


def test_sleep_frees_the_card_each_time_and_a_failed_wake_takes_nothing(tmp_path):
    gc.collect()
    torch.cuda.empty_cache()
    start, model, asleep = torch.cuda.memory_reserved(), tiny_model("llama"), []
    with triton_engine(model, "cuda", torch.bfloat16, lora_device_bytes=2 * GIB) as llm:
        request = llm.load_adapter("a", train(model, tmp_path, use_dora=True).cuda())
        (first,) = llm.generate(prompts_of([9]), GREEDY, request)
        for _ in range(6):
            llm.wake_up()
            assert llm.generate(prompts_of([9]), GREEDY, request)[0].outputs == first.outputs
            assert torch.cuda.memory_reserved() > start + 2 * GIB
            llm.sleep()
            asleep.append(torch.cuda.memory_reserved() - start)
        assert asleep[-1] <= asleep[2] < STAYS

        trainer = torch.empty(torch.cuda.mem_get_info()[0] - GIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(ConfigError, match="still taken"):
            llm.wake_up()
        del trainer
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < start + STAYS
        llm.wake_up()
        assert llm.generate(prompts_of([9]), GREEDY, request)[0].outputs == first.outputs
    device_cases.assert_parity(first, model, str(tmp_path), "cuda", torch.bfloat16)
