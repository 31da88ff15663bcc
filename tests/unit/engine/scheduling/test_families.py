"""Every decoder family goes through the scheduling matrix, on both kernel backends."""

import random
from functools import cache

import pytest

from raylora import LLM
from tests.support.scheduling import EVERY_MIX, greedy, named, run_with, tokens
from tests.support.tiny import DECODERS, HYBRIDS, WRAPPERS, make_adapter, tiny_model

# Any two features are on together, off together, and each on alone, in one of these.
EVERY_PAIR = [
    tuple(digit == "1" for digit in mix)
    for mix in ("00000", "11110", "11001", "10101", "00011", "01111")
]


@pytest.fixture(scope="module")
def adapters_of(tmp_path_factory):
    @cache
    def made_for(family):
        folder, model = tmp_path_factory.mktemp(family), tiny_model(family)
        few = ["c_attn"] if family == "gpt2" else ["o_proj", "out_proj"]
        kinds = [{"r": 20}, {"use_dora": True}, {"r": 4, "target_modules": few}]
        return [make_adapter(model, folder / str(i), seed=i, **k) for i, k in enumerate(kinds)]

    return made_for


@pytest.mark.parametrize("family", DECODERS)
def test_on_the_cpu_kernels(adapters_of, family, pytestconfig):
    # Elsewhere, a wrapper's text model is a family of its own or has a twin that is.
    mixes = EVERY_MIX[-1:] if family in WRAPPERS else EVERY_PAIR
    for switches in EVERY_MIX if pytestconfig.getoption("--every-mix") else mixes:
        run_with(tiny_model(family), adapters_of(family), "cpu", 18, switches)


@pytest.mark.parametrize("family", DECODERS)
def test_under_the_triton_interpreter(adapters_of, family, pytestconfig):
    own_kernels = family in ("lfm2", "qwen3_5_moe", "gemma4", "gpt_oss")
    if not (own_kernels or pytestconfig.getoption("--every-mix")):
        pytest.skip("the interpreter is slow; `make test-matrix` runs it")
    for switches in EVERY_PAIR if pytestconfig.getoption("--every-mix") else ():
        run_with(tiny_model(family), adapters_of(family), "triton", 8, switches)
    stats = run_with(tiny_model(family), adapters_of(family), "triton", 8, EVERY_MIX[-1])
    assert stats.graph_replays


@pytest.mark.parametrize(
    ("family", "backend"),
    [*((family, "cpu") for family in DECODERS), *((family, "triton") for family in HYBRIDS[:3])],
)
def test_a_row_does_not_see_the_row_packed_before_it(adapters_of, family, backend):
    rng, (request,) = random.Random(0), named(adapters_of(family)[:1])
    # Rows are packed in the order of their tokens.
    row, results = [200, *tokens(rng, 6)], []
    settings = {"kernel_backend": backend, "enable_prefix_caching": False, "max_num_seqs": 2}
    with LLM(tiny_model(family), **settings, lora_device_bytes=4 << 20) as llm:
        for _ in range(2):
            prompts = [{"prompt_token_ids": ids} for ids in ([4, *tokens(rng, 8)], row)]
            results.append(llm.generate(prompts, greedy(2), request)[1].outputs[0].logprobs)
    for first, second in zip(*results, strict=True):
        assert first.keys() == second.keys()
        assert all(abs(first[t].logprob - second[t].logprob) < 1e-5 for t in first)
