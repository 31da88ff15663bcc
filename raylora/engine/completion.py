"""One sample of a request: its tokens so far, and every reason for it to stop."""

import hashlib
import math
from array import array
from collections.abc import Collection, Iterable, Sequence

from raylora.engine.plan import TokenScores
from raylora.engine.sampling.bans import BadWords, bad_words, token_mask
from raylora.errors import RequestError
from raylora.outputs import CompletionOutput, FinishReason, Logprob, PositionLogprobs
from raylora.params import SamplingParams
from raylora.text.detokenizer import StopStrings, TextStream, detokenize
from raylora.text.grammar import Grammar
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.tokenizer import UNFINISHED
from raylora.values import shown


class SeenTokens:
    """The distinct tokens that penalties apply to, and how often each was generated."""

    def __init__(self, prompt_token_ids: Iterable[int]) -> None:
        self.ids = array("q", set(prompt_token_ids))
        self.counts = array("f", bytes(4 * len(self.ids)))
        self._slots = {token_id: slot for slot, token_id in enumerate(self.ids)}

    def add(self, token_id: int) -> None:
        slot = self._slots.setdefault(token_id, len(self.ids))
        if slot == len(self.ids):
            self.ids.append(token_id)
            self.counts.append(0)
        self.counts[slot] += 1


