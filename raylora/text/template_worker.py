"""The process that renders chat templates, and reads replies by response templates.

A template is a program, and Jinja's sandbox bounds neither its time nor its memory. Here the
system does, and the engine's GIL stays free meanwhile.
"""

import hashlib
import os
import pickle
import re
import resource
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import psutil
from cachetools import LRUCache, cached
from transformers.utils.chat_template_utils import render_jinja_template

from raylora.text.saved_format import read_response
from raylora.text.templates import (
    MAX_MEMORY_BYTES,
    MAX_RENDERED_CHARS,
    Chat,
    Outcome,
    Part,
    Response,
    TemplateLimit,
)

# A call into C hears no signal handler. This much later the system ends the process.
_GRACE_SECONDS = 1.0
_MAX_ERROR_CHARS = 1000
_CACHED_SHAPES = 4096


class _OutOfTime(BaseException):
    """Not an Exception, which Jinja catches in places."""


def _render(chat: Chat) -> str:
    return _render_as(chat, _needs_parts(chat.template))


def _render_as(chat: Chat, parts: bool) -> str:
    turns = chat.turns
    if parts:
        turns = [turn | {"content": _as_parts(turn["content"])} for turn in turns]
    texts, _ = render_jinja_template([turns], chat_template=chat.template, **chat.variables)
    return texts[0]


def _as_parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


@cached(LRUCache(_CACHED_SHAPES), hash)
def _needs_parts(template: str) -> bool:
    """Whether it writes a turn's text only from a list of parts, as multimodal models' may."""
    mark = _mark(Part("content", 0))

    def writes(parts: bool) -> bool:
        with suppress(Exception):
            return mark in _render_as(
                Chat(template, [{"role": "user", "content": mark}], {}), parts
            )
        return False

    return (
        re.search(r"""\.text\b|["']text["']""", template) is not None
        and not writes(False)
        and writes(True)
    )


def _render_or_none(chat: Chat) -> str | None:
    try:
        return _render(chat)
    except MemoryError:
        raise
    except Exception:  # A template may reject what was put in a part's place.
        return None


def _mark(part: Part) -> str:
    # Digits pass through a change of case, and through escaping.
    return f"73091{part.turn}{int(part.key == 'content')}46287"


def _marked(chat: Chat, parts: Sequence[Part]) -> Chat:
    """The chat with a mark in place of each of these parts, or without it if it is a variable."""
    turns, variables = [dict(turn) for turn in chat.turns], dict(chat.variables)
    for part in parts:
        if part.turn is None:
            del variables[part.key]
        elif part.key == "content":
            turns[part.turn]["content"] = _mark(part)
        else:
            calls = turns[part.turn]["tool_calls"]
            turns[part.turn]["tool_calls"] = [_renamed(call, _mark(part)) for call in calls]
    return Chat(chat.template, turns, variables)


def _renamed(call: Any, name: str) -> Any:
    if not isinstance(call, Mapping):
        return name
    if "function" in call:
        return {**call, "function": _renamed(call["function"], name)}
    return {**call, "name": name}


@cached(LRUCache(_CACHED_SHAPES), lambda *given: hashlib.sha256(pickle.dumps(given)).digest())
def _unwritten(shape: Chat, parts: list[Part]) -> list[Part]:
    """The parts that leave no trace in a chat of marks. Most rows of a job share that chat."""
    text = _render_or_none(shape)
    if text is None:
        return parts
    return [
        part
        for part in parts
        if (
            _render_or_none(_marked(shape, [part])) == text
            if part.turn is None
            else _mark(part) not in text
        )
    ]


def _outcome(chat: Chat) -> Outcome:
    text = _render(chat)
    if len(text) > MAX_RENDERED_CHARS:
        return Outcome(limit=TemplateLimit.LENGTH)
    in_turns = [
        Part(key, index)
        for index, turn in enumerate(chat.turns)
        for key in ("content", "tool_calls")
        if turn.get(key)
    ]
    in_variables = [Part(key) for key in ("tools", "documents") if chat.variables.get(key)]
    ignored: list[Part] = []
    for part in _unwritten(_marked(chat, in_turns), in_turns + in_variables):
        # One of each kind makes the point, and each costs a rendering.
        if all(chat.is_aside(part) != chat.is_aside(other) for other in ignored):
            # A template can read a part and not write it. Only then does changing it show.
            ignored += [part] if _render_or_none(_marked(chat, [part])) == text else []
    return Outcome(text, tuple(ignored))


def _within_limits(job: bytes, seconds: float) -> Outcome:
    """Processor time, so that a busy machine changes no result."""
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds + _GRACE_SECONDS)
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            work = pickle.loads(job)
            return Outcome(read_response(work)) if isinstance(work, Response) else _outcome(work)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        return Outcome(limit=TemplateLimit.TIME)
    except MemoryError:
        return Outcome(limit=TemplateLimit.MEMORY)
    except Exception as error:  # A template can raise anything.
        return Outcome(error=f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARS])


def _out_of_time(*_: object) -> None:
    raise _OutOfTime


def _serve(jobs: BinaryIO, outcomes: BinaryIO) -> None:
    _render(Chat("{{ messages }}", [], {}))  # Its imports must not count as a template's time.
    signal.signal(signal.SIGVTALRM, _out_of_time)
    most = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES
    with suppress(ValueError):  # A lower limit is in force already.
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The engine has gone.
        while True:
            pickle.dump(_within_limits(*pickle.load(jobs)), outcomes)
            outcomes.flush()


if __name__ == "__main__":
    _serve(sys.stdin.buffer, os.fdopen(int(sys.argv[1]), "wb"))
