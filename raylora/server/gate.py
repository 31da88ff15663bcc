"""What every request passes before its route: the key, the limits, and a watch on its client."""

import asyncio
import hmac
import json
import re
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from fastapi import Request, Response

from raylora.server.metrics import Metrics
from raylora.server.protocol import ApiError, Json
from raylora.server.settings import BODY_BYTES, TEXT_BYTES, ServerSettings

Message = Any
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# Probes and scrapers have no key, and these name no adapter.
OPEN_ROUTES = ("/health", "/ping", "/metrics", "/version")
# A request that is still arriving has a place in the queue.
UPLOAD_SECONDS = 60
# nginx's status for a request whose client left.
_LEFT = 499
# Long enough that a body cannot hold many.
_DATA_URL = re.compile(rb'"data:[^"]{1000,}+')
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(body: Json, status: int = 200) -> Response:
    """In ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")


class Gate:
    """ASGI middleware. A route finds the whole body in `request.scope["body"]`."""

    def __init__(
        self, app: Any, settings: ServerSettings, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self._app, self._settings, self._metrics, self._routes = app, settings, metrics, routes
        self._keys = [key.encode(errors="surrogateescape") for key in settings.api_key]

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route, status = scope["path"].removeprefix(scope.get("root_path", "")), 500
        answered = asyncio.Event()

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                answered.set()
            await send(message)

        try:
            request = Request(scope, receive)
            if self._keys and route not in OPEN_ROUTES:
                self._check_key(request)
            if request.method == "POST":
                await self._post(request, noting, answered)
            else:
                await self._app(scope, receive, noting)
            status = status if answered.is_set() else _LEFT
        except ApiError as error:
            await json_response(error.body(), error.status)(scope, receive, noting)
        finally:
            self._metrics.count_request(route if route in self._routes else "other", status)

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1")
        is_known = any(hmac.compare_digest(given, each) for each in self._keys)
        if scheme.lower() != "bearer" or not is_known:
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, "invalid_api_key", message)

    async def _post(self, request: Request, send: Send, answered: asyncio.Event) -> None:
        if self._metrics.pending >= (limit := self._settings.max_pending_requests):
            message = f"{limit:,} requests are pending, which is this server's limit; try again"
            raise ApiError(429, "queue_full", message)
        self._metrics.pending += 1
        request.scope["received"] = 0
        try:
            request.scope["body"] = await self._body(request)
            if request.scope["body"] is not None:
                await self._until_client_leaves(request, send, answered)
        finally:
            self._metrics.pending -= 1
            self._metrics.pending_bytes -= request.scope["received"]

    async def _body(self, request: Request) -> bytearray | None:
        """None if the client left before it had sent it all."""
        limit, body = self._settings.max_body_bytes or BODY_BYTES, bytearray()
        size = int(request.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                while max(size, len(body)) <= limit:
                    message = await request.receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    self._count(request, len(body), size)
                    if not message.get("more_body") and len(body) <= limit:
                        self._check_text(body)
                        return body
        except TimeoutError:
            cause = f"the body did not arrive within {UPLOAD_SECONDS} seconds"
            raise ApiError(408, "request_timeout", cause) from None
        raise ApiError(413, "body_too_large", f"the body is over the limit of {limit:,} bytes")

    def _count(self, request: Request, received: int, declared: int) -> None:
        """Only what has arrived holds room, and a request that is alone always has it."""
        others = self._metrics.pending_bytes - request.scope["received"]
        if others and others + max(received, declared) > (room := self._settings.max_pending_bytes):
            message = f"the pending bodies would pass this server's {room:,} bytes; try again"
            raise ApiError(429, "queue_full", message)
        request.scope["received"], self._metrics.pending_bytes = received, others + received

    def _check_text(self, body: bytearray) -> None:
        if self._settings.max_body_bytes is None and len(body) > TEXT_BYTES:
            urls = sum(url.end() - url.start() for url in _DATA_URL.finditer(body))
            if len(body) - urls > TEXT_BYTES:
                cause = (
                    f"without its data: URLs, the body is over the limit of {TEXT_BYTES:,} bytes"
                )
                raise ApiError(413, "body_too_large", cause)

    async def _until_client_leaves(
        self, request: Request, send: Send, answered: asyncio.Event
    ) -> None:
        """Cancelling the route's task cancels its request in the engine."""
        work = asyncio.ensure_future(self._app(request.scope, asyncio.Future, send))
        # After the body, the only message is that the connection or the exchange has ended.
        ended = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait((work, ended), return_when=asyncio.FIRST_COMPLETED)
            if work.done() or answered.is_set():
                await work
        finally:
            ended.cancel()
            if work.cancel():
                await asyncio.wait([work])
