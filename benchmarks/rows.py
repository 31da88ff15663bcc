"""What a row costs outside the model: `python -m benchmarks.rows`.

On a nearly free model, the stage's rows per CPU-second against an earlier commit's. On real models,
the rate of `infer` against the bare engine's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import pyarrow as pa
import torch
import transformers
from pyarrow import feather

from benchmarks import free_model
from benchmarks.turns import infer_over_bare
from benchmarks.workers import FIRST_RELEASE, ROOT
from benchmarks.workloads import WORKLOADS, Workload
from raylora.local_only import keep_local
from raylora.reference import Reference

_ADAPTERS = (16, 2000)
_FREE_ROWS = 4096
_CHECKED_ROWS = 3
# For each repeat.
_JOB_ROWS = {"embed": 640, "generate": 32}
_FREE_TARGET, _INFER_TARGET = 4.0, 0.9

# What was measured, its ratio, and the least that the ratio should be.
Figure = tuple[str, float, float]


class Stage:
    """One version's stage in a process of its own, idle between its turns."""

    def __init__(self, home: Path, workload: Workload, folder: Path, name: str) -> None:
        self._name, self._file, self._log = name, folder / "rows.arrow", folder / f"{name}.log"
        self._model, self._root = workload.model, Path(workload.adapter_path(folder, 0)).parent
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", free_model.__name__, self._model, str(self._root)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                # A module's working folder comes first on its path, and so picks the raylora.
                cwd=home,
                env=os.environ | {"PYTHONPATH": str(ROOT)},
            )

    def cpu_seconds(self, rows: pa.Table) -> float:
        assert self.process.stdout is not None
        feather.write_feather(rows, self._file)
        print(self._file, file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self._name} failed:\n{self._log.read_text()[-3000:]}")
        self._check(rows, feather.read_table(self._file, memory_map=False))
        return float(line)

    def _check(self, rows: pa.Table, results: pa.Table) -> None:
        if results["lora_name"].to_pylist() != rows["model"].to_pylist():
            raise SystemExit(f"{self._name} lost a row, or its adapter")
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._model)
        places = [i * (len(rows) - 1) // (_CHECKED_ROWS - 1) for i in range(_CHECKED_ROWS)]
        for row in results.take(places).to_pylist():
            reference = Reference(self._model, str(self._root / row["model"]), "embed")
            expected = reference.pool(tokenizer(row["prompt"]).input_ids)
            if not (expected - torch.tensor(row["embeddings"])).abs().max() <= 1e-4:
                raise SystemExit(f"{self._name} is not exact on {row['model']}")


def free_model_figures(before: Path, repeats: int) -> list[Figure]:
    figures = []
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        workload = free_model.write_workload(folder, max(_ADAPTERS))
        homes = {"before": before, "raylora": ROOT}
        stages = [Stage(home, workload, folder, name) for name, home in homes.items()]
        for stage in stages:
            stack.enter_context(stage.process)
        for adapters in _ADAPTERS:
            # The first draw loads the adapters, and is not timed.
            counts = [max(adapters, 256), *[_FREE_ROWS] * repeats]
            draws = (
                free_model.draw_rows(workload, folder, adapters, count, draw)
                for draw, count in enumerate(counts)
            )
            _, *turns = ([stage.cpu_seconds(rows) for stage in stages] for rows in draws)
            old, new = (median(each) / _FREE_ROWS * 1e6 for each in zip(*turns, strict=True))
            print(
                f"{adapters:,} adapters: {new:.0f} us of CPU a row; before, {old:.0f}", flush=True
            )
            what = f"free model, {adapters:,} adapters: rows per CPU-second / before"
            figures.append((what, median(old / new for old, new in turns), _FREE_TARGET))
    return figures


def infer_figure(name: str, repeats: int) -> Figure:
    with tempfile.TemporaryDirectory() as folder:
        ratio = infer_over_bare(WORKLOADS[name], Path(folder), repeats * _JOB_ROWS[name])
    return f"{name}: infer / bare engine", ratio, _INFER_TARGET


def measure(before: Path, repeats: int) -> list[Figure]:
    """`before` is a folder that holds the earlier commit's `raylora` package."""
    return free_model_figures(before, repeats) + [infer_figure(name, repeats) for name in _JOB_ROWS]


def main() -> None:
    # That module has these figures in its own table.
    from benchmarks.cpu import check_out

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["free", *_JOB_ROWS])
    parser.add_argument("--before", default=FIRST_RELEASE, metavar="COMMIT", help="to compare with")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    keep_local()
    transformers.logging.disable_progress_bar()
    figures = []
    if options.only in (None, "free"):
        with tempfile.TemporaryDirectory() as folder:
            check_out(options.before, before := Path(folder, "before"))
            figures += free_model_figures(before, options.repeats)
    figures += [infer_figure(n, options.repeats) for n in _JOB_ROWS if options.only in (None, n)]
    for what, ratio, least in figures:
        print(
            f"{what:<60}{ratio:6.2f}x   at least {least:<5}{'met' if ratio >= least else 'UNMET'}"
        )


if __name__ == "__main__":
    main()
