"""Every private Ray name that raylora uses. Check this file when Ray's version changes.

Each function fails loudly if Ray has moved the name; none falls back to Ray's default.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_Context = Callable[[], AbstractContextManager[Any]]


def register_processor(config_type: type, build: Callable[..., Any]) -> None:
    """Make `ray.data.llm.build_processor` call `build` for configs of this type."""
    from ray.llm._internal.batch.processor.base import ProcessorBuilder

    ProcessorBuilder.register(config_type, build)


@contextmanager
def loopback_node_address() -> Iterator[None]:
    """Ray reads the variable for this once, on import, which may have happened already."""
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def around_dashboard_start(context: _Context) -> AbstractContextManager[None]:
    """Enter `context()` while Ray starts its dashboard process, and for no other process."""
    from ray._private import services

    return _around(services, "start_api_server", context)


def around_driver_start(context: _Context) -> AbstractContextManager[None]:
    """Enter `context()` while this process joins a Ray, after that Ray's processes have started."""
    from ray._private import worker

    return _around(worker, "connect", context)


@contextmanager
def _around(module: Any, name: str, context: _Context) -> Iterator[None]:
    function = getattr(module, name)

    def in_context(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    setattr(module, name, in_context)
    try:
        yield
    finally:
        setattr(module, name, function)


def forget_token() -> None:
    """Make this process read its authentication token again, at next use."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def read_note(key: str) -> bytes | None:
    """A value in the cluster's key-value store, which outlives any actor or worker node."""
    from ray.experimental.internal_kv import _internal_kv_get

    return _internal_kv_get(key, namespace="raylora")


def write_note(key: str, value: bytes | None) -> None:
    """None deletes the key."""
    from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put

    if value is None:
        _internal_kv_del(key, namespace="raylora")
    else:
        _internal_kv_put(key, value, overwrite=True, namespace="raylora")


def worker_exit_detail(worker_id: str) -> str:
    """Why Ray thinks that a worker process ended. Empty if it has no record."""
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import WorkerTableData

    rows = map(WorkerTableData.FromString, state._connect_and_get_accessor().get_worker_table())
    return next((r.exit_detail for r in rows if r.worker_address.worker_id.hex() == worker_id), "")
