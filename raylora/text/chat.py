"""Checks a conversation and renders it with a chat template."""

from collections.abc import Mapping
from typing import Any

from raylora.errors import RequestError
from raylora.text.tokenizer import Tokenizer
from raylora.values import as_dict, as_list, as_switch, as_text, native, parse_json, shown

# One template, or several by name.
ChatTemplate = str | Mapping[str, str] | None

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


def render_chat(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    messages: Any,
    chat_template_kwargs: Any,
    generating: bool,
) -> tuple[str, list[int] | None]:
    """The conversation's text, and its tokens if they do not follow from the text alone."""
    conversation = _conversation(messages)
    options = _without_nulls(as_dict("chat_template_kwargs", chat_template_kwargs))
    if reserved := sorted(_RESERVED & options.keys()):
        raise RequestError(
            f"chat_template_kwargs cannot set {reserved[0]!r}; truncation is set in "
            "tokenization_kwargs"
        )
    continuing = as_switch("continue_final_message", options.get("continue_final_message", False))
    options["add_generation_prompt"] = as_switch(
        "add_generation_prompt", options.get("add_generation_prompt", generating and not continuing)
    )
    options["chat_template"] = _choose(template, options)
    apply = tokenizer.hf.apply_chat_template
    try:
        # transformers renders in Jinja's immutable sandbox.
        text = apply(conversation, tokenize=False, **options)
        if getattr(tokenizer.hf, "sanitize_control_tokens", False):
            return text, apply(conversation, tokenize=True, return_dict=False, **options)
    except Exception as error:  # A template is a program, and can raise anything.
        raise RequestError(
            f"the chat template failed on these messages: {type(error).__name__}: {error}"
        ) from error
    return text, None


def _choose(template: ChatTemplate, options: Mapping[str, Any]) -> str:
    asked = options.get("chat_template")
    named = template if isinstance(template, Mapping) else {"default": template}
    if asked is not None:
        chosen = named.get(as_text("chat_template", asked)) or asked
    else:
        chosen = ("tools" in options and named.get("tool_use")) or named.get("default")
    if not chosen:
        raise RequestError(
            "messages need a chat template, and neither the model nor this row's adapter has "
            "one; give a prompt instead, or a `chat_template` in chat_template_kwargs"
        )
    return chosen


def _conversation(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str) and messages.lstrip().startswith("["):
        messages = parse_json("messages", messages)
    turns = as_list("messages", messages)
    if not turns:
        raise RequestError("messages is empty")
    return [_message(f"messages[{index}]", turn) for index, turn in enumerate(turns)]


def _message(name: str, turn: Any) -> dict[str, Any]:
    if not isinstance(turn, Mapping):
        raise RequestError(f"{name} must be a mapping with role and content, not {shown(turn)}")
    message = _without_nulls(turn)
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


def _content(name: str, content: Any) -> str:
    if not isinstance(content, list):
        return as_text(name, content)
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, dict):
            if (kind := part.get("type", "text")) not in ("text", "input_text", "output_text"):
                raise RequestError(f"{name}[{index}] has type {shown(kind)}; only text is served")
            part = part.get("text")
        texts.append(as_text(f"{name}[{index}]", part))
    return "\n".join(texts)


def _without_nulls(value: Any, depth: int = 0) -> Any:
    """A plain copy. Arrow gives every message the keys of all, and templates test for keys."""
    if type(value) is str:
        return value
    if depth > _MAX_DEPTH:
        raise RequestError(f"the conversation is nested more than {_MAX_DEPTH} levels deep")
    value = native(value)
    if isinstance(value, Mapping):
        return {k: _without_nulls(item, depth + 1) for k, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_nulls(item, depth + 1) for item in value]
    return value
