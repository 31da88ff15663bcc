"""Renders chat templates within limits of time and memory, in processes of their own."""

import os
import pickle
import signal
import subprocess
import threading
import weakref
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

from cachetools import LRUCache

from raylora.errors import NotQuickError, RequestError
from raylora.process import start_module

MAX_SECONDS = 5.0
MAX_MEMORY_BYTES = 512 << 20
MAX_RENDERED_CHARS = 20_000_000
# A quick attempt also gets the time to compile its template.
_QUICK_SECONDS = 0.05
_COMPILE_SECONDS_PER_CHAR = 4e-5
_REMEMBERED_TEMPLATES = 4096


class TemplateLimit(Enum):
    TIME = f"ran for more than the limit of {MAX_SECONDS:g} s"
    MEMORY = f"needed more than the limit of {MAX_MEMORY_BYTES >> 20} MiB"
    LENGTH = f"wrote more than the limit of {MAX_RENDERED_CHARS:,} characters"


class Part(NamedTuple):
    """Something that a row gives a template: a turn's field, or a variable."""

    key: str
    turn: int | None = None


class Chat(NamedTuple):
    template: str
    turns: list[dict[str, Any]]
    variables: dict[str, Any]

    def is_aside(self, part: Part) -> bool:
        """Text beside tool calls, which many models' formats have no place for."""
        if part.turn is None or part.key != "content":
            return False
        return bool(self.turns[part.turn].get("tool_calls"))


class Response(NamedTuple):
    """A sample to be read by a tokenizer's `response_template`, which is given as JSON text."""

    template: str
    # The end of the prompt, which may have begun the reply.
    prefix: str
    text: str
    tools: list[Any]
    # Whether the model ended it.
    whole: bool


class Outcome(NamedTuple):
    text: str = ""
    # Parts that have no bearing on the text: the first aside, and the first of any other kind.
    ignored: tuple[Part, ...] = ()
    limit: TemplateLimit | None = None
    error: str | None = None


class TemplateRenderer:
    """Thread-safe. It starts a process when one is needed, and keeps it for the next row."""

    def __init__(self) -> None:
        # By `quick`, so that a slow rendering never takes the quick ones' process.
        self._idle: dict[bool, list[_Worker]] = {True: [], False: []}
        # By their hash: templates that pass a limit on any chat, and those known not to.
        self._always_passes: LRUCache[int, TemplateLimit | None] = LRUCache(_REMEMBERED_TEMPLATES)
        self._lock = threading.Lock()

    def render(self, chat: Chat, quick: bool) -> Outcome:
        """With `quick`, a rendering that takes long is given up with a NotQuickError."""
        with self._lock:
            limit = self._always_passes.get(hash(chat.template))
        if limit is None:
            outcome = self._run(chat, quick, _quick_seconds(chat) if quick else MAX_SECONDS)
            if outcome.error is not None:
                raise RequestError(f"the chat template failed on these messages: {outcome.error}")
            if (limit := outcome.limit) is None:
                return outcome
            if quick:
                raise NotQuickError(chat.template)
            self._try_on_one_turn(chat, limit)
        raise RequestError(f"the chat template {limit.value}; mend it, or shorten the messages")

    def parse(self, response: Response) -> Outcome:
        """A template that has passed a limit is not run again, since its caller waits for it."""
        with self._lock:
            limit = self._always_passes.get(hash(response.template))
        outcome = Outcome(limit=limit) if limit else self._run(response, False, MAX_SECONDS)
        with self._lock:
            if outcome.limit:
                self._always_passes[hash(response.template)] = outcome.limit
        return outcome

    def close(self) -> None:
        for workers in self._idle.values():
            while workers:
                workers.pop().stop()

    def _try_on_one_turn(self, chat: Chat, limit: TemplateLimit) -> None:
        """Finds out whether the template is to blame, so that its other rows fail at once."""
        if hash(chat.template) not in self._always_passes:
            tokens = {key: value for key, value in chat.variables.items() if key.endswith("_token")}
            turns = [{"role": "user", "content": "Hello"}]
            least = Chat(chat.template, turns, tokens | {"add_generation_prompt": True})
            again = self._run(least, False, MAX_SECONDS).limit is not None
            with self._lock:
                self._always_passes[hash(chat.template)] = limit if again else None

    def _run(self, work: Chat | Response, quick: bool, seconds: float) -> Outcome:
        try:
            job = pickle.dumps(work)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            return Outcome(error=f"it takes only plain data ({error})")
        if len(job) > MAX_MEMORY_BYTES // 4:
            return Outcome(limit=TemplateLimit.MEMORY)
        idle = self._idle[quick]
        with self._lock:
            worker = idle.pop() if idle else None
        if worker is None or not worker.alive:
            worker = _Worker()
        outcome = worker.run(job, seconds)
        idle.append(worker)
        return outcome


def _quick_seconds(chat: Chat) -> float:
    return min(MAX_SECONDS, _QUICK_SECONDS + _COMPILE_SECONDS_PER_CHAR * len(chat.template))


class _Worker:
    """One run of `template_worker`. It ends by itself when this process does."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        self._outcomes = os.fdopen(reading, "rb")
        try:
            self._process = start_module(
                "raylora.text.template_worker", writing, stdin=subprocess.PIPE, pass_fds=[writing]
            )
        finally:
            os.close(writing)
        self.stop = weakref.finalize(self, _stop, self._process, self._outcomes)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: bytes, seconds: float) -> Outcome:
        jobs: Any = self._process.stdin
        try:
            pickle.dump((job, seconds), jobs)
            jobs.flush()
            return pickle.load(self._outcomes)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            if (status := self._process.wait()) == -signal.SIGPROF:
                return Outcome(limit=TemplateLimit.TIME)
            return Outcome(error=f"the process that renders it ended with status {status}")


def _stop(process: Any, outcomes: Any) -> None:
    process.kill()
    process.wait()
    outcomes.close()
    with suppress(BrokenPipeError):
        process.stdin.close()
