"""Makes a submission ready to run, off the stepping thread: its adapter first, then its tokens."""

import random
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from raylora.adapters.adapter import BASE, Adapter, Variant
from raylora.adapters.cache.host import Hold, HostCache
from raylora.config import EngineConfig
from raylora.engine.completion import Completion
from raylora.engine.loop import EngineLoop
from raylora.engine.prompts import PromptEncoder
from raylora.engine.request import Request, RequestState
from raylora.errors import AdapterError, RayLoRAError, RequestError
from raylora.kernels.openmp import dismiss_team
from raylora.model.heads.pooling import PoolingHead
from raylora.model.packed import PackedModel
from raylora.params import PoolingParams, SamplingParams
from raylora.storage.uris import redact
from raylora.text.prompt_processor import PromptProcessor


class Intake:
    """A prompt is tokenised by the very version of the adapter that will compute it."""

    def __init__(
        self,
        config: EngineConfig,
        model: PackedModel,
        head: PoolingHead | None,
        processor: PromptProcessor,
        adapters: HostCache,
        core: EngineLoop,
        max_model_len: int,
    ) -> None:
        self._config = config
        self._model = model
        self._head = head
        self._processor = processor
        self._adapters = adapters
        self._core = core
        self._max_model_len = max_model_len
        self._prompts = PromptEncoder(model, head, max_model_len)
        self._seed = random.getrandbits(64) if config.seed is None else config.seed
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="raylora-intake")

    def start(self, submission: Request) -> None:
        if submission.lora_request is None:
            self._enqueue(submission, None)
            return
        granted = self._adapters.acquire(submission.lora_request.lora_path)
        submission.future.add_done_callback(lambda _: granted.cancel())
        granted.add_done_callback(partial(self._on_adapter, submission))

    def wait_until_settled(self, seconds: float) -> None:
        """Return once everything submitted has reached the core or must wait for its adapter."""
        deadline = time.monotonic() + seconds
        while not self._adapters.settled() and time.monotonic() < deadline:
            time.sleep(0.001)
        with suppress(RuntimeError, TimeoutError, CancelledError):  # Shut down meanwhile, or slow.
            self._worker.submit(lambda: None).result(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _on_adapter(self, submission: Request, granted: Future[Hold]) -> None:
        if granted.cancelled():
            return
        if (error := granted.exception()) is not None:
            submission.settle(error)
        else:
            self._enqueue(submission, granted.result())

    def _enqueue(self, submission: Request, hold: Hold | None) -> None:
        # After shutdown the engine has failed the submission already.
        with suppress(RuntimeError):
            self._worker.submit(self._prepare, submission, hold)

    def _prepare(self, submission: Request, hold: Hold | None) -> None:
        try:
            job = self._job(submission, hold)
        except Exception as error:
            if hold is not None:
                hold.release()
            submission.settle(_as_row_error(error, submission))
            return
        finally:
            dismiss_team()
        self._core.add(job)
        submission.future.add_done_callback(partial(self._on_done, job))

    def _on_done(self, job: RequestState, future: Future[RequestState]) -> None:
        if future.cancelled():
            self._core.cancel(job)

    def _job(self, submission: Request, hold: Hold | None) -> RequestState:
        variant: Variant = BASE if hold is None else hold.adapter
        processor = self._processor
        if isinstance(variant, Adapter):
            processor = processor.for_adapter(variant.side_files)
        options = submission.tokenization_kwargs
        prompt = self._prompts.encode(submission.prompt, options, variant, processor)
        job = RequestState(submission, hold, processor, prompt)
        params = submission.params
        if isinstance(params, PoolingParams):
            assert self._head is not None
            self._head.check(variant, params)
            job.add_sequence(variant, None)
        else:
            self._add_samples(job, variant, params)
        return job

    def _add_samples(self, job: RequestState, variant: Variant, params: SamplingParams) -> None:
        tokens, number = job.prompt.token_ids, job.submission.number
        room = self._max_model_len - len(tokens)
        if params.prompt_logprobs is not None:
            job.prompt_logprobs = [None]
        for index in range(params.n):
            completion = Completion(
                params,
                index,
                tokens,
                job.processor,
                self._model.vocab_size(variant),
                max_tokens=min(room, params.max_tokens or room),
                fallback_seed=hash((self._seed, number)),
            )
            job.completions.append(completion)
            job.add_sequence(
                variant,
                completion,
                cache_scope=0 if self._config.enable_prefix_caching else number + 1,
                skips_cache=index == 0 and params.prompt_logprobs is not None,
            )


def _as_row_error(error: Exception, submission: Request) -> RayLoRAError:
    if isinstance(error, AdapterError) and submission.lora_request is not None:
        return AdapterError(f"adapter {redact(submission.lora_request.lora_path)}: {error}")
    if isinstance(error, RayLoRAError):
        return error
    failure = RequestError(f"the request could not be prepared: {error!r}")
    failure.__cause__ = error
    return failure
