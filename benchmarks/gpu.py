"""The GPU benchmark: raylora beside PEFT, vLLM and the card's roofline, on random weights."""

import argparse
import gc
import json
import math
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from statistics import median

import torch

from benchmarks.gpu_kernels import KernelTimer, measure_rates
from benchmarks.gpu_models import config_of, on_disk
from benchmarks.gpu_peers import Peft, vllm_rates
from benchmarks.gpu_workload import FULL, TOY, Row, make_rows, roofline_seconds
from raylora import LLM, LoRARequest, SamplingParams
from raylora.local_only import keep_local

FORMAT_VERSION = 1
# The shares of our own adapter-free rate that we aim for, by the number of adapters.
TARGETS = {64: 0.92, 1000: 0.85}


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
        most = max(adapters for adapters, _ in self._scale.mixes)
        return on_disk(name, self._folder, most, self._device, self._dtype)

    def run(self) -> None:
        self._rates = measure_rates(self._scale, self._device, self._dtype)
        self.report["card"] = asdict(self._rates)
        names = self._names
        for name in names:
            result = self.report["models"][name] = {"cases": {}}
            with self._section(f"{name} kernels"):
                timer = KernelTimer(name, self._scale, self._rates, self._device, self._dtype)
                result["kernels"] = timer.run()
        for index, name in enumerate(names):
            # The largest model goes first, and leaves a third of the time to the rest.
            share = 1 if index == len(names) - 1 else 2 / 3
            stop = time.monotonic() + share * (self._deadline - time.monotonic())
            with self._section(name):
                self._model(name, stop)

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
        vocab_size = config_of(name).vocab_size
        runs = {
            f"{adapters} {mix}": [
                make_rows(scale, vocab_size, paths[:adapters], mix, next(self._seeds))
                for _ in range(self._args.repeats)
            ]
            for adapters, mix in scale.mixes
        }
        probes = make_rows(scale, vocab_size, paths[:3], "uniform", seed=0)[:4]
        peft_seconds = self._args.peft_seconds
        probed = self._raylora(name, model, runs, probes, stop - 4 * peft_seconds)
        runs = {case: runs[case] for case in result["cases"]}

        with self._section(f"{name} PEFT"):
            peft = Peft(model, self._device, self._dtype)
            result["check"] = peft.distances(probed, probes[0].adapter)
            for case, (rows, *_) in runs.items():
                if self._has_time(f"{name} PEFT {case}", 2 * peft_seconds, stop):
                    self._add_peer(result["cases"][case], "peft", peft.rate(rows, peft_seconds))
                    self._save()
            del peft
        python = self._args.vllm_python or (find_spec("vllm") and sys.executable)
        ours = sum(sum(case["seconds"]) for case in result["cases"].values())
        if not python:
            self.report["skipped"].append(f"{name} vLLM: not installed")
        elif self._has_time(f"{name} vLLM", 120 + 2 * ours, stop):
            for case, rates in vllm_rates(python, model, runs, scale.seats, self._folder).items():
                self._add_peer(result["cases"][case], "vllm", {"tokens_per_second": median(rates)})

    @staticmethod
    def _add_peer(case: dict, peer: str, measured: dict) -> None:
        case[peer] = measured | {"ratio": case["tokens_per_second"] / measured["tokens_per_second"]}

    def _raylora(self, name: str, model: str, runs: dict, probes: list[Row], stop: float):
        """Times every case, and returns the first probe's output for PEFT to check."""
        scale, result = self._scale, self.report["models"][name]
        start = time.perf_counter()
        with LLM(
            model,
            device=self._device.type,
            dtype=self._dtype,
            kernel_backend="triton",
            max_num_seqs=scale.seats,
            max_model_len=scale.prompt_tokens[1] + scale.output_tokens[1] + 1,
            lora_device_bytes=1 << 20 if self._args.toy else None,
        ) as llm:
            result["startup_seconds"] = time.perf_counter() - start
            probed = _generate(llm, probes, logprobs=5)[0]
            if not llm.stats().graph_replays:
                self.report["errors"].append(f"{name}: a start-up check failed; see the log")
            longest = 0.0
            for (adapters, _), (case, repeats) in zip(scale.mixes, runs.items(), strict=True):
                if result["cases"] and not self._has_time(f"{name} {case}", longest, stop):
                    continue
                measured = result["cases"][case] = self._case(llm, name, repeats)
                adapter_free = next(iter(result["cases"].values()))["tokens_per_second"]
                measured["share_of_adapter_free"] = measured["tokens_per_second"] / adapter_free
                measured["target"] = TARGETS.get(adapters)
                longest = max(longest, sum(measured["seconds"]))
                self._save()
        return probed

    def _case(self, llm: LLM, name: str, repeats: list[list[Row]]) -> dict:
        rows = repeats[0]
        start = time.perf_counter()
        # Untimed: brings each adapter from disk to host memory. Uploads stay in the timed part.
        _generate(llm, [Row([0], 1, adapter) for adapter in {row.adapter for row in rows}])
        reading_seconds = time.perf_counter() - start
        before, seconds = asdict(llm.stats()), []
        for each in repeats:
            start = time.perf_counter()
            outputs = _generate(llm, each)
            seconds.append(time.perf_counter() - start)
        tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
        roofline = roofline_seconds(
            name, rows, self._scale.seats, self._rates, self._dtype.itemsize
        )
        after = asdict(llm.stats())
        counts = ("steps", "graph_replays", "preemptions", "adapter_reads", "adapter_loads")
        return {
            "tokens_per_second": tokens / median(seconds),
            "share_of_roofline": roofline / median(seconds),
            "seconds": seconds,
            "reading_seconds": reading_seconds,
            "adapters_used": len({row.adapter for row in rows} - {None}),
            **{key: after[key] - before[key] for key in counts},
        }


def _generate(llm: LLM, rows: list[Row], logprobs: int | None = None) -> list:
    return llm.generate(
        [{"prompt_token_ids": row.prompt} for row in rows],
        [
            SamplingParams(
                temperature=0, max_tokens=row.output_tokens, ignore_eos=True, logprobs=logprobs
            )
            for row in rows
        ],
        [row.adapter and LoRARequest(row.adapter, 1, row.adapter) for row in rows],
    )


def passed(report: dict) -> bool:
    checks = [model.get("check", {}).get("passed") for model in report["models"].values()]
    return all(checks) and not report["errors"]


def table(report: dict) -> str:
    header = ("model", "adapters", "tokens/s", "of no adapters", "of roofline", "x PEFT", "x vLLM")
    lines = [header]
    for name, model in report["models"].items():
        for case, figures in model["cases"].items():
            shares = [f"{figures[f'share_of_{of}']:.0%}" for of in ("adapter_free", "roofline")]
            peers = [
                f"{figures[p]['ratio']:.2f}" if p in figures else "-" for p in ("peft", "vllm")
            ]
            lines.append((name, case, f"{figures['tokens_per_second']:,.0f}", *shares, *peers))
    rows = ["".join(f"{cell:>16}" for cell in line) for line in lines]
    return "\n".join([report["device"], *rows, *report["skipped"], *report["errors"]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-benchmark.json"))
    parser.add_argument("--models", nargs="+", choices=FULL.models)
    parser.add_argument("--repeats", type=int, default=3)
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
