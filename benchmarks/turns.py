"""`infer` and the bare engine on the same rows, each with the whole machine for 3 s at a time.

While one runs, every process of the other is stopped, Ray's included. So a slow spell falls on both
alike, and one short job says as much as many long ones. Each is timed from the end of its engine's
warm-up to that engine's last result. As a program, this is one of the two.
"""

import asyncio
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import ray.data
import torch

from benchmarks.contenders import start_raylora
from benchmarks.pipeline import check_results, stage_arguments, table_of
from benchmarks.workloads import WORKLOADS, Row, Workload
from raylora.local_only import keep_local
from raylora.pipeline.actor import LoRAEngineActor
from raylora.pipeline.infer import add_stage
from raylora.pipeline.local_ray import local_ray
from raylora.pipeline.settings import PipelineSettings
from raylora.stage.settings import StageSettings

# Ray's timers run on while it is stopped, so short turns would give it more than its share of them.
_TURN_SECONDS = 3.0
# Named pipes in a contender's folder, which an actor can reach too.
_NEWS, _START = "news", "start"


class Contender:
    def __init__(self, role: str, workload: Workload, folder: Path, rows: int) -> None:
        self.seconds, self._job = 0.0, folder / role
        self._job.mkdir()
        for name in (_NEWS, _START):
            os.mkfifo(self._job / name)
        command = [sys.executable, "-m", __spec__.name, workload.name, str(self._job), str(rows)]
        with (self._job / "log").open("w") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=Path(__file__).parents[1]
            )
        self._news, self._start = (os.open(self._job / name, os.O_RDWR) for name in (_NEWS, _START))
        self._family = [psutil.Process(self._process.pid)]

    @contextmanager
    def alive(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._signal(psutil.Process.terminate)
            raise
        finally:
            self._signal(psutil.Process.resume)
            self._process.wait()
            os.close(self._news)
            os.close(self._start)
        self._check_status()

    def warm_up(self) -> None:
        """It starts its rows at its first turn."""
        while not self._has_news():
            pass
        self._stop()
        os.write(self._start, b".")

    def take_turn(self) -> bool:
        """Whether it has finished."""
        self._signal(psutil.Process.resume)
        began = time.perf_counter()
        finished = self._has_news()
        self.seconds += time.perf_counter() - began
        self._stop()
        return finished

    def _has_news(self) -> bool:
        if select.select([self._news], [], [], _TURN_SECONDS)[0]:
            return bool(os.read(self._news, 1))
        self._check_status()
        return False

    def _check_status(self) -> None:
        if self._process.poll():
            raise SystemExit(f"{self._job.name} failed:\n{(self._job / 'log').read_text()[-3000:]}")

    def _stop(self) -> None:
        self._signal(psutil.Process.suspend)
        self._family[1:] = self._family[0].children(recursive=True)
        self._signal(psutil.Process.suspend)

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                send(process)


def infer_over_bare(workload: Workload, folder: Path, rows: int) -> float:
    """The ratio of their rates. `folder` is for this call alone."""
    workload.write_adapters(folder)
    with ExitStack() as stack:
        running = []
        for role in ("bare", "infer"):
            running.append(Contender(role, workload, folder, rows))
            stack.enter_context(running[-1].alive())
        bare, job = running
        for contender in running:
            contender.warm_up()
        while running:
            running = [contender for contender in running if not contender.take_turn()]
    check_results(workload, folder)
    return bare.seconds / job.seconds


def _tell(job: Path) -> None:
    (job / _NEWS).write_bytes(b".")


def _await_start(job: Path) -> None:
    _tell(job)
    with (job / _START).open("rb", buffering=0) as start:
        start.read(1)


def _bare(workload: Workload, job: Path, rows: list[Row]) -> None:
    run = start_raylora(workload, job.parent, num_threads=torch.get_num_threads())
    run(workload.warm_up_rows())
    _await_start(job)
    outputs = run(rows)
    _tell(job)
    column = "embeddings" if workload.task == "embed" else "generated_tokens"
    results = table_of(workload, rows).append_column(column, pa.array(outputs))
    pq.write_table(results, job / "results")


def _infer(workload: Workload, job: Path, rows: list[Row]) -> None:
    warm_up, total = table_of(workload, workload.warm_up_rows()), len(rows)

    class TimedActor(LoRAEngineActor):
        """`infer`'s own, which also says when its time starts and ends."""

        warming: asyncio.Task | None = None
        done = 0

        async def warm_up(self) -> None:
            await super().__call__(warm_up)
            _await_start(job)

        async def __call__(self, batch: Any) -> Any:
            self.warming = self.warming or asyncio.create_task(self.warm_up())
            await self.warming
            results = await super().__call__(batch)
            self.done += len(results)
            if self.done == total:
                _tell(job)
            return results

    settings = StageSettings(**stage_arguments(workload, job.parent, torch.get_num_threads()))
    with local_ray():
        ds = ray.data.read_parquet(str(job / "rows.parquet"))
        add_stage(ds, TimedActor, settings, PipelineSettings()).write_parquet(str(job / "results"))


def serve(name: str, folder: str, size: str) -> None:
    keep_local()
    workload, job = WORKLOADS[name], Path(folder)
    rows = list(islice((row for draw in count(1) for row in workload.rows(draw)), int(size)))
    pq.write_table(table_of(workload, rows), job / "rows.parquet")
    (_bare if job.name == "bare" else _infer)(workload, job, rows)


if __name__ == "__main__":
    serve(*sys.argv[1:])
