"""The Triton sampler under the interpreter, against the torch one."""

import pytest
import torch

from raylora.kernels.triton.backend import TritonKernels
from tests.support.sampling import FILTERS, completion, launch, step, tokens_of


@pytest.mark.parametrize(("width", "dtype"), [(300, torch.float32), (9001, torch.bfloat16)])
def test_it_draws_the_same_tokens(width, dtype):
    """Logits that were 16-bit have many ties."""
    samples = [completion(i, vocab_size=width, **case) for i in range(3) for case in FILTERS]
    logits = 2 * torch.randn(len(samples), width, generator=torch.Generator().manual_seed(0))
    logits, positions = logits.to(dtype).float(), list(range(len(samples)))
    logits[:, 250:290] = -torch.inf
    draw = TritonKernels("cpu", torch.float32).draw
    drawn = [
        token.token_id for token in tokens_of(launch(logits.clone(), samples, positions, draw))
    ]
    assert drawn == [token.token_id for token in step(logits, samples, positions)]
    assert sum(map(int.__ne__, drawn, logits.argmax(1).tolist())) > len(drawn) / 2
