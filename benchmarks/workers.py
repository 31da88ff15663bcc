"""Contenders in processes of their own, which share the machine in short turns.

All but one are stopped at any time. So a slow spell of the machine falls on all of them alike.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.workloads import Row, Workload

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "242e17c"
# A run is cut into about this many turns, once its length is known.
_TURNS = 30
_FIRST_TURN_SECONDS = 0.4
# Holds Numba, torch and the libraries under it to 8-float vectors, on any x86 that has them.
AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Contender:
    name: str
    engine: str
    settings: dict[str, Any] = field(default_factory=dict)
    arrange: Callable[[list[Row]], list[Row]] = list
    exact: bool = True


class Worker:
    def __init__(self, contender: Contender, workload: Workload, folder: Path, vllm: str) -> None:
        self.contender, self.workload = contender, workload
        self.rates: list[float] = []
        self.peak = 0
        self._log = folder / f"{contender.name}.log"
        self._turn_seconds = _FIRST_TURN_SECONDS
        self._turns: list[tuple[float, float]] = []
        is_vllm = contender.engine == "vllm"
        # A module's working folder comes first on its path, so this picks which raylora runs.
        home = folder / "before" if contender.engine == "before" else ROOT
        environment = {"PYTHONPATH": str(ROOT)} | (_vllm_environment(vllm) if is_vllm else {})
        arguments = [contender.engine, workload.name, str(folder), json.dumps(contender.settings)]
        began = time.monotonic()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [vllm if is_vllm else sys.executable, "-m", "benchmarks.contenders", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=home,
                env=os.environ | environment,
            )
        self._send(workload.warm_up_rows())
        # Each is rows and their outputs.
        self.warm_up = self.last_run = self._rows, self._receive()["outputs"]
        self.start_up = time.monotonic() - began
        root = psutil.Process(self.process.pid)
        self._family = (
            [root, *root.children()] if "tensor_parallel_size" in contender.settings else [root]
        )

    def signal(self, number: int) -> None:
        for process in self._family:
            process.send_signal(number)

    def begin(self, draw: int) -> None:
        began = time.monotonic()
        self._send(self.workload.rows(draw))
        self.signal(signal.SIGSTOP)
        self._turns = [(began, time.monotonic())]

    def take_turn(self) -> bool:
        """Whether its run has finished."""
        began = time.monotonic()
        self.signal(signal.SIGCONT)
        finished = bool(select.select([self.process.stdout], [], [], self._turn_seconds)[0])
        if not finished:
            self.signal(signal.SIGSTOP)
        self._turns.append((began, time.monotonic()))
        if finished:
            reply = self._receive()
            first, last = reply["began"], reply["ended"]
            seconds = sum(max(0, min(last, stop) - max(first, at)) for at, stop in self._turns)
            self.rates.append(self.workload.work(self._rows) / seconds)
            self.peak, self.last_run = reply["peak"], (self._rows, reply["outputs"])
            self._turn_seconds = seconds / _TURNS
        return finished

    def _send(self, rows: list[Row]) -> None:
        self._rows = self.contender.arrange(rows)
        print(json.dumps([astuple(row) for row in self._rows]), file=self.process.stdin, flush=True)

    def _receive(self) -> dict[str, Any]:
        assert self.process.stdout is not None
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.contender.name} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)


def run_in_turns(workers: Sequence[Worker], draw: int) -> None:
    try:
        for worker in workers:
            worker.begin(draw)
        running = list(workers)
        while running:
            running = [worker for worker in running if not worker.take_turn()]
    finally:
        for worker in workers:
            worker.signal(signal.SIGCONT)


def _vllm_environment(python: str) -> dict[str, str]:
    """The settings that vLLM's CPU build is fastest with."""
    libraries = [
        *Path("/usr/lib").glob("*/libtcmalloc_minimal.so.4"),
        *(Path(python).parents[1] / "lib").glob("libiomp5.so"),
    ]
    return {
        "LD_PRELOAD": ":".join(map(str, libraries)),
        "VLLM_CPU_OMP_THREADS_BIND": f"0-{torch.get_num_threads() - 1}",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
