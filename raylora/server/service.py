"""A request's body in, its answer out, on one engine. Nothing here knows HTTP."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from raylora.engine.llm import AsyncLLM
from raylora.engine.model_defaults import candidate_configs, saved_sampling_values
from raylora.errors import ConfigError, RayLoRAError, RequestError
from raylora.openai import pooling
from raylora.openai.requests import CHAT, COMPLETIONS, EMBEDDINGS
from raylora.server import generation, heads, tokens
from raylora.server.call import ServedCall
from raylora.server.protocol import (
    CHECK,
    DETOKENIZE,
    TOKENIZE,
    EngineStatus,
    Json,
    Target,
    refusal,
)
from raylora.server.settings import ServerSettings
from raylora.tasks import Task

# Each route's handler, the heads that can serve it, and the task that has the first of those.
_ROUTES: dict[str, tuple[Any, tuple[str, ...], str]] = {
    **dict.fromkeys((CHAT, COMPLETIONS), (generation.generate, ("lm",), "generate")),
    EMBEDDINGS: (heads.embed, ("embedding",), "embed"),
    pooling.CLASSIFY: (heads.classify, ("classifier",), "classify"),
    **dict.fromkeys(
        (pooling.SCORE, pooling.RERANK), (heads.score, ("classifier", "embedding"), "score")
    ),
    pooling.POOLING: (
        heads.pool,
        ("token_classifier", "classifier", "embedding"),
        "token_classify",
    ),
    TOKENIZE: (tokens.tokenize, (), ""),
    DETOKENIZE: (tokens.detokenize, (), ""),
    CHECK: (tokens.check, (), ""),
}


class Service:
    """The `Backend` that holds an engine."""

    def __init__(self, settings: ServerSettings) -> None:
        self.llm, self._task = _start_engine(settings)
        if settings.engine_arguments().get("generation_config") == "auto":
            saved = saved_sampling_values(self.llm.model_folder)
            settings = replace(
                settings, sampling_params=saved | dict(settings.sampling_params or {})
            )
        self._settings = settings

    async def answer(self, route: str, body: Json, target: Target) -> AsyncGenerator[Json, None]:
        handler, served_by, task = _ROUTES[route]
        try:
            if served_by and self._task.head not in served_by:
                raise RequestError(
                    f"this server's task is {self._task}, so it has no {route}; start one with "
                    f"--task {task}"
                )
            engine = self.llm, self._task, self._settings
            call = ServedCall(*engine, route, target, uuid.uuid4().hex, int(time.time()))
            async with aclosing(handler(call, body)) as answers:
                async for each in answers:
                    yield each
        except RayLoRAError as error:
            raise refusal(error, target) from None

    async def status(self) -> list[EngineStatus]:
        try:
            await self.llm.check_health()
        except RayLoRAError as error:
            raise refusal(error) from None
        return [EngineStatus(self.llm.stats(), self.llm.max_model_len)]


def _start_engine(settings: ServerSettings) -> tuple[AsyncLLM, Task]:
    """For the task that the model was saved for, unless the settings name one."""
    arguments = settings.engine_arguments()
    task = candidate_configs(settings.model, arguments)[0].task
    if settings.sampling_params and not task.generates:
        raise ConfigError(f"defaults for sampling have no meaning for the task {task}")
    arguments.pop("task", None)
    return AsyncLLM(settings.model, task.name, **arguments), task
