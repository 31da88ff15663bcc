"""The Ray that `raylora run` works on, with its logs kept off the terminal."""

import io
import json
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any

import ray

from raylora.errors import ConfigError
from raylora.pipeline.local_ray import local_ray, muted, quiet_core, quiet_ray_data
from raylora.pipeline.streaming import infer_stream


@contextmanager
def connect(
    address: str | None,
    verbose: bool,
    warn: Callable[[str], None] = logging.getLogger("raylora").warning,
) -> Iterator[Any]:
    """Join the cluster at `address`, or start a local Ray. `warn` hears the engines' warnings."""
    if address is None and (cluster := os.environ.get("RAY_ADDRESS")):
        warn(f"starting a local Ray; pass --address auto to use the cluster at {cluster}")
    with ExitStack() as stack:
        options: dict[str, Any] = {"log_to_driver": True}
        if not verbose:
            stack.enter_context(quiet_ray_data())
            logs = _WorkerLogs(warn)
            stack.enter_context(redirect_stdout(logs))
            stack.enter_context(redirect_stderr(logs))
            options["logging_config"] = ray.LoggingConfig("JSON", "WARNING", ["name"])
            stack.enter_context(quiet_core())
        # A program that calls this may have a Ray already.
        if not ray.is_initialized():
            with nullcontext() if verbose else muted():
                if address is None or address == "local":
                    stack.enter_context(local_ray(quiet=not verbose, **options))
                else:
                    _join(address, options)
                    stack.callback(ray.shutdown)
        if threading.current_thread() is threading.main_thread():
            # A spot machine's notice. Unwinding commits the results that have arrived.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _stop))
        yield infer_stream


def _join(address: str, options: dict[str, Any]) -> None:
    if "://" in address:
        raise ConfigError(
            f"--address {address} cannot run Ray Data; run this command on a node of the cluster, "
            "or through `ray job submit`, with --address auto"
        )
    try:
        ray.init(address=address, **options)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot join a Ray at {address}: {error}") from None


def _stop(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


class _WorkerLogs(io.StringIO):
    """Takes what Ray prints. Of that, only raylora's own warnings are for the user."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._warn = warn

    def write(self, text: str) -> int:
        for line in text.split("\n"):
            if '"name": "raylora' in line:
                try:
                    record, _ = json.JSONDecoder().raw_decode(line, line.index("{"))
                    self._warn(record["message"])
                except (ValueError, KeyError):
                    continue
        return len(text)
