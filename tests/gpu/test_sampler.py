"""The sampler on CUDA against itself on the CPU, where tests/unit holds it to transformers."""

import pytest
import torch

from tests.support.sampling import completion, launch, step, tokens_of

WIDTH = 150_001
CASES = [
    {"temperature": 0, "logprobs": 5},
    {"temperature": 0.7},
    {"top_k": 50, "top_p": 0.9},
    {"top_p": 0.8, "min_p": 0.01, "logprobs": 0},
    {"repetition_penalty": 1.3, "logit_bias": {5: 20}, "min_tokens": 3},
]


def test_cuda_draws_the_cpus_tokens_without_waiting():
    samples = [completion(i, vocab_size=WIDTH, **case) for i in range(40) for case in CASES]
    logits = 3 * torch.randn(len(samples), WIDTH, generator=torch.Generator().manual_seed(0))
    expected = step(logits, samples)
    copies = [logits.to("cuda", copy=True) for _ in range(2)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        launched = [launch(c, samples) for c in copies]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    first, second = map(tokens_of, launched)
    assert first == second
    assert [token.token_id for token in first] == [token.token_id for token in expected]
    assert first[0].scores.top_ids == expected[0].scores.top_ids
    assert first[3].scores.logprob == pytest.approx(expected[3].scores.logprob, abs=1e-4)


def test_a_nan_row_is_seen_and_gets_a_safe_id():
    logits = torch.zeros(2, WIDTH, device="cuda")
    logits[:, 1000] = torch.nan
    samples = [completion(vocab_size=WIDTH, **case) for case in (CASES[0], CASES[3])]
    for token in step(logits, samples):
        assert token.token_id == 0 and token.peak != token.peak
