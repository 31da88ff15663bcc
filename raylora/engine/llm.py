"""`LLM` blocks and `AsyncLLM` is for asyncio. The engine behind both steps on its own thread."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import closing, suppress
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch

from raylora.config import EngineConfig
from raylora.engine.build import build_engine
from raylora.engine.request import Request, RequestState
from raylora.errors import AdapterError, RequestError
from raylora.outputs import EngineStats, PoolingRequestOutput, RequestOutput
from raylora.params import LikelihoodParams, PoolingParams, SamplingParams
from raylora.requests import LoRARequest, Prompt
from raylora.values import native

LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Conversation = Sequence[Mapping[str, Any]]


class Frontend:
    def __init__(
        self, model: str | os.PathLike[str], task_type: str = "generate", **engine_kwargs: Any
    ) -> None:
        self._engine = build_engine(EngineConfig.from_kwargs(model, task_type, engine_kwargs))
        # Also runs at exit, where a daemon thread that is still inside torch would abort Python.
        self._finalizer = weakref.finalize(self, self._engine.shutdown)

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def shutdown(self) -> None:
        """Free everything. Requests that have not finished fail with EngineDeadError."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


class LLM(Frontend):
    """Each method returns one output per prompt, in order.

    Parameters and `lora_request` are one value for all prompts, or one per prompt. The first
    request that fails raises its error; with `return_exceptions`, errors take their requests'
    places in the list.
    """

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        return_exceptions: bool = False,
    ) -> list[Any]:
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        params = SamplingParams() if sampling_params is None else sampling_params
        return self._run(listed, params, lora_request, tokenization_kwargs, return_exceptions)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_request: LoRARequests = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """`generate`, through each row's own chat template."""
        is_one = len(conversations) > 0 and isinstance(conversations[0], Mapping)
        prompts = [
            {"messages": messages, "chat_template_kwargs": chat_template_kwargs}
            for messages in ([conversations] if is_one else conversations)
        ]
        options = (sampling_params, lora_request, tokenization_kwargs)
        return self.generate(prompts, *options, return_exceptions=return_exceptions)

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """embed, classify or score. For score, a tuple of two strings is one pair."""
        is_pair = (
            self._engine.config.task.scores_pairs
            and isinstance(prompts, tuple)
            and [type(part) for part in prompts] == [str, str]
        )
        listed = [prompts] if is_pair or isinstance(prompts, str | Mapping) else list(prompts)
        params = PoolingParams() if pooling_params is None else pooling_params
        return self._run(listed, params, lora_request, tokenization_kwargs, return_exceptions)

    def likelihood(
        self,
        prompts: Prompt | Sequence[Prompt],
        completions: str | Sequence[Any] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """The logprobs of each completion: a text, token ids or chat turns.

        One prompt may have many completions. With none, a chat's last turn is scored.
        """
        given = native(completions)
        is_many = isinstance(given, list | tuple) and not any(
            isinstance(each, Integral | Mapping) for each in given
        )
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if is_many and len(listed) == 1:
            listed *= len(given)
        params = [*map(LikelihoodParams, given)] if is_many else LikelihoodParams(given)
        return self._run(listed, params, lora_request, tokenization_kwargs, return_exceptions)

    def _run(
        self,
        prompts: list[Any],
        params: object,
        lora_request: LoRARequests,
        tokenization_kwargs: Mapping[str, Any] | None,
        return_exceptions: bool,
    ) -> list[Any]:
        rows = zip(
            prompts,
            _one_each("parameters", params, len(prompts)),
            _one_each("lora_request", lora_request, len(prompts)),
            strict=True,
        )
        requests = [
            Request(str(index), prompt, row_params, adapter, tokenization_kwargs)
            for index, (prompt, row_params, adapter) in enumerate(rows)
        ]
        outputs: list[Any] = []
        try:
            self._engine.submit_together(requests)
            for request in requests:
                try:
                    outputs.append(_with_tensor(request.future.result().output()))
                except (RequestError, AdapterError) as error:
                    if not return_exceptions:
                        raise
                    outputs.append(error)
        finally:
            # Last first, so that cancelling one does not start the next.
            for request in reversed(requests):
                request.close()
        return outputs


class AsyncLLM(Frontend):
    """Each method yields the finished output. Cancelling the task cancels the request."""

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        stream: bool = False,
    ) -> AsyncIterator[RequestOutput]:
        """With `stream`, it first yields the output so far whenever that has grown."""
        params = SamplingParams() if sampling_params is None else sampling_params
        if not stream:
            yield await self.compute(request_id, prompt, params, lora_request, tokenization_kwargs)
            return
        event_loop, news = asyncio.get_running_loop(), asyncio.Queue[RequestState | None]()

        def tell(state: RequestState | None) -> None:
            with suppress(RuntimeError):  # The caller's loop has closed.
                event_loop.call_soon_threadsafe(news.put_nowait, state)

        request = Request(request_id, prompt, params, lora_request, tokenization_kwargs, tell)
        shown = 0
        request.future.add_done_callback(lambda _: tell(None))
        with closing(request):
            self._engine.submit(request)
            while state := await news.get():
                output: Any = state.output(finished=False) if news.empty() else None
                if output and (tokens := sum(len(o.token_ids) for o in output.outputs)) > shown:
                    shown = tokens
                    yield output
            output = request.future.result().output()
        yield output

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[PoolingRequestOutput]:
        params = PoolingParams() if pooling_params is None else pooling_params
        output = await self.compute(request_id, prompt, params, lora_request, tokenization_kwargs)
        yield _with_tensor(output)

    async def compute(self, *fields: Any) -> Any:
        """The output for a `Request`'s fields, of any task. A pooled result is a numpy array."""
        with closing(Request(*fields)) as request:
            self._engine.submit(request)
            state = await asyncio.wrap_future(request.future)
        return state.output()


def _with_tensor(output: Any) -> Any:
    if isinstance(output, PoolingRequestOutput):
        for name, value in vars(output.outputs).items():
            if isinstance(value, np.ndarray):
                setattr(output.outputs, name, torch.from_numpy(value))
    return output


def _one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"there are {count} prompts, but {name} has {len(given)} entries")
    return given
