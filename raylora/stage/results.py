"""Turns the engine's outputs into Arrow columns.

No function here sees an input row: `lora_name` and `lora_digest` say what the engine applied.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raylora.outputs import CompletionOutput, PositionLogprobs
from raylora.stage.schema import ERROR_COLUMN, output_schema


def result_table(
    task: str, outputs: Sequence[Any], errors: Sequence[str], return_token_ids: bool = False
) -> pa.Table:
    """One row per output. A failed row's output is None, and so is each of its results."""
    schema = output_schema(task, return_token_ids)
    columns = [
        pa.array(errors, field.type)
        if field.name == ERROR_COLUMN
        else column(outputs, _READERS[field.name], field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def column(outputs: Sequence[Any], read: Callable[[Any], Any], kind: pa.DataType) -> pa.Array:
    return pa.array([None if output is None else read(output) for output in outputs], kind)


def vector(output: Any) -> np.ndarray:
    return output.outputs.data


def activated(output: Any) -> np.ndarray:
    return output.outputs.activated


def token_bytes(output: Any) -> list[tuple[int, bytes]]:
    positions = (position for sample in output.outputs for position in sample.logprobs or ())
    entries = (entry for position in positions for entry in position.items())
    return list({token: each.token_bytes for token, each in entries if each.token_bytes}.items())


def _logprobs(positions: Sequence[PositionLogprobs | None] | None) -> list[Any] | None:
    if positions is None:
        return None
    return [
        None
        if candidates is None
        else [(token, c.logprob, c.rank, c.decoded_token) for token, c in candidates.items()]
        for candidates in positions
    ]


def _sample(sample: CompletionOutput) -> dict[str, Any]:
    return {
        **vars(sample),
        "stop_reason": None if sample.stop_reason is None else str(sample.stop_reason),
        "logprobs": _logprobs(sample.logprobs),
    }


def _parsed(output: Any) -> list[dict[str, Any]] | None:
    if all(sample.content is None for sample in output.outputs):
        return None
    return [
        {**vars(sample), "content": sample.text if sample.content is None else sample.content}
        for sample in output.outputs
    ]


_READERS: dict[str, Callable[[Any], Any]] = {
    "lora_name": lambda output: output.lora_request and output.lora_request.lora_name,
    "lora_digest": lambda output: output.lora_digest,
    "num_input_tokens": lambda output: len(output.prompt_token_ids),
    "prompt_token_ids": lambda output: output.prompt_token_ids,
    "generated_text": lambda output: output.outputs[0].text,
    "generated_tokens": lambda output: output.outputs[0].token_ids,
    "num_generated_tokens": lambda output: len(output.outputs[0].token_ids),
    "finish_reason": lambda output: output.outputs[0].finish_reason,
    "outputs": lambda output: [*map(_sample, output.outputs)] if len(output.outputs) > 1 else None,
    "logprobs": lambda output: _logprobs(output.outputs[0].logprobs),
    "prompt_logprobs": lambda output: _logprobs(output.prompt_logprobs),
    "tool_calls": lambda output: output.outputs[0].tool_calls,
    "reasoning": lambda output: output.outputs[0].reasoning,
    "parsed_outputs": _parsed,
    "embeddings": vector,
    "probs": vector,
    "label": lambda output: output.outputs.label,
    "logits": lambda output: output.outputs.logits,
    "score": lambda output: output.outputs.data.item(),
    "token_labels": lambda output: output.outputs.token_labels,
    "token_probs": lambda output: list(output.outputs.data),
    "token_offsets": lambda output: output.outputs.token_offsets,
    "completion_logprob": lambda output: output.logprobs and sum(output.logprobs),
    "completion_logprobs": lambda output: output.logprobs,
    "num_completion_tokens": lambda output: output.logprobs and len(output.logprobs),
    "is_greedy": lambda output: output.is_greedy,
    "choice_logprobs": lambda output: output.choice_logprobs,
    "best_choice": lambda output: output.choice_logprobs and np.argmax(output.choice_logprobs),
}
