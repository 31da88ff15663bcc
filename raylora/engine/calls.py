"""From the arguments of a call, in any of vLLM's forms, to requests; and waiting for them."""

import asyncio
import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

from raylora.attempts import Attempt
from raylora.engine.engine import Engine
from raylora.engine.progress import UseTqdm, progress
from raylora.engine.request import Call, Request, RequestState, SaltedPrompt
from raylora.errors import AdapterError, RequestError
from raylora.inputs import PromptType
from raylora.params import PoolingParams, SamplingParams
from raylora.requests import LoRARequest
from raylora.text.prompt_encoder import is_bare_ids
from raylora.values import native
from raylora.vllm_keywords import PROMPT_KEYS, without

Prompts = PromptType | Sequence[PromptType]
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Options = Mapping[str, Any] | None
# Only these are about one row. Any other would be true of the next row too.
ROW_ERRORS = (RequestError, AdapterError)
_OUTPUTS_PER_TURN = 32
_LARGE_CALL = 4096
_NEVER = 2**31 - 1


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
    if isinstance(params, (SamplingParams, PoolingParams)):
        if id(params) not in copies:
            copies[id(params)] = params.clone()
        params = copies[id(params)]
    if isinstance(prompt, str) or is_bare_ids(prompt):
        return prompt, params
    if not isinstance(prompt, Mapping):
        return {"prompt_token_ids": prompt} if _is_tokens(native(prompt)) else prompt, params
    if "cache_salt" not in prompt and PROMPT_KEYS.keys().isdisjoint(prompt):
        return prompt, params
    fields = without(PROMPT_KEYS, prompt)
    salt = fields.pop("cache_salt", None)
    if salt is None:
        return fields, params
    if isinstance(params, PoolingParams):
        return SaltedPrompt(fields, SamplingParams(cache_salt=salt).cache_salt), params
    if not isinstance(params, SamplingParams):
        raise RequestError(
            "cache_salt cannot be honoured: it applies to generation and pooling only"
        )
    return fields, replace(params, cache_salt=salt)


def _is_tokens(prompt: Any) -> bool:
    first = prompt[0] if isinstance(prompt, (list, tuple)) and prompt else None
    return isinstance(first, (int, Integral))


def run(
    engine: Engine,
    prompts: list[Any],
    params: object,
    lora_request: object,
    tokenization_kwargs: Options,
    use_tqdm: UseTqdm,
    return_exceptions: bool,
    shape: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """An output for each prompt, through `shape`. Before that, a pooled result is a numpy array."""
    rows = zip(
        map(str, range(len(prompts))),
        prompts,
        one_each("parameters", params, len(prompts)),
        one_each("lora_request", lora_request, len(prompts)),
        strict=True,
    )
    outputs: list[Any] = [None] * len(prompts)
    woken, judged = threading.Event(), 0
    with _full_collections_put_off(len(prompts) >= _LARGE_CALL):
        call = Call(_requests(rows, tokenization_kwargs), lambda _: woken.set())
        with progress(use_tqdm, len(prompts)) as advance, engine.running(call, gather=True):
            # Outputs are made as their rows end, beside the steps, and judged in their order.
            while judged < len(outputs):
                while not call.news:
                    if call.death is not None:
                        raise call.death
                    woken.wait()
                    woken.clear()
                engine.loop.give_way()
                advance(_take_outputs(call, outputs, shape))
                while judged < len(outputs) and (output := outputs[judged]) is not None:
                    if isinstance(output, BaseException) and not (
                        return_exceptions and isinstance(output, ROW_ERRORS)
                    ):
                        raise output
                    judged += 1
    return outputs


def _requests(
    rows: Iterable[tuple[str, Any, Any, Any]], options: Options
) -> list[Attempt[Request]]:
    requests: list[Attempt[Request]] = []
    copies: dict[int, Any] = {}
    for request_id, prompt, params, adapter in rows:
        try:
            prompt, params = own_forms(prompt, params, copies)
            requests.append(Request(request_id, prompt, params, adapter, options))
        except RequestError as error:
            requests.append(error.with_traceback(None))
    return requests


def _take_outputs(call: Call, outputs: list[Any], shape: Callable[[Any], Any] | None) -> int:
    count = min(len(call.news), _OUTPUTS_PER_TURN)
    for _ in range(count):
        output = take_output(call, index := call.news.popleft())
        try:
            keeps = shape is None or isinstance(output, BaseException)
            outputs[index] = output if keeps else shape(output)  # type: ignore[misc]
        except RequestError as error:
            outputs[index] = error
    return count


def take_output(call: Call, index: int) -> Any:
    """A request's output or error; None if it has neither. The call lets go of it."""
    outcome, call.outcomes[index] = call.outcomes[index], None
    try:
        return outcome.output() if isinstance(outcome, RequestState) else outcome
    except ROW_ERRORS as error:
        return error


async def run_async(
    engine: Engine, requests: list[Attempt[Request]], past_errors: bool
) -> tuple[list[Any], list[float]]:
    """Each request's output or row error, and its seconds.

    Without `past_errors`, the first error cancels the unfinished requests, which get None.
    """
    event_loop = asyncio.get_running_loop()
    woken = asyncio.Event()

    def wake(call: Call) -> None:
        if not call.unfinished or call.death or (call.has_errors and not past_errors):
            call.wake = None
            with suppress(RuntimeError):  # The caller's loop has closed.
                event_loop.call_soon_threadsafe(woken.set)

    call = Call(requests, wake)
    with engine.running(call):
        await woken.wait()
        if call.death is not None and call.unfinished:
            raise call.death
        outputs = [take_output(call, index) for index in range(len(call.outcomes))]
    for output in outputs if call.has_errors else ():
        if isinstance(output, BaseException) and not isinstance(output, ROW_ERRORS):
            raise output
    return outputs, call.seconds


@contextmanager
def _full_collections_put_off(wanted: bool) -> Iterator[None]:
    """A large call's rows would set off several, and each stops the steps for 0.1 s or more."""
    young, middle, old = gc.get_threshold()
    if not wanted or old == _NEVER:
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if (now := gc.get_threshold())[2] == _NEVER:
            gc.set_threshold(*now[:2], old)
