"""`infer` beside the bare engine, and at ten times the rows: `python -m benchmarks.pipeline`.

Each job reads shuffled rows from Parquet and writes Parquet, on a local Ray. Start-up is the time
of a job with one short row per adapter, and is taken off before a rate is worked out.
"""

import argparse
import json
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
import transformers

from benchmarks.contenders import start_raylora
from benchmarks.workloads import WORKLOADS, Row, Workload
from raylora import infer
from raylora.local_only import keep_local
from raylora.pipeline.local_ray import local_ray
from raylora.reference import Reference

_GIB = 1 << 30
_SCALE = 10
# The bare engine gets this many draws in one call, so that its start and tail count for little.
_BARE_DRAWS = 3
# (name, its value in a Round, which way it is bound, the bound)
TARGETS = [
    ("infer / bare engine", lambda r: r.rate / r.bare, "at least", 0.9),
    ("time, 10x / 1x", lambda r: r.large.seconds / r.small.seconds, "at most", 11.0),
    ("actor memory, 10x / 1x", lambda r: r.large.actor_bytes / r.small.actor_bytes, "at most", 1.2),
    (
        "driver memory, 10x / 1x",
        lambda r: r.large.driver_bytes / r.small.driver_bytes,
        "at most",
        1.2,
    ),
]


@dataclass(frozen=True)
class Run:
    rows: int
    work: int
    seconds: float
    actor_bytes: int
    driver_bytes: int


@dataclass(frozen=True)
class Round:
    # The bare engine's rate: the mean of a run before the jobs and one after, with no Ray up.
    bare: float
    start_up: Run
    small: Run
    large: Run

    @property
    def rate(self) -> float:
        return (self.large.work - self.start_up.work) / (self.large.seconds - self.start_up.seconds)


