"""Tells a fault that recurs from bad luck.

Ray restarts a dead actor and gives it the same batches, without limit. That is right for lost
machines, however many a long job loses, and wrong for a batch that kills every process it meets.
So each actor notes in the cluster which batches it is running, and its successor counts a death
against each of those.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from raylora.errors import EngineDeadError, RayLoRAError, parse_error
from raylora.pipeline import ray_internals
from raylora.requests import IMAGE_COLUMNS, INPUT_COLUMNS
from raylora.stage.batch import Batch
from raylora.stage.images import without_pixels
from raylora.stage.rows import describe_row

_FORMAT_VERSION = 1
# An error in a traceback's text. Its message runs to the next part of the chain.
_RAISED = re.compile(
    r"^raylora\.errors\.(\w+Error: .*?)"
    r"(?=\n\n(?:The above exception|During handling|\S*ray::)|\nraylora\.errors\.|\Z)",
    re.MULTILINE | re.DOTALL,
)


class DeathLedger:
    """One actor's record, carried across its restarts."""

    def __init__(self, max_retries: int) -> None:
        context = ray.get_runtime_context()
        self._max_retries = max_retries
        self._key = f"deaths/v{_FORMAT_VERSION}/{context.get_actor_id()}"
        self._worker = context.get_worker_id()
        self._running: list[str] = []
        self._cause = ""
        self._store = ray_internals.cluster_store()
        self._before = json.loads(self._store.get(self._key) or "{}")
        self.deaths = Counter(self._before.get("deaths", {}))
        self.deaths.update(set(self._before.get("running", ())))

    def check(self, work: str | None) -> None:
        """Raises if `work`, or with None any work, has used up its retries.

        Ray stops restarting an actor whose constructor raises.
        """
        work = work or max(self.deaths, key=self.deaths.__getitem__, default="")
        if (deaths := self.deaths[work]) > self._max_retries:
            raise EngineDeadError(
                f"the engine's process died {deaths} time(s) while {work}, so the job stops "
                f"(max_batch_retries={self._max_retries}). The last cause: {self._last_cause()}"
            )

    def _last_cause(self) -> str:
        return self._before["cause"] or (
            "it was killed or it crashed, most often for want of memory. Ray's account: "
            + ray_internals.worker_exit_detail(self._before["worker"])
        )

    @contextmanager
    def running(self, work: str) -> Iterator[None]:
        """If this process dies in here, the next one counts that against `work`.

        `work` is both the key and the words for it in a message: "loading the model".
        """
        self._running.append(work)
        self._save()
        try:
            yield
        finally:
            self._running.remove(work)
            del self.deaths[work]
            self._save()

    def note_cause(self, cause: str) -> None:
        """For a process that knows it is about to end."""
        self._cause = cause
        self._save()

    def _save(self) -> None:
        record = {
            "running": self._running,
            "deaths": self.deaths,
            "worker": self._worker,
            "cause": self._cause,
        }
        if self._running or self.deaths:
            self._store.put(self._key, json.dumps(record).encode())
        else:
            self._store.delete(self._key)


def name_batch(batch: Batch) -> str:
    """The same words each time that Ray sends this batch, and other words for other batches."""
    names, last = (*INPUT_COLUMNS, *IMAGE_COLUMNS), batch.num_rows - 1
    ends = [without_pixels(batch.cell(name, index)) for name in names for index in (0, last)]
    mark = hashlib.sha256(ascii(ends).encode()).hexdigest()[:8]
    return f"batch {mark} of {batch.num_rows} rows, from {describe_row(batch, 0)}"


def cause_of(error: BaseException) -> RayLoRAError | None:
    """The raylora error behind a failed Ray Data job, without the tracebacks around it."""
    if isinstance(error, RayLoRAError) and not isinstance(error, ray.exceptions.RayError):
        return error
    # Ray wraps an actor's error in its own, and only the traceback's text reaches the driver.
    found = _RAISED.findall(str(error))
    return parse_error(found[-1].strip()) if found else None
