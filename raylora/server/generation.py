"""The routes of an engine that generates: chat and completions, whole or streamed."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from raylora.errors import RequestError
from raylora.openai import answers
from raylora.openai.chunks import Chunks
from raylora.openai.live_rows import Echo, generated_row
from raylora.openai.requests import CHAT, MAX_INPUTS, Columns, read_body, what_is_asked
from raylora.outputs import RequestOutput
from raylora.params import SamplingParams
from raylora.server.call import ServedCall
from raylora.server.protocol import Json
from raylora.text.prompt_processor import PromptProcessor
from raylora.values import as_options, as_switch

_USAGE_OPTIONS = ("include_usage", "continuous_usage_stats")


class _Generation:
    """A request, as it has been read."""

    def __init__(self, call: ServedCall, given: Json) -> None:
        self.call, body = call, dict(given)
        self.streams, self.echoes, returns_ids = (
            _take_switch(body, name) for name in ("stream", "echo", "return_token_ids")
        )
        known = (*_USAGE_OPTIONS, "include_obfuscation")
        options = as_options("body.stream_options", body.get("stream_options"), known)
        self.ends_with_usage, self.always_has_usage = (
            _take_switch(options, name) for name in _USAGE_OPTIONS
        )
        self._echoes_prompt = self.echoes and call.route != CHAT
        # With `echo`, this is how a prompt is scored. The engine samples a token regardless.
        self._only_echoes = self._echoes_prompt and body.get("max_tokens") == 0
        if self._only_echoes:
            body["max_tokens"] = 1

        defaults = {"max_tokens": None, **(call.settings.sampling_params or {})}
        limits = defaults["max_tokens"] is not None
        columns, rows = read_body(call.route, what_is_asked(body), limits)
        splits = "tools" in rows[0] or bool(call.settings.reasoning_parser)
        self.columns = columns | {
            "url": call.route,
            answers.HAS_TOOLS_COLUMN: splits,
            answers.RETURNS_TOKEN_IDS: returns_ids,
        }
        self.prompts: list[Any] = [*map(call.prompt, rows)]
        self.options = rows[0].get("tokenization_kwargs")
        self.params = params = SamplingParams.from_mapping(rows[0]["sampling_params"], defaults)
        if len(rows) * params.n > MAX_INPUTS:
            raise RequestError(
                f"{len(rows):,} prompts with n={params.n} are more than the limit of "
                f"{MAX_INPUTS:,} choices for one request"
            )
        self._wants_prompt_logprobs = params.prompt_logprobs is not None
        if self.streams and self._wants_prompt_logprobs:
            raise RequestError("prompt_logprobs cannot be streamed; leave out one of the two")
        self.scores_prompt = self._echoes_prompt and params.logprobs is not None
        if self.scores_prompt and not self._wants_prompt_logprobs:
            self.params = replace(params, prompt_logprobs=params.logprobs)
        self._processor: PromptProcessor | None = None

    async def prepare_echo(self) -> None:
        if self._echoes_prompt:
            self._processor = (await self.call.tokenized()).processor

    def echo(self, output: RequestOutput) -> Echo | None:
        if not self.echoes:
            return None
        if self._processor is None:
            # As in vLLM, a chat echoes only the assistant's turn that it goes on with.
            last = self.prompts[0]["messages"][-1]
            is_begun = last["role"] == "assistant" and isinstance(last.get("content"), str)
            return Echo(last["content"]) if is_begun else None
        ids, tokenizer = output.prompt_token_ids, self._processor.require_tokenizer("echo")
        return Echo(
            output.prompt or tokenizer.hf.decode(ids),
            tokenizer.decode_token(ids[0]) if self.scores_prompt else None,
            not self._only_echoes,
            self._wants_prompt_logprobs,
        )


async def generate(call: ServedCall, given: Json) -> AsyncGenerator[Json, None]:
    asked = _Generation(call, given)
    await asked.prepare_echo()
    if not asked.streams:
        outputs = await call.compute(asked.prompts, asked.params, asked.options)
        rows = [asked.columns | generated_row(each, asked.echo(each)) for each in outputs]
        yield answers.answer(rows, call.key, call.created, call.target.name)
        return
    chunks = Chunks(asked.columns, call.key, call.created, call.target.name)
    echoes: dict[int, Echo | None] = {}
    async with aclosing(_outputs(asked)) as growing:
        async for index, output in growing:
            if index not in echoes:
                echoes[index] = asked.echo(output)
            for chunk in chunks.of(index, output, echoes[index]):
                if asked.ends_with_usage:
                    chunk["usage"] = chunks.usage() if asked.always_has_usage else None
                yield chunk
    if asked.ends_with_usage:
        yield chunks.with_usage()


async def _outputs(asked: _Generation) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    """Each prompt's output so far, by its index, whenever that has grown."""
    call = asked.call

    def growing(prompt: Any) -> Any:
        return call.llm.generate(
            *(prompt, asked.params, call.key, call.target.lora_request),
            tokenization_kwargs=asked.options,
            # A prompt's logprobs come only with the finished output, and they are sent first.
            stream=not asked.scores_prompt,
        )

    if len(asked.prompts) == 1:
        async with aclosing(growing(asked.prompts[0])) as outputs:
            async for output in outputs:
                yield 0, output
        return
    # It holds one item, so a client that reads slowly gets fewer and longer chunks.
    news: asyncio.Queue[tuple[int, RequestOutput | Exception]] = asyncio.Queue(1)
    tasks = [
        asyncio.create_task(_forward(index, growing(prompt), news))
        for index, prompt in enumerate(asked.prompts)
    ]
    try:
        unfinished = len(tasks)
        while unfinished:
            index, item = await news.get()
            if isinstance(item, Exception):
                raise RequestError(f"input {index}: {item}") if type(item) is RequestError else item
            unfinished -= item.finished
            yield index, item
    finally:
        for task in tasks:
            task.cancel()


async def _forward(index: int, outputs: Any, news: asyncio.Queue[Any]) -> None:
    try:
        async with aclosing(outputs):
            async for output in outputs:
                await news.put((index, output))
    except Exception as error:
        await news.put((index, error))


def _take_switch(body: Columns, name: str) -> bool:
    value = body.pop(name, None)
    return value is not None and as_switch(f"body.{name}", value)
