"""A Ray on this machine's loopback that contacts nothing outside and writes nothing in `~`.

Ray's dashboard process always starts, even with the dashboard off. It asks the cloud metadata
addresses where it is running unless `~/ray_bootstrap_config.yaml` exists, so it is given a
temporary home that holds that file.
"""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import ray
import ray.data

from raylora.errors import ConfigError
from raylora.local_only import CLIENT_SETTINGS, RAY_SETTINGS
from raylora.pipeline import ray_internals
from raylora.pipeline.relay import relay_logs
from raylora.process import environment

# Ray's housekeeping runs up to ten times a second, and each turn holds up an engine that has every
# core. One node has nobody to keep so well informed.
_SLOW_TIMERS = {
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "1000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "10000",
    "RAY_task_events_report_interval_ms": "5000",
}


@contextmanager
def local_ray(num_cpus: int | None = None, quiet: bool = True, **init_kwargs: Any) -> Iterator[Any]:
    """Start a new Ray, never joining one that is running, and stop it on the way out.

    Workers keep the user's own home. `quiet` keeps Ray's logs and progress bars off the
    terminal; its session folder still has Ray Data's and the workers' logs. The engines' warnings
    come to this process's `raylora` logger either way.
    Yields what `ray.init` returns.
    """
    if ray.is_initialized():
        raise ConfigError("this process is already connected to a Ray; call ray.shutdown() first")
    options: dict[str, Any] = {"include_dashboard": False}
    with ExitStack() as stack:
        home = stack.enter_context(_loopback_settings())
        if quiet:
            options |= {"logging_level": logging.ERROR, "log_to_driver": False}
            stack.enter_context(quiet_ray_data())
        # Ray stops first on the way out: the dashboard must never find its home gone.
        stack.callback(ray.shutdown)
        forwards_logs = (options | init_kwargs).get("log_to_driver", True)
        timers = {name: os.environ.get(name, value) for name, value in _SLOW_TIMERS.items()}
        with (
            environment(timers),
            nullcontext() if forwards_logs else ray_internals.without_log_monitor(),
            ray_internals.around_dashboard_start(lambda: environment(_moved_home(home))),
            ray_internals.around_driver_start(_quiet_core, _muted) if quiet else nullcontext(),
        ):
            context = ray.init(address="local", num_cpus=num_cpus, **options | init_kwargs)
        # For plain `map_batches`, which must also run on a Ray that `infer` refuses.
        with suppress(ConfigError):
            stack.callback(relay_logs(ray.data.DataContext.get_current()))
        yield context


@contextmanager
def loopback_environment() -> Iterator[None]:
    """The same for a Ray started by `ray start` or `ray.cluster_utils`. Stop it before leaving.

    Here every process gets the temporary home, with variables that lead back to the user's caches
    and credentials. Ray's temporary folder is a private one, so no other program joins this Ray.
    """
    with _loopback_settings() as home, environment({**_moved_home(home), "RAY_TMPDIR": str(home)}):
        yield


@contextmanager
def _loopback_settings() -> Iterator[Path]:
    """Apply the settings that every process shares, and yield the temporary home."""
    clients = {name: os.environ.get(name, value) for name, value in CLIENT_SETTINGS.items()}
    settings = {**clients, **RAY_SETTINGS, **_token_setting(), "RAY_ADDRESS": None}
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="raylora-", ignore_cleanup_errors=True)
        home = Path(stack.enter_context(folder))
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        stack.enter_context(environment(settings))
        stack.enter_context(ray_internals.loopback_node_address())
        ray_internals.forget_token()
        stack.callback(ray_internals.forget_token)
        yield home


def _token_setting() -> dict[str, str]:
    """Token authentication stays on. With no token given, Ray would save one in `~/.ray`."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return {}
    return {"RAY_AUTH_TOKEN": _process_token()}


@cache
def _process_token() -> str:
    return secrets.token_hex(32)


def _moved_home(home: Path) -> dict[str, str]:
    real = Path.home()
    kept = {
        # Where `pip install --user` put Ray itself.
        "PYTHONUSERBASE": site.getuserbase(),
        # The Hugging Face cache and token are under this one.
        "XDG_CACHE_HOME": real / ".cache",
        "XDG_CONFIG_HOME": real / ".config",
        "AWS_CONFIG_FILE": real / ".aws" / "config",
        "AWS_SHARED_CREDENTIALS_FILE": real / ".aws" / "credentials",
    }
    return {"HOME": str(home)} | {name: os.environ.get(name, str(at)) for name, at in kept.items()}


@contextmanager
def _muted() -> Iterator[None]:
    """Ray's C++ announces its log level. Its processes also must not inherit the user's pipes."""
    with open(os.devnull, "wb") as nowhere, ExitStack() as stack:
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        yield


def _quiet_core() -> AbstractContextManager[None]:
    """Ray's C++ writes to the terminal itself: a harmless error for each Ray Data actor."""
    return environment({"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")})


@contextmanager
def quiet_ray_data() -> Iterator[None]:
    """Keeps Ray Data's progress bars and log lines off the terminal."""
    context = ray.data.DataContext.get_current()
    switches = ("enable_progress_bars", "print_on_execution_start")
    consoles = [
        handler for handler in logging.getLogger("ray.data").handlers if handler.name == "console"
    ]
    with ExitStack() as stack:
        for name in switches:
            stack.callback(setattr, context, name, getattr(context, name))
            setattr(context, name, False)
        for handler in consoles:
            # A failed job raises its error as well, so the console needs no copy of it.
            stack.callback(handler.setLevel, handler.level)
            handler.setLevel(logging.CRITICAL)
        yield
