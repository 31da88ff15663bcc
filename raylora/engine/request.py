"""One request: as its caller made it, and then as the engine holds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raylora.adapters.cache.host import Hold
from raylora.engine.completion import Completion, position_logprobs
from raylora.engine.scheduling.sequence import Scoring, Sequence
from raylora.outputs import (
    LikelihoodOutput,
    PoolingOutput,
    PoolingRequestOutput,
    PositionLogprobs,
    RequestOutput,
)
from raylora.params import LikelihoodParams, PoolingParams, SamplingParams
from raylora.requests import LoRARequest, Prompt
from raylora.text.prompt_processor import EncodedPrompt, LocatedText, PromptProcessor
from raylora.text.replies import ReplyReader

_ABANDONED: Future[RequestState] = Future()
_ABANDONED.cancel()


@dataclass(eq=False)
class Request:
    """The caller closes it, which cancels it if unfinished."""

    request_id: str
    prompt: Prompt
    params: SamplingParams | PoolingParams | LikelihoodParams
    lora_request: LoRARequest | None
    tokenization_kwargs: Mapping[str, Any] | None
    # Hears, on the stepping thread, of each token before the last. It must not block or raise.
    on_token: Callable[[RequestState], None] | None = None
    future: Future[RequestState] = field(default_factory=Future)
    number: int = 0

    def settle(self, outcome: RequestState | BaseException) -> None:
        # The caller may cancel at any moment, and then nobody is listening.
        with suppress(InvalidStateError):
            if isinstance(outcome, BaseException):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)

    def close(self) -> None:
        self.future.cancel()
        # Its result and callbacks lead back here, and collecting such cycles stalls the steps.
        self.future = _ABANDONED


@dataclass(eq=False)
class RequestState:
    """A request whose adapter is in memory and whose prompt is tokens."""

    request: Request
    # Keeps the adapter in the host cache; None for the base model, which needs no keeping.
    hold: Hold | None
    processor: PromptProcessor
    prompt: EncodedPrompt
    # Those that have not finished.
    sequences: list[Sequence]
    completions: list[Completion] = field(default_factory=list)
    replies: ReplyReader | None = None
    # For prompt logprobs; or for a completion, and then each choice.
    scorings: list[Scoring] = field(default_factory=list)
    pooled: PoolingOutput | None = None
    num_cached_tokens: int = 0
    digest: str | None = None

    def take_news(self, sequence: Sequence) -> None:
        self.pooled, self.digest = sequence.pooled, sequence.digest
        own = sequence.completion or sequence.scoring
        if own is None or own is (self.completions or self.scorings)[0]:
            self.num_cached_tokens = sequence.cached_tokens or 0
        if sequence.finished:
            self.sequences.remove(sequence)

    def close(self) -> None:
        """Let go of the adapter. What `output` needs stays, and none of that is a tensor."""
        self.sequences.clear()
        if self.hold is not None:
            self.hold.release()
            self.hold = None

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
            )
        if isinstance(request.params, LikelihoodParams):
            return self._likelihood(len(request.params.choices or ()))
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
