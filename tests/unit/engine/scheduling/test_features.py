"""No scheduling feature, and no mix of them, loses the adapter."""

import random

import pytest

from raylora import LLM, SamplingParams
from tests.support.parity import assert_exact
from tests.support.scheduling import (
    EVERY_MIX,
    describe,
    greedy,
    named,
    run_with,
    scheduled_adapters,
    tokens,
)
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return scheduled_adapters(tmp_path_factory.mktemp("adapters"))


@pytest.mark.parametrize("switches", EVERY_MIX, ids=describe)
def test_every_mix_of_features_is_exact(adapters, either_pace, switches):
    run_with(tiny_model(), adapters, "cpu", 18, switches)


def test_all_features_at_once_on_the_triton_kernels(adapters):
    run_with(tiny_model(), adapters, "triton", 8, EVERY_MIX[-1])


def test_a_shared_prefix_is_shared_within_an_adapter_and_never_across(adapters):
    rng = random.Random(1)
    prefix = tokens(rng, 200)
    paths = [adapters[0], adapters[1], None] * 2
    prompts = [{"prompt_token_ids": prefix + tokens(rng, 3)} for _ in paths]
    with LLM(tiny_model(), max_num_batched_tokens=2048) as llm:
        outputs = llm.generate(prompts, greedy(3), named(paths))
        assert llm.stats().steps == 3
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, tiny_model(), path)
    assert sorted(output.num_cached_tokens for output in outputs) == [0, 0, 0, 192, 192, 192]


def test_shuffled_rows_load_each_adapter_once(adapters):
    paths = adapters * 10
    random.Random(2).shuffle(paths)
    with LLM(tiny_model(), max_loras=1) as llm:
        outputs = llm.generate(["Hello"] * len(paths), greedy(2), named(paths))
        assert llm.stats().adapter_loads == 3
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, tiny_model(), path)


def test_a_stop_inside_a_run_of_steps_ends_only_that_row(adapters, either_pace):
    requests = named(adapters[:2])
    with LLM(tiny_model(), num_scheduler_steps=8) as llm:
        whole = llm.generate(["Hello"] * 2, greedy(6), requests)
        expected = [output.outputs[0].token_ids for output in whole]
        stop = expected[0][2]
        cut = llm.generate(["Hello"] * 2, [greedy(6, stop_token_ids=[stop]), greedy(6)], requests)
    assert cut[0].outputs[0].token_ids == expected[0][: expected[0].index(stop) + 1]
    assert cut[0].outputs[0].finish_reason == "stop"
    assert cut[1].outputs[0].token_ids == expected[1]
    assert_exact(cut[1], tiny_model(), adapters[1])


def test_rows_whose_tokens_nothing_watches_end_as_watched_ones_do(adapters, either_pace):
    """Without logprobs, a row's tokens gather in an array until one of them may be its last."""
    paths = [*adapters, None]
    prompts, requests = ["Hello"] * len(paths), named(paths)
    with LLM(tiny_model(), block_size=4, num_gpu_blocks_override=32) as llm:
        watched = llm.generate(prompts, greedy(80), requests)
        whole = [output.outputs[0].token_ids for output in watched]
        unused = sorted(set(range(4, 260)) - set(whole[2]))[:20]
        limits = [
            {},
            {"stop_token_ids": [whole[1][20]]},
            {"stop_token_ids": [*unused, whole[2][30]]},
            {"max_tokens": 65},
        ]
        plain = {"temperature": 0, "max_tokens": 80, "ignore_eos": True}
        before = llm.stats()
        outputs = llm.generate(
            prompts, [SamplingParams(**plain | each) for each in limits], requests
        )
        after = llm.stats()
        history = {"prompt_token_ids": outputs[0].prompt_token_ids + whole[0]}
        (resumed,) = llm.generate([history], greedy(1), requests[0])
    lengths = [80, whole[1].index(whole[1][20]) + 1, whole[2].index(whole[2][30]) + 1, 65]
    for output, expected, length in zip(outputs, whole, lengths, strict=True):
        assert output.outputs[0].token_ids == expected[:length]
    assert after.preemptions > before.preemptions
    assert after.generated_tokens - before.generated_tokens == sum(lengths)
    assert resumed.num_cached_tokens > len(outputs[0].prompt_token_ids)
    assert_exact(watched[0], tiny_model(), paths[0])
    assert_exact(resumed, tiny_model(), paths[0])


def test_prompt_logprobs_survive_chunking_and_preemption(adapters, either_pace):
    rng = random.Random(3)
    paths = [*adapters, None]
    prompts = [{"prompt_token_ids": tokens(rng, 21)} for _ in paths]
    settings = {"block_size": 4, "num_gpu_blocks_override": 14, "max_num_batched_tokens": 8}
    with LLM(tiny_model(), **settings) as llm:
        outputs = llm.generate(prompts, greedy(20, prompt_logprobs=1), named(paths))
        assert llm.stats().preemptions
    for output, path in zip(outputs, paths, strict=True):
        assert len(output.prompt_logprobs) == 21
        assert_exact(output, tiny_model(), path)
