"""raylora on CPU, against its peers and targets: `python -m benchmarks.cpu [NAME ...]`."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.accuracy import check_outputs, int8_on_real_text, lowest_cosine
from benchmarks.floor import floor_rate, matmul_flops
from benchmarks.random_models import SHAPES, write_model
from benchmarks.targets import (
    GIB,
    INT8,
    INVARIANT,
    LEAST_INT8_COSINE,
    MOST_INT8_PERPLEXITY,
    NO_ADAPTERS,
    ONNX,
    ONNX_INT8,
    Target,
    print_targets,
    targets_of,
)
from benchmarks.workers import AVX2_ONLY, FIRST_RELEASE, ROOT, Contender, Worker, run_in_turns
from benchmarks.workloads import WORKLOADS, Row, Workload
from raylora.local_only import keep_local

# Modules beside this one, each with `measure(before, repeats)`.
_HOST_COSTS = ("rows", "steps")
_DEFAULT_NAMES = ("generate", "embed", *_HOST_COSTS)
_SKIPPABLE = ("before", "int8", "invariant", "onnx", "peft")
_COMPILE = "import torch; from raylora.kernels.cpu.backend import CPUKernels"
# These are compiled when a weight first needs them.
_COMPILE_FORMATS = "; [CPUKernels(int8=each).pack(torch.ones(1, 1)) for each in (False, True)]"


def _without_adapters(rows: list[Row]) -> list[Row]:
    return [replace(row, adapter=None) for row in rows]


def _sorted_by_adapter(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.adapter or 0)


def _onnx(name: str, file: str, exact: bool) -> Contender:
    settings = {"file": file, "threads": torch.get_num_threads()}
    return Contender(name, "onnx", settings, _without_adapters, exact)


_OURS, _PEFT = Contender("raylora", "raylora"), Contender("PEFT baseline", "peft")
_BEFORE = Contender("before", "before")
_INT8 = Contender(INT8, "int8", {"quantization": "int8"}, exact=False)
_INVARIANT = Contender(INVARIANT, "invariant", {"batch_invariant": True})
_NO_ADAPTERS = Contender(NO_ADAPTERS, "raylora", arrange=_without_adapters)
CONTENDERS = {
    "generate": [
        _OURS,
        _BEFORE,
        _NO_ADAPTERS,
        _INVARIANT,
        _INT8,
        _PEFT,
        Contender("vLLM", "vllm"),
        Contender("vLLM, no adapters", "vllm", {"adapters": False}, _without_adapters),
    ],
    "embed": [
        _OURS,
        _BEFORE,
        _INVARIANT,
        _INT8,
        _onnx(ONNX, "model.onnx", exact=True),
        _onnx(ONNX_INT8, "model_quantized.onnx", exact=False),
        _PEFT,
    ],
    "tenants": [_OURS, Contender("raylora, sorted rows", "raylora", arrange=_sorted_by_adapter)],
    "sweep": [
        _OURS,
        Contender("raylora, no prefix cache", "raylora", {"enable_prefix_caching": False}),
    ],
    "hybrid": [_OURS, _NO_ADAPTERS, _INVARIANT, _PEFT],
    "experts": [_OURS, _NO_ADAPTERS, _INVARIANT, _PEFT],
}


def check_out(commit: str, folder: Path) -> None:
    """Puts that commit's package in `folder`, and compiles its kernels and ours."""
    archive = subprocess.run(["git", "archive", commit, "raylora"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"this checkout has no commit {commit}; pass --skip before")
    folder.mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    # Or the compiler's memory would count in the peak of whichever had no cache.
    for home, program in ((folder, _COMPILE), (ROOT, _COMPILE + _COMPILE_FORMATS)):
        subprocess.run([sys.executable, "-c", program], cwd=home, check=True)


def cpu_name() -> str:
    """With its family and model, since a virtual machine may be told no more than the brand."""
    if not (path := Path("/proc/cpuinfo")).exists():
        return platform.processor() or platform.machine()
    pairs = (line.partition(":")[::2] for line in path.read_text().splitlines())
    fields = {key.strip(): value.strip() for key, value in pairs}
    if "cpu family" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def compare(
    workload: Workload, folder: Path, options: argparse.Namespace
) -> tuple[dict[str, Any], list[Target]]:
    if workload.model in SHAPES:
        write_model(workload.model, folder / workload.model)
    workload = workload.within(folder)
    workload.write_adapters(folder)
    contenders = [each for each in CONTENDERS[workload.name] if each.engine not in options.skip]
    workers = {}
    with ExitStack() as stack:
        for contender in contenders:
            workers[contender.name] = Worker(contender, workload, folder, options.vllm)
            stack.enter_context(workers[contender.name].process)
        for draw in range(1, options.repeats + 1):
            run_in_turns(list(workers.values()), draw)
    # Only now, since the reference of a large model does not fit beside the contenders.
    check_outputs(list(workers.values()), workload, folder)
    figures = {}
    print(f"\n{workload.name:<33}{'rows/s' if workload.task == 'embed' else 'tokens/s':>9}", end="")
    print(f"{'range':>14}{'of floor':>10}{'peak GiB':>10}{'start-up s':>12}")
    for name, worker in workers.items():
        rate = statistics.median(worker.rates)
        share = rate / floor_rate(workload, worker.contender.arrange(workload.rows(0)))
        spread = f"{min(worker.rates):.0f}-{max(worker.rates):.0f}"
        print(f"  {name:<31}{rate:9.1f}{spread:>14}{share:10.0%}", end="")
        print(f"{worker.peak / GIB:10.2f}{worker.start_up:12.1f}", flush=True)
        figures[name] = {"rate": rate, "peak_bytes": worker.peak}
    targets = list(targets_of(workload.name, figures, options.avx2))
    if INT8 in workers:
        targets += _int8_accuracy(workload, folder, workers[INT8], workers[_OURS.name])
    return figures, targets


def _int8_accuracy(
    workload: Workload, folder: Path, int8: Worker, ours: Worker
) -> Iterator[Target]:
    on_text = int8_on_real_text(workload, folder)
    if workload.task == "generate":
        what = "generate: int8's perplexity on real text / float32's"
        yield Target(what, on_text, MOST_INT8_PERPLEXITY, at_most=True)
    else:
        on_rows = lowest_cosine(int8.last_run[1], ours.last_run[1])
        yield Target("embed: int8's lowest cosine, on these rows", on_rows, LEAST_INT8_COSINE)
        yield Target("embed: int8's lowest cosine, on real text", on_text, LEAST_INT8_COSINE)


def _options() -> argparse.Namespace:
    parser, known = argparse.ArgumentParser(description=__doc__), (*WORKLOADS, *_HOST_COSTS)
    names = f"any of {', '.join(known)}; default: {', '.join(_DEFAULT_NAMES)}"
    parser.add_argument("names", nargs="*", default=_DEFAULT_NAMES, help=names)
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter with vLLM's CPU build")
    parser.add_argument("--skip", action="append", default=[], choices=_SKIPPABLE)
    parser.add_argument("--before", default=FIRST_RELEASE, metavar="COMMIT", help="to compare with")
    parser.add_argument("--avx2", action="store_true", help="hold raylora to 8-float vectors")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown workload {unknown.pop()!r}")
    if "before" in options.skip and (costs := set(options.names) & set(_HOST_COSTS)):
        parser.error(f"{costs.pop()} is measured against before; name the workloads to run")
    if options.avx2:  # These cannot be held to it.
        options.skip += ["onnx", "vllm"]
    if "embed" in options.names and "onnx" not in options.skip and not find_spec("onnxruntime"):
        parser.error("ONNX Runtime is in raylora's `bench` extra; install that, or --skip onnx")
    options.skip += [] if options.vllm else ["vllm"]
    options.vllm = options.vllm and os.path.abspath(options.vllm)
    return options


def main() -> None:
    options = _options()
    if options.avx2 and not AVX2_ONLY.items() <= os.environ.items():
        # Anew, since torch and Numba have read these already.
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2_ONLY)
    keep_local()
    transformers.logging.disable_progress_bar()
    machine = {"cpu": cpu_name(), "threads": torch.get_num_threads(), "avx2_only": options.avx2}
    print(f"{machine['cpu']}{', held to AVX2' * options.avx2}, {machine['threads']} threads")
    print(f"float32 unless named, median of {options.repeats}")
    print(f"best matmul: {matmul_flops() / 1e9:.0f} GFLOP/s", flush=True)
    workloads, targets = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "before" not in options.skip:
            check_out(options.before, folder / "before")
        for name in options.names:
            if name in WORKLOADS:
                workloads[name], own = compare(WORKLOADS[name], folder, options)
            else:
                measure = import_module(f"benchmarks.{name}").measure
                own = [Target(*each) for each in measure(folder / "before", options.repeats)]
            targets += own
    print_targets(targets)
    if options.json:
        report = {**machine, "workloads": workloads, "targets": [t._asdict() for t in targets]}
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
