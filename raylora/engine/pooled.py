"""Pooled results in the shapes of `encode`, `embed`, `classify` and `score`."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch

from raylora.errors import RequestError
from raylora.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from raylora.values import as_text, native

Shaped = TypeVar("Shaped", bound=PoolingRequestOutput)
# `vars` would make a dict for each of a large call's rows.
_FIELDS = attrgetter(*(field.name for field in fields(PoolingRequestOutput)))


def with_tensors(output: PoolingRequestOutput) -> PoolingRequestOutput:
    for name, value in vars(output.outputs).items():
        if isinstance(value, np.ndarray):
            setattr(output.outputs, name, torch.from_numpy(value))
    return output


def as_embedding(output: PoolingRequestOutput) -> EmbeddingRequestOutput:
    return _holding(EmbeddingRequestOutput, EmbeddingOutput(output.outputs.data.tolist()), output)


def as_classification(output: PoolingRequestOutput) -> ClassificationRequestOutput:
    classes = ClassificationOutput(output.outputs.activated.tolist(), output.outputs.label)
    return _holding(ClassificationRequestOutput, classes, output)


def as_score(output: PoolingRequestOutput) -> ScoringRequestOutput:
    values = output.outputs.activated
    if len(values) != 1:
        raise RequestError(
            f"score needs a head with one output, and this has {len(values)}; use classify"
        )
    return _holding(ScoringRequestOutput, ScoringOutput(values.item()), output)


def _holding(kind: type[Shaped], result: Any, output: PoolingRequestOutput) -> Shaped:
    request_id, token_ids, _, *others = _FIELDS(output)
    return kind(request_id, token_ids, result, *others)


def similarities(
    embed: Callable[[list[str], list[Any]], list[Any]],
    pairs: list[tuple[str, str]],
    adapters: Sequence[Any],
    pad_token_id: int | None,
    return_exceptions: bool,
) -> list[Any]:
    """The cosine of each pair's embeddings. A text is embedded once for each adapter."""
    rows = list(zip(pairs, adapters, strict=True))
    needed = {(text, id(adapter)): adapter for pair, adapter in rows for text in pair}
    outputs = embed([text for text, _ in needed], list(needed.values()))
    embedded = dict(zip(needed, outputs, strict=True))

    def cosine(index: int) -> Any:
        pair, adapter = rows[index]
        first, second = sides = [embedded[text, id(adapter)] for text in pair]
        if errors := [side for side in sides if isinstance(side, Exception)]:
            return errors[0]
        if first.lora_digest != second.lora_digest:
            error = RequestError("the adapter was overwritten between the pair's texts; try again")
            if not return_exceptions:
                raise error
            return error
        a, b = first.outputs.data, second.outputs.data
        score = float(a @ b) / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1e-12)
        # As in vLLM, a pad token joins the two prompts.
        joint = [] if pad_token_id is None else [pad_token_id]
        tokens = first.prompt_token_ids + joint + second.prompt_token_ids
        return ScoringRequestOutput(
            str(index), tokens, ScoringOutput(score), adapter, first.lora_digest
        )

    return list(map(cosine, range(len(rows))))


def as_chat(pair: tuple[str, str], template: str) -> dict[str, Any]:
    """A pair as a reranker's template expects it."""
    turns = zip(("query", "document"), pair, strict=True)
    messages = [{"role": role, "content": text} for role, text in turns]
    return {"messages": messages, "chat_template_kwargs": {"chat_template": template}}


def pairs_of(data_1: str | Sequence[str], data_2: str | Sequence[str]) -> list[tuple[str, str]]:
    firsts, seconds = _texts("data_1", data_1), _texts("data_2", data_2)
    if len(firsts) not in (1, len(seconds)):
        raise RequestError(
            f"data_1 has {len(firsts)} texts and data_2 has {len(seconds)}; score takes one text "
            "against any number, or two lists of equal length"
        )
    return list(zip(firsts * len(seconds) if len(firsts) == 1 else firsts, seconds, strict=True))


def _texts(name: str, given: Any) -> list[str]:
    texts = given if isinstance(given := native(given), list | tuple) else [given]
    return [as_text(f"each entry of {name}", text) for text in texts]
