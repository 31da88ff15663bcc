"""Reading the OpenAI Batch format. A request with a list of inputs becomes one row for each."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from raylora.errors import RequestError
from raylora.values import as_choice, as_dict, as_list, as_options, as_switch, as_whole, shown

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
URL_TASKS: dict[str, str] = {CHAT: "generate", COMPLETIONS: "generate", EMBEDDINGS: "embed"}
MAX_INPUTS = 8192
# The format's default. For chat it has none.
_COMPLETIONS_MAX_TOKENS = 16

# What each row carries along, to be answered from.
OPENAI_SCHEMA = pa.schema(
    {
        "custom_id": pa.string(),
        "url": pa.string(),
        "model": pa.string(),
        "input_index": pa.int32(),
        "top_logprobs": pa.int32(),
        "encoding_format": pa.string(),
    }
)

_NO_BEARING = {
    "metadata",
    # A guess at the answer, which can only make it come sooner.
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream",
    "stream_options",
    "user",
}
# Not supported, except at the values that ask for nothing. With no tools, "auto" calls none.
_ONLY_OFF: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "moderation": (),
    "reasoning_effort": (),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_REMEDIES = {
    "functions": "; use tools",
    "function_call": "; use tool_choice",
    "reasoning_effort": "; if the chat template reads it, put it in chat_template_kwargs",
}
# Parts of an earlier turn that chat templates do not write.
_UNWRITTEN = {"audio": "content", "function_call": "tool_calls", "refusal": "content"}
_LINE_KEYS = {"custom_id", "method", "url", "body", "model"}

Columns = dict[str, Any]


def is_openai_request(values: Mapping[str, Any]) -> bool:
    if not isinstance(values.get("body"), dict) or values.keys() & {"prompt", "messages"}:
        return False
    return "custom_id" in values or url_task(values) is not None


def url_task(values: Mapping[str, Any]) -> str | None:
    return URL_TASKS.get(str(values.get("url")))


def identity(values: Mapping[str, Any]) -> Columns:
    """The columns that even a refused request has."""
    body = values.get("body")
    given = {
        "custom_id": values.get("custom_id"),
        "url": values.get("url"),
        "model": body.get("model") if isinstance(body, dict) else None,
    }
    named = {name: str(value) for name, value in given.items() if type(value) in (str, int)}
    return {**named, "input_index": 0}


def expand(
    values: Mapping[str, Any], task: str, job_limits_tokens: bool
) -> list[tuple[Columns, Columns]]:
    """For each of the request's inputs, its OPENAI_SCHEMA columns and its stage row."""
    columns = identity(values)
    if not columns.get("custom_id"):
        raise RequestError("the request has no custom_id")
    if values.get("method", "POST") != "POST":
        raise RequestError(f"method must be 'POST', not {shown(values['method'])}")
    url = as_choice("url", values.get("url"), URL_TASKS)
    if URL_TASKS[url] != task:
        raise RequestError(f"{url} cannot be served by a job whose task is {task}; split the file")
    body = {
        key: value
        for key, value in as_dict("body", values.get("body")).items()
        if value is not None and key not in _NO_BEARING
    }
    if (outside := values.get("model")) and str(outside) != columns.get("model"):
        raise RequestError(
            f"its line or its folder names the model {shown(outside)}, but body.model does not"
        )
    for key, off in _ONLY_OFF.items():
        if key in body and body.pop(key) not in off:
            raise RequestError(f"body.{key} is not supported{_REMEDIES.get(key, '')}")
    if body.get("chat_template_kwargs") and url != CHAT:
        raise RequestError(f"body.chat_template_kwargs has no meaning for {url}")
    shared = {key: body.pop(key) for key in ("model", "chat_template_kwargs") if key in body}
    shared |= _tools(body, url)
    if "truncate_prompt_tokens" in body:
        cut = body.pop("truncate_prompt_tokens")
        shared["tokenization_kwargs"] = {"truncate_prompt_tokens": cut}

    if url == EMBEDDINGS:
        prompts = _prompts("input", body)
        encoding = body.pop("encoding_format", "float")
        columns["encoding_format"] = as_choice("encoding_format", encoding, ("float", "base64"))
        shared["pooling_params"] = body
    else:
        prompts = [_chat(body)] if url == CHAT else _prompts("prompt", body)
        if url == COMPLETIONS and not job_limits_tokens:
            body.setdefault("max_tokens", _COMPLETIONS_MAX_TOKENS)
        if "logprobs" in body:
            columns["top_logprobs"] = as_whole("logprobs", body["logprobs"], 0, 2**31 - 1)
        if constraint := _constraint(body.pop("response_format", None)):
            _set_once(body, "structured_outputs", constraint, "response_format")
        # What is left has the names of SamplingParams, which refuses a key that it does not know.
        shared["sampling_params"] = body
    return [
        ({**columns, "input_index": index}, shared | prompt) for index, prompt in enumerate(prompts)
    ]


