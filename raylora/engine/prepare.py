"""From a request and its adapter to the sequences that the scheduler runs."""

import hashlib
import random
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

from raylora.adapters.adapter import Adapter, Variant
from raylora.attempts import Attempt, attempt_each, only
from raylora.config import EngineConfig
from raylora.engine.completion import Completion
from raylora.engine.images import Images
from raylora.engine.request import Request, RequestState, SaltedPrompt, TokenizeParams
from raylora.engine.scheduling.sequence import Scoring, Sequence
from raylora.errors import NotQuickError, RequestError
from raylora.images.parts import split_images
from raylora.model.description import ModelDescription
from raylora.model.heads.head import Head, Pooling
from raylora.model.heads.lookup import Heads
from raylora.params import LikelihoodParams, PoolingParams, SamplingParams
from raylora.text.completions import CompletionEncoder
from raylora.text.placeholders import Placeholders
from raylora.text.pooling_prompt import PoolingEncoder
from raylora.text.prompt_encoder import EncodedPrompt, PromptEncoder, is_bare_ids
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.replies import ReplyReader

# What one request may hold, over all its samples. Each is about a gigabyte at worst.
MAX_REQUEST_TOKENS = 20_000_000
MAX_REQUEST_LOGPROBS = 5_000_000
# With no `max_tokens`, a request runs up to those limits if that leaves each sample this many.
_OPEN_ENDED_TOKENS = 1024
_QUICK_SAMPLES = 64
# Counting a prompt's tokens is how a client learns that it is too long for the model.
MAX_COUNTED_TOKENS = 250_000
# Measured: 400 for a tokenizer, and 650 for the table that grammars need of it.
_BYTES_PER_VOCABULARY_TOKEN = 1024


class HasImagesError(NotQuickError):
    pass


class HasUrlsError(NotQuickError):
    pass


class _Reading(NamedTuple):
    """What a variant has to say about a prompt."""

    processor: PromptProcessor
    head: Head
    vocab_size: int


