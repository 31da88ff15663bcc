"""From a request and its adapter to the sequences that the scheduler runs."""

import random
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

from raylora.adapters.adapter import BASE, Adapter, Variant
from raylora.adapters.cache.host import Hold
from raylora.config import EngineConfig
from raylora.engine.completion import Completion
from raylora.engine.request import Request, RequestState
from raylora.engine.scheduling.sequence import Scoring, Sequence
from raylora.errors import NotQuickError, RequestError
from raylora.model.description import ModelDescription
from raylora.model.heads.lookup import Heads
from raylora.params import LikelihoodParams, SamplingParams
from raylora.text.completions import CompletionEncoder
from raylora.text.pooling_prompt import encode_for_pooling
from raylora.text.prompt_processor import EncodedPrompt, PromptProcessor
from raylora.text.replies import ReplyReader

# What one request may hold, over all its samples. Each is about a gigabyte at worst.
MAX_REQUEST_TOKENS = 20_000_000
MAX_REQUEST_LOGPROBS = 5_000_000
# With no `max_tokens`, a request runs up to those limits if that leaves each sample this many.
_OPEN_ENDED_TOKENS = 1024
_QUICK_SAMPLES = 64
# Measured: 400 for a tokenizer, and 650 for the table that grammars need of it.
_BYTES_PER_VOCABULARY_TOKEN = 1024


class Preparer:
    """A prompt is tokenised by the very version of the adapter that will compute it."""

    def __init__(
        self,
        config: EngineConfig,
        model: ModelDescription,
        heads: Heads,
        processor: PromptProcessor,
        max_model_len: int,
    ) -> None:
        self._config = config
        self._heads = heads
        self._processor = processor
        self._max_model_len = max_model_len
        self._base_vocab_size = model.layout.vocab_size
        self._token_types = model.config.type_vocab_size if model.family.token_types else 1
        self._seed = random.getrandbits(64) if config.seed is None else config.seed
        self._own: WeakKeyDictionary[Adapter, PromptProcessor] = WeakKeyDictionary()
        # Of the adapters that share a tokenizer, the one whose size includes it.
        self._payers: WeakValueDictionary[int, Adapter] = WeakValueDictionary()

    def with_tokenizer(self, adapter: Adapter, max_host_bytes: int) -> Adapter:
        """Ends an adapter's load. Its tokenizer then lives, and is budgeted, as its weights are."""
        processor = self._processor.for_adapter(adapter.side_files)
        own = processor.tokenizer
        if own is not None and own is not self._processor.tokenizer and id(own) not in self._payers:
            # An estimate must not be why an adapter does not fit at all.
            room = max(0, max_host_bytes - adapter.host_bytes)
            size = min(room, len(own.hf) * _BYTES_PER_VOCABULARY_TOKEN)
            adapter = self._payers[id(own)] = replace(adapter, tokenizer_bytes=size)
        self._own[adapter] = processor
        return adapter

    def close(self) -> None:
        self._processor.shared.templates.close()

    def __call__(self, request: Request, hold: Hold | None, quick: bool) -> RequestState:
        """With `quick`, raises NotQuickError in place of work that other rows would wait for."""
        variant: Variant = BASE if hold is None else hold.adapter
        processor, vocab_size = self._processor, self._base_vocab_size
        if isinstance(variant, Adapter):
            processor = self._own.get(variant) or processor.for_adapter(variant.side_files)
            vocab_size = variant.vocab_size
        head, generates = self._heads.of(variant), self._config.task.generates
        encode = partial(
            processor.encode,
            tokenization_kwargs=request.tokenization_kwargs,
            vocab_size=vocab_size,
            pair_types=self._token_types > 1,
            generating=generates,
            quick=quick,
            offsets=self._config.task.labels_tokens,
        )
        params = request.params
        head.check(params)
        if isinstance(params, SamplingParams):  # Generation needs room for one token.
            prompt = encode(request.prompt, max_len=self._max_model_len - 1, truncate=False)
            replies = ReplyReader(processor, request.prompt, prompt, params)
            state = RequestState(request, hold, processor, prompt, sequences=[], replies=replies)
            self._add_samples(state, variant, vocab_size, replies.params, quick)
            return state
        if isinstance(params, LikelihoodParams):
            wholes = CompletionEncoder(encode, processor, self._max_model_len)(
                request.prompt, params
            )
            scorings, scope = [Scoring(*whole) for whole in wholes], self._cache_scope(request)
            sequences = [
                Sequence(variant, s.token_ids, len(s.token_ids), cache_scope=scope, scoring=s)
                for s in scorings
            ]
            prompt = EncodedPrompt(None, wholes[0].token_ids[: wholes[0].start], None)
            return RequestState(request, hold, processor, prompt, sequences, scorings=scorings)
        prompt, pooling = encode_for_pooling(
            encode, request.prompt, params, head.recipe, processor, self._max_model_len
        )
        tokens, types = prompt.token_ids, prompt.token_type_ids
        if types and max(types) >= self._token_types:
            raise RequestError(f"token_type_ids must be below {self._token_types} for this model")
        sequence = Sequence(variant, tokens, len(tokens), None, pooling, types)
        return RequestState(request, hold, processor, prompt, [sequence])

    def _cache_scope(self, request: Request) -> int:
        return 0 if self._config.enable_prefix_caching else request.number + 1

    def _add_samples(
        self,
        state: RequestState,
        variant: Variant,
        vocab_size: int,
        params: SamplingParams,
        quick: bool,
    ) -> None:
        tokens, number = state.prompt.token_ids, state.request.number
        max_tokens = _max_tokens(params, len(tokens), self._max_model_len - len(tokens))
        if quick and params.n > _QUICK_SAMPLES:
            raise NotQuickError("many samples")
        if params.prompt_logprobs is not None:
            state.scorings.append(Scoring(tokens, 1, params.prompt_logprobs))
        for index in range(params.n):
            completion = Completion(
                params,
                index,
                tokens,
                state.processor,
                vocab_size,
                max_tokens,
                fallback_seed=hash((self._seed, number)),
                quick=quick,
            )
            sequence = Sequence(
                variant,
                list(tokens),
                len(tokens),
                completion,
                cache_scope=self._cache_scope(state.request),
                scoring=state.scorings[0] if state.scorings and not index else None,
                streams=state.request.on_token is not None,
            )
            state.completions.append(completion)
            state.sequences.append(sequence)


