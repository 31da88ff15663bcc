"""The Ray that `raylora run` works on, driven from a process of its own (`driver.py`).

When the raylet or the GCS dies, Ray's C++ ends its driver on the spot with status 1. In the
command's own process that would lose results not yet committed, and read as "finished".
"""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from types import FrameType
from typing import Any

import pyarrow as pa

from raylora.errors import ConfigError, RayLoRAError

logger = logging.getLogger("raylora")

# How long a driver has to stop its Ray. That Ray's processes end with it in any case.
SECONDS_TO_STOP = 10
# The driver imports what this process would.
_PROGRAM = (
    "import json, sys; sys.path[:], *arguments = json.loads(sys.argv.pop());"
    "from raylora.pipeline.driver import main; main(*arguments)"
)
# A warning or worse in the log of Ray's C++: `[2026-01-01 12:00:00,000 W 1 2] file.cc:3: text`.
_COMPLAINT = re.compile(r"^\[\S+ \S+ [WEFC] [\d ]+\] \S+ +(.+)", re.MULTILINE)


@contextmanager
def connect(address: str | None, verbose: bool) -> Iterator[Callable[..., Any]]:
    """Join the cluster at `address`, or start a local Ray. Yields `streaming.infer_stream` there.

    Warnings come to this process's `raylora` logger. Ray's own logs are shown if `verbose`.
    """
    if address is None and (cluster := os.environ.get("RAY_ADDRESS")):
        logger.warning(
            "starting a local Ray; pass --address auto to use the cluster at %s", cluster
        )
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # A spot machine's notice. Unwinding commits the results that have arrived.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _stop))
        # A program that calls this may have a Ray already.
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            from raylora.pipeline.local_ray import quiet_ray_data
            from raylora.pipeline.streaming import infer_stream

            if not verbose:
                stack.enter_context(quiet_ray_data())
            yield infer_stream
            return
        if address and "://" in address:
            raise ConfigError(
                f"--address {address} cannot run Ray Data; run this command on a node of the "
                "cluster, or through `ray job submit`, with --address auto"
            )
        driver = stack.enter_context(closing(_Driver(address, verbose)))
        driver.wait_for_ray()
        yield driver.infer_stream


def _stop(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


class _Driver:
    def __init__(self, address: str | None, verbose: bool) -> None:
        self._pipe, theirs = Pipe()
        self._logs: Path | None = None
        arguments = [theirs.fileno(), address, verbose, logger.getEffectiveLevel()]
        # The command's standard output is for its summary alone.
        output = 2 if verbose else subprocess.DEVNULL
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, json.dumps([sys.path, *arguments])],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is this process's to handle. The driver stops when the pipe closes.
                start_new_session=True,
            )

    def wait_for_ray(self) -> None:
        self._logs = self._receive()

    def infer_stream(self, *arguments: Any, **settings: Any) -> Generator[pa.Table, None, None]:
        # If the driver is gone, receiving says why.
        with suppress(OSError):
            self._pipe.send((arguments, settings))
        while (table := self._receive()) is not None:
            yield table

    def close(self) -> None:
        self._pipe.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SECONDS_TO_STOP)
        finally:
            self._process.kill()
            self._process.wait()

    def _receive(self) -> Any:
        while True:
            try:
                message = self._pipe.recv()
            except (EOFError, OSError):
                raise RayLoRAError(f"the job stopped: {self._cause_of_death()}") from None
            if isinstance(message, RayLoRAError):
                raise message
            if not isinstance(message, logging.LogRecord):
                return message
            logger.log(message.levelno, "%s", message.getMessage())

    def _cause_of_death(self) -> str:
        self.close()
        status = self._process.returncode
        if status < 0:
            cause = (
                f"Ray's driver process was ended by signal {-status} ({signal.strsignal(-status)})"
            )
            cause += ", most often for want of memory" * (status == -signal.SIGKILL)
        else:
            cause = f"Ray ended its driver (status {status}), as it does if the raylet or GCS dies"
        if self._logs is None:
            return f"{cause}; --verbose shows Ray's logs"
        files = self._logs.glob(f"python-core-driver-*_{self._process.pid}.log")
        complaints = _COMPLAINT.findall("".join(file.read_text(errors="replace") for file in files))
        if complaints and status > 0:
            cause += f'. Its last words: "{complaints[-1]}"'
        return f"{cause}. Ray's logs are in {self._logs}"