def without_effect(values: Mapping[str, Any]) -> Iterator[str]:
    """What a request may hold and still be served, though its writer may expect more of it."""
    for key in sorted(values.keys() - _LINE_KEYS):
        yield f"the key {shown(key)} is outside body, so it has no effect and is not in the output"
    node: Any = values
    for key in ("body", "response_format", "json_schema", "description"):
        node = node.get(key) if isinstance(node, dict) else None
    if node:
        yield "the model is not shown json_schema.description; put what it must read in a message"


def _prompts(key: str, body: Columns) -> list[Columns]:
    """Text, token ids, or a list of either."""
    given = body.pop(key, None)
    if given is None or given == []:
        raise RequestError(f"body.{key} is missing or empty")
    is_many = isinstance(given, list) and isinstance(given[0], str | list)
    items = as_list(f"body.{key}", given, MAX_INPUTS) if is_many else [given]
    return [{"tokenized_prompt" if isinstance(item, list) else "prompt": item} for item in items]


def _chat(body: Columns) -> Columns:
    """Takes the messages out of `body`, and renames what chat alone spells differently."""
    if "messages" not in body:
        raise RequestError("body.messages is missing")
    if "max_completion_tokens" in body:
        _set_once(body, "max_tokens", body.pop("max_completion_tokens"), "max_completion_tokens")
    wanted, top = body.pop("logprobs", False), body.pop("top_logprobs", 0)
    if not isinstance(wanted, bool) or (top and not wanted):
        raise RequestError("for chat, logprobs is true or false, and top_logprobs needs it true")
    if wanted:
        body["logprobs"] = top
    messages = as_list("body.messages", body.pop("messages"))
    for index, turn in enumerate(messages):
        for key, instead in _UNWRITTEN.items():
            if isinstance(turn, dict) and turn.get(key):
                raise RequestError(f"body.messages[{index}].{key} is not supported; use {instead}")
    return {"messages": messages}


def _tools(body: Columns, url: str) -> Columns:
    """Takes what bears on tools out of `body`, as the stage's columns."""
    tools, choice = body.pop("tools", []), body.pop("tool_choice", "auto")
    parallel = body.pop("parallel_tool_calls", True)
    if tools == [] and choice in ("auto", "none"):
        return {}
    if url != CHAT:
        raise RequestError(f"body.tools and body.tool_choice have no meaning for {url}")
    if not as_list("body.tools", tools):
        raise RequestError("body.tool_choice asks for a call, but body.tools is missing or empty")
    if isinstance(choice, str):
        choice = {"type": as_choice("body.tool_choice", choice, ("auto", "none", "required"))}
    choice = as_dict("body.tool_choice", choice)
    if not as_switch("body.parallel_tool_calls", parallel):
        choice["parallel_tool_calls"] = False
    return {"tools": tools, "tool_choice": choice}


def _set_once(body: Columns, key: str, value: Any, given_as: str) -> None:
    if body.setdefault(key, value) != value:
        raise RequestError(f"body.{key} and body.{given_as} differ; give one of them")


def _constraint(response_format: Any) -> Columns | None:
    asked = as_options("response_format", response_format, ("type", "json_schema"))
    kind = asked.get("type") if asked else "text"
    as_choice("response_format type", kind, ("text", "json_object", "json_schema"))
    if kind != "json_schema":
        if "json_schema" in asked:
            raise RequestError(f"response_format has a json_schema, but its type is {kind!r}")
        return {"json_object": True} if kind == "json_object" else None
    wrapper = as_dict("json_schema", asked.get("json_schema"))
    if wrapper.get("schema") is None:
        raise RequestError("response_format has no json_schema.schema")
    # A schema is always enforced, whatever `strict` says.
    as_options("json_schema", wrapper, ("schema", "name", "description", "strict"))
    return {"json": wrapper["schema"]}
