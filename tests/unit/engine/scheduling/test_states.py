"""A hybrid's recurrent state: prefixes are reused through snapshots, and never wrongly."""

import random

import pytest

from raylora import LLM, ConfigError, SamplingParams
from raylora.engine import sizing
from tests.support.parity import assert_exact, reference
from tests.support.scheduling import greedy, named, tokens
from tests.support.tiny import make_adapter, tiny_model

MODEL = tiny_model("qwen3_5_text")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [*(make_adapter(MODEL, folder / str(seed), seed=seed) for seed in range(2)), None]


def cached_tokens(llm, prompts, paths, params=None):
    rows = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.generate(rows, params or greedy(3), named(paths))
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, MODEL, path)
    return [output.num_cached_tokens for output in outputs]


def test_rows_that_arrive_together_compute_their_prefix_once_for_each_adapter(paths, either_pace):
    rng = random.Random(0)
    prefix = tokens(rng, 100)
    prompts = [prefix + tokens(rng, 40) for _ in range(9)]
    with LLM(MODEL) as llm:
        assert sorted(cached_tokens(llm, prompts, paths * 3)) == [0] * 3 + [96] * 6


def test_a_later_row_resumes_near_the_end_of_a_prompt_and_then_where_they_part(paths):
    rng = random.Random(1)
    first = tokens(rng, 200)
    with LLM(MODEL) as llm:

        def after(shared):
            return cached_tokens(llm, [first[:shared] + tokens(rng, 9)], paths[:1])[0]

        assert [after(200), after(190), after(70), after(70)] == [0, 144, 0, 64]
        llm.reset_prefix_cache()
        assert after(70) == 0


@pytest.mark.parametrize("caching", [True, False])
def test_samples_share_their_prompt_and_then_each_has_its_own_state(paths, caching, either_pace):
    prompt, params = (
        tokens(random.Random(2), 70),
        SamplingParams(n=4, max_tokens=8, logprobs=0, seed=0, ignore_eos=True),
    )
    with LLM(MODEL, enable_prefix_caching=caching) as llm:
        (output,) = llm.generate({"prompt_token_ids": prompt}, params, named(paths)[0])
        assert llm.stats().prefix_hit_tokens == 3 * 64
    assert len({tuple(sample.token_ids) for sample in output.outputs}) == 4
    for sample in output.outputs:
        expected = reference(MODEL, paths[0]).logprobs(prompt + list(sample.token_ids))[69:]
        for row, token, entry in zip(expected, sample.token_ids, sample.logprobs, strict=False):
            assert entry[token].logprob == pytest.approx(float(row[token]), abs=1e-3)


def test_completions_share_their_context(paths):
    rng = random.Random(3)
    prompt, completions = tokens(rng, 40), [tokens(rng, 20) for _ in range(3)]
    with LLM(MODEL) as llm:
        outputs = llm.likelihood([{"prompt_token_ids": prompt}], completions, named(paths)[0])
    assert sorted(output.num_cached_tokens for output in outputs) == [0, 32, 32]
    for output, completion in zip(outputs, completions, strict=True):
        expected = reference(MODEL, paths[0]).logprobs(prompt + completion)[
            range(39, 59), completion
        ]
        assert output.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_tree_of_prefixes_with_too_few_snapshots_and_blocks(
    paths, seed, either_pace, monkeypatch
):
    monkeypatch.setattr(sizing, "_CPU_SNAPSHOT_BYTES", 0)
    rng = random.Random(seed)
    prompts = [tokens(rng, 20)]
    for _ in range(23):
        prompts.append(rng.choice(prompts)[: rng.randrange(30)] + tokens(rng, rng.randrange(1, 12)))
    chosen = [rng.choice(paths) for _ in prompts]
    settings = {
        "block_size": 4,
        "num_gpu_blocks_override": 40,
        "max_num_batched_tokens": 9 + 30 * seed,
    }
    with LLM(MODEL, **settings, num_scheduler_steps=1 + seed) as llm:
        for half in (slice(12), slice(12, None)):
            cached_tokens(llm, prompts[half], chosen[half], greedy(9))
        stats = llm.stats()
    assert stats.prefix_hit_tokens and (stats.leases, stats.kv_blocks_used) == (0, 0)


def test_states_that_do_not_fit_are_refused():
    wide = tiny_model("qwen3_5_text", linear_key_head_dim=512, linear_value_head_dim=512)
    with pytest.raises(ConfigError, match=r"2\.0 MiB of recurrent state.*lower max_num_seqs"):
        LLM(wide, max_num_seqs=500, gpu_memory_utilization=0.002)
