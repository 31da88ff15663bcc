"""Every private Ray name that raylora uses. The stage itself needs none of them.

Each is looked up when it is needed, so a Ray that has moved one loses only the part that uses it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import ray

from raylora.errors import ConfigError

_Context = Callable[[], AbstractContextManager[Any]]
# A part of raylora, and what a user can do without it.
_LOCAL_RAY = "local_ray", "start Ray yourself (for `raylora run`, pass --address)"
_INFER = "infer", "pass LoRAEngineStage to map_batches"
_SERVE = "a Ray Serve application on loopback", "use `raylora serve`"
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


def serve_replica_on_loopback() -> None:
    """A replica of Serve opens a port of its own on every interface, once it is constructed."""
    name = "ray.serve._private.replica:add_port_to_grpc_server"
    add_port = _private(name, _SERVE)
    resolve_name(name.partition(":")[0]).add_port_to_grpc_server = lambda server, _: add_port(
        server, "127.0.0.1:0"
    )


def around_dashboard_start(context: _Context) -> AbstractContextManager[None]:
    """Enter `context()` while Ray starts its dashboard process, and for no other process."""
    return _replaced("ray._private.services", "start_api_server", _within(context))


def around_driver_start(*contexts: _Context) -> AbstractContextManager[None]:
    """Enter these while this process joins a Ray, after that Ray's processes have started."""
    return _replaced("ray._private.worker", "connect", _within(*contexts))


def without_log_monitor() -> AbstractContextManager[None]:
    """It only passes workers' output on to drivers. It may start, on a Ray that has moved it."""
    with suppress(ImportError, AttributeError):
        resolve_name("ray._private.node:Node.start_log_monitor")
        return _replaced("ray._private.node:Node", "start_log_monitor", lambda _: lambda _: None)
    return nullcontext()


def _within(*contexts: _Context) -> Callable[[Any], Any]:
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return function(*args, **kwargs)

    return lambda function: partial(call, function)


@contextmanager
def _replaced(module: str, name: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    original = _private(f"{module}{'.' if ':' in module else ':'}{name}", _LOCAL_RAY)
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


class ExecutionCallback:
    """One of Ray Data's: made for each job, and called by its executor."""

    def __getattr__(self, hook: str) -> Callable[..., None]:
        """Ray's other hooks, whichever its version has."""
        return lambda *_, **__: None


def job_progress(executor: Any) -> tuple[int, int]:
    """A count that grows as a job moves, and the calls for each actor of its least busy pool.

    It only saves time, so it never raises: a Ray that has no such figures gives zeros.
    """
    try:
        operators = list(executor._topology)
        events = sum(
            each.num_tasks_submitted + each.num_task_outputs_generated + each.num_tasks_finished
            for each in (operator.metrics for operator in operators)
        )
        pools = [pool for each in operators for pool in each.get_autoscaling_actor_pools()]
        calls = (pool.num_tasks_in_flight() // max(1, pool.current_size()) for pool in pools)
        return events, min(calls, default=0)
    except (AttributeError, TypeError):
        return 0, 0


def ask_again_for_a_budget(executor: Any) -> None:
    """If a job has none yet. It only saves time, so it never raises."""
    with suppress(AttributeError):
        manager = executor._resource_manager
        if manager._global_limits.is_zero():
            manager._global_limits_last_update_time = 0


def known_row_count(ds: Any) -> int | None:
    """If that takes no computing. It only saves time, so it never raises."""
    try:
        return ds._meta_count()
    except AttributeError:
        return None


def known_row_bytes(ds: Any) -> float:
    """The average, if that takes no computing, and otherwise 0."""
    try:
        size = ds._logical_plan.dag.infer_metadata().size_bytes
    except AttributeError:
        return 0
    return size / rows if size and (rows := known_row_count(ds)) else 0


def execution_callbacks(context: Any) -> list[type]:
    """The classes, as a list to add to, that hear of each step of a job under a `DataContext`."""
    _private("ray.data:DataContext.execution_callback_classes", _INFER)
    return context.custom_execution_callback_classes


def add_callback(context: Any, callback: type) -> None:
    if callback not in (callbacks := execution_callbacks(context)):
        callbacks.append(callback)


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
