"""Nothing in an OpenAI request is dropped without a word. The `openai` package lists the keys."""

import json
from typing import get_args

import numpy as np
import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams, chat
from openai.types.shared_params.response_format_json_schema import JSONSchema

from raylora import ConfigError, RequestError
from raylora.jobs.inputs.options import ReadOptions
from raylora.jobs.inputs.reading import READ_ERROR, survey
from raylora.openai.requests import CHAT, COMPLETIONS, EMBEDDINGS, URL_TASKS, expand
from raylora.tasks import TASKS
from tests.unit.jobs.test_inputs import read, save

TURNS = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "sky"}}]
TYPES = {
    CHAT: chat.CompletionCreateParams,
    COMPLETIONS: CompletionCreateParams,
    EMBEDDINGS: EmbeddingCreateParams,
}
BODIES = {
    CHAT: {"messages": TURNS, "logprobs": True},
    COMPLETIONS: {"prompt": "x"},
    EMBEDDINGS: {"input": "x"},
}
APPLIED = {
    **dict.fromkeys(("model", "prompt", "input", "stop"), "other"),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "temperature", "top_p"), 0.5),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "n", "seed", "top_logprobs"), 3),
    "dimensions": 3,
    "encoding_format": "base64",
    "logit_bias": {"7": 1},
    "logprobs": 3,
    "messages": TURNS * 2,
    "response_format": SCHEMA,
    "tools": TOOLS,
}
# These apply only beside tools.
WITH_TOOLS = {"tool_choice": "required", "parallel_tool_calls": False}
PASSED_OVER = {
    *("metadata", "prediction", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("store", "stream", "stream_options", "user"),
}


def keys_of(kind):
    return sorted({key for each in get_args(kind) or [kind] for key in each.__annotations__})


def line(url, custom_id="a", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": BODIES[url] | body}


def served(url, **body):
    """The request as the engine gets it, with what its answer is made from."""
    task = TASKS[URL_TASKS[url]]
    [(columns, row)] = expand(line(url, **body), task.name, False)
    return columns, row | {
        task.params_column: task.params_type.from_mapping(row[task.params_column])
    }


def batch(folder, *lines, name="a.jsonl"):
    return save(folder, name, "\n".join(map(json.dumps, lines)))


@pytest.mark.parametrize(("url", "key"), [(u, key) for u in TYPES for key in keys_of(TYPES[u])])
def test_every_key_is_applied_passed_over_or_refused_by_name(url, key):
    if key in APPLIED:
        value = False if (url, key) == (CHAT, "logprobs") else APPLIED[key]
        assert served(url, **{key: value}) != served(url)
    elif key in WITH_TOOLS:
        assert served(url, tools=TOOLS, **{key: WITH_TOOLS[key]}) != served(url, tools=TOOLS)
    elif key in PASSED_OVER:
        assert served(url, **{key: "anything"}) == served(url)
    else:
        with pytest.raises(RequestError, match=rf"body\.{key} is not supported"):
            served(url, **{key: "anything"})


@pytest.mark.parametrize("key", keys_of(chat.ChatCompletionMessageParam))
def test_every_key_of_a_message_reaches_the_template_or_is_refused_by_name(key):
    turns = [{"role": "assistant", "content": "hi", key: "x"}]
    if key in ("role", "content", "name", "tool_calls", "tool_call_id"):
        assert served(CHAT, messages=turns)[1]["messages"] == turns
    else:
        with pytest.raises(RequestError, match=rf"messages\[0\]\.{key} is not supported"):
            served(CHAT, messages=turns)


def test_values_that_ask_for_nothing_are_served():
    nothing = {"tools": [], "tool_choice": "auto", "function_call": "none", "verbosity": "medium"}
    assert served(CHAT, audio=None, parallel_tool_calls=False, **nothing) == served(CHAT)
    assert served(CHAT, max_tokens=3, max_completion_tokens=3) == served(CHAT, max_tokens=3)
    whole = dict.fromkeys(keys_of(JSONSchema), "x") | SCHEMA["json_schema"]
    with_all = served(CHAT, response_format=SCHEMA | {"json_schema": whole})
    assert with_all == served(CHAT, response_format=SCHEMA)


@pytest.mark.parametrize(
    ("url", "body", "cause"),
    [
        (CHAT, {"max_tokens": 3, "max_completion_tokens": 4}, "max_completion_tokens differ"),
        (CHAT, {"response_format": SCHEMA, "structured_outputs": {"regex": "a"}}, "differ"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "key 'schema'"),
        (CHAT, {"response_format": SCHEMA | {"type": "json_object"}}, "has a json_schema"),
        (CHAT, {"prompt": "x"}, "key 'prompt'"),
        (CHAT, {"tool_choice": "required"}, "body.tools is missing"),
        (CHAT, {"tools": TOOLS, "tool_choice": "sky"}, "unknown body.tool_choice 'sky'"),
        (COMPLETIONS, {"tools": TOOLS}, "have no meaning"),
        (COMPLETIONS, {"chat_template_kwargs": {"a": 1}}, "has no meaning"),
        (COMPLETIONS, {"mm_processor_kwargs": {"a": 1}}, "only messages hold images"),
    ],
)
def test_of_two_things_that_cannot_both_apply_neither_is_dropped(url, body, cause):
    with pytest.raises(RequestError, match=cause):
        served(url, **body)


def test_what_has_no_effect_is_noted_once(tmp_path):
    described = SCHEMA | {"json_schema": SCHEMA["json_schema"] | {"description": "An age"}}
    lines = [line(CHAT, id, response_format=described) | {"temperature": 0} for id in "ab"]
    for detail in ("auto", "low", "high"):
        part = {"type": "image_url", "image_url": {"url": "data:,", "detail": detail}}
        lines.append(line(CHAT, detail, messages=[*TURNS, {"role": "user", "content": [part]}]))
    path, notes = batch(tmp_path, line(CHAT, "first"), *lines), []
    survey(path, note=notes.append)
    outside, description, detail = notes
    assert detail.startswith("row 4: an image's detail has no effect")
    assert outside.startswith("row 1: the key 'temperature' is outside body")
    assert "not shown json_schema.description" in description
    with pytest.raises(ConfigError, match="--param-column has no meaning"):
        survey(path, ReadOptions(param_columns={"temperature": "temperature"}))


def test_a_repeated_custom_id_fails_in_any_file_and_on_a_resume(tmp_path):
    two = {"prompt": ["x", "y"]}
    batch(tmp_path, line(COMPLETIONS, "a", **two), line(CHAT, 7), line(CHAT, "a"))
    batch(tmp_path, line(COMPLETIONS, "7", **two), line(CHAT, "A"), name="b.jsonl")
    errors = [
        row.get(READ_ERROR, "").partition(" this custom_id")[0] for row in read(str(tmp_path))
    ]
    assert errors == [
        "",
        "",
        "",
        "a.jsonl, line 3: row 0 has",
        *["b.jsonl, line 1: row 2 has"] * 2,
        "",
    ]
    [(inputs, requests)] = survey(str(tmp_path)).chunks(np.arange(7) == 5)
    assert inputs["custom_id"].to_pylist() == ["7"]
    assert "row 2 has this custom_id" in requests[READ_ERROR][0].as_py()