def _max_tokens(params: SamplingParams, prompt_len: int, room: int) -> int:
    """How many tokens each sample may have. Raises if the request would be too large to hold."""
    n, wanted = params.n, min(room, params.max_tokens or room)
    least = wanted if params.max_tokens else min(wanted, max(_OPEN_ENDED_TOKENS, params.min_tokens))
    given = prompt_len + len(params.logit_bias or ()) + len(params.stop_token_ids)
    if n * (given + least) > MAX_REQUEST_TOKENS:
        raise RequestError(
            f"n={n} samples of {given + least:,} tokens, prompt included, are more than the limit "
            f"of {MAX_REQUEST_TOKENS:,} for one request; spread the samples over several rows"
        )
    per_token = 0 if params.logprobs is None else n * (params.logprobs + 1)
    of_prompt = 0 if params.prompt_logprobs is None else prompt_len * (params.prompt_logprobs + 1)
    if (count := of_prompt + per_token * least) > MAX_REQUEST_LOGPROBS:
        raise RequestError(
            f"the request would return {count:,} logprobs, and the limit is "
            f"{MAX_REQUEST_LOGPROBS:,}; lower n, max_tokens, logprobs or prompt_logprobs"
        )
    most = (MAX_REQUEST_LOGPROBS - of_prompt) // per_token if per_token else wanted
    return min(wanted, most, MAX_REQUEST_TOKENS // n - given)
