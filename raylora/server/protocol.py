"""What passes between the HTTP routes and an engine, which may be in another process."""

from collections.abc import AsyncGenerator
from typing import Any, NamedTuple, Protocol

from raylora.errors import AdapterError, EngineDeadError, RayLoRAError, RequestError
from raylora.outputs import EngineStats
from raylora.requests import LoRARequest
from raylora.storage.uris import redact
from raylora.values import shown

TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"
# No route: it loads the adapter, and answers with its digest.
CHECK = "check"
Json = dict[str, Any]


class Target(NamedTuple):
    """What a request's `model` names."""

    name: str
    # None for the base model.
    lora_request: LoRARequest | None


class EngineStatus(NamedTuple):
    stats: EngineStats
    max_model_len: int
    # Tells a server's engines apart.
    engine: str = "0"


class Backend(Protocol):
    """Both methods raise ApiError."""

    def answer(self, route: str, body: Json, target: Target) -> AsyncGenerator[Json, None]:
        """The whole answer, or with `stream` its chunks. Closing it cancels the request."""

    async def status(self) -> list[EngineStatus]:
        """Of each engine."""


class ApiError(Exception):
    """A refusal, as a client gets it."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(status, code, message, param)
        self.status, self.code, self.message, self.param = status, code, message, param

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}


def no_such_model(name: object) -> ApiError:
    cause = "the request names no model" if name is None else f"there is no model {shown(name)}"
    return ApiError(404, "model_not_found", f"{cause}; GET /v1/models lists them", "model")


def refusal(error: RayLoRAError, target: Target | None = None) -> ApiError:
    """A client knows an adapter by its name, and never learns where it lies."""
    message = str(error)
    if isinstance(error, AdapterError) and target and target.lora_request:
        if error.fault == "missing":
            return no_such_model(target.name)
        if error.fault == "outage":  # The engine logs the store's own words.
            return ApiError(503, error.code, f"adapter {target.name}: its store gives no answer")
        message = message.replace(redact(target.lora_request.lora_path), target.name)
        return ApiError(400, error.code, message, "model")
    status = 503 if isinstance(error, EngineDeadError) else 400
    is_expected = isinstance(error, RequestError | AdapterError | EngineDeadError)
    return ApiError(status if is_expected else 500, error.code, message)
