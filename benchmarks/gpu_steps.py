"""Times single steps on the card, under each of two settings that only a card can choose between.

The steps are replays of a few layers at a model's real sizes.
"""

import argparse
import json
import math
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.gpu_models import RANK, task_of, write_model
from benchmarks.gpu_workload import FULL, TOY, Scale
from raylora.adapters.adapter import Adapter
from raylora.engine.execution.graphs import GraphRunner
from raylora.kernels.operands import ABSENT, BANK_ALIGNMENT, BASE_SLOT, Column
from raylora.kernels.triton import attention, graphs, lora
from raylora.kernels.triton.backend import TritonKernels
from raylora.model.description import describe
from raylora.model.packed import PackedModel
from raylora.model.step import Spans
from raylora.tasks import TASKS

# Each is timed against the default.
CHOICES = {
    "default": [],
    "shrink after the base's matmul": [(graphs, "MAX_BESIDE_TOKENS", 0)],
    "one K and V buffer in decoding": [(attention, "_DECODE_STAGES", 3)],
    "LoRA programs that take several tiles": [(lora, "SHORT", replace(lora.SHORT, programs=1024))],
}
_LAYERS = 3
_BLOCK_SIZE = 16
_REPEATS = 10


@contextmanager
def choosing(changes):
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield


def card_time(call, device) -> dict:
    """The share of `call`'s time in which a kernel was running, and each kernel's seconds."""
    if device.type != "cuda":
        return {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    events = sorted(
        (event.start_ns(), event.duration_ns(), event.name())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    )
    by_kernel, busy, until = Counter(), 0, 0
    for begin, length, name in events:
        by_kernel[name[:80]] += length / 1e9
        if not name.startswith("Memcpy"):
            busy += max(begin + length - max(begin, until), 0)
            until = max(until, begin + length)
    kernels = dict(by_kernel.most_common(20))
    return {"busy": busy / 1e9 / seconds, "profiled_seconds": seconds, "kernel_seconds": kernels}


class StepTimer:
    def __init__(self, name: str, scale: Scale, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._scale, task = device, scale, TASKS[task_of(name)]
        with tempfile.TemporaryDirectory() as folder:
            layers = _LAYERS if device.type == "cuda" else 1
            write_model(name, Path(folder), device, dtype, num_hidden_layers=layers, vocab_size=256)
            self._model = model = PackedModel(describe(folder, task), TritonKernels(device, dtype))
        longest = scale.prompt_tokens[1] + scale.output_tokens[1]
        self._blocks = (longest // _BLOCK_SIZE + 1) * task.generates
        adapter, many = self._adapter(), scale.seats * 5 // 8
        room = adapter.weights.nbytes + -adapter.weights.nbytes % BANK_ALIGNMENT
        model.allocate(many, many * room, scale.seats * self._blocks, _BLOCK_SIZE)
        for layer in model.layers.caching if task.generates else ():
            layer.cache.keys.normal_()
            layer.cache.values.normal_()
        for slot in range(many):
            model.load(slot, slot * room, adapter)
        few, rng = max(scale.seats // 16, 1), np.random.default_rng(0)
        lengths = scale.prompt_tokens if task.generates else scale.embedded_tokens
        self._tokens = scale.prefill_tokens * (1 if task.generates else 4)
        prompts = rng.integers(*lengths, self._tokens)
        prompts = prompts[prompts.cumsum() <= self._tokens]
        self.steps = {f"prefill, {n}": self._spans(prompts, 0 * prompts, n) for n in (0, few)}
        if task.generates:
            cached = rng.integers(*lengths, scale.seats) + scale.output_tokens[1] // 3
            ones = np.ones_like(cached)
            self.steps |= {f"decode, {n}": self._spans(ones, cached, n) for n in (0, few, many)}

    def _adapter(self) -> Adapter:
        layout, size = self._model.layout, 0
        table = np.full((len(layout.slices), len(Column)), ABSENT)
        for name, index in layout.slices.items():
            width, depth = layout.modules[name].shape
            table[index, : Column.GAIN] = (RANK, size, size + RANK * depth)
            size += RANK * (width + depth)
        weights = (0.02 * torch.randn(size)).to(self._model.kernels.dtype)
        return Adapter("random", weights, table, {}, layout.vocab_size, None, {})

    def _spans(self, new: np.ndarray, cached: np.ndarray, adapters: int) -> Spans:
        count, rng = len(new), np.random.default_rng(0)
        slots = np.arange(count) * adapters // count if adapters else np.full(count, BASE_SLOT)
        tables = rng.permutation(count * self._blocks).reshape(count, self._blocks)
        new, cached, tables, slots = (x.astype(np.int32) for x in (new, cached, tables, slots))
        ids = rng.integers(0, 256, new.sum())
        return Spans(new, cached, tables if self._blocks else None, slots, 0 * new, ids, 0 * ids)

    def capture(self) -> None:
        spans = self._scale.seats * (1 if self._blocks else 4)
        self._graphs = GraphRunner.of(self._model, spans, self._tokens, self._blocks, _BLOCK_SIZE)
        self._graphs.capture()

    @torch.inference_mode()
    def microseconds(self, spans: Spans) -> float:
        """Of one layer."""
        if self._device.type != "cuda":
            start = time.perf_counter()
            self._graphs.replay(spans)
            return 1e6 * (time.perf_counter() - start)
        best = math.inf
        for _ in range(3):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(40_000_000)  # The host gets ahead, so that none of its time counts.
            start.record()
            for _ in range(_REPEATS):
                self._graphs.replay(spans)
            end.record()
            end.synchronize()
            best = min(best, start.elapsed_time(end))
        return 1000 * best / _REPEATS / _LAYERS

    @torch.inference_mode()
    def profile(self, spans: Spans) -> dict:
        """Each kernel's microseconds in one layer."""
        seconds = card_time(partial(self._graphs.replay, spans), self._device)
        return {
            name: 1e6 * each / _LAYERS for name, each in seconds.get("kernel_seconds", {}).items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-steps.json"))
    parser.add_argument("--toy", action="store_true", help="tiny sizes, on a CPU: tests this code")
    args = parser.parse_args()
    scale, device = (TOY, "cpu") if args.toy else (FULL, "cuda")
    report: dict = {}
    for name in scale.models:
        timer = StepTimer(
            name, scale, torch.device(device), torch.float32 if args.toy else torch.bfloat16
        )
        print(f"{name:<40}" + "".join(f"{step:>14}" for step in timer.steps))
        for choice, changes in CHOICES.items():
            with choosing(changes):
                timer.capture()
                times = {step: timer.microseconds(spans) for step, spans in timer.steps.items()}
                kernels = {step: timer.profile(spans) for step, spans in timer.steps.items()}
            report.setdefault(name, {})[choice] = {"microseconds": times, "kernels": kernels}
            args.output.write_text(json.dumps({"models": report}, indent=1))
            print(f"  {choice:<38}" + "".join(f"{each:>14.0f}" for each in times.values()))


if __name__ == "__main__":
    main()
