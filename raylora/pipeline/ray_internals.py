"""Every private Ray name that raylora uses. The stage itself needs none of them.

Each is looked up when it is needed, so a Ray that has moved one loses only the part that uses it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import ray

from raylora.errors import ConfigError

_Context = Callable[[], AbstractContextManager[Any]]
# A part of raylora, and what a user can do without it.
_LOCAL_RAY = "local_ray", "start Ray yourself (for `raylora run`, pass --address)"
_INFER = "infer", "pass LoRAEngineStage to map_batches"
_PLUGIN = "LoRAEngineProcessorConfig", "use raylora.infer"


def _private(name: str, part: tuple[str, str]) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{part[0]} needs {name}, which Ray {ray.__version__} lacks; {part[1]}, or install "
            "Ray 2.61"
        ) from error


def register_processor(config_type: type, build: Callable[..., Any]) -> None:
    """Make `ray.data.llm.build_processor` call `build` for configs of this type."""
    name = "ray.llm._internal.batch.processor.base:ProcessorBuilder.register"
    _private(name, _PLUGIN)(config_type, build)


def loopback_node_address() -> AbstractContextManager[None]:
    """Ray reads the variable for this once, on import, which may have happened already."""
    return _replaced("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", lambda _: False)


def around_dashboard_start(context: _Context) -> AbstractContextManager[None]:
    """Enter `context()` while Ray starts its dashboard process, and for no other process."""
    return _replaced("ray._private.services", "start_api_server", _within(context))


def around_driver_start(*contexts: _Context) -> AbstractContextManager[None]:
    """Enter these while this process joins a Ray, after that Ray's processes have started."""
    return _replaced("ray._private.worker", "connect", _within(*contexts))


def _within(*contexts: _Context) -> Callable[[Any], Any]:
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return function(*args, **kwargs)

    return lambda function: partial(call, function)


@contextmanager
def _replaced(module: str, name: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    original = _private(f"{module}:{name}", _LOCAL_RAY)
    setattr(resolve_name(module), name, replace(original))
    try:
        yield
    finally:
        setattr(resolve_name(module), name, original)


def forget_token() -> None:
    """Make this process read its authentication token again, at next use."""
    _private("ray._raylet:AuthenticationTokenLoader", _LOCAL_RAY).instance().reset_cache()


class Store(NamedTuple):
    get: Callable[[Any], bytes | None]
    put: Callable[..., bool]
    delete: Callable[[Any], int]
    # Those that start with a prefix.
    keys: Callable[[str], list[bytes]]


def cluster_store() -> Store:
    """A key-value store that outlives any worker node."""
    verbs = ("get", "put", "del", "list")
    names = (f"ray.experimental.internal_kv:_internal_kv_{verb}" for verb in verbs)
    return Store(*(partial(_private(name, _INFER), namespace="raylora") for name in names))


def execution_callbacks(context: Any) -> list[type]:
    """The classes, as a list to add to, that hear of each step of a job under a `DataContext`."""
    _private("ray.data:DataContext.execution_callback_classes", _INFER)
    return context.custom_execution_callback_classes


def one_per_node(name: str) -> str:
    """A resource of which every node has 1, nodes that join later included."""
    return _private("ray._raylet:IMPLICIT_RESOURCE_PREFIX", _INFER) + name


def own_processes() -> dict[str, Any]:
    """The `Popen` of each process, by kind, of a Ray that this process started; else nothing."""
    started = _private("ray._private.worker:global_worker.node.all_processes", _INFER)
    return {kind: processes[0].process for kind, processes in started.items()}


def worker_exit_detail(worker_id: str) -> str:
    """Why Ray thinks that a worker process ended. It only adds to a message, so it never raises."""
    try:
        table = resolve_name("ray._private.state:state")._connect_and_get_accessor()
        parse = resolve_name("ray.core.generated.gcs_pb2:WorkerTableData").FromString
        rows = map(parse, table.get_worker_table())
        details = (r.exit_detail for r in rows if r.worker_address.worker_id.hex() == worker_id)
        return next(details, "") or "its node was lost"
    except (ImportError, AttributeError):
        return f"none that raylora can read on Ray {ray.__version__}"
