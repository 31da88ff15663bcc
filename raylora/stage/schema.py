"""The columns that the stage adds. Their types depend on the task and never on the rows."""

from collections.abc import Collection

import pyarrow as pa

from raylora.errors import ConfigError, unknown_name
from raylora.tasks import TASKS

ERROR_COLUMN = "__inference_error__"

TOKEN_IDS = pa.list_(pa.int32())
VECTOR = pa.list_(pa.float32())
# Filled in if a batch has it: the tokens among a row's logprobs that hold part of a character.
TOKEN_BYTES_COLUMN = "__token_bytes__"
TOKEN_BYTES = pa.list_(pa.struct({"token_id": pa.int32(), "bytes": pa.binary()}))
_CANDIDATE = pa.struct(
    {
        "token_id": pa.int32(),
        "logprob": pa.float32(),
        "rank": pa.int32(),
        "decoded_token": pa.string(),
    }
)
# Per position, its candidates, the actual token first.
_LOGPROBS = pa.list_(pa.list_(_CANDIDATE))
_SAMPLE = pa.struct(
    {
        "index": pa.int32(),
        "text": pa.string(),
        "token_ids": TOKEN_IDS,
        "finish_reason": pa.string(),
        # The stop string, or the stop token's id in digits.
        "stop_reason": pa.string(),
        "cumulative_logprob": pa.float64(),
        "logprobs": _LOGPROBS,
    }
)
_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_TOOL_CALLS = pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION}))
_PARSED = pa.struct({"content": pa.string(), "reasoning": pa.string(), "tool_calls": _TOOL_CALLS})
# 0.1.0 passed an input of one of these names through, so here it is the result that gives way.
PARSED_COLUMNS = {
    "tool_calls": _TOOL_CALLS,
    "reasoning": pa.string(),
    # One for each sample. `outputs` keeps the type that it was released with.
    "parsed_outputs": pa.list_(_PARSED),
}
ASIDE = "raylora_"

COMMON_COLUMNS = {
    "num_input_tokens": pa.int64(),
    "lora_name": pa.string(),
    "lora_digest": pa.string(),
    ERROR_COLUMN: pa.string(),
}
_RESULTS = {
    "generate": {
        "generated_text": pa.string(),
        "generated_tokens": TOKEN_IDS,
        "num_generated_tokens": pa.int64(),
        "finish_reason": pa.string(),
        "outputs": pa.list_(_SAMPLE),
        "logprobs": _LOGPROBS,
        "prompt_logprobs": _LOGPROBS,
        **PARSED_COLUMNS,
    },
    "embed": {"embeddings": VECTOR},
    "classify": {"probs": VECTOR, "label": pa.string(), "logits": VECTOR},
    "score": {"score": pa.float32(), "logits": VECTOR},
    "token_classify": {
        "token_labels": pa.list_(pa.string()),
        "token_probs": pa.list_(VECTOR),
        "token_offsets": pa.list_(pa.list_(pa.int32())),
    },
    "likelihood": {
        "completion_logprob": pa.float64(),
        "completion_logprobs": VECTOR,
        "num_completion_tokens": pa.int64(),
        "is_greedy": pa.bool_(),
        "choice_logprobs": pa.list_(pa.float64()),
        "best_choice": pa.int64(),
    },
}


def output_schema(task: str, return_token_ids: bool = False) -> pa.Schema:
    if task not in TASKS:
        raise ConfigError(unknown_name("task_type", task, TASKS))
    asked = {"prompt_token_ids": TOKEN_IDS} if return_token_ids else {}
    return pa.schema(_RESULTS[task] | asked | COMMON_COLUMNS)


def holds_results(task: str, names: Collection[str]) -> bool:
    """Whether these columns include a run of this task. One of 0.1.0 lacks the newer ones."""
    return set(output_schema(task).names) - {"logits", *PARSED_COLUMNS} <= set(names)


def renamed_results(inputs: Collection[str], results: Collection[str]) -> dict[str, str]:
    """New names for the results that give way to an input, unless an earlier run made that."""
    last = {"parsed_outputs", f"{ASIDE}parsed_outputs"}
    again = "generated_text" in inputs and not last.isdisjoint(inputs)
    return {
        name: ASIDE + name
        for name in PARSED_COLUMNS
        if name in results and name in inputs and (not again or ASIDE + name in inputs)
    }


def renamed_inputs(inputs: Collection[str], results: Collection[str], again: str) -> dict[str, str]:
    """New names for the inputs that have a result's name, such as a dataset's own `label`.

    `again` respells a new name that is taken too. The stage and jobs each have a released way.
    """
    renamed: dict[str, str] = {}
    for name in filter(results.__contains__, inputs):
        new = f"input_{name}"
        while new in (*inputs, *results, *renamed.values()):
            new = again.format(new)
        renamed[name] = new
    return renamed
