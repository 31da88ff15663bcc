"""Results as the lines of an OpenAI Batch output file, one for each request."""

import base64
import hashlib
import time
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from raylora.errors import AdapterError, parse_error
from raylora.openai.requests import CHAT, EMBEDDINGS
from raylora.stage.schema import ERROR_COLUMN, TOKEN_BYTES_COLUMN

Row = dict[str, Any]

# Whether the request had `tools`. A job that 0.1.0 began has no such column.
HAS_TOOLS_COLUMN = "__has_tools__"
# What the format puts for a token that cannot occur, as JSON has no infinity.
_LOWEST_LOGPROB = -9999.0


def answers(rows: Iterable[Row], base_model: str) -> Iterator[Row]:
    """`rows` are in input order, so the inputs of one request come together."""
    created = int(time.time())
    for number, inputs in enumerate(_by_request(rows)):
        first = inputs[0]
        key = hashlib.sha256(f"{number} {first['custom_id']}".encode()).hexdigest()[:24]
        line = {"id": f"batch_req_{key}", "custom_id": first["custom_id"]}
        if error := _error(inputs):
            yield {**line, "response": None, "error": error}
            continue
        body = _embeddings(inputs) if first["url"] == EMBEDDINGS else _choices(inputs, key, created)
        # Both are from the forward pass, never from the request.
        body["model"] = first["lora_name"] or base_model
        body["lora_digest"] = first["lora_digest"]
        response = {"status_code": 200, "request_id": f"req_{key}", "body": body}
        yield {**line, "response": response, "error": None}


def _by_request(rows: Iterable[Row]) -> Iterator[list[Row]]:
    inputs: list[Row] = []
    for row in rows:
        if inputs and row["input_index"] == 0:
            yield inputs
            inputs = []
        inputs.append(row)
    if inputs:
        yield inputs


def _error(inputs: list[Row]) -> Row | None:
    for row in inputs:
        if message := row[ERROR_COLUMN]:
            which = f"input {row['input_index']}: " if len(inputs) > 1 else ""
            return {"code": parse_error(message).code, "message": which + message}
    if len({row["lora_digest"] for row in inputs}) > 1:
        return {"code": AdapterError.code, "message": "the adapter changed between the inputs"}
    return None


def _embeddings(inputs: list[Row]) -> Row:
    data = []
    for index, row in enumerate(inputs):
        vector = row["embeddings"]
        if row["encoding_format"] == "base64":
            vector = base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
        data.append({"object": "embedding", "index": index, "embedding": vector})
    tokens = sum(row["num_input_tokens"] for row in inputs)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "usage": usage}


def _choices(inputs: list[Row], key: str, created: int) -> Row:
    is_chat = inputs[0]["url"] == CHAT
    samples = [(row, sample) for row in inputs for sample in _samples(row)]
    choices = []
    for index, (row, sample) in enumerate(samples):
        choice: Row = {"index": index}
        positions, reason = sample["logprobs"], sample["finish_reason"]
        if is_chat:
            choice["message"] = _message(sample, bool(row.get(HAS_TOOLS_COLUMN)))
            if reason == "stop" and "tool_calls" in choice["message"]:
                reason = "tool_calls"
            choice["logprobs"] = positions and _chat_logprobs(positions, row)
        else:
            choice["text"] = sample["text"]
            choice["logprobs"] = positions and _completion_logprobs(positions)
            choice |= _prompt_logprobs(row)
        choices.append({**choice, "finish_reason": reason})
    prompt = sum(row["num_input_tokens"] for row in inputs)
    generated = sum(len(sample["token_ids"]) for _, sample in samples)
    return {
        "id": f"chatcmpl-{key}" if is_chat else f"cmpl-{key}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": created,
        "choices": choices,
        **(_prompt_logprobs(inputs[0]) if is_chat else {}),
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
        },
    }


def _samples(row: Row) -> list[Row]:
    only = {
        "text": row["generated_text"],
        "token_ids": row["generated_tokens"],
        "finish_reason": row["finish_reason"],
        "logprobs": row["logprobs"],
    }
    samples = row["outputs"] or [only]
    parsed = row.get("parsed_outputs") or [{}] * len(samples)
    return [sample | parts for sample, parts in zip(samples, parsed, strict=True)]


def _message(sample: Row, has_tools: bool) -> Row:
    """With no tools in the request, `content` is the whole text, as it was in 0.1.0."""
    message = {"role": "assistant", "content": sample["text"], "refusal": None}
    if has_tools and "content" in sample:
        message["content"] = sample["content"]
    if has_tools and sample.get("tool_calls"):
        message |= {"content": sample["content"] or None, "tool_calls": sample["tool_calls"]}
    if sample.get("reasoning"):
        message["reasoning"] = sample["reasoning"]
    return message


def _chat_logprobs(positions: list[list[Row]], row: Row) -> Row:
    top = row["top_logprobs"]
    # Of the tokens that hold part of a character. A job that 0.1.0 began has no record of them.
    recorded = row.get(TOKEN_BYTES_COLUMN)
    partial = {each["token_id"]: each["bytes"] for each in recorded or ()}

    def entry(candidate: Row) -> Row:
        token = candidate["decoded_token"]
        is_known = recorded is not None or "\ufffd" not in token
        own = list(partial.get(candidate["token_id"], token.encode())) if is_known else None
        return {"token": token, "logprob": _logprob(candidate), "bytes": own}

    content = [
        {
            **entry(candidates[0]),
            "top_logprobs": [entry(c) for c in sorted(candidates, key=lambda c: c["rank"])[:top]],
        }
        for candidates in positions
    ]
    return {"content": content, "refusal": None}


def _completion_logprobs(positions: list[list[Row]]) -> Row:
    """Here the format lists the actual token among the top ones, whatever its rank."""
    tokens = [candidates[0]["decoded_token"] for candidates in positions]
    return {
        "tokens": tokens,
        "token_logprobs": [_logprob(candidates[0]) for candidates in positions],
        # Reversed, so that of two tokens with the same text the earlier one is kept.
        "top_logprobs": [
            {c["decoded_token"]: _logprob(c) for c in reversed(candidates)}
            for candidates in positions
        ],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }


def _prompt_logprobs(row: Row) -> Row:
    """vLLM's addition to the format, in its shape."""
    if row["prompt_logprobs"] is None:
        return {}

    def entry(candidate: Row) -> Row:
        token, rank = candidate["decoded_token"], candidate["rank"]
        return {"logprob": _logprob(candidate), "rank": rank, "decoded_token": token}

    positions = [at and {c["token_id"]: entry(c) for c in at} for at in row["prompt_logprobs"]]
    return {"prompt_logprobs": positions}


def _logprob(candidate: Row) -> float:
    return max(candidate["logprob"], _LOWEST_LOGPROB)
