"""Rests Ray Data's scheduling loop during long batches on the CPU, and hastens a job's start.

The loop runs ten times a second whether or not anything has happened. When an engine has every core
of the driver's node, each of those turns holds up a kernel, and so all of the engine's threads.
"""

import time
from typing import Any

from ray.data import DataContext

from raylora.pipeline import ray_internals

# Of the time since the job last moved. So a job of quick batches never rests for long.
_REST_SHARE = 0.5
_MAX_REST_SECONDS = 0.5


def pace(context: DataContext) -> None:
    """For every job that runs under `context`."""
    ray_internals.add_callback(context, _Pacer)


def hasten(context: DataContext) -> None:
    """A job's first budget is zero, and Ray Data waits a second before it asks for another.

    That goes unseen beside loading a model, but is most of a small job on engines that are up.
    """
    ray_internals.add_callback(context, _Hastener)


class _Hastener(ray_internals.ExecutionCallback):
    def on_execution_step(self, executor: Any) -> None:
        ray_internals.ask_again_for_a_budget(executor)


class _Pacer(ray_internals.ExecutionCallback):
    def __init__(self) -> None:
        self._events, self._moved_at = 0, time.monotonic()

    def on_execution_step(self, executor: Any) -> None:
        now, (events, calls) = time.monotonic(), ray_internals.job_progress(executor)
        # An actor with one call or none may be about to need the loop.
        if events != self._events or calls < 2:
            self._events, self._moved_at = events, now
        else:
            time.sleep(min(_REST_SHARE * (now - self._moved_at), _MAX_REST_SECONDS))
