"""One request on its way through the engine."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from raylora.engine.scheduling.sequence import Sequence
from raylora.outputs import PoolingOutput, PoolingRequestOutput, PositionLogprobs, RequestOutput
from raylora.params import PoolingParams, SamplingParams
from raylora.requests import LoRARequest, Prompt

if TYPE_CHECKING:
    from raylora.adapters.adapter import Variant
    from raylora.adapters.cache.host import Hold
    from raylora.engine.completion import Completion
    from raylora.text.prompt_processor import EncodedPrompt, PromptProcessor

_ABANDONED: Future[RequestState] = Future()
_ABANDONED.cancel()


@dataclass(eq=False)
class Request:
    """A request as the caller made it. The caller closes it, which cancels it if unfinished."""

    request_id: str
    prompt: Prompt
    params: SamplingParams | PoolingParams
    lora_request: LoRARequest | None
    tokenization_kwargs: Mapping[str, Any] | None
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
    """A submission whose adapter is in memory and whose prompt is tokens."""

    submission: Request
    # Keeps the adapter in the host cache; None for the base model, which needs no keeping.
    hold: Hold | None
    processor: PromptProcessor
    prompt: EncodedPrompt
    # Those that have not finished.
    sequences: list[JobSequence] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    pooled: PoolingOutput | None = None
    num_cached_tokens: int = 0
    # The digest of every lease that one of its tokens was computed under.
    digests: set[str | None] = field(default_factory=set)

    def add_sequence(self, variant: Variant, completion: Completion | None, **options: Any) -> None:
        tokens = list(self.prompt.token_ids)
        max_length = len(tokens) + (completion.max_tokens if completion else 0)
        self.sequences.append(
            JobSequence(
                variant, tokens, len(tokens), max_length, job=self, completion=completion, **options
            )
        )

    def close(self) -> None:
        """Let go of the adapter. What `output` needs stays."""
        for sequence in self.sequences:
            sequence.over = True
        self.sequences.clear()
        if self.hold is not None:
            self.hold.release()
            self.hold = None

    def output(self) -> RequestOutput | PoolingRequestOutput:
        """Detokenises, so the caller's thread runs this and not the stepping thread."""
        submission = self.submission
        (digest,) = self.digests
        if self.pooled is not None:
            return PoolingRequestOutput(
                submission.request_id,
                self.prompt.token_ids,
                self.pooled,
                submission.lora_request,
                digest,
            )
        return RequestOutput(
            request_id=submission.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=self.prompt_logprobs,
            outputs=[completion.output() for completion in self.completions],
            num_cached_tokens=self.num_cached_tokens,
            lora_request=submission.lora_request,
            lora_digest=digest,
        )


@dataclass(eq=False, slots=True, kw_only=True)
class JobSequence(Sequence):
    job: RequestState
    # None for pooling.
    completion: Completion | None
    # Finished or cancelled. A step that was already under way may still compute it.
    over: bool = False
