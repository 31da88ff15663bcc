"""Reading OpenAI's requests, from a Batch file or a server. Each input becomes one row."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from raylora.errors import RequestError
from raylora.requests import IMAGE_SETTINGS_COLUMN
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
    "request_id",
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
    "priority": (0,),
    "reasoning_effort": (),
    "suffix": ("",),
    "use_beam_search": (False,),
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
# vLLM's additions, which are keys of the stage's `tokenization_kwargs` and `chat_template_kwargs`.
_TOKENIZATION_KEYS = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")
_TEMPLATE_KEYS = ("add_generation_prompt", "continue_final_message", "chat_template")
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
    body = what_is_asked(values.get("body"))
    if (outside := values.get("model")) and str(outside) != columns.get("model"):
        raise RequestError(
            f"its line or its folder names the model {shown(outside)}, but body.model does not"
        )
    own, rows = read_body(url, body, job_limits_tokens)
    return [(columns | own | {"input_index": index}, row) for index, row in enumerate(rows)]


def what_is_asked(given: Any) -> Columns:
    """A copy of a body, without the keys that ask for nothing."""
    body = {
        key: value
        for key, value in as_dict("body", given).items()
        if value is not None and key not in _NO_BEARING
    }
    for key, off in _ONLY_OFF.items():
        if key in body and body.pop(key) not in off:
            raise RequestError(f"body.{key} is not supported{_REMEDIES.get(key, '')}")
    return body


def read_body(url: str, body: Columns, job_limits_tokens: bool) -> tuple[Columns, list[Columns]]:
    """The columns that the answer is made from, and a stage row for each input."""
    columns: Columns = {}
    generates = url in (CHAT, COMPLETIONS)
    is_chat = url == CHAT or (not generates and "messages" in body)
    shared, prompts = read_prompts(url, body, "prompt" if generates else "input", is_chat)
    if generates:
        if is_chat:
            _rename_for_chat(body)
        elif not job_limits_tokens:
            body.setdefault("max_tokens", _COMPLETIONS_MAX_TOKENS)
        if "logprobs" in body:
            columns["top_logprobs"] = as_whole("logprobs", body["logprobs"], 0, 2**31 - 1)
        if constraint := _constraint(body.pop("response_format", None)):
            _set_once(body, "structured_outputs", constraint, "response_format")
    else:
        encoding = body.pop("encoding_format", "float")
        columns["encoding_format"] = as_choice("encoding_format", encoding, ("float", "base64"))
    # What is left has the names of the parameters, which refuse a key that they do not know.
    shared["sampling_params" if generates else "pooling_params"] = body
    return columns, [shared | prompt for prompt in prompts]


def read_prompts(url: str, body: Columns, key: str, is_chat: bool) -> tuple[Columns, list[Columns]]:
    """Takes what bears on the tokens out of `body`: the columns of all inputs, and of each."""
    shared = _take(body, ("model", "chat_template_kwargs"))
    if variables := _take(body, _TEMPLATE_KEYS):
        given = as_dict("body.chat_template_kwargs", shared.get("chat_template_kwargs"))
        shared["chat_template_kwargs"] = given | variables
    if shared.get("chat_template_kwargs") and not is_chat:
        name = next(iter(variables), "chat_template_kwargs")
        raise RequestError(f"body.{name} has no meaning for {url}, as there are no messages")
    if settings := as_dict("body.mm_processor_kwargs", body.pop(IMAGE_SETTINGS_COLUMN, None)):
        if not is_chat:
            raise RequestError(
                f"body.mm_processor_kwargs has no meaning for {url}, as only messages hold images"
            )
        shared[IMAGE_SETTINGS_COLUMN] = settings
    shared |= _tools(body, url, is_chat)
    if options := take_tokenization(body):
        shared["tokenization_kwargs"] = options
    return shared, [_chat(body)] if is_chat else _prompts(key, body)


def take_tokenization(body: Columns) -> Columns:
    return _take(body, _TOKENIZATION_KEYS)


def _take(body: Columns, keys: tuple[str, ...]) -> Columns:
    return {key: body.pop(key) for key in keys if key in body}


def without_effect(values: Mapping[str, Any]) -> Iterator[str]:
    """What a request may hold and still be served, though its writer may expect more of it."""
    for key in sorted(values.keys() - _LINE_KEYS):
        yield f"the key {shown(key)} is outside body, so it has no effect and is not in the output"
    if any(_found(values, "body", "response_format", "json_schema", "description")):
        yield "the model is not shown json_schema.description; put what it must read in a message"
    details = _found(values, "body", "messages", "content", "image_url", "detail")
    if any(detail not in (None, "auto") for detail in details):
        yield "an image's detail has no effect; mm_processor_kwargs sets how finely it is read"


def _found(node: Any, key: str, *deeper: str) -> Iterator[Any]:
    """What lies at a path of keys, in each entry of the lists on the way."""
    for each in node if isinstance(node, list) else [node]:
        if isinstance(each, Mapping) and key in each:
            yield from _found(each[key], *deeper) if deeper else [each[key]]


def _prompts(key: str, body: Columns) -> list[Columns]:
    """Text, token ids, or a list of either."""
    given = body.pop(key, None)
    if given is None or given == []:
        raise RequestError(f"body.{key} is missing or empty")
    is_many = isinstance(given, list) and isinstance(given[0], str | list)
    items = as_list(f"body.{key}", given, MAX_INPUTS) if is_many else [given]
    return [{"tokenized_prompt" if isinstance(item, list) else "prompt": item} for item in items]


def _rename_for_chat(body: Columns) -> None:
    if "max_completion_tokens" in body:
        _set_once(body, "max_tokens", body.pop("max_completion_tokens"), "max_completion_tokens")
    wanted, top = body.pop("logprobs", False), body.pop("top_logprobs", 0)
    if not isinstance(wanted, bool) or (top and not wanted):
        raise RequestError("for chat, logprobs is true or false, and top_logprobs needs it true")
    if wanted:
        body["logprobs"] = top


def _chat(body: Columns) -> Columns:
    if "messages" not in body:
        raise RequestError("body.messages is missing")
    messages = as_list("body.messages", body.pop("messages"))
    for index, turn in enumerate(messages):
        for key, instead in _UNWRITTEN.items():
            if isinstance(turn, dict) and turn.get(key):
                raise RequestError(f"body.messages[{index}].{key} is not supported; use {instead}")
    return {"messages": messages}


def _tools(body: Columns, url: str, is_chat: bool) -> Columns:
    """Takes what bears on tools out of `body`, as the stage's columns."""
    tools, choice = body.pop("tools", []), body.pop("tool_choice", "auto")
    parallel = body.pop("parallel_tool_calls", True)
    if tools == [] and choice in ("auto", "none"):
        return {}
    if not is_chat:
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
