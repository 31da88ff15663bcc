"""No scheduling feature, and no mix of them, loses the adapter."""

import itertools
import random

import pytest

from raylora import LLM, LoRARequest, SamplingParams
from tests.support.parity import assert_exact
from tests.support.tiny import VOCAB_SIZE, make_adapter, tiny_model

FEATURES = ("multi_step", "caching", "chunking", "preemption", "few_slots")


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    shapes = [
        {"r": 64},
        {"r": 8, "use_dora": True},
        # Last, so that with two slots it takes over one whose adapter had more modules.
        {"r": 4, "target_modules": ["q_proj", "v_proj"]},
    ]
    return [make_adapter(tiny_model(), folder / str(i), seed=i, **s) for i, s in enumerate(shapes)]


def tokens(rng, count):
    return [rng.randrange(4, VOCAB_SIZE) for _ in range(count)]


def greedy(count, **others):
    return SamplingParams(temperature=0, max_tokens=count, logprobs=2, ignore_eos=True, **others)


def named(paths):
    return [path and LoRARequest("adapter", 1, path) for path in paths]


def run_with(adapters, backend, longest, multi_step, caching, chunking, preemption, few_slots):
    rng = random.Random(0)
    prefix = tokens(rng, 13)
    paths = [*adapters, None] * 2
    prompts = [{"prompt_token_ids": prefix + tokens(rng, 1 + i)} for i in range(len(paths))]
    with LLM(
        tiny_model(),
        kernel_backend=backend,
        block_size=4,
        num_scheduler_steps=8 if multi_step else 1,
        enable_prefix_caching=caching,
        enable_chunked_prefill=chunking,
        max_num_batched_tokens=18,
        num_gpu_blocks_override=longest // 2 + 7 if preemption else 200,
        max_loras=2 if few_slots else 8,
    ) as llm:
        outputs = llm.generate(
            prompts, [greedy(longest - i // 2) for i in range(len(paths))], named(paths)
        )
        stats = llm.stats()
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, tiny_model(), path)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [
        longest - i // 2 for i in range(len(paths))
    ]
    fired = (
        stats.multi_step_decodes,
        stats.prefix_hit_tokens,
        stats.prefill_chunks,
        stats.preemptions,
        stats.adapter_evictions,
    )
    assert tuple(map(bool, fired)) == (multi_step, caching, chunking, preemption, few_slots)
    assert (stats.leases, stats.kv_blocks_used) == (0, 0)


def describe(switches):
    return "+".join(itertools.compress(FEATURES, switches)) or "plain"


@pytest.mark.parametrize("switches", list(itertools.product([False, True], repeat=5)), ids=describe)
def test_every_mix_of_features_is_exact(adapters, either_pace, switches):
    run_with(adapters, "cpu", 18, *switches)


def test_all_features_at_once_on_the_triton_kernels(adapters):
    run_with(adapters, "triton", 8, True, True, True, True, True)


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
