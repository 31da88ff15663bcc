"""Reads a reply by the `response_template` that a tokenizer saved, with transformers' parser.

It holds a user's regular expressions, so `template_worker` runs this, within its limits.
"""

import json
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from raylora.text.templates import Response
from raylora.values import as_text

_REASONING = ("reasoning_content", "reasoning", "thinking")


def read_response(response: Response) -> str:
    """JSON text of the content, the reasoning, and each call's name and arguments."""
    template = load_response_template(json.loads(response.template))
    # Without its anchor, all of the prompt would be read as the reply.
    prefix = response.prefix if template.start_anchor_re.search(response.prefix) else ""
    parser = ResponseParser(template, prefix=prefix, tools=response.tools)
    parser.feed(response.text)
    message, last_events = parser.finalize()
    # The parser closes whatever is open at the end, and would make a call of half of one.
    if not response.whole and any(event["field"] == "tool_calls" for event in last_events):
        return json.dumps(["", "", []])
    reasoning = next(filter(None, map(message.get, _REASONING)), "")
    calls = [_call(each.get("function", each)) for each in _flat(message.get("tool_calls", []))]
    parts = [message.get("content", "").strip(), reasoning.strip(), calls]
    return as_text("the reply", json.dumps(parts, ensure_ascii=False))


def _flat(calls: Any) -> list[Any]:
    return [each for item in calls for each in _flat(item)] if isinstance(calls, list) else [calls]


def _call(function: Any) -> tuple[str, str]:
    name, arguments = function["name"], function.get("arguments", {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and a mapping of arguments")
    return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
