"""Results as OpenAI's answers: for a server, or as the lines of a Batch output file."""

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
# Only a server's rows have this.
RETURNS_TOKEN_IDS = "__return_token_ids__"
ADAPTER_CHANGED = "the adapter changed between the inputs"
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
        body = answer(inputs, key, created, base_model)
        response = {"status_code": 200, "request_id": f"req_{key}", "body": body}
        yield {**line, "response": response, "error": None}


def answer(inputs: list[Row], key: str, created: int, base_model: str) -> Row:
    """To one request, none of whose inputs failed."""
    first = inputs[0]
    body = _embeddings(inputs) if first["url"] == EMBEDDINGS else _choices(inputs, key, created)
    return body | weights_used(first, base_model)


def weights_used(row: Row, base_model: str) -> Row:
    """Both are from the forward pass, never from the request."""
    return {"model": row["lora_name"] or base_model, "lora_digest": row["lora_digest"]}


def heading(url: str, key: str, created: int) -> Row:
    prefix, kind = ("chatcmpl", "chat.completion") if url == CHAT else ("cmpl", "text_completion")
    return {"id": f"{prefix}-{key}", "object": kind, "created": created}


def usage(prompt_tokens: int, completion_tokens: int | None = None) -> Row:
    generated = {} if completion_tokens is None else {"completion_tokens": completion_tokens}
    total = prompt_tokens + (completion_tokens or 0)
    return {"prompt_tokens": prompt_tokens, **generated, "total_tokens": total}


def encoded(vector: Any, encoding_format: str) -> Any:
    if encoding_format == "base64":
        return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
    return vector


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
        return {"code": AdapterError.code, "message": ADAPTER_CHANGED}
    return None


def _embeddings(inputs: list[Row]) -> Row:
    vectors = (encoded(row["embeddings"], row["encoding_format"]) for row in inputs)
    data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
    tokens = sum(row["num_input_tokens"] for row in inputs)
    return {"object": "list", "data": data, "usage": usage(tokens)}


def _choices(inputs: list[Row], key: str, created: int) -> Row:
    first = inputs[0]
    samples = [(row, sample) for row in inputs for sample in _samples(row)]
    prompt = sum(row["num_input_tokens"] for row in inputs)
    generated = sum(len(sample["token_ids"]) for _, sample in samples)
    return {
        **heading(first["url"], key, created),
        "choices": [{"index": i, **choice(row, sample)} for i, (row, sample) in enumerate(samples)],
        **(about_prompt(first) if first["url"] == CHAT else {}),
        "usage": usage(prompt, generated),
    }


def choice(row: Row, sample: Row) -> Row:
    positions, reason = sample["logprobs"], sample["finish_reason"]
    if row["url"] == CHAT:
        message = _message(sample, bool(row.get(HAS_TOOLS_COLUMN)))
        if reason == "stop" and "tool_calls" in message:
            reason = "tool_calls"
        own = {"message": message, "logprobs": positions and _chat_logprobs(positions, row)}
    else:
        logprobs = positions and _completion_logprobs(positions)
        own = {"text": sample["text"], "logprobs": logprobs, **about_prompt(row)}
    if row.get(RETURNS_TOKEN_IDS):
        own["token_ids"] = sample["token_ids"]
    return {**own, "finish_reason": reason}


def _samples(row: Row) -> list[Row]:
    samples = row["outputs"] or [
        {
            "text": row["generated_text"],
            "token_ids": row["generated_tokens"],
            "finish_reason": row["finish_reason"],
            "logprobs": row["logprobs"],
        }
    ]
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
            if candidates[0]["logprob"] is not None
            else None
            for candidates in positions
        ],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }


def about_prompt(row: Row) -> Row:
    """vLLM's additions to the format, in its shapes."""
    ids = {"prompt_token_ids": row["prompt_token_ids"]} if row.get(RETURNS_TOKEN_IDS) else {}
    if row["prompt_logprobs"] is None:
        return ids

    def entry(candidate: Row) -> Row:
        token, rank = candidate["decoded_token"], candidate["rank"]
        return {"logprob": _logprob(candidate), "rank": rank, "decoded_token": token}

    positions = [at and {c["token_id"]: entry(c) for c in at} for at in row["prompt_logprobs"]]
    return {"prompt_logprobs": positions, **ids}


def _logprob(candidate: Row) -> float | None:
    """None for the first token of an echoed prompt."""
    return candidate["logprob"] and max(candidate["logprob"], _LOWEST_LOGPROB)
