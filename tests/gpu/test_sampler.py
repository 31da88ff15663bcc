"""The sampler on CUDA against itself on the CPU, where tests/unit holds it to transformers."""

import pytest
import torch

from raylora.kernels.triton.backend import TritonKernels
from tests.support.sampling import FILTERS, completion, launch, step, tokens_of

WIDTH = 150_001


@pytest.fixture(params=["triton", "torch"])
def draw(request):
    return TritonKernels("cuda", torch.float32).draw if request.param == "triton" else None


def test_cuda_draws_the_cpus_tokens_without_waiting(draw):
    samples = [completion(i, vocab_size=WIDTH, **case) for i in range(40) for case in FILTERS]
    logits = 3 * torch.randn(len(samples), WIDTH, generator=torch.Generator().manual_seed(0))
    expected = step(logits, samples)
    copies = [logits.to("cuda", copy=True) for _ in range(2)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        launched = [launch(c, samples, draw=draw) for c in copies]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    first, second = map(tokens_of, launched)
    assert first == second
    assert [token.token_id for token in first] == [token.token_id for token in expected]
    assert first[0].scores.top_ids == expected[0].scores.top_ids
    assert first[3].scores.logprob == pytest.approx(expected[3].scores.logprob, abs=1e-4)


def test_a_nan_row_is_seen_and_gets_a_safe_id(draw):
    logits = torch.zeros(2, WIDTH, device="cuda")
    logits[:, 1000] = torch.nan
    samples = [completion(vocab_size=WIDTH, **case) for case in (FILTERS[0], FILTERS[3])]
    for token in tokens_of(launch(logits, samples, draw=draw)):
        assert token.token_id == 0 and token.peak != token.peak


def test_processed_logprobs_are_the_cpus(draw):
    samples = [completion(vocab_size=WIDTH, **case | {"logprobs": 5}) for case in FILTERS]
    logits = 3 * torch.randn(len(samples), WIDTH, generator=torch.Generator().manual_seed(0))
    actual = tokens_of(launch(logits.cuda(), samples, None, draw, "processed_logprobs"))
    expected = tokens_of(launch(logits, samples, None, None, "processed_logprobs"))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.scores.top_logprobs == pytest.approx(theirs.scores.top_logprobs, abs=1e-3)
