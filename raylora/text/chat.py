"""Checks a conversation, renders it, and makes sure that the template left none of it out."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from raylora.errors import RequestError
from raylora.text.templates import Chat, Outcome, Part
from raylora.values import as_dict, as_list, as_switch, as_text, native, parse_json, shown

# One template, or several by name.
ChatTemplate = str | Mapping[str, str] | None

# What is left of an image's part once its picture has been taken out. Templates know this form.
IMAGE_PART = {"type": "image"}

MAX_MESSAGES = 50_000
MAX_TEMPLATE_CHARS = 1_000_000
_MAX_DEPTH = 100
# apply_chat_template would take these as its own arguments, not as the template's variables.
_RESERVED = {
    "conversation",
    "conversations",
    "messages",
    "tokenize",
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
    "sanitize_control_tokens",
    "tokenizer_kwargs",
}
# Names that a template need not have: they are checked in the text, or say nothing to a model.
_NEED_NO_MENTION = {
    *("role", "content", "tool_calls", "tool_call_id"),
    *("tools", "documents", "add_generation_prompt", "continue_final_message"),
}
# transformers gives a turn's reasoning to the template under any of these.
_REASONING = frozenset({"reasoning_content", "reasoning", "thinking"})


def read_chat(
    template: ChatTemplate, messages: Any, kwargs: Any, generating: bool, tools: Sequence[Any] = ()
) -> Chat:
    """`tools` have been read already, and take the place of any in `kwargs`."""
    turns = _conversation(messages)
    options = _plain(as_dict("chat_template_kwargs", kwargs))
    if tools:
        options["tools"] = tools
    if reserved := sorted(_RESERVED & options.keys()):
        raise RequestError(
            f"chat_template_kwargs cannot set {reserved[0]!r}; truncation is set in "
            "tokenization_kwargs"
        )
    continuing = as_switch("continue_final_message", options.get("continue_final_message", False))
    options["add_generation_prompt"] = as_switch(
        "add_generation_prompt", options.get("add_generation_prompt", generating and not continuing)
    )
    if continuing and options["add_generation_prompt"]:
        raise RequestError("continue_final_message and add_generation_prompt exclude each other")
    chosen = _choose(template, options.pop("chat_template", None), "tools" in options)
    for turn in turns:
        # OpenAI's newer name for the system's turn.
        if turn["role"] == "developer" and not re.search("""["']developer["']""", chosen):
            turn["role"] = "system"
    return Chat(chosen, turns, options)


def check_nothing_is_lost(chat: Chat, outcome: Outcome, warn: Callable[[str], None]) -> None:
    """Raises for what the model must read, and warns of what only qualifies that."""
    for part in outcome.ignored:
        if not chat.is_aside(part):
            raise RequestError(
                f"the chat template ignores {_named(chat, part)}, which the model would never "
                "see; move or remove it, or give a `chat_template` that writes it"
            )
        warn("the chat template leaves out the content of a turn that has tool_calls")
    known = _words(chat.template)
    for name in chat.variables.keys() - _NEED_NO_MENTION - known:
        warn(f"chat_template_kwargs sets {shown(name)}, which the chat template does not read")
    for name in {key for turn in chat.turns for key in turn} - _NEED_NO_MENTION - known:
        if name not in _REASONING or known.isdisjoint(_REASONING):
            warn(f"a message has the field {shown(name)}, which the chat template does not read")


def _named(chat: Chat, part: Part) -> str:
    if part.turn is None:
        return f"`{part.key}`"
    if part.key == "tool_calls":
        return f"messages[{part.turn}].tool_calls"
    return f"messages[{part.turn}] (role {shown(chat.turns[part.turn]['role'])})"


@lru_cache(128)
def _words(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))


def _choose(template: ChatTemplate, asked: Any, has_tools: bool) -> str:
    named = template if isinstance(template, Mapping) else {"default": template}
    if asked is not None:
        chosen = named.get(as_text("chat_template", asked)) or asked
        if chosen and "{" not in chosen:
            raise RequestError(
                f"chat_template is {shown(asked)}, which is neither a template's text nor the name "
                "of one that the model saved; give a file to --chat-template or to `LLM`"
            )
    else:
        chosen = (has_tools and named.get("tool_use")) or named.get("default")
    if not chosen:
        raise RequestError(
            "messages need a chat template, and neither the model nor this row's adapter has "
            "one; give a prompt instead, or a `chat_template` in chat_template_kwargs"
        )
    if len(chosen) > MAX_TEMPLATE_CHARS:
        raise RequestError(
            f"the chat template has {len(chosen):,} characters; the limit is {MAX_TEMPLATE_CHARS:,}"
        )
    return chosen


def _conversation(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str) and messages.lstrip().startswith("["):
        messages = parse_json("messages", messages)
    turns = as_list("messages", messages, MAX_MESSAGES)
    if not turns:
        raise RequestError("messages is empty")
    return [_message(f"messages[{index}]", turn) for index, turn in enumerate(turns)]


def _message(name: str, turn: Any) -> dict[str, Any]:
    if not isinstance(turn, Mapping) and not hasattr(turn, "model_dump"):
        raise RequestError(f"{name} must be a mapping with role and content, not {shown(turn)}")
    message = _plain(turn)
    for key in ("role",) if message.get("tool_calls") else ("role", "content"):
        if key not in message:
            raise RequestError(f"{name} has no {key!r}; it has {shown(list(message))}")
    if not as_text(f"{name}.role", message["role"]):
        raise RequestError(f"{name}.role is empty")
    message["content"] = _content(f"{name}.content", message.get("content", ""))
    for call in as_list(f"{name}.tool_calls", message.get("tool_calls", ())):
        function = call.get("function") if isinstance(call, dict) else None
        # The OpenAI format has the arguments as JSON text, and templates expect a mapping.
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            function["arguments"] = as_dict(f"{name}'s tool arguments", function["arguments"])
    return message


def _content(name: str, content: Any) -> str | list[dict[str, str]]:
    """Text, unless it has an image."""
    if not isinstance(content, list):
        return as_text(name, content)
    parts = [_part(f"{name}[{index}]", part) for index, part in enumerate(content)]
    return parts if IMAGE_PART in parts else "\n".join(part["text"] for part in parts)


def _part(name: str, part: Any) -> dict[str, str]:
    if isinstance(part, dict):
        if part == IMAGE_PART:
            return part
        # vLLM lets a part's one field stand for its type.
        kind = part.get("type", "text" if "text" in part else next(iter(part), "text"))
        if kind not in ("text", "input_text", "output_text"):
            media = next((word for word in ("audio", "video") if word in str(kind)), "that")
            raise RequestError(
                f"{name} has type {shown(kind)}, and {media} is not supported; only text and "
                "images are served"
            )
        part = part.get("text")
    return {"type": "text", "text": as_text(name, part)}


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy in JSON's types, without nulls: Arrow gives every message the keys of all."""
    if isinstance(value, str):
        return str.__str__(value)
    if depth > _MAX_DEPTH:
        raise RequestError(f"the conversation is nested more than {_MAX_DEPTH} levels deep")
    if inspect.isroutine(value):  # A tool, as transformers takes it.
        return get_json_schema(value)
    if hasattr(value, "model_dump"):  # As OpenAI's client gives tool calls.
        value = value.model_dump()
    value = vars(value) if dataclasses.is_dataclass(value) else native(value)
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return value
