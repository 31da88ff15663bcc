"""The asyncio API. The engine steps on its own thread, so any loop may call it."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import closing
from typing import Any

from raylora.engine.frontend import Frontend
from raylora.engine.job import Submission
from raylora.outputs import PoolingRequestOutput, RequestOutput
from raylora.params import PoolingParams, SamplingParams
from raylora.requests import LoRARequest, Prompt


class AsyncLLM(Frontend):
    """Each method yields one item, the finished output. Cancelling the task cancels the request."""

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[RequestOutput]:
        params = SamplingParams() if sampling_params is None else sampling_params
        yield await self._run(
            Submission(request_id, prompt, params, lora_request, tokenization_kwargs)
        )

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
        yield await self._run(
            Submission(request_id, prompt, params, lora_request, tokenization_kwargs)
        )

    async def _run(self, submission: Submission) -> Any:
        with closing(submission):
            self._engine.submit(submission)
            job = await asyncio.wrap_future(submission.future)
        return job.output()
