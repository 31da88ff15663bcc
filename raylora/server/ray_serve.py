"""The server as a Ray Serve application: a router in front of replicas that each hold an engine."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from raylora.errors import ConfigError
from raylora.pipeline.ray_internals import serve_replica_on_loopback
from raylora.server.catalog import Catalog
from raylora.server.protocol import ApiError, EngineStatus, Json, Target
from raylora.server.settings import ServerSettings

try:
    import ray
    from ray import serve
    from ray.exceptions import RayError
    from ray.serve.exceptions import RayServeException
except ImportError as error:
    raise ConfigError(
        f"a Ray Serve application needs the extra raylora[ray-serve]: {error}"
    ) from None

# Serve sends a request elsewhere once the replicas that hold its adapter have this many.
_REQUESTS_PER_REPLICA = 256
# How many adapters a replica tells the router about: those that it has used last.
_ADVERTISED_ADAPTERS = 1024
_STATUS_SECONDS = 5
_DRAIN_SECONDS = 600


def build_app(args: Mapping[str, Any]) -> Any:
    """`args` are the fields of `ServerSettings`, and Serve's options for the two deployments."""
    given = dict(args)
    engines, routers = (dict(given.pop(f"{name}_config", {})) for name in ("deployment", "router"))
    settings = ServerSettings.from_mapping(given)
    several = routers.get("num_replicas", 1) != 1 or "autoscaling_config" in routers
    if several and settings.allow_runtime_lora_updating:
        raise ConfigError("a name that is loaded at run time would reach only one of the routers")
    ranks = settings.engine_config().tensor_parallel_size
    resources = _resources(settings, engines.pop("ray_actor_options", {}), ranks)
    if not resources.get("num_gpus"):
        threads = {"num_threads": max(1, math.ceil(resources.get("num_cpus", 1)) // ranks)}
        settings = replace(settings, engine_kwargs=threads | dict(settings.engine_kwargs or {}))
    draining = {"graceful_shutdown_timeout_s": _DRAIN_SECONDS}
    engines = draining | {"max_ongoing_requests": _REQUESTS_PER_REPLICA} | engines
    # The router's own limit comes first, and answers 429.
    room = {"max_ongoing_requests": 2 * settings.max_pending_requests + 16}
    routers = draining | room | {"ray_actor_options": {"num_cpus": 0}} | routers
    replicas = serve.deployment(EngineReplica, ray_actor_options=resources, **engines)
    router = serve.deployment(serve.ingress()(Router), **routers)
    return router.bind(settings, replicas.bind(settings))


def _resources(settings: ServerSettings, given: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    device = str(settings.engine_arguments().get("device", "auto"))
    has_gpus = ray.is_initialized() and ray.cluster_resources().get("GPU", 0) > 0
    on_gpu = device.startswith("cuda") or (device == "auto" and has_gpus)
    return {"num_gpus": ranks * on_gpu, **given}


def _stay_on_loopback() -> None:
    """On a Ray that no other machine can reach, no port of a replica's should be open to one."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        serve_replica_on_loopback()


class EngineReplica:
    async def __init__(self, settings: ServerSettings) -> None:  # type: ignore[misc]
        from raylora.server.service import Service

        _stay_on_loopback()
        self._service = Service(settings)
        await Catalog(settings).check_modules(self._service)

    async def answer(self, route: str, body: Json, target: Target) -> AsyncGenerator[Any, None]:
        """A refusal travels as a value, since Ray would wrap it and log its traceback."""
        advertised = target.lora_request is None
        try:
            async with aclosing(self._service.answer(route, body, target)) as answers:
                async for each in answers:
                    if not advertised:
                        advertised = await self._advertise(target.name)
                    yield each
        except ApiError as error:
            yield error

    @serve.multiplexed(max_num_models_per_replica=_ADVERTISED_ADAPTERS)
    async def _advertise(self, name: str) -> bool:
        """Only tells the router. The engine has the adapter, and decides when to let it go."""
        return True

    async def status(self) -> EngineStatus:
        (status,) = await self._service.status()
        return status._replace(engine=serve.get_replica_context().replica_id.unique_id)

    async def check_health(self) -> None:
        """Serve replaces a replica whose engine has died."""
        await self._service.status()

    def __del__(self) -> None:
        if hasattr(self, "_service"):
            self._service.llm.shutdown()


class Router:
    """It holds no model, and does not import torch."""

    def __init__(self, settings: ServerSettings, replicas: Any) -> None:
        _stay_on_loopback()
        self._settings, self._replicas = settings, replicas

    def __serve_build_asgi_app__(self) -> Any:
        from raylora.server.app import create_app

        return create_app(self._settings, Catalog(self._settings), _Replicas(self._replicas))


class _Replicas:
    """The `Backend` that sends a request to a replica that holds its adapter."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def answer(self, route: str, body: Json, target: Target) -> AsyncGenerator[Json, None]:
        wanted = {"multiplexed_model_id": target.name} if target.lora_request else {}
        answers = self._handle.options(stream=True, **wanted).answer.remote(route, body, target)
        try:
            async for each in answers:
                if isinstance(each, ApiError):
                    raise each
                yield each
        except (RayError, RayServeException) as error:
            raise _unavailable(error) from error
        finally:
            answers.cancel()

    async def status(self) -> list[EngineStatus]:
        """Of the replicas that are alive. One is enough to serve."""
        try:
            async with asyncio.timeout(_STATUS_SECONDS):
                found = await self._handle.broadcast("status").results_async(return_exceptions=True)
        except (RayError, RayServeException, TimeoutError) as error:
            raise _unavailable(error) from error
        if alive := [each for each in found if isinstance(each, EngineStatus)]:
            return alive
        raise ApiError(503, "engine_dead", "no replica has a live engine")


def _unavailable(error: Exception) -> ApiError:
    return ApiError(503, "engine_dead", f"a replica gave no answer: {type(error).__name__}")
