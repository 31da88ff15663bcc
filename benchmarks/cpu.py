"""raylora on CPU beside its peers: `python -m benchmarks.cpu [--vllm PYTHON] [WORKLOAD ...]`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.floor import floor_rate, matmul_flops
from benchmarks.random_models import SHAPES, write_model
from benchmarks.workloads import WORKLOADS, Row, Workload
from raylora.host import trim_allocator
from raylora.local_only import keep_local
from raylora.reference import Reference

_GIB = 1 << 30
_CHECKED_ROWS = 3
_ROOT = Path(__file__).parents[1]
_FIRST_RELEASE = "242e17c"


def _without_adapters(rows: list[Row]) -> list[Row]:
    return [replace(row, adapter=None) for row in rows]


def _sorted_by_adapter(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.adapter or 0)


@dataclass(frozen=True)
class Contender:
    name: str
    engine: str
    settings: dict[str, Any] = field(default_factory=dict)
    arrange: Callable[[list[Row]], list[Row]] = list


_OURS, _PEFT = Contender("raylora", "raylora"), Contender("PEFT baseline", "peft")
_BEFORE = Contender("before", "before")
_NO_ADAPTERS = Contender("raylora, no adapters", "raylora", arrange=_without_adapters)
CONTENDERS = {
    "generate": [
        _OURS,
        _BEFORE,
        _NO_ADAPTERS,
        _PEFT,
        Contender("vLLM", "vllm"),
        Contender("vLLM, no adapters", "vllm", {"adapters": False}, _without_adapters),
    ],
    "embed": [_OURS, _BEFORE, _PEFT],
    "tenants": [_OURS, Contender("raylora, sorted rows", "raylora", arrange=_sorted_by_adapter)],
    "sweep": [
        _OURS,
        Contender("raylora, no prefix cache", "raylora", {"enable_prefix_caching": False}),
    ],
    "hybrid": [_OURS, _NO_ADAPTERS, _PEFT],
    "experts": [_OURS, _NO_ADAPTERS, _PEFT],
}
# (workload, contender, the one it is divided by, the least ratio)
TARGETS = [
    ("generate", "raylora", "before", 1.0),
    ("embed", "raylora", "before", 1.0),
    ("generate", "raylora", "PEFT baseline", 6.0),
    ("generate", "raylora", "vLLM", 2.5),
    ("generate", "raylora", "raylora, no adapters", 0.85),
    ("generate", "raylora, no adapters", "vLLM, no adapters", 1.0),
    ("embed", "raylora", "PEFT baseline", 1.6),
    ("tenants", "raylora", "raylora, sorted rows", 0.9),
    ("sweep", "raylora", "raylora, no prefix cache", 4.0),
    ("hybrid", "raylora", "PEFT baseline", 4.0),
    ("hybrid", "raylora", "raylora, no adapters", 0.8),
    ("experts", "raylora", "PEFT baseline", 4.0),
    ("experts", "raylora", "raylora, no adapters", 0.8),
]
MOST_MEMORY = {"generate": 2.0 * _GIB, "embed": 2.5 * _GIB}


class Worker:
    """A contender in a process of its own, idle between its turns."""

    def __init__(self, contender: Contender, workload: Workload, folder: Path, vllm: str) -> None:
        self.contender, self.workload, self.folder = contender, workload, folder
        self.rates: list[float] = []
        self.peak = 0
        self._log = folder / f"{contender.name}.log"
        is_vllm = contender.engine == "vllm"
        # A module's working folder comes first on its path, so this picks which raylora runs.
        home = folder / "before" if contender is _BEFORE else _ROOT
        environment = {"PYTHONPATH": str(_ROOT)} | (_vllm_environment(vllm) if is_vllm else {})
        arguments = [contender.engine, workload.name, str(folder), json.dumps(contender.settings)]
        began = time.perf_counter()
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
        rows = contender.arrange(workload.warm_up_rows())
        self._warm_up = self._last_run = rows, self._ask(rows)["outputs"]
        self.start_up = time.perf_counter() - began

    def measure(self, draw: int) -> None:
        rows = self.contender.arrange(self.workload.rows(draw))
        reply = self._ask(rows)
        self.rates.append(self.workload.work(rows) / reply["seconds"])
        self.peak = reply["peak"]
        self._last_run = rows, reply["outputs"]

    def check(self) -> None:
        for rows, outputs in (self._warm_up, self._last_run):
            self._check(rows, outputs)

    def _ask(self, rows: list[Row]) -> dict[str, Any]:
        assert self.process.stdout is not None
        print(json.dumps([astuple(row) for row in rows]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.contender.name} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)

    def _check(self, rows: list[Row], outputs: list[list[Any]]) -> None:
        workload = self.workload
        for index in {i * (len(rows) - 1) // (_CHECKED_ROWS - 1) for i in range(_CHECKED_ROWS)}:
            row, output = rows[index], outputs[index]
            path = None if row.adapter is None else workload.adapter_path(self.folder, row.adapter)
            reference = Reference(workload.model, path, workload.task)
            if workload.task == "embed":
                exact = (reference.pool(row.token_ids) - torch.tensor(output)).abs().max() <= 1e-4
            else:
                logprobs = reference.logprobs(row.token_ids + output[:-1])[-len(output) :]
                gaps = logprobs.amax(dim=1) - logprobs[range(len(output)), output]
                exact = len(output) == row.new_tokens and gaps.max() <= 1e-3
            del reference  # Or the next contenders would lack the memory that it took.
            trim_allocator()
            if not exact:
                raise SystemExit(
                    f"{self.contender.name} is not exact on {workload.name} row {index}"
                )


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


def check_out(commit: str, folder: Path) -> None:
    """Puts that commit's package in `folder`, and compiles its kernels and ours."""
    archive = subprocess.run(["git", "archive", commit, "raylora"], cwd=_ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"this checkout has no commit {commit}; pass --skip before")
    folder.mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    # Or the compiler's memory would count in the peak of whichever had no cache.
    for home in (folder, _ROOT):
        load = "import raylora.kernels.cpu.backend"
        subprocess.run([sys.executable, "-c", load], cwd=home, check=True)