class Completion:
    """Built off the stepping thread, so that grammars compile and bad ids fail there."""

    def __init__(
        self,
        params: SamplingParams,
        index: int,
        prompt_token_ids: Sequence[int],
        processor: PromptProcessor,
        vocab_size: int,
        max_tokens: int,
        fallback_seed: int,
        quick: bool = False,
    ) -> None:
        _check_ids("logit_bias", params.logit_bias or (), vocab_size)
        _check_ids("stop_token_ids", params.stop_token_ids, vocab_size)
        self.params = params
        self.index = index
        self.max_tokens = max_tokens
        self.vocab_size = vocab_size
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self._processor = processor
        self._scores: list[TokenScores] = []
        self._ended_by_token = False

        self._eos_ids = frozenset(i for i in processor.eos_token_ids if 0 <= i < vocab_size)
        self._stop_ids = frozenset(params.stop_token_ids)
        self._stop_strings = (
            StopStrings(processor.require_tokenizer("stop"), params) if params.stop else None
        )

        # For `output`, which the caller's thread may run while this sample goes on.
        self._num_settled = 0
        self._logprobs: list[PositionLogprobs] = []
        self._pieces: list[str] = []
        self._text_stream: TextStream | None = None

        # The rest is what a step's plan reads.
        self.stream = _stream(fallback_seed if params.seed is None else params.seed, index)
        self.sampling_row = (
            *(0 if params.greedy else params.temperature, params.top_p, params.min_p),
            *(params.repetition_penalty, params.frequency_penalty, params.presence_penalty),
            *(min(params.top_k, 2**62), self.stream),
            -1 if params.logprobs is None else params.logprobs,
        )
        bias = params.logit_bias or {}
        self.bias_ids, self.bias_values = array("q", bias), array("f", bias.values())
        self.ending_ids = array("q", self._eos_ids | self._stop_ids)
        self.seen: SeenTokens | None = None
        if params.has_penalties:
            self.seen = SeenTokens(prompt_token_ids if params.repetition_penalty != 1 else ())
        self.grammar: Grammar | None = None
        if params.structured_outputs is not None:
            tokenizer = processor.require_tokenizer("structured_outputs")
            self.grammar = processor.shared.grammars.start(
                params.structured_outputs, tokenizer, self._eos_ids, self._stop_ids, quick
            )
        self.needs_history = self.seen is not None or self.grammar is not None
        self.allowed_mask = None
        if params.allowed_token_ids:
            _check_ids("allowed_token_ids", params.allowed_token_ids, vocab_size)
            self.allowed_mask = token_mask(tuple(params.allowed_token_ids))
        self._bad_words: BadWords | None = None
        if params.bad_words:
            tokenizer = processor.require_tokenizer("bad_words")
            self._bad_words = bad_words(params.bad_words, tokenizer, vocab_size)
            self.needs_history |= self._bad_words.needs_history
        self.has_logits_processors = self.needs_history or bool(
            bias or params.min_tokens or params.allowed_token_ids or params.bad_words
        )
        # Otherwise `extend` may stand in for `append`.
        self.reads_each_token = self.needs_history or bool(
            params.bad_words or params.stop or params.logprobs is not None
        )

    def banned_ids(self, position: int) -> array | None:
        """The tokens that would complete a bad word, or end plain text before `min_tokens`."""
        too_soon = position < self.params.min_tokens and self.grammar is None
        if self._bad_words is None:
            return self.ending_ids if too_soon else None
        banned = self._bad_words.banned_after(self.token_ids)
        return array("q", banned.union(self.ending_ids) if too_soon else banned)

    def unwanted_endings(self, position: int) -> Collection[int]:
        """The tokens that would end a structured output sooner than its parameters ask."""
        if position < self.params.min_tokens:
            return self.ending_ids
        return self._eos_ids if self.params.ignore_eos else ()

    def extend(self, token_ids: list[int]) -> None:
        """Takes tokens that are not among `ending_ids`, and leave it short of `max_tokens`."""
        self.token_ids += token_ids
        self._num_settled = len(self.token_ids)

    def append(self, token_id: int, peak: float = 0.0, scores: TokenScores | None = None) -> None:
        """Takes one row of `Samples`."""
        if not math.isfinite(peak):
            raise RequestError(self._why_nothing_was_drawn(peak))
        self.token_ids.append(token_id)
        if scores is not None:
            self._scores.append(scores)
        if self.seen is not None:
            self.seen.add(token_id)

        may_stop = len(self.token_ids) > self.params.min_tokens
        ended, stopped = token_id in self._eos_ids, token_id in self._stop_ids
        if self.grammar is None:
            ended, stopped = ended and may_stop and not self.params.ignore_eos, stopped and may_stop
        elif (ended or stopped) and not self.grammar.is_complete:
            ended = stopped = False  # It is part of the output.
        if ended or stopped:
            self._ended_by_token = True
            self.stop_reason, self.finish_reason = None if ended else token_id, "stop"
        elif self._stop_strings and (stop := self._stop_strings.push(token_id, may_stop)):
            self.stop_reason, self.finish_reason = stop, "stop"
        elif self.grammar is not None and self.grammar.advance(token_id):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= self.max_tokens:
            self.finish_reason = "length"
        else:
            self._num_settled = len(self.token_ids)

    def _why_nothing_was_drawn(self, peak: float) -> str:
        place = f"at output token {len(self.token_ids)}"
        if peak != -math.inf:
            return (
                f"the model's logits are not finite {place}; the weights hold NaN or overflow "
                "this dtype (try bfloat16 or float32)"
            )
        return (self.grammar and self.grammar.failure) or (
            f"no token is allowed {place}: logit_bias, bad_words, allowed_token_ids, min_tokens "
            "and structured_outputs together rule out the whole vocabulary"
        )

    def output(self) -> CompletionOutput:
        """The sample so far. Until it ends, text that a later token could change is held back."""
        reason, top = self.finish_reason, self.params.logprobs
        token_ids = self.token_ids if reason else self.token_ids[: self._num_settled]
        for scores in self._scores[len(self._logprobs) : len(token_ids)]:
            self._logprobs.append(position_logprobs(scores, self._processor, top or 0))
        scored = self._scores[: len(token_ids)]
        return CompletionOutput(
            index=self.index,
            text=self._text() if reason else self._text_so_far(token_ids),
            token_ids=token_ids,
            cumulative_logprob=None if top is None else sum(each.logprob for each in scored),
            logprobs=None if top is None else list(self._logprobs),
            finish_reason=reason,
            stop_reason=self.stop_reason if reason else None,
        )

    def _text_so_far(self, token_ids: list[int]) -> str:
        if self._processor.tokenizer is None or not self.params.detokenize:
            return ""
        self._text_stream = self._text_stream or TextStream(self._processor.tokenizer, self.params)
        self._pieces += map(self._text_stream.push, token_ids[len(self._pieces) :])
        text = "".join(self._pieces)
        return text[: max(0, len(text) + 1 - max(map(len, self.params.stop), default=1))]

    def _text(self) -> str:
        if self._stop_strings and self._stop_strings.text is not None:
            return self._stop_strings.text
        if self._processor.tokenizer is None or not self.params.detokenize:
            return ""
        hide_last = self._ended_by_token and not self.params.include_stop_str_in_output
        token_ids = self.token_ids[:-1] if hide_last else self.token_ids
        return detokenize(self._processor.tokenizer, token_ids, self.params)


def position_logprobs(
    scores: TokenScores, processor: PromptProcessor, top: int
) -> PositionLogprobs:
    def entry(token_id: int, logprob: float, rank: int) -> Logprob:
        text = processor.decode_token(token_id)
        if processor.tokenizer is None or UNFINISHED not in text:
            return Logprob(logprob, rank, text)
        return Logprob(logprob, rank, text, processor.tokenizer.partial_bytes(token_id))

    entries = {scores.token_id: entry(scores.token_id, scores.logprob, scores.rank)}
    likeliest = zip(scores.top_ids[:top], scores.top_logprobs, strict=False)
    for rank, (token_id, logprob) in enumerate(likeliest, 1):
        # -inf pads a row past its own vocabulary.
        if token_id != scores.token_id and logprob > -math.inf:
            entries[token_id] = entry(token_id, logprob, rank)
    return entries


def _check_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    if (highest := max(token_ids, default=0)) >= vocab_size:
        raise RequestError(
            f"{name} has token id {shown(highest)}, outside this row's vocabulary of "
            f"{vocab_size} tokens"
        )


def _stream(seed: int, index: int) -> int:
    """Names a sample's random stream. Hashed, so that nearby seeds and samples share nothing."""
    digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