class MemoryWatch(threading.Thread):
    """The most memory that the engine's actor and this process hold while a job runs."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.actor_bytes = self.driver_bytes = 0
        self.done = threading.Event()

    def run(self) -> None:
        driver, actor = psutil.Process(), None
        earlier = set(filter(_is_actor, driver.children(recursive=True)))
        while not self.done.wait(0.5):
            self.driver_bytes = max(self.driver_bytes, driver.memory_info().rss)
            actor = actor or next(
                filter(_is_actor, set(driver.children(recursive=True)) - earlier), None
            )
            with suppress(psutil.Error):
                self.actor_bytes = max(self.actor_bytes, actor.memory_info().rss if actor else 0)


def _is_actor(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "ray::MapWorker" in " ".join(process.cmdline())
    return False


def bare_rate(workload: Workload, folder: Path, rows: list[Row], threads: int) -> float:
    run = start_raylora(workload, folder, num_threads=threads)
    run(workload.warm_up_rows())
    began = time.perf_counter()
    run(rows)
    return workload.work(rows) / (time.perf_counter() - began)


def table_of(workload: Workload, rows: list[Row]) -> pa.Table:
    columns = {
        "id": range(len(rows)),
        "model": [row.adapter for row in rows],
        "tokenized_prompt": [row.token_ids for row in rows],
    }
    if workload.task == "generate":
        columns["sampling_params"] = [
            {"temperature": 0, "max_tokens": row.new_tokens, "ignore_eos": True} for row in rows
        ]
    return pa.table(columns)


def stage_arguments(workload: Workload, folder: Path, threads: int) -> dict[str, Any]:
    return {
        "model": workload.model,
        "task_type": workload.task,
        "lora_modules": {i: workload.adapter_path(folder, i) for i in range(len(workload.ranks))},
        "engine_kwargs": {**workload.engine_kwargs, "device": "cpu", "num_threads": threads},
    }


def run_job(workload: Workload, folder: Path, rows: list[Row], threads: int) -> Run:
    job = Path(tempfile.mkdtemp(dir=folder))
    pq.write_table(table_of(workload, rows), job / "rows.parquet")
    watch = MemoryWatch()
    watch.start()
    began = time.perf_counter()
    ds = ray.data.read_parquet(str(job / "rows.parquet"))
    infer(ds, **stage_arguments(workload, folder, threads)).write_parquet(str(job / "results"))
    seconds = time.perf_counter() - began
    watch.done.set()
    watch.join()
    return Run(len(rows), workload.work(rows), seconds, watch.actor_bytes, watch.driver_bytes)


def check_results(workload: Workload, folder: Path) -> None:
    """Every job gave each row once, and its last row equals transformers + PEFT."""
    for path in folder.glob("*/results"):
        table = pq.read_table(path).sort_by("id")
        if table["id"].to_pylist() != list(
            range(pq.read_metadata(path.parent / "rows.parquet").num_rows)
        ):
            raise SystemExit("a job lost or repeated rows")
        (row,) = table.slice(len(table) - 1).to_pylist()
        adapter = workload.adapter_path(folder, row["model"])
        reference, prompt = (
            Reference(workload.model, adapter, workload.task),
            row["tokenized_prompt"],
        )
        if workload.task == "embed":
            exact = (reference.pool(prompt) - torch.tensor(row["embeddings"])).abs().max() <= 1e-4
        else:
            tokens = row["generated_tokens"]
            logprobs = reference.logprobs(prompt + tokens[:-1])[-len(tokens) :]
            exact = (logprobs.amax(dim=1) - logprobs[range(len(tokens)), tokens]).max() <= 1e-3
        if not exact:
            raise SystemExit(f"row {row['id']} is not exact")


def measure(workload: Workload, folder: Path, size: int | None, threads: int) -> Round:
    def draws(count: int) -> list[Row]:
        return [row for draw in range(1, count + 1) for row in workload.rows(draw)[:size]]

    before = bare_rate(workload, folder, draws(_BARE_DRAWS), threads)
    with local_ray():
        # The first job of a Ray also starts Ray Data's own actors.
        ray.data.range(1).take_all()
        start_up, small, large = (
            run_job(workload, folder, rows, threads)
            for rows in (workload.warm_up_rows(), draws(1), draws(_SCALE))
        )
    after = bare_rate(workload, folder, draws(_BARE_DRAWS), threads)
    return Round((before + after) / 2, start_up, small, large)


def report(workload: Workload, threads: int, rounds: list[Round]) -> None:
    unit = "rows/s" if workload.task == "embed" else "tokens/s"
    print(f"{workload.name}, float32, {threads} threads, median of {len(rounds)}")
    print(f"  {'':<12}{'rows':>8}{'seconds':>10}{'actor GiB':>11}{'driver GiB':>12}")
    for name, job in (("start-up", "start_up"), ("1x", "small"), (f"{_SCALE}x", "large")):
        runs = [astuple(getattr(each, job)) for each in rounds]
        run = Run(*map(median, zip(*runs, strict=True)))
        memory = f"{run.actor_bytes / _GIB:11.2f}{run.driver_bytes / _GIB:12.2f}"
        print(f"  {name:<12}{run.rows:8.0f}{run.seconds:10.1f}{memory}")
    bare, rate = median(each.bare for each in rounds), median(each.rate for each in rounds)
    print(f"  bare engine {bare:.1f} {unit}; infer {rate:.1f} {unit}\n\ntargets")
    for name, ratio_of, side, bound in TARGETS:
        ratios = [ratio_of(each) for each in rounds]
        ratio, spread = median(ratios), f"({min(ratios):.2f}-{max(ratios):.2f})"
        verdict = "met" if (ratio >= bound if side == "at least" else ratio <= bound) else "UNMET"
        print(f"  {name:<26}{ratio:6.2f}x {spread:<14}{side:<9}{bound:<6}{verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="embed", choices=["embed", "generate"])
    parser.add_argument("--rows", type=int, help="the smaller job's rows; default the workload's")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    keep_local()
    transformers.logging.disable_progress_bar()
    workload, threads = WORKLOADS[options.workload], options.threads
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workload.write_adapters(folder)
        rounds = [measure(workload, folder, options.rows, threads) for _ in range(options.repeats)]
        check_results(workload, folder)
    report(workload, threads, rounds)
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        results = {"workload": workload.name, "threads": threads, "rounds": [*map(asdict, rounds)]}
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
