"""What "exact" means: equal to transformers + PEFT in fp32, and different from the base."""

import functools
from pathlib import Path

import torch

from raylora.reference import Reference

LOGPROB_TOLERANCE = 1e-3
VECTOR_TOLERANCE = 1e-4


def reference(model, adapter, task="generate") -> Reference:
    """A cached Reference. Files overwritten in place give a new one."""
    if adapter is None:
        return _reference(str(model), None, task, ())
    files = sorted(path for path in Path(adapter).rglob("*") if path.is_file())
    stamp = tuple((path.stat().st_mtime_ns, path.stat().st_size) for path in files)
    return _reference(str(model), str(adapter), task, stamp)


@functools.lru_cache(maxsize=64)
def _reference(model, adapter, task, stamp):
    return Reference(model, adapter, task)


def assert_exact(output, model, adapter, task="generate", token_type_ids=None, pixels=None):
    """`output` is an engine's result; for generate, a greedy one with `logprobs` set."""
    assert (output.lora_digest is None) == (adapter is None), "wrong digest for this row"
    if task == "generate":
        _assert_generation(output, model, adapter, pixels)
    else:
        _assert_pooling(output, model, adapter, task, token_type_ids, pixels)


def _assert_generation(output, model, adapter, pixels):
    prompt = list(output.prompt_token_ids)
    assert output.outputs, "no completions"
    for completion in output.outputs:
        assert completion.logprobs, "ask for logprobs: they are what is compared"
        assert len(completion.logprobs) == len(completion.token_ids)
        tokens = prompt + list(completion.token_ids)
        expected = reference(model, adapter).logprobs(tokens[:-1], 0, len(prompt), pixels)
        for row, token in enumerate(completion.token_ids, len(prompt) - 1):
            gap = float(expected[row].max() - expected[row, token])
            assert gap <= LOGPROB_TOLERANCE, f"token {row + 1} is {gap:.4f} from the likeliest"

        # Each reported logprob, as (row of the reference, token, value).
        positions = [*(output.prompt_logprobs or [None] * len(prompt))[1:], *completion.logprobs]
        reported = [
            (row, token, entry.logprob)
            for row, candidates in enumerate(positions)
            for token, entry in (candidates or {}).items()
        ]
        rows, ids, values = (torch.tensor(column) for column in zip(*reported, strict=True))
        torch.testing.assert_close(values, expected[rows, ids], atol=LOGPROB_TOLERANCE, rtol=0)

        base = reference(model, None)
        # A row that holds added tokens cannot have come from the base.
        if adapter is not None and max(*tokens, int(ids.max())) < base.base_vocab_size:
            distance = (values - base.logprobs(tokens[:-1], pixels=pixels)[rows, ids]).abs().max()
            assert distance > 3 * LOGPROB_TOLERANCE, "the result is the base model's"


def _assert_pooling(output, model, adapter, task, token_type_ids, pixels):
    tokens, actual = output.prompt_token_ids, output.outputs.data
    expected = reference(model, adapter, task).pool(tokens, token_type_ids, pixels=pixels)
    torch.testing.assert_close(actual, expected, atol=VECTOR_TOLERANCE, rtol=0)

    base = reference(model, None, task)
    if adapter is not None and max(tokens) < base.base_vocab_size:
        plain = base.pool(tokens, token_type_ids, pixels=pixels)
        same = plain.shape == actual.shape and (plain - actual).abs().max() <= 3 * VECTOR_TOLERANCE
        assert not same, "the result is the base model's"
