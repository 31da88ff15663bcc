"""Brings what actors log on the `raylora` logger to the driver's, once each in a job.

Ray can forward workers' output, but as unlabelled text, once per actor, and not when it is told to
be quiet. So actors leave their records in the cluster's store for the job's executor to collect.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.data import DataContext

from raylora.pipeline import ray_internals
from raylora.pipeline.stage import START_RELAY

logger = logging.getLogger("raylora")

_FORMAT_VERSION = 1
_MAX_RECORDS_PER_ACTOR = 1000
_COLLECT_SECONDS = 1.0
_CHECK_NODES_SECONDS = 5.0
# In `ray.nodes()`, the reason of a node that an autoscaler removed because it ran nothing.
_DRAINED_WHEN_IDLE = 4


def relay_logs(context: DataContext) -> Callable[[], None]:
    """For every job that runs under `context`. Returns a function that undoes it."""
    ray_internals.cluster_store()  # A Ray that lacks it is refused here, and not in every actor.
    ray_internals.add_callback(context, _Collector)
    level = min(max(logger.getEffectiveLevel(), logging.INFO), logging.WARNING)
    driver = ray.get_runtime_context().get_worker_id()
    context.set_config(START_RELAY, partial(_start, driver, level))

    def undo() -> None:
        ray_internals.execution_callbacks(context).remove(_Collector)
        context.remove_config(START_RELAY)

    return undo


def collect_logs() -> None:
    """For what actors have logged outside any job."""
    _Collector().collect()


def _start(driver: str, level: int) -> None:
    started = any(isinstance(handler, _Sender) for handler in logger.handlers)
    if not started and ray.get_runtime_context().get_worker_id() != driver:
        logger.setLevel(min(level, logger.getEffectiveLevel()))
        logger.addHandler(_Sender(level))


def _prefix() -> str:
    return f"logs/v{_FORMAT_VERSION}/{ray.get_runtime_context().get_job_id()}/"


class _Sender(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._prefix, self._put = _prefix(), ray_internals.cluster_store().put
        self._sent: set[str] = set()
        self._own_log = logging.StreamHandler()

    def emit(self, record: logging.LogRecord) -> None:
        full = len(self._sent) >= _MAX_RECORDS_PER_ACTOR
        if full or record.exc_info:
            self._own_log.handle(record)
        text = "an engine has more warnings, in its worker's log" if full else record.getMessage()
        key = hashlib.sha256(ascii(text).encode()).hexdigest()
        if key not in self._sent:
            self._sent.add(key)
            # The first actor to say it gives it its place in the order.
            value = json.dumps([record.created, record.levelno, text])
            self._put(self._prefix + key, value, overwrite=False)


class _Collector(ray_internals.ExecutionCallback):
    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._collected_at = self._nodes_checked_at = 0.0
        self._live_nodes: set[str] = set()

    def on_execution_step(self, executor: Any) -> None:
        now = time.monotonic()
        if now - self._collected_at >= _COLLECT_SECONDS:
            self._collected_at = now
            self.collect()
        if now - self._nodes_checked_at >= _CHECK_NODES_SECONDS:
            self._nodes_checked_at = now
            self._report_lost_nodes()

    def collect(self, *_: Any) -> None:
        # A job that was left unfinished is stopped when it is freed, perhaps after its Ray.
        if not ray.is_initialized():
            return
        store, records = ray_internals.cluster_store(), []
        for key in store.keys(_prefix()):
            # Another job of this driver may have taken it.
            if record := store.get(key):
                records.append(json.loads(record))
                store.delete(key)
        for _time, level, text in sorted(records):
            if text not in self._logged:
                self._logged.add(text)
                logger.log(level, "%s", text)

    after_execution_succeeds = after_execution_fails = collect

    def _report_lost_nodes(self) -> None:
        """An actor cannot report its own node's loss, after which the job may wait for good."""
        nodes, before = ray.nodes(), self._live_nodes
        self._live_nodes = {node["NodeID"] for node in nodes if node["Alive"]}
        lost = before - self._live_nodes
        for node in nodes:
            if node["NodeID"] in lost and node["DeathReason"] != _DRAINED_WHEN_IDLE:
                logger.warning(
                    "Ray lost the node %s at %s (%s); its work waits until another node has room",
                    node["NodeID"][:8],
                    node["NodeManagerAddress"],
                    node["DeathReasonMessage"],
                )