def compare(workload: Workload, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    if workload.model in SHAPES:
        write_model(workload.model, folder / workload.model)
    workload = workload.within(folder)
    workload.write_adapters(folder)
    skipped = {*options.skip, *([] if options.vllm else ["vllm"])}
    with ExitStack() as stack:
        workers = []
        for contender in CONTENDERS[workload.name]:
            if contender.engine not in skipped:
                workers.append(Worker(contender, workload, folder, options.vllm))
                stack.enter_context(workers[-1].process)
        # In turns, so that a slow spell of the machine falls on all of them.
        for draw in range(1, options.repeats + 1):
            for worker in workers:
                worker.measure(draw)
    # Only now, since the reference of a large model does not fit beside the contenders.
    for worker in workers:
        worker.check()
    results = {}
    print(f"\n{workload.name:<26}{'rows/s' if workload.task == 'embed' else 'tokens/s':>9}", end="")
    print(f"{'range':>14}{'of floor':>10}{'peak GiB':>10}{'start-up s':>12}")
    for worker in workers:
        rate = statistics.median(worker.rates)
        share = rate / floor_rate(workload, worker.contender.arrange(workload.rows(0)))
        spread = f"{min(worker.rates):.0f}-{max(worker.rates):.0f}"
        print(f"  {worker.contender.name:<24}{rate:9.1f}{spread:>14}{share:10.0%}", end="")
        print(f"{worker.peak / _GIB:10.2f}{worker.start_up:12.1f}", flush=True)
        results[worker.contender.name] = {"rate": rate, "peak_bytes": worker.peak}
    return results


def report_targets(results: dict[str, Any]) -> None:
    print("\ntargets")
    for workload, ours, other, least in TARGETS:
        if other in results.get(workload, ()):
            ratio = results[workload][ours]["rate"] / results[workload][other]["rate"]
            name, verdict = f"{workload}: {ours} / {other}", "met" if ratio >= least else "UNMET"
            print(f"  {name:<54}{ratio:7.2f}x   at least {least:<5} {verdict}")
    for workload, most in MOST_MEMORY.items():
        if workload in results:
            peak = results[workload]["raylora"]["peak_bytes"]
            name, verdict = f"{workload}: peak GiB", "met" if peak <= most else "UNMET"
            print(f"  {name:<54}{peak / _GIB:7.2f}    at most  {most / _GIB:<5} {verdict}")
        if "before" in results.get(workload, ()):
            ratio = peak / results[workload]["before"]["peak_bytes"]
            name, verdict = f"{workload}: peak / before's", "met" if ratio <= 1 else "UNMET"
            print(f"  {name:<54}{ratio:7.2f}x   at most  {1.0:<5} {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter with vLLM's CPU build")
    parser.add_argument("--skip", action="append", default=[], choices=["peft", "before"])
    parser.add_argument(
        "--before", default=_FIRST_RELEASE, metavar="COMMIT", help="to compare with"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}")
    keep_local()
    options.vllm = options.vllm and os.path.abspath(options.vllm)
    transformers.logging.disable_progress_bar()
    threads, gigaflops = torch.get_num_threads(), matmul_flops() / 1e9
    print(f"float32, {threads} threads, median of {options.repeats}")
    print(f"best matmul: {gigaflops:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        names = options.workloads or WORKLOADS
        if "before" not in options.skip:
            check_out(options.before, Path(folder, "before"))
        results = {name: compare(WORKLOADS[name], Path(folder), options) for name in names}
    report_targets(results)
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
