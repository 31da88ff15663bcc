"""The GPU benchmark: raylora beside PEFT, vLLM and the card's roofline, on random weights."""

import argparse
import gc
import json
import math
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from statistics import median

import torch

from benchmarks.gpu_kernels import KernelTimer, measure_rates
from benchmarks.gpu_models import auto_class, on_disk, task_of
from benchmarks.gpu_peers import Peft, vllm_rates
from benchmarks.gpu_steps import card_time
from benchmarks.gpu_workload import FULL, TOY, Case, Row, make_rows, roofline_seconds
from raylora import LLM, LoRARequest, SamplingParams
from raylora.local_only import keep_local

FORMAT_VERSION = 2
# The shares of our own adapter-free rate that we aim for, by the number of adapters.
TARGETS = {64: 0.95, 1000: 0.85}
_COUNTS = ("steps", "graph_replays", "preemptions", "adapter_reads", "adapter_loads")


class Benchmark:
    """The report is saved as it grows, so a run that is cut short keeps what it measured."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self._args = args
        self._folder = folder
        self._scale = TOY if args.toy else FULL
        self._names = args.models or self._scale.models
        self._device = torch.device("cpu" if args.toy else "cuda")
        self._dtype = torch.float32 if args.toy else torch.bfloat16
        self._deadline = time.monotonic() + args.seconds
        self._seeds = count(1)
        self.report = {
            "format_version": FORMAT_VERSION,
            "device": "cpu, interpreted" if args.toy else torch.cuda.get_device_name(),
            "dtype": str(self._dtype),
            "versions": {
                name: version(name) for name in ("torch", "triton", "transformers", "peft")
            },
            "repeats": args.repeats,
            "models": {},
            "skipped": [],
            "errors": [],
        }

    def write_files(self) -> None:
        for name in self._names:
            self._files(name)

    def _files(self, name: str) -> tuple[str, list[str]]:
        most = max(case.adapters for case in self._scale.cases)
        return on_disk(name, self._folder, most, self._device, self._dtype)

    def run(self) -> None:
        self._rates = measure_rates(self._scale, self._device, self._dtype)
        self.report["card"] = asdict(self._rates)
        for index, name in enumerate(self._names, 1):
            self.report["models"][name] = {"cases": {}}
            # The largest model goes last, and has at least half the time.
            share = 1 if index == len(self._names) else 1 / 2
            with self._section(name):
                self._model(name, time.monotonic() + share * (self._deadline - time.monotonic()))
        for name in self._names:
            if task_of(name) == "generate" and self._has_time(
                f"{name} kernels", 20, self._deadline
            ):
                with self._section(f"{name} kernels"):
                    timer = KernelTimer(name, self._scale, self._rates, self._device, self._dtype)
                    self.report["models"][name]["kernels"] = timer.run()

    @contextmanager
    def _section(self, name: str):
        """One part's failure costs only its own figures."""
        try:
            yield
        except Exception:
            self.report["errors"].append(f"{name}: {traceback.format_exc()}")
        self._save()
        gc.collect()
        torch.cuda.empty_cache()

    def _save(self) -> None:
        staging = self._args.output.with_suffix(".partial")
        staging.write_text(json.dumps(self.report, indent=1))
        staging.replace(self._args.output)

    def _has_time(self, what: str, seconds: float, stop: float) -> bool:
        if time.monotonic() + seconds > stop:
            self.report["skipped"].append(f"{what}: out of time")
            return False
        return True

    def _model(self, name: str, stop: float) -> None:
        scale, result = self._scale, self.report["models"][name]
        model, paths = self._files(name)
        probes = make_rows(scale, name, paths[:3], Case(3), seed=0)[:4]
        peft_seconds = self._args.peft_seconds
        probed, runs = self._raylora(name, probes, stop - 4 * peft_seconds)

        with self._section(f"{name} PEFT"):
            peft = Peft(auto_class(name), model, self._device, self._dtype)
            result["check"] = peft.distances(probed, probes[0].adapter)
            for case, (rows, *_) in runs.items() if peft_seconds else ():
                if self._has_time(f"{name} PEFT {case}", 2 * peft_seconds, stop):
                    self._add_peer(result["cases"][case], "peft", peft.rate(rows, peft_seconds))
                    self._save()
            del peft
        python = self._args.vllm_python or (find_spec("vllm") and sys.executable)
        ours = sum(sum(case["seconds"]) for case in result["cases"].values())
        if not python:
            self.report["skipped"].append(f"{name} vLLM: not installed")
        elif self._has_time(f"{name} vLLM", 480 + 6 * ours, stop):
            rates = vllm_rates(python, model, task_of(name), runs, scale.seats, self._folder)
            for case, each in rates.items():
                best = {"tokens_per_second": max(each.values()), "by_setting": each}
                self._add_peer(result["cases"][case], "vllm", best)

    @staticmethod
    def _add_peer(case: dict, peer: str, measured: dict) -> None:
        case[peer] = measured | {"ratio": case["tokens_per_second"] / measured["tokens_per_second"]}

    def _raylora(self, name: str, probes: list[Row], stop: float) -> tuple[object, dict]:
        """Times every case. Returns the first probe's output, and each case's rows, for peers."""
        scale, result = self._scale, self.report["models"][name]
        (model, paths), embeds = self._files(name), task_of(name) == "embed"
        settings = {"lora_device_bytes": 1 << 20} if self._args.toy else {}
        if not embeds:
            length = scale.prompt_tokens[1] + scale.output_tokens[1] + 1
            settings |= {"max_num_seqs": scale.seats, "max_model_len": length}
        device = {"device": self._device.type, "dtype": self._dtype, "kernel_backend": "triton"}
        start, runs, longest = time.perf_counter(), {}, 0.0
        with LLM(model, task_of(name), **device, **settings) as llm:
            result["startup_seconds"] = time.perf_counter() - start
            probed = _call(llm, probes, logprobs=5)()[0]
            if not llm.stats().graph_replays:
                self.report["errors"].append(f"{name}: a start-up check failed; see the log")
            pool = _AdapterPool(llm, paths, embeds)
            result["reading_seconds"] = pool.read(make_rows(scale, name, paths, Case(0), 0))
            for case in scale.cases[: self._args.cases]:
                if embeds and case.sampled:
                    continue
                if runs and not self._has_time(f"{name} {case}", longest, stop):
                    continue
                measured, runs[str(case)] = self._case(llm, name, case, pool)
                result["cases"][str(case)] = measured
                adapter_free = result["cases"][str(Case(0, sampled=case.sampled))]
                share = measured["tokens_per_second"] / adapter_free["tokens_per_second"]
                measured["share_of_adapter_free"] = share
                measured["target"] = None if embeds else TARGETS.get(case.adapters)
                longest = max(longest, sum(measured["seconds"]))
                self._save()
        return probed, runs

    def _case(self, llm: LLM, name: str, case: Case, pool: "_AdapterPool") -> tuple[dict, list]:
        def fresh_rows() -> list[Row]:
            rows = make_rows(self._scale, name, pool.take(case.adapters), case, next(self._seeds))
            pool.read(rows)
            return rows

        if not case.adapters:  # So that the baseline pays for no warming up.
            rows = fresh_rows()
            _call(
                llm,
                [
                    replace(row, output_tokens=min(row.output_tokens, 3))
                    for row in rows[: len(rows) // 8 + 1]
                ],
            )()
        repeats, seconds, counts = [], [], Counter()
        for _ in range(self._args.repeats):
            repeats.append(rows := fresh_rows())
            call, before, start = _call(llm, rows), asdict(llm.stats()), time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
            after = asdict(llm.stats())
            counts.update({key: after[key] - before[key] for key in _COUNTS})
        itemsize = self._dtype.itemsize
        roofline = roofline_seconds(name, rows, self._scale.seats, self._rates, itemsize)
        measured = {
            "tokens_per_second": sum(row.counted_tokens for row in rows) / median(seconds),
            "rows_per_second": len(rows) / median(seconds),
            "share_of_roofline": roofline / median(seconds),
            "seconds": seconds,
            "adapters_used": len({row.adapter for row in rows} - {None}),
            **counts,
        }
        if self._args.profile or task_of(name) == "embed":
            measured |= card_time(_call(llm, fresh_rows()), self._device)
        return measured, repeats


class _AdapterPool:
    """Keeps reading from disk out of the timed runs, and uploads to the card in them."""

    def __init__(self, llm: LLM, paths: list[str], embeds: bool) -> None:
        self._llm, self._paths, self._embeds = llm, paths, embeds
        self._by_last_use: dict[str, None] = {}

    def take(self, count: int) -> list[str]:
        """Those that were read and have been idle longest, since they have left the card."""
        idle = list(self._by_last_use)
        return (
            idle[:count] if count <= len(idle) and count < len(self._paths) else self._paths[:count]
        )

    def read(self, rows: list[Row]) -> float:
        used, start = dict.fromkeys(row.adapter for row in rows if row.adapter), time.perf_counter()
        if new := [path for path in used if path not in self._by_last_use]:
            _call(self._llm, [Row([0], int(not self._embeds), path) for path in new])()
        self._by_last_use = {p: None for p in self._by_last_use if p not in used} | used
        return time.perf_counter() - start


def _call(llm: LLM, rows: list[Row], logprobs: int | None = None) -> Callable[[], list]:
    prompts = [{"prompt_token_ids": row.prompt} for row in rows]
    adapters = [row.adapter and LoRARequest(row.adapter, 1, row.adapter) for row in rows]
    if not rows[0].output_tokens:
        return partial(llm.encode, prompts, lora_request=adapters)
    params = [SamplingParams(**row.sampling, logprobs=logprobs) for row in rows]
    return partial(llm.generate, prompts, params, adapters)


def passed(report: dict) -> bool:
    checks = [model.get("check", {}).get("passed") for model in report["models"].values()]
    return all(checks) and not report["errors"]


def table(report: dict) -> str:
    shares = {"of no adapters": "share_of_adapter_free", "target": "target"}
    shares |= {"of roofline": "share_of_roofline", "card busy": "busy"}
    lines = [("model", "adapters", "tokens/s", *shares, "x PEFT", "x vLLM")]
    for name, model in report["models"].items():
        for case, figures in model["cases"].items():
            cells = [f"{figures[key]:.0%}" if figures.get(key) else "-" for key in shares.values()]
            cells += [
                f"{figures[p]['ratio']:.2f}" if p in figures else "-" for p in ("peft", "vllm")
            ]
            lines.append((name, case, f"{figures['tokens_per_second']:,.0f}", *cells))
    rows = ["".join(f"{cell:>15}" for cell in line) for line in lines]
    return "\n".join([report["device"], *rows, *report["skipped"], *report["errors"]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-benchmark.json"))
    parser.add_argument("--models", nargs="+", choices=FULL.models)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", type=int, help="run only the first few")
    parser.add_argument("--profile", action="store_true", help="run each case again, profiled")
    parser.add_argument("--seconds", type=float, default=math.inf, help="skip what will not fit")
    parser.add_argument("--peft-seconds", type=float, default=30, help="PEFT's time per case")
    parser.add_argument("--vllm-python", help="an interpreter that has vLLM")
    parser.add_argument("--folder", type=Path, help="keep the random models here (18 GB)")
    parser.add_argument("--write-only", action="store_true", help="fill --folder, and stop")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, on a CPU: tests this code")
    args = parser.parse_args()
    if not args.toy and not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU; --toy runs the same code on a CPU")
    keep_local()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(args, folder)
        if args.write_only:
            benchmark.write_files()
            return 0
        benchmark.run()
    print(table(benchmark.report))
    return 0 if passed(benchmark.report) else 1


if __name__ == "__main__":
    sys.exit(main())
