"""The HTTP routes, over any `Backend`."""

import json
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from raylora import __version__
from raylora.errors import RequestError
from raylora.openai import pooling
from raylora.openai.requests import CHAT, COMPLETIONS, EMBEDDINGS
from raylora.server.catalog import Catalog, check
from raylora.server.gate import Gate, Receive, Send, json_response
from raylora.server.metrics import CONTENT_TYPE, Metrics
from raylora.server.protocol import DETOKENIZE, TOKENIZE, ApiError, Backend, Json, refusal
from raylora.server.settings import ServerSettings
from raylora.values import as_options, as_switch, as_text, parse_json, shown

_ENGINE_ROUTES = {
    **{route: route for route in (CHAT, COMPLETIONS, EMBEDDINGS, TOKENIZE, DETOKENIZE)},
    **{route: route for route in (pooling.CLASSIFY, pooling.POOLING)},
    **dict.fromkeys(("/score", "/v1/score"), pooling.SCORE),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), pooling.RERANK),
}
_LOAD, _UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
_LOAD_KEYS = ("lora_name", "lora_path", "load_inplace", "base_model_name")
_MAX_NAME_CHARS = 1024


def create_app(settings: ServerSettings, catalog: Catalog, backend: Backend) -> FastAPI:
    routes = _Routes(catalog, backend)
    gets = {
        **dict.fromkeys(("/health", "/ping"), routes.health),
        "/metrics": routes.scrape,
        "/version": routes.version,
        "/v1/models": routes.models,
        "/v1/models/{name:path}": routes.model,
    }
    posts: dict[str, Any] = {
        path: partial(routes.answer, route) for path, route in _ENGINE_ROUTES.items()
    }
    if settings.allow_runtime_lora_updating:
        posts |= {_LOAD: routes.load, _UNLOAD: routes.unload}
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for method, handlers in (("GET", gets), ("POST", posts)):
        for path, handler in handlers.items():
            app.add_route(path, handler, [method])
    for kind in (ApiError, RequestError, 404, 405, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Gate, settings, routes.metrics, {*gets, *posts})
    return app


class _Routes:
    def __init__(self, catalog: Catalog, backend: Backend) -> None:
        self._catalog, self._backend = catalog, backend
        self._created = int(time.time())
        self.metrics = Metrics(catalog.base_names[0])

    async def answer(self, route: str, request: Request) -> Response:
        began, body = time.perf_counter(), _json_body(request)
        answers = self._backend.answer(route, body, self._catalog.find(body.get("model")))
        # A stream starts only with its first chunk, so a refusal still has a status of its own.
        first = await anext(answers)
        if route in (CHAT, COMPLETIONS) and body.get("stream"):
            self.metrics.first_answer.observe(time.perf_counter() - began)
            return _EventStream(first, answers, self.metrics, began)
        await answers.aclose()
        self.metrics.count_choices(first)
        self.metrics.whole_answer.observe(time.perf_counter() - began)
        return json_response(first)

    async def health(self, request: Request) -> Response:
        await self._backend.status()
        return Response()

    async def version(self, request: Request) -> Response:
        return json_response({"version": __version__})

    async def scrape(self, request: Request) -> Response:
        engines = []
        with suppress(ApiError):  # The rest matters most when the engine is dead.
            engines = await self._backend.status()
        return Response(self.metrics.text(engines), media_type=CONTENT_TYPE)

    async def models(self, request: Request) -> Response:
        names = [*self._catalog.base_names, *await self._catalog.adapter_names()]
        return json_response({"object": "list", "data": await self._cards(names)})

    async def model(self, request: Request) -> Response:
        target = self._catalog.find(request.path_params["name"])
        digest = (await check(self._backend, target))["lora_digest"]
        (card,) = await self._cards([target.name])
        return json_response(card | {"lora_digest": digest})

    async def load(self, request: Request) -> Response:
        body = as_options("body", _json_body(request), _LOAD_KEYS)
        name, path = _name(body), as_text("body.lora_path", body.get("lora_path"))
        replaces = as_switch("body.load_inplace", body.get("load_inplace", False))
        loaded = await self._catalog.load(name, path, replaces, self._backend)
        return _success(f"{shown(name)} is loaded, with the digest {loaded['lora_digest']}")

    async def unload(self, request: Request) -> Response:
        name = _name(as_options("body", _json_body(request), ("lora_name", "lora_int_id")))
        await self._catalog.unload(name, self._backend)
        return _success(f"{shown(name)} is unloaded")

    async def _cards(self, names: list[str]) -> list[Json]:
        length = min(each.max_model_len for each in await self._backend.status())
        bases = self._catalog.base_names
        shared = {"object": "model", "created": self._created, "owned_by": "raylora"}
        return [
            {"id": name, **shared, "parent": None if name in bases else bases[0]}
            | {"max_model_len": length}
            for name in names
        ]


class _EventStream(Response):
    """Unlike StreamingResponse, it closes its source when it is cancelled, and so the request."""

    def __init__(
        self, first: Json, rest: AsyncGenerator[Json, None], metrics: Metrics, began: float
    ) -> None:
        self._first, self._rest, self._metrics, self._began = first, rest, metrics, began
        self.background = None
        self.init_headers({"content-type": "text/event-stream", "cache-control": "no-cache"})

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        async def write(data: str, more: bool = True) -> None:
            event = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": event, "more_body": more})

        async with aclosing(self._rest) as rest:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            chunk: Json | None = self._first
            while chunk is not None:
                self._metrics.count_choices(chunk)
                await write(json.dumps(chunk))
                try:
                    chunk = await anext(rest, None)
                except Exception as error:
                    chunk = _as_api_error(error).body()
        self._metrics.whole_answer.observe(time.perf_counter() - self._began)
        await write("[DONE]", more=False)


def _json_body(request: Request) -> Json:
    # A web page can send a form to a server on loopback, but JSON only with its consent.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise ApiError(415, "unsupported_media_type", "send 'Content-Type: application/json'")
    body = parse_json("the body", request.scope.pop("body"))
    if not isinstance(body, dict):
        raise RequestError(f"the body must be a JSON object, not {shown(body)}")
    return body


def _name(body: Json) -> str:
    name = as_text("body.lora_name", body.get("lora_name"))
    if len(name) > _MAX_NAME_CHARS:
        raise RequestError(f"lora_name is over the limit of {_MAX_NAME_CHARS:,} characters")
    return name


def _success(text: str) -> Response:
    """vLLM's clients look for this word."""
    return Response(f"Success: {text}", media_type="text/plain")


async def _refuse(request: Request, error: Exception) -> Response:
    if (status := getattr(error, "status_code", None)) is not None:
        path = request.scope["path"]
        message = f"there is no route {request.method} {shown(path)}"
        if path.endswith((_LOAD, _UNLOAD)) and status == 404:
            message += "; start the server with --allow-runtime-lora-updating"
        error = ApiError(status, "unknown_route", message)
    refused = _as_api_error(error)
    return json_response(refused.body(), refused.status)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return refusal(error)
    logging.getLogger("raylora").error("a request failed", exc_info=error)
    return ApiError(
        500, "internal_error", f"unexpected {type(error).__name__}; see the server's log"
    )
