"""From the arguments of a call, in any of vLLM's forms, to requests; and waiting for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from raylora.engine.engine import Engine
from raylora.engine.progress import UseTqdm, progress
from raylora.engine.request import Request
from raylora.errors import AdapterError, RequestError
from raylora.inputs import PromptType
from raylora.params import PoolingParams, SamplingParams
from raylora.requests import LoRARequest
from raylora.values import native
from raylora.vllm_keywords import PROMPT_KEYS, without

Prompts = PromptType | Sequence[PromptType]
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Options = Mapping[str, Any] | None


def listed(prompts: Any) -> list[Any]:
    """A call takes one prompt or many, and a list of numbers is one."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    given = list(native(prompts))
    return [given] if _is_tokens(given) else given


def one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"there are {count} prompts, but {name} has {len(given)} entries")
    return given


def own_forms(prompt: Any, params: Any, copies: dict[int, Any]) -> tuple[Any, Any]:
    """The prompt as the engine takes it, and parameters that their caller can no longer change.

    `copies` is shared by the rows of one call.
    """
    if isinstance(params, SamplingParams | PoolingParams):
        if id(params) not in copies:
            copies[id(params)] = params.clone()
        params = copies[id(params)]
    if isinstance(prompt, str):
        return prompt, params
    if not isinstance(prompt, Mapping):
        return {"prompt_token_ids": prompt} if _is_tokens(native(prompt)) else prompt, params
    if "cache_salt" not in prompt and PROMPT_KEYS.keys().isdisjoint(prompt):
        return prompt, params
    fields = without(PROMPT_KEYS, prompt)
    salt = fields.pop("cache_salt", None)
    if salt is None or isinstance(params, PoolingParams):  # Pooling caches nothing.
        return fields, params
    if not isinstance(params, SamplingParams):
        raise RequestError("cache_salt cannot be honoured: it applies to generation only")
    return fields, replace(params, cache_salt=salt)


def _is_tokens(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Integral)


def run(
    engine: Engine,
    prompts: list[Any],
    params: object,
    lora_request: object,
    tokenization_kwargs: Options,
    use_tqdm: UseTqdm,
    return_exceptions: bool,
) -> list[Any]:
    """An output for each prompt. A pooled result is a numpy array."""
    rows = zip(
        prompts,
        one_each("parameters", params, len(prompts)),
        one_each("lora_request", lora_request, len(prompts)),
        strict=True,
    )
    copies: dict[int, Any] = {}
    requests = [Request(str(index), *row, tokenization_kwargs) for index, row in enumerate(rows)]
    for request in requests:
        try:
            request.prompt, request.params = own_forms(request.prompt, request.params, copies)
        except RequestError as error:
            request.settle(error)
    outputs: list[Any] = []
    try:
        with progress(use_tqdm, [request.future for request in requests]) as result_of:
            engine.submit_together(requests)
            for request in requests:
                try:
                    outputs.append(result_of(request.future).output())
                except (RequestError, AdapterError) as error:
                    if not return_exceptions:
                        raise
                    outputs.append(error)
    finally:
        # Last first, so that cancelling one does not start the next.
        for request in reversed(requests):
            request.close()
    return outputs
