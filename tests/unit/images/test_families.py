"""Every family that takes images equals transformers + PEFT, however its rows are scheduled."""

import pytest
import torch

from raylora import LLM
from tests.support.image_rows import VARIANTS, check_cases, first_logprobs, mixed_cases, vlm
from tests.support.parity import assert_exact
from tests.support.scheduling import greedy, named
from tests.support.vision import VLMS, assert_exact_with_images


@pytest.mark.parametrize("family", [*VLMS, *VARIANTS])
def test_mixed_rows_in_chunks_with_a_prefix_cache(family, tmp_path):
    model = vlm(family)
    cases = mixed_cases(model, tmp_path)
    with LLM(model, block_size=4, max_num_batched_tokens=37, num_scheduler_steps=2) as llm:
        outputs = check_cases(llm, model, cases)
        stats = llm.stats()
    for one, other in zip(outputs[::4], outputs[1::4], strict=True):
        assert one.prompt_token_ids == other.prompt_token_ids
        assert first_logprobs(one) != pytest.approx(first_logprobs(other), abs=3e-3)
    assert stats.prefill_chunks and stats.prefix_hit_tokens
    # Three images: once for the base and the language adapter, and once under the tower's.
    assert stats.images_encoded == 6


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "qwen3_5"])
def test_preempted_rows_keep_their_images_and_positions(family, tmp_path):
    model = vlm(family)
    # Rows arrive as their images are ready. Any two of these prompts fit, and no two answers.
    cases = [case for case in mixed_cases(model, tmp_path) if len(case.images) == 1][-4:]
    settings = {"block_size": 4, "num_gpu_blocks_override": 40, "max_num_batched_tokens": 9}
    with LLM(model, mm_processor_cache_gb=0, **settings) as llm:
        check_cases(llm, model, cases, tokens=36)
        assert llm.stats().preemptions


@pytest.mark.parametrize(
    ("family", "task", "caching"), [("qwen3_vl", "embed", True), ("gemma3", "classify", False)]
)
def test_pooling(family, task, caching, tmp_path):
    model = vlm(family, **{"num_labels": 3} if task == "classify" else {})
    cases = [case for case in mixed_cases(model, tmp_path, task) if case.images]
    with LLM(model, task, block_size=4, enable_prefix_caching=caching) as llm:
        adapters = named([case.adapter for case in cases])
        outputs = llm.encode([case.prompt for case in cases], lora_request=adapters)
        assert bool(llm.stats().prefix_hit_tokens) == caching
    for output, case in zip(outputs, cases, strict=True):
        assert_exact_with_images(output, model, *case, task)
    assert not torch.allclose(outputs[0].outputs.data, outputs[1].outputs.data, atol=1e-3)


def test_gemma_4_embeds_a_stray_media_token_as_padding():
    model = vlm("gemma4")
    with LLM(model) as llm:
        (output,) = llm.generate("A <|audio|> or a <|video|>", greedy(2))
    assert_exact(output, model, None)
