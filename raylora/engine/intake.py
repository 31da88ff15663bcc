"""Makes a request ready to run, off the stepping thread: its adapter first, then its tokens."""

import random
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from raylora.adapters.adapter import BASE, Adapter, Variant
from raylora.adapters.cache.host import Hold, HostCache
from raylora.adapters.sources import AdapterSources
from raylora.config import EngineConfig
from raylora.engine.completion import Completion
from raylora.engine.loop import EngineLoop
from raylora.engine.request import Request, RequestState
from raylora.engine.scheduling.sequence import Sequence
from raylora.errors import AdapterError, RayLoRAError, RequestError
from raylora.kernels.openmp import dismiss_team
from raylora.model.description import ModelDescription
from raylora.model.heads.lookup import Heads
from raylora.params import PoolingParams, SamplingParams
from raylora.storage.uris import redact
from raylora.text.embedder_prompt import encode_for_embedder
from raylora.text.prompt_processor import PromptProcessor

_THREAD_NAME = "raylora-intake"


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

    def __call__(self, request: Request, hold: Hold | None) -> RequestState:
        variant: Variant = BASE if hold is None else hold.adapter
        processor, vocab_size = self._processor, self._base_vocab_size
        if isinstance(variant, Adapter):
            processor, vocab_size = processor.for_adapter(variant.side_files), variant.vocab_size
        head, generates = self._heads.of(variant), self._config.task.generates
        encode = partial(
            processor.encode,
            tokenization_kwargs=request.tokenization_kwargs,
            vocab_size=vocab_size,
            pair_types=self._token_types > 1,
            generating=generates,
        )
        if head.recipe is not None:
            prompt = encode_for_embedder(encode, request.prompt, head.recipe, self._max_model_len)
        else:  # Generation needs room for one token.
            prompt = encode(request.prompt, max_len=self._max_model_len - generates, truncate=False)
        tokens, types, params = prompt.token_ids, prompt.token_type_ids, request.params
        head.check(params)
        state = RequestState(request, hold, processor, prompt, sequences=[])
        if isinstance(params, PoolingParams):
            if types and max(types) >= self._token_types:
                raise RequestError(
                    f"token_type_ids must be below {self._token_types} for this model"
                )
            state.sequences.append(Sequence(variant, tokens, len(tokens), None, params, types))
        else:
            self._add_samples(state, variant, vocab_size, params)
        return state

    def _add_samples(
        self, state: RequestState, variant: Variant, vocab_size: int, params: SamplingParams
    ) -> None:
        tokens, number = state.prompt.token_ids, state.request.number
        room = self._max_model_len - len(tokens)
        state.prompt_scores = None if params.prompt_logprobs is None else []
        for index in range(params.n):
            completion = Completion(
                params,
                index,
                tokens,
                state.processor,
                vocab_size,
                max_tokens=min(room, params.max_tokens or room),
                fallback_seed=hash((self._seed, number)),
            )
            sequence = Sequence(
                variant,
                list(tokens),
                len(tokens),
                completion,
                cache_scope=0 if self._config.enable_prefix_caching else number + 1,
                prompt_scores=None if index else state.prompt_scores,
                streams=state.request.on_token is not None,
            )
            state.completions.append(completion)
            state.sequences.append(sequence)


class Intake:
    """Owns the thread that prepares requests."""

    def __init__(
        self, prepare: Preparer, sources: AdapterSources, adapters: HostCache, loop: EngineLoop
    ) -> None:
        self._prepare = prepare
        self._sources = sources
        self._adapters = adapters
        self._loop = loop
        self._worker = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)

    def start(self, request: Request) -> None:
        if request.lora_request is None:
            self._enqueue(request, None)
            return
        granted = self._adapters.acquire(self._sources.open(request.lora_request.lora_path))
        request.future.add_done_callback(lambda _: granted.cancel())
        granted.add_done_callback(partial(self._on_adapter, request))

    def wait_until_settled(self, seconds: float) -> None:
        """Return once everything submitted has reached the loop or must wait for its adapter."""
        deadline = time.monotonic() + seconds
        while not self._adapters.settled() and time.monotonic() < deadline:
            time.sleep(0.001)
        with suppress(RuntimeError, TimeoutError):  # Shut down meanwhile, or slow.
            self._worker.submit(lambda: None).result(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        """Call once every request has ended, so that the queue empties without any work."""
        self._worker.shutdown(wait=not threading.current_thread().name.startswith(_THREAD_NAME))
        del self._prepare

    def _on_adapter(self, request: Request, granted: Future[Hold]) -> None:
        if granted.cancelled():
            return
        if (error := granted.exception()) is not None:
            request.settle(error)
        else:
            self._enqueue(request, granted.result())

    def _enqueue(self, request: Request, hold: Hold | None) -> None:
        try:
            self._worker.submit(self._admit, request, hold)
        except RuntimeError:  # Shut down, or Python is exiting. The engine fails the request.
            if hold is not None:
                hold.release()

    def _admit(self, request: Request, hold: Hold | None) -> None:
        state = None
        try:
            if not request.future.done():
                state = self._prepare(request, hold)
        except Exception as error:
            # The caller may keep the error, and its frames hold the adapter.
            traceback.clear_frames(error.__traceback__)
            request.settle(_as_row_error(error, request))
        finally:
            dismiss_team()
        if state is not None:
            self._loop.add(state)
            request.future.add_done_callback(partial(self._on_done, state))
        elif hold is not None:
            hold.release()

    def _on_done(self, state: RequestState, future: Future[RequestState]) -> None:
        if future.cancelled():
            self._loop.cancel(state)


def _as_row_error(error: Exception, request: Request) -> RayLoRAError:
    if isinstance(error, AdapterError) and request.lora_request is not None:
        return error.naming(redact(request.lora_request.lora_path))
    if isinstance(error, RayLoRAError):
        return error
    failure = RequestError(f"the request could not be prepared: {error!r}")
    failure.__cause__ = error
    return failure