class Preparer:
    """A prompt is tokenised by the very version of the adapter that will compute it."""

    def __init__(
        self,
        config: EngineConfig,
        model: ModelDescription,
        heads: Heads,
        processor: PromptProcessor,
        max_model_len: int,
        images: Images | None = None,
    ) -> None:
        """Without `images` it serves only `with_tokenizer`."""
        self._images = images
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

    def __call__(
        self, rows: list[tuple[Request, Variant]], quick: bool
    ) -> list[Attempt[RequestState]]:
        """With `quick`, a row gets a NotQuickError in place of work that others would wait for."""
        states: list[Any] = [None] * len(rows)
        # Rows that are read alike are prepared together, whatever their adapters.
        alike: dict[tuple[int, ...], tuple[_Reading, list[int]]] = {}
        last: Variant | None = None
        for place, (request, variant) in enumerate(rows):
            if variant is not last:
                last, (reading,) = variant, attempt_each(self._reading, [variant])
            if isinstance(reading, BaseException):
                states[place], last = reading, None
                continue
            if not (isinstance(request.prompt, str) or is_bare_ids(request.prompt)):
                with_images = partial(self._with_images, reading, variant, quick)
                (states[place],) = attempt_each(with_images, [request])
                if states[place] is not None:
                    continue
            params = request.params
            # Only pooling's parameters bear on a prompt's tokens.
            kind = id(params if isinstance(params, PoolingParams) else type(params))
            key = id(reading[0]), id(reading[1]), reading[2], kind, id(request.tokenization_kwargs)
            (alike.get(key) or alike.setdefault(key, (reading, [])))[1].append(place)
        for reading, places in alike.values():
            requests, variants = zip(*map(rows.__getitem__, places), strict=True)
            prepared = self._prepare_alike(reading, requests, variants, quick)
            for place, state in zip(places, prepared, strict=True):
                states[place] = state
        return states

    def _reading(self, variant: Variant) -> _Reading:
        if not isinstance(variant, Adapter):
            return _Reading(self._processor, self._heads.base, self._base_vocab_size)
        processor = self._own.get(variant) or self._processor.for_adapter(variant.side_files)
        return _Reading(processor, self._heads.of(variant), variant.vocab_size)

    def _with_images(
        self, reading: _Reading, variant: Variant, quick: bool, request: Request
    ) -> RequestState | None:
        """None for a prompt that has none, which is left without its keys about them."""
        if (found := split_images(request.prompt)) is None:
            return None
        if not found.sources:
            request.prompt = _as_prompt(found.fields, request)
            return None
        assert self._images is not None
        self._images.check(found, variant)
        if quick:
            raise (HasUrlsError if found.has_urls else HasImagesError)(found.likeness)
        runs = not isinstance(request.params, TokenizeParams)
        max_len = self._max_model_len if runs else max(self._max_model_len, MAX_COUNTED_TOKENS)
        row = self._images.prepare(found, variant, reading.processor, max_len, runs)
        request.prompt = _as_prompt(row.fields, request)
        state = only(self._prepare_alike(reading, (request,), (variant,), False, row.placeholders))
        last: Sequence | None = None
        for sequence in state.sequences:
            same = last and last.token_ids == sequence.token_ids and last.images
            sequence.images, last = same or row.place(sequence.token_ids), sequence
        return state

    def _prepare_alike(
        self,
        reading: _Reading,
        requests: tuple[Request, ...],
        variants: tuple[Variant, ...],
        quick: bool,
        images: Placeholders | None = None,
    ) -> list[Attempt[RequestState]]:
        params, task = requests[0].params, self._config.task
        encode = PromptEncoder(
            reading.processor,
            requests[0].tokenization_kwargs,
            # Generation needs room for one token.
            max_len=self._max_model_len - isinstance(params, SamplingParams),
            truncate=False,
            vocab_size=reading.vocab_size,
            pair_types=self._token_types > 1,
            generating=task.generates,
            quick=quick,
            offsets=task.labels_tokens,
            images=images,
        )
        if isinstance(params, LikelihoodParams):
            return attempt_each(partial(self._to_score, encode), requests, variants)
        prompts = [request.prompt for request in requests]
        if isinstance(params, TokenizeParams):
            encode = replace(encode, max_len=max(encode.max_len, MAX_COUNTED_TOKENS))
            return attempt_each(partial(_counted, encode), encode.each(prompts), requests, variants)
        if isinstance(params, SamplingParams):
            encoded = encode.each(prompts)
            return attempt_each(partial(self._to_sample, encode), encoded, requests, variants)
        (pooling,) = attempt_each(partial(_pooling_encoder, encode, reading.head), [params])
        if isinstance(pooling, BaseException):
            # An error each: one that is raised again and again gathers every traceback.
            return [copy(pooling) for _ in requests]
        to_pool = partial(self._to_pool, reading.processor)
        return attempt_each(to_pool, pooling.each(prompts), requests, variants)

    def _to_pool(
        self,
        processor: PromptProcessor,
        read: tuple[EncodedPrompt, Pooling],
        request: Request,
        variant: Variant,
    ) -> RequestState:
        prompt, pooling = read
        _, tokens, types = prompt
        if types and max(types) >= self._token_types:
            raise RequestError(f"token_type_ids must be below {self._token_types} for this model")
        sequence = Sequence(variant, tokens, len(tokens), None, pooling, types)
        if isinstance(request.prompt, SaltedPrompt):
            salt = hashlib.sha256(repr(request.prompt.cache_salt).encode())
            sequence.cache_scope = int.from_bytes(salt.digest())
        return RequestState(request, processor, prompt, [sequence])

    def _to_score(self, encode: PromptEncoder, request: Request, variant: Variant) -> RequestState:
        wholes = CompletionEncoder(encode)(request.prompt, cast(LikelihoodParams, request.params))
        scorings, scope = tuple(Scoring(*whole) for whole in wholes), self._cache_scope(request)
        sequences = [
            Sequence(variant, s.token_ids, len(s.token_ids), cache_scope=scope, scoring=s)
            for s in scorings
        ]
        prompt = EncodedPrompt(None, wholes[0].token_ids[: wholes[0].start], None)
        return RequestState(request, encode.processor, prompt, sequences, scorings=scorings)

    def _to_sample(
        self, encode: PromptEncoder, prompt: EncodedPrompt, request: Request, variant: Variant
    ) -> RequestState:
        processor, tokens, given = encode.processor, prompt.token_ids, request.params
        replies = ReplyReader(processor, request.prompt, prompt, cast(SamplingParams, given))
        params, seed = replies.params, hash((self._seed, request.number))
        max_tokens = _max_tokens(params, len(tokens), self._max_model_len - len(tokens))
        if encode.quick and params.n > _QUICK_SAMPLES:
            raise NotQuickError("many samples")
        top = params.prompt_logprobs
        scorings = () if top is None else (Scoring(tokens, 1, top),)
        completions = tuple(
            Completion(
                params, i, tokens, processor, encode.vocab_size, max_tokens, seed, encode.quick
            )
            for i in range(params.n)
        )
        sequences = [
            Sequence(
                variant,
                list(tokens),
                len(tokens),
                completion,
                cache_scope=self._cache_scope(request),
                scoring=scorings[0] if scorings and not completion.index else None,
                streams=request.on_token is not None,
            )
            for completion in completions
        ]
        return RequestState(request, processor, prompt, sequences, completions, replies, scorings)

    def _cache_scope(self, request: Request) -> int:
        return 0 if self._config.enable_prefix_caching else request.number + 1


def _as_prompt(fields: dict[str, Any], request: Request) -> dict[str, Any]:
    given = request.prompt
    return SaltedPrompt(fields, given.cache_salt) if isinstance(given, SaltedPrompt) else fields


def _counted(
    encode: PromptEncoder, prompt: EncodedPrompt, request: Request, variant: Variant
) -> RequestState:
    return RequestState(request, encode.processor, prompt, [], digest=variant.digest)


def _pooling_encoder(encode: PromptEncoder, head: Head, params: PoolingParams) -> PoolingEncoder:
    head.check(params)
    return PoolingEncoder(encode, params, head.recipe)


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
