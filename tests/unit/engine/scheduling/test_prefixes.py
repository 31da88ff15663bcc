"""A pooled prompt reuses a prefix wherever that is exact, and nowhere else."""

import json
import random
from pathlib import Path

import pytest
import torch

from raylora import LLM
from raylora.reference import Reference
from tests.support.parity import assert_exact
from tests.support.scheduling import named, tokens
from tests.support.tiny import PAD, make_adapter, tiny_model

SHARED = tokens(random.Random(0), 35)


def after_shared(*lengths):
    rng = random.Random(1)
    return [SHARED + tokens(rng, length) for length in lengths]


def encode(llm, prompts, paths):
    return llm.encode([{"prompt_token_ids": ids} for ids in prompts], lora_request=named(paths))


def encode_exactly(llm, model, prompts, paths, task="embed"):
    """Returns how many tokens came from the cache."""
    before = llm.stats().prefix_hit_tokens
    for output, path in zip(encode(llm, prompts, paths), paths, strict=True):
        assert_exact(output, model, path, task)
    assert (llm.stats().leases, llm.stats().kv_blocks_used) == (0, 0)
    return llm.stats().prefix_hit_tokens - before


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return make_adapter(tiny_model(), tmp_path_factory.mktemp("adapter"), task="embed")


@pytest.mark.parametrize(
    ("family", "task", "backend"),
    [("llama", "score", "cpu"), ("gemma4_text", "embed", "cpu"), ("qwen3", "embed", "triton")],
)
def test_a_prefix_is_computed_once_for_each_adapter(family, task, backend, tmp_path):
    model = tiny_model(family, num_labels=1 if task == "score" else None)
    first, second = (make_adapter(model, tmp_path / str(i), i, task) for i in range(2))
    with LLM(model, task, kernel_backend=backend, max_num_batched_tokens=64) as llm:
        prompts, paths = after_shared(1, 2, 3, 9, 0, 14), [first, second, None] * 2
        assert encode_exactly(llm, model, prompts, paths, task) == 3 * 32
        assert encode_exactly(llm, model, after_shared(5), [second], task) == 32
        llm.reset_prefix_cache()
        assert encode_exactly(llm, model, after_shared(5), [second], task) == 0


def test_a_classifier_computes_from_the_token_before_the_padding(tmp_path):
    model = tiny_model(num_labels=3)
    adapter = make_adapter(model, tmp_path, task="classify")
    prompts = [SHARED[:20] + [PAD] * count for count in (30, 40)] + [[PAD] * 40, [PAD] * 41]
    with LLM(model, "classify") as llm:
        assert encode_exactly(llm, model, prompts[:2], [adapter] * 2, "classify") == 16
        assert encode_exactly(llm, model, prompts[2:], [None] * 2, "classify") == 0


def test_an_adapter_that_pools_by_the_mean_reads_all_its_tokens(embedder, tmp_path):
    mean = make_adapter(tiny_model(), tmp_path, seed=1, task="embed")
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": at, "type": f"sentence_transformers.{kind}"} for at, kind in kinds.items()]
    Path(mean, "modules.json").write_text(json.dumps(modules))
    Path(mean, "1_Pooling").mkdir()
    Path(mean, "1_Pooling", "config.json").write_text('{"pooling_mode": "mean"}')
    prompts, paths = after_shared(1, 2, 3, 4), [embedder, mean] * 2
    with LLM(tiny_model(), "embed") as llm:
        outputs = encode(llm, prompts, paths)
        assert (llm.stats().steps, llm.stats().prefix_hit_tokens) == (1, 32)
    with LLM(tiny_model(), "embed", enable_prefix_caching=False) as llm:
        whole = encode(llm, prompts, paths)
        assert (llm.stats().kv_blocks, llm.stats().prefix_hit_tokens) == (0, 0)
    for output, expected in zip(outputs, whole, strict=True):
        torch.testing.assert_close(output.outputs.data, expected.outputs.data, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"), [("lfm2", {}), ("gemma3_text", {"use_bidirectional_attention": True})]
)
def test_a_hybrid_or_a_model_that_attends_both_ways_has_no_cache(family, changes):
    model = tiny_model(family, **changes)
    with LLM(model, "embed") as llm:
        assert encode_exactly(llm, model, after_shared(1, 2), [None] * 2) == 0
        assert llm.stats().kv_blocks == 0


def test_a_prefix_is_shared_only_under_the_same_rope_frequencies():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=40)
    with LLM(model, "embed") as llm:
        outputs = encode(llm, after_shared(1, 2, 20, 20, 40), [None] * 5)
        assert llm.stats().prefix_hit_tokens == 2 * 32
    for output in outputs:
        # A fresh model, since transformers keeps the frequencies of the longest row it has seen.
        expected = Reference(model, None, "embed").pool(output.prompt_token_ids)
        torch.testing.assert_close(output.outputs.data, expected, atol=1e-4, rtol=0)


def test_a_small_cache_refuses_no_prompt(embedder, either_pace):
    rng = random.Random(2)
    prompts = [*after_shared(3, 200, 20, 29, 30), tokens(rng, 50), tokens(rng, 300)] * 2
    paths = [embedder] * 7 + [None] * 7
    with LLM(tiny_model(), "embed", num_gpu_blocks_override=4, max_loras=1) as llm:
        assert encode_exactly(llm, tiny_model(), prompts, paths) == 2 * 2 * 32


def test_a_prompt_that_is_longer_than_the_cache_runs_beside_the_graphs(embedder):
    with LLM(tiny_model(), "embed", kernel_backend="triton", num_gpu_blocks_override=3) as llm:
        assert encode_exactly(llm, tiny_model(), after_shared(1, 2, 20), [embedder] * 3) == 32
        assert llm.stats().graph_replays == llm.stats().steps - 1


def test_prompts_with_nothing_in_common_leave_the_cache_alone(embedder):
    rng = random.Random(3)
    prompts = [tokens(rng, 40) for _ in range(3)]
    with LLM(tiny_model(), "embed") as llm:
        # It takes a second sight of a prompt's first block for it to be kept.
        hits = [encode_exactly(llm, tiny_model(), prompts, [embedder] * 3) for _ in range(3)]
    assert hits == [0, 0, 3 * 32]
