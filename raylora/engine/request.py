"""Requests: as their caller made them, and then as the engine holds them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from raylora.adapters.cache.host import Hold
from raylora.adapters.sources.live import LiveSource
from raylora.attempts import Attempt
from raylora.engine.completion import Completion, position_logprobs
from raylora.engine.scheduling.sequence import Scoring, Sequence
from raylora.errors import EngineDeadError
from raylora.outputs import (
    LikelihoodOutput,
    PoolingOutput,
    PoolingRequestOutput,
    PositionLogprobs,
    RequestOutput,
)
from raylora.params import LikelihoodParams, PoolingParams, SamplingParams
from raylora.requests import LoRARequest, Prompt
from raylora.text.prompt_encoder import EncodedPrompt, LocatedText
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.replies import ReplyReader


class SaltedPrompt(dict[str, Any]):
    """A prompt to pool, which shares a cached prefix only with those of the same salt."""

    def __init__(self, fields: Mapping[str, Any], cache_salt: str | None) -> None:
        super().__init__(fields)
        self.cache_salt = cache_salt


class TokenizeParams:
    """Asks only how a prompt is read, so its request loads the adapter and runs no step."""


class Tokenized(NamedTuple):
    token_ids: list[int]
    # The adapter's own, if it has one.
    processor: PromptProcessor
    lora_digest: str | None


@dataclass(eq=False, slots=True)
class Request:
    request_id: str
    prompt: Prompt
    params: SamplingParams | PoolingParams | LikelihoodParams | TokenizeParams
    lora_request: LoRARequest | None
    tokenization_kwargs: Mapping[str, Any] | None
    # Hears, on the stepping thread, of each token before the last. It must not block or raise.
    on_token: Callable[[RequestState], None] | None = None
    # Its place in its call, and among all of the engine's requests.
    index: int = 0
    number: int = 0


class Call:
    """Requests that are made together, and how each has ended. One that is an error has ended.

    The engine writes it under its own lock. There it also runs `wake`, on any thread and once for
    all the requests that end together, so that must not block or raise.
    """

    def __init__(
        self, requests: list[Attempt[Request]], wake: Callable[[Call], object] | None
    ) -> None:
        self.requests = requests
        self.wake = wake
        self.outcomes: list[Attempt[RequestState] | None] = [None] * len(requests)
        # How long each took.
        self.seconds = [0.0] * len(requests)
        # The indices of those that have ended, for the caller to take.
        self.news: deque[int] = deque()
        self.unfinished = len(requests)
        self.has_errors = False
        self.death: EngineDeadError | None = None
        # Nobody is listening any more.
        self.closed = False
        # How many of its requests count towards `max_queued_requests`.
        self.active = 0
        # Its places in the host cache's queue.
        self.claims: list[Future[Hold]] = []
        # The versions of live adapters that it keeps, by `lora_path`.
        self.live: dict[str, LiveSource] = {}
        self._began = perf_counter()

    def take(self, ended: list[tuple[int, Any]]) -> None:
        seconds = perf_counter() - self._began
        for index, outcome in ended:
            self.outcomes[index], self.seconds[index] = outcome, seconds
            self.has_errors |= isinstance(outcome, BaseException)
            self.news.append(index)
        self.unfinished -= len(ended)
        if self.wake is not None:
            self.wake(self)


@dataclass(eq=False, slots=True)
class Bundle:
    """Requests of one call that name one adapter. They share a check of it, and a hold on it."""

    call: Call
    lora_path: str | None
    # Those that have not been prepared.
    requests: list[Request]
    # None for the base model, which needs no keeping. It is released with the last request.
    hold: Hold | None = None
    unfinished: int = 0


# A request that has left the engine, by its index. The outcome is None if its call has closed.
Ended = tuple[Bundle, int, "Attempt[RequestState] | None"]


@dataclass(eq=False, slots=True)
class RequestState:
    """A request whose adapter is in memory and whose prompt is tokens."""

    request: Request
    processor: PromptProcessor
    prompt: EncodedPrompt
    # Those that have not finished. They lead to the adapter; nothing else here has a tensor.
    sequences: list[Sequence]
    completions: tuple[Completion, ...] = ()
    replies: ReplyReader | None = None
    # For prompt logprobs; or for a completion, and then each choice.
    scorings: tuple[Scoring, ...] = ()
    pooled: PoolingOutput | None = None
    num_cached_tokens: int = 0
    digest: str | None = None
    bundle: Bundle = field(init=False)

    def take_news(self, sequence: Sequence) -> None:
        self.pooled, self.digest = sequence.pooled, sequence.digest
        own = sequence.completion or sequence.scoring
        if own is None or own is (self.completions or self.scorings)[0]:
            self.num_cached_tokens = sequence.cached_tokens or 0
        if sequence.finished:
            self.sequences.remove(sequence)

    def output(self, finished: bool = True) -> Any:
        """Detokenises, so the caller's thread runs this and not the stepping thread."""
        request = self.request
        if isinstance(request.params, PoolingParams):
            assert self.pooled is not None
            if isinstance(self.prompt, LocatedText):
                self.pooled.token_offsets = self.prompt.offsets
            return PoolingRequestOutput(
                request.request_id,
                self.prompt.token_ids,
                self.pooled,
                request.lora_request,
                self.digest,
                self.num_cached_tokens,
            )
        if isinstance(request.params, LikelihoodParams):
            return self._likelihood(len(request.params.choices or ()))
        if isinstance(request.params, TokenizeParams):
            return Tokenized(self.prompt.token_ids, self.processor, self.digest)
        logprobs: list[PositionLogprobs | None] | None = None
        if finished and self.scorings:
            (asked,) = self.scorings
            logprobs = [
                None,
                *(position_logprobs(s, self.processor, asked.top) for s in asked.scores),
            ]
        samples = [completion.output() for completion in self.completions]
        return RequestOutput(
            request_id=request.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=logprobs,
            outputs=[*map(self.replies.read, samples)] if self.replies else samples,
            num_cached_tokens=self.num_cached_tokens,
            lora_request=request.lora_request,
            lora_digest=self.digest,
            finished=finished,
        )

    def _likelihood(self, num_choices: int) -> LikelihoodOutput:
        scores = [scoring.scores for scoring in self.scorings]
        own = scores.pop(0) if len(scores) > num_choices else None
        return LikelihoodOutput(
            request_id=self.request.request_id,
            prompt_token_ids=self.prompt.token_ids,
            token_ids=None if own is None else [each.token_id for each in own],
            logprobs=None if own is None else [each.logprob for each in own],
            is_greedy=None if own is None else all(each.rank == 1 for each in own),
            choice_logprobs=[sum(each.logprob for each in choice) for choice in scores] or None,
            num_cached_tokens=self.num_cached_tokens,
            lora_request=self.request.lora_request,
            lora_digest=self.digest,
        )
