"""The engine's outputs as the rows that answers are made from, with no table between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from raylora.openai.answers import Row
from raylora.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from raylora.stage.results import token_bytes
from raylora.stage.schema import TOKEN_BYTES_COLUMN


class Echo(NamedTuple):
    """What a request with `echo` gets before each of its samples."""

    text: str
    # The prompt's first token, if its logprobs are wanted too.
    first_token: str | None = None
    # Not with `max_tokens` 0, which only scores the prompt.
    keeps_sample: bool = True
    # Whether the request asked for `prompt_logprobs` of its own.
    keeps_prompt_logprobs: bool = True


def common_row(output: Any) -> Row:
    return {
        "lora_name": output.lora_request and output.lora_request.lora_name,
        "lora_digest": output.lora_digest,
        "num_input_tokens": len(output.prompt_token_ids),
        "prompt_token_ids": output.prompt_token_ids,
    }


def generated_row(output: RequestOutput, echo: Echo | None = None) -> Row:
    row: Row = common_row(output) | {
        "outputs": [*map(_sample, output.outputs)],
        "prompt_logprobs": _positions(output.prompt_logprobs),
        TOKEN_BYTES_COLUMN: [{"token_id": i, "bytes": own} for i, own in token_bytes(output)],
    }
    if echo is not None:
        row["outputs"] = [_echoed(sample, echo, row) for sample in row["outputs"]]
        if not echo.keeps_prompt_logprobs:
            row["prompt_logprobs"] = None
    return row


def _sample(sample: CompletionOutput) -> Row:
    content, reasoning = sample.settled
    if sample.finish_reason is not None:
        content = sample.text if sample.content is None else sample.content
        reasoning = sample.reasoning or ""
    parts = {"content": content, "reasoning": reasoning}
    return vars(sample) | parts | {"logprobs": _positions(sample.logprobs)}


def _positions(positions: Sequence[PositionLogprobs | None] | None) -> list[Any] | None:
    if not positions:
        return None
    return [
        at
        and [
            {"token_id": i, "logprob": c.logprob, "rank": c.rank, "decoded_token": c.decoded_token}
            for i, c in at.items()
        ]
        for at in positions
    ]


def _echoed(sample: Row, echo: Echo, row: Row) -> Row:
    if not echo.keeps_sample:
        sample |= {"text": "", "token_ids": [], "logprobs": None, "finish_reason": "length"}
    if echo.first_token is not None:
        first = [{"decoded_token": echo.first_token, "logprob": None}]
        sample["logprobs"] = [first, *row["prompt_logprobs"][1:], *(sample["logprobs"] or ())]
    return sample | {key: echo.text + sample[key] for key in ("text", "content")}
