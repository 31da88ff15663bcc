"""How far a result row is from transformers + PEFT, and how far it is allowed to be."""

from functools import cache, lru_cache
from typing import Any

import torch
from transformers import AutoTokenizer

from raylora.adapters.files import content_digest
from raylora.reference import Reference
from release_tests.effects import Row
from release_tests.models import MODELS, adapter_root

_FLOAT32_TOLERANCES = {"generate": 1e-3, "embed": 1e-4, "classify": 1e-4, "score": 1e-4}
# In 16 bits the engine may be this many times as far from float32 as PEFT itself is.
_ROUNDING_ALLOWANCE = 4
_RESULT_COLUMNS = {"embed": "embeddings", "classify": "probs", "score": "score"}


def digest_of(task: str, adapter: str | None) -> str | None:
    if adapter is None:
        return None
    folder = adapter_root(task) / adapter
    return content_digest({file.name: file.read_bytes() for file in folder.iterdir()})


def tokenize(task: str, row: Row) -> Any:
    """The row's prompt by the model's own tokenizer, with none of raylora's code in between."""
    tokenizer = _tokenizer(task)
    if task == "generate":
        return tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)
    return tokenizer(row["text_1"], row["text_2"]) if task == "score" else tokenizer(row["prompt"])


def distance(task: str, row: Row, result: Row, adapter: str | None) -> float:
    """The largest difference between the result and PEFT's, with `adapter`, in float32."""
    if task == "generate":
        values = [entry["logprob"] for position in result["logprobs"] for entry in position]
    else:
        values = result[_RESULT_COLUMNS[task]]
    actual = torch.tensor(values).flatten()
    expected = _expected(task, row, result, adapter, torch.float32)
    assert actual.shape == expected.shape
    return float((actual - expected).abs().max())


def tolerance(task: str, computed: list[tuple[str | None, Row, Row]], dtype: torch.dtype) -> float:
    """The distance allowed on these (adapter, row, result) triples for an engine in `dtype`."""
    if dtype == torch.float32:
        return _FLOAT32_TOLERANCES[task]
    rounded, exact = (
        torch.cat([_expected(task, row, result, name, kind) for name, row, result in computed])
        for kind in (dtype, torch.float32)
    )
    if task == "score":
        # The sigmoid hides most rows' error, which would leave a row or two to set the tolerance.
        # So measure it in the logit, and scale by the sigmoid's steepest slope.
        rounded, exact = rounded.logit() / 4, exact.logit() / 4
    return _ROUNDING_ALLOWANCE * float((rounded - exact).abs().max())


def _expected(
    task: str, row: Row, result: Row, adapter: str | None, dtype: torch.dtype
) -> torch.Tensor:
    reference = _reference(task, adapter, dtype)
    encoded = tokenize(task, row)
    prompt = encoded["input_ids"]
    if task != "generate":
        return reference.pool(prompt, encoded.get("token_type_ids"))
    # Fed the engine's own tokens, so that one near tie does not change all that follows it.
    table = reference.logprobs([*prompt, *result["generated_tokens"][:-1]])[len(prompt) - 1 :]
    positions = zip(table, result["logprobs"], strict=True)
    return torch.cat(
        [logprobs[[e["token_id"] for e in entries]] for logprobs, entries in positions]
    )


@lru_cache(maxsize=6)  # One task's worth: the base and two adapters, in two types.
def _reference(task: str, adapter: str | None, dtype: torch.dtype) -> Reference:
    return Reference(MODELS[task], adapter and str(adapter_root(task) / adapter), task, dtype)


@cache
def _tokenizer(task: str) -> Any:
    return AutoTokenizer.from_pretrained(MODELS[task])
