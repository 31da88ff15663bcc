"""The process that `connect` starts to be Ray's driver.

Down the pipe come jobs. Up go the folder of Ray's logs, then each job's tables and a None after its
last. A log record or a `RayLoRAError` may go up at any time.
"""

import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pickle import loads
from queue import SimpleQueue
from typing import Any

import ray

from raylora.errors import ConfigError, RayLoRAError, error_text
from raylora.pipeline import ray_internals
from raylora.pipeline.connect import SECONDS_TO_STOP
from raylora.pipeline.local_ray import local_ray, quiet_ray_data
from raylora.pipeline.streaming import infer_stream

# Ray does without its other processes, or restarts them.
_VITAL = {"raylet": "raylet", "gcs_server": "GCS"}
_WATCH_SECONDS = 0.5


class _Command(logging.Handler):
    """The process that started this one. Any thread may send to it."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        os.set_inheritable(descriptor, False)
        self._pipe = Connection(descriptor)
        self._sending = threading.Lock()
        self.jobs: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        # Its arguments may not pickle.
        self.send(logging.makeLogRecord({"levelno": record.levelno, "msg": record.getMessage()}))

    def send(self, message: Any) -> None:
        # If the command is gone, `_listen` knows too.
        with self._sending, suppress(OSError):
            self._pipe.send(message)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.jobs.put(self._pipe.recv_bytes())
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        time.sleep(SECONDS_TO_STOP)
        os._exit(2)


def main(descriptor: int, address: str | None, verbose: bool, log_level: int) -> None:
    # A shell's background job inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command = _Command(descriptor)
    logger = logging.getLogger("raylora")
    logger.setLevel(log_level)
    logger.addHandler(command)
    logger.propagate = False
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        try:
            if not verbose:
                stack.enter_context(quiet_ray_data())
            context = stack.enter_context(_ray(address, verbose))
            logs = Path(context.address_info["session_dir"]) / "logs"
            if processes := ray_internals.own_processes():
                stack.enter_context(_watching(processes, logs, command))
            command.send(logs)
            while True:
                arguments, settings = loads(command.jobs.get())
                with closing(infer_stream(*arguments, **settings)) as tables:
                    for table in tables:
                        command.send(table)
                command.send(None)
        except RayLoRAError as error:
            _last_word(command, error)
        except Exception as error:
            traceback.print_exc()
            _last_word(command, RayLoRAError(f"the job stopped: {error_text(error)}"))


def _last_word(command: _Command, error: RayLoRAError) -> None:
    # The command answers by closing the pipe, which must not interrupt Ray's shutdown.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    command.send(error)


@contextmanager
def _ray(address: str | None, verbose: bool) -> Iterator[Any]:
    if address is None or address == "local":
        # Not `quiet`, which would also keep a dying driver's last words out of its log.
        with local_ray(quiet=False, log_to_driver=verbose) as context:
            yield context
        return
    try:
        context = ray.init(address=address, log_to_driver=verbose)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot join a Ray at {address}: {error}") from None
    with context:
        yield context


@contextmanager
def _watching(processes: dict[str, Any], logs: Path, command: _Command) -> Iterator[None]:
    """Ray itself takes up to a minute to miss one of its processes, and does not say which."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_WATCH_SECONDS):
            for kind, name in _VITAL.items():
                if (status := processes[kind].poll()) is not None:
                    how = f"signal {-status}" if status < 0 else f"status {status}"
                    cause = f"Ray's {name} died ({how}); its log is {logs / kind}.out"
                    command.send(RayLoRAError(f"the job stopped: {cause}"))
                    os._exit(2)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
