"""`LLM` blocks and `AsyncLLM` is for asyncio. The engine behind both steps on its own thread."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from numbers import Integral
from typing import TYPE_CHECKING, Any

from raylora.attempts import Attempt, only
from raylora.config import EngineConfig
from raylora.engine import pooled
from raylora.engine.calls import (
    LoRARequests,
    Options,
    Prompts,
    listed,
    one_each,
    own_forms,
    run,
    run_async,
    take_output,
)
from raylora.engine.engine import Engine
from raylora.engine.frontend import AsyncFrontend, BlockingFrontend
from raylora.engine.model_defaults import candidate_configs, saved_sampling_params
from raylora.engine.pooling_methods import PoolingMethods, check_pooling_task
from raylora.engine.progress import UseTqdm
from raylora.engine.request import Call, Request, RequestState
from raylora.errors import ConfigError
from raylora.inputs import PromptType
from raylora.outputs import PoolingRequestOutput, RequestOutput
from raylora.params import LikelihoodParams, PoolingParams, SamplingParams
from raylora.requests import LoRARequest, template_text
from raylora.values import as_dict, native
from raylora.vllm_keywords import (
    ATTRIBUTES,
    CHAT_KEYWORDS,
    GENERATE_KEYWORDS,
    also_as_vllms_chat,
    also_taking,
)

Conversation = Sequence[Mapping[str, Any]]


class _Unsaid(str):
    """A default that can be told from the same value given."""


_GENERATE = _Unsaid("generate")


class LLM(BlockingFrontend, PoolingMethods):
    """Each method returns one output per prompt, in order.

    Parameters and `lora_request` are one value for all prompts, or one per prompt. The first
    request that fails raises its error; with `return_exceptions`, errors take their requests'
    places in the list.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        task_type: str = _GENERATE,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        **engine_kwargs: Any,
    ) -> None:
        """With no `task_type`, the task is what the model was saved for."""
        self._chat_template = None if chat_template is None else template_text(chat_template)
        self._reads_defaults = engine_kwargs.get("generation_config") != "vllm"
        self._tokenizer: Any = None
        self._choosing = threading.Lock()
        if task_type is _GENERATE:
            config, *self._spare = candidate_configs(model, engine_kwargs)
        else:
            config, self._spare = EngineConfig.from_kwargs(model, task_type, engine_kwargs), []
        try:
            self._start(config)
        except ConfigError as error:
            if not self._spare:
                raise
            logging.getLogger("raylora").warning("%s; the model is loaded to generate", error)
            self._start(self._spare.pop())

    @also_taking(GENERATE_KEYWORDS)
    def generate(
        self,
        prompts: Prompts,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        *,
        mm_processor_kwargs: Options = None,
        use_tqdm: UseTqdm = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        params = SamplingParams() if sampling_params is None else sampling_params
        options = (lora_request, tokenization_kwargs, use_tqdm, return_exceptions)
        rows = listed(prompts)
        if mm_processor_kwargs:  # As in vLLM, a prompt's own take their place.
            shared = {"mm_processor_kwargs": mm_processor_kwargs}
            rows = [shared | _given(**row) if isinstance(row, Mapping) else row for row in rows]
        return run(self._engine_to(generate=True), rows, params, *options)

    @also_as_vllms_chat
    @also_taking(CHAT_KEYWORDS)
    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_request: LoRARequests = None,
        chat_template_kwargs: Options = None,
        tokenization_kwargs: Options = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        mm_processor_kwargs: Options = None,
        use_tqdm: UseTqdm = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """`generate`, through each row's own chat template. vLLM's `messages=` works too."""
        is_file = isinstance(chat_template, str | os.PathLike) and os.path.isfile(chat_template)
        options = _given(
            chat_template=template_text(chat_template)
            if chat_template and is_file
            else chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        variables: Any = chat_template_kwargs
        if options or self._chat_template:
            own = _given(**as_dict("chat_template_kwargs", variables))
            variables = _given(chat_template=self._chat_template) | own | options
        shared = {"chat_template_kwargs": variables, **_given(tools=tools, tool_choice=tool_choice)}
        is_one = len(conversations) > 0 and isinstance(conversations[0], Mapping)
        chats = [conversations] if is_one else conversations
        return self.generate(
            [{"messages": messages, **shared} for messages in chats],
            *(sampling_params, lora_request, tokenization_kwargs),
            mm_processor_kwargs=mm_processor_kwargs,
            use_tqdm=use_tqdm,
            return_exceptions=return_exceptions,
        )

    def likelihood(
        self,
        prompts: Prompts,
        completions: str | Sequence[Any] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        *,
        use_tqdm: UseTqdm = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """The logprobs of each completion: a text, token ids or chat turns.

        One prompt may have many completions. With none, a chat's last turn is scored.
        """
        given = native(completions)
        is_many = isinstance(given, list | tuple) and not any(
            isinstance(each, Integral | Mapping) for each in given
        )
        rows = [{"messages": row} if _is_chat(row) else row for row in listed(prompts)]
        rows = [{"messages": rows}] if _is_chat(rows) else rows
        if is_many:
            rows *= len(given) if len(rows) == 1 else 1
            one_each("completions", given, len(rows))
        params = [*map(LikelihoodParams, given)] if is_many else LikelihoodParams(given)
        options = (lora_request, tokenization_kwargs, use_tqdm, return_exceptions)
        return run(self._engine_to(generate=True), rows, params, *options)

    def get_tokenizer(self) -> Any:
        """A copy of the base's, since using one of transformers' tokenizers can change it."""
        if self._tokenizer is None:
            if self._engine.tokenizer is None:
                raise ConfigError("the model has no tokenizer; name one with `tokenizer`")
            self._tokenizer = deepcopy(self._engine.tokenizer.hf)
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Those in the model's generation_config.json. They apply only where they are passed."""
        folder = self._engine.model_folder
        return saved_sampling_params(folder) if self._reads_defaults else SamplingParams()

    def get_world_size(self, include_dp: bool = True) -> int:
        return 1

    if not TYPE_CHECKING:  # Or a misspelt method would pass a type check.

        def __getattr__(self, name: str) -> Any:
            if name in ATTRIBUTES:
                raise AttributeError(f"raylora's LLM has no {name}: {ATTRIBUTES[name]}")
            return super().__getattribute__(name)

    def _engine_to(self, generate: bool) -> Engine:
        """If the model could either pool or generate, its first call decides."""
        with self._choosing:
            if self._spare:
                self._engine.check_awake()
            spare, self._spare = self._spare, []
            if generate and spare and self._finalizer.alive:
                self._finalizer()
                self._start(spare[0], self._engine.live)
        return self._engine


class AsyncLLM(AsyncFrontend):
    """Each method yields the finished output. Cancelling the task cancels the request."""

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Options = None,
        stream: bool = False,
    ) -> AsyncIterator[RequestOutput]:
        """With `stream`, it first yields the output so far whenever that has grown."""
        prompt, params = own_forms(prompt, sampling_params or SamplingParams(), {})
        if not stream:
            yield await self.compute(request_id, prompt, params, lora_request, tokenization_kwargs)
            return
        event_loop, news = asyncio.get_running_loop(), asyncio.Queue[RequestState | None]()

        def tell(state: RequestState | None) -> None:
            with suppress(RuntimeError):  # The caller's loop has closed.
                event_loop.call_soon_threadsafe(news.put_nowait, state)

        def wake(call: Call) -> None:
            if not call.unfinished or call.death:
                tell(None)

        request = Request(request_id, prompt, params, lora_request, tokenization_kwargs, tell)
        call, shown = Call([request], wake), 0
        with self._engine.running(call):
            while state := await news.get():
                output: Any = state.output(finished=False) if news.empty() else None
                if output and (tokens := sum(len(o.token_ids) for o in output.outputs)) > shown:
                    shown = tokens
                    yield output
            output = only([take_output(call, 0) or call.death])
        yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Options = None,
        pooling_task: str | None = None,
    ) -> AsyncIterator[PoolingRequestOutput]:
        check_pooling_task(self._engine.config.task, pooling_task)
        prompt, params = own_forms(prompt, pooling_params or PoolingParams(), {})
        output = await self.compute(request_id, prompt, params, lora_request, tokenization_kwargs)
        yield pooled.with_tensors(output) if isinstance(output, PoolingRequestOutput) else output

    async def compute(self, *fields: Any) -> Any:
        """The output for a `Request`'s fields, of any task. A pooled result is a numpy array."""
        outputs, _ = await run_async(self._engine, [Request(*fields)], past_errors=False)
        return only(outputs)

    async def compute_each(
        self, rows: Iterable[Attempt[tuple[Any, ...]]], past_errors: bool
    ) -> tuple[list[Any], list[float]]:
        """As `compute`, in one call. A row is the fields after the id. See `run_async`."""
        requests = [
            row if isinstance(row, BaseException) else Request(str(index), *row)
            for index, row in enumerate(rows)
        ]
        return await run_async(self._engine, requests, past_errors)


def _is_chat(prompt: Any) -> bool:
    first = prompt[0] if isinstance(prompt, list) and prompt else None
    return isinstance(first, Mapping) and "role" in first


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
