"""Two ranks on gloo against one engine: the weights that each holds, and their rate.

    python -m benchmarks.parallel [--repeats 3] [--only memory] [--json results.json]

Memory is a process's resident size, mapped files included, above that under a model of almost no
weights. It needs Linux. For the rate, the engines take short turns on the same rows, and their
outputs are checked against transformers + PEFT. Exits 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from benchmarks.accuracy import check_outputs
from benchmarks.quantized import MIB, SETTINGS, resident, save_empty
from benchmarks.workers import Contender, Worker, run_in_turns
from benchmarks.workloads import WORKLOADS
from raylora import LLM, SamplingParams
from raylora.host import trim_allocator

WORKLOAD = WORKLOADS["larger"]
MOST_SHARE, LEAST_SPEED_UP = 0.55, 1.4
ALONE, DIVIDED = "one engine, one thread", "two ranks, a thread each"
CONTENDERS = [
    Contender(ALONE, "raylora", {"num_threads": 1}),
    Contender(DIVIDED, "raylora", {"num_threads": 1, "tensor_parallel_size": 2}),
    Contender("one engine, two threads", "raylora", {"num_threads": 2}),
]


def resident_sizes(model, ranks):
    """Each rank's, in a new process: after one token, which touches every weight, and its peak."""
    with LLM(model, tensor_parallel_size=ranks, num_threads=1, **SETTINGS) as llm:
        llm.generate(["Hello"], SamplingParams(max_tokens=1))
        trim_allocator()
        others = llm._engine.ranks.others if ranks > 1 else []
        pids = [os.getpid(), *(rank.process.pid for rank in others)]
        return [(resident("VmRSS", pid), resident("VmHWM", pid)) for pid in pids]


def weights(empty, ranks):
    """For each rank, the MiB that it holds and the most that it held."""
    sizes = []
    for model in (empty, WORKLOAD.model):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            sizes.append(process.submit(resident_sizes, model, ranks).result())
    pairs = zip(*sizes, strict=True)
    return [((held - idle) / MIB, (peak - idle) / MIB) for (idle, _), (held, peak) in pairs]


def measure_memory(folder):
    empty = str(folder / "empty")
    tokenizer = transformers.AutoTokenizer.from_pretrained(WORKLOAD.model)
    save_empty(len(tokenizer), empty, heads=2, dtype=torch.bfloat16)
    tokenizer.save_pretrained(empty)
    ((whole, peak),), shards = weights(empty, 1), weights(empty, 2)
    print(f"one engine holds {whole:.0f} MiB, and {peak:.0f} MiB at its peak")
    for rank, (held, most) in enumerate(shards):
        print(
            f"rank {rank} holds {held:.0f} MiB ({held / whole:.1%}), and {most:.0f} MiB at its "
            f"peak ({most / whole:.1%} of what one engine holds)"
        )
    share = max(most for _, most in shards) / whole
    figures = {"one_engine_mib": (whole, peak), "ranks_mib": shards, "share": share}
    return figures, f"at most {MOST_SHARE:.0%} on each rank", share <= MOST_SHARE


def measure_rate(folder, repeats):
    WORKLOAD.write_adapters(folder)
    workers = []
    try:
        workers += (Worker(contender, WORKLOAD, folder, "") for contender in CONTENDERS)
        for draw in range(repeats):
            run_in_turns(workers, draw + 1)
    finally:
        for worker in workers:
            worker.process.communicate()
    check_outputs(workers, WORKLOAD, folder)
    figures = {}
    for worker in workers:
        ratios = [own / alone for own, alone in zip(worker.rates, workers[0].rates, strict=True)]
        rate, ratio = statistics.median(worker.rates), statistics.median(ratios)
        figures[worker.contender.name] = {"tokens_per_second": rate, "ratio": ratio}
        print(
            f"{worker.contender.name}: {rate:.1f} tokens/s, {ratio:.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f}); ready in {worker.start_up:.0f} s"
        )
    return figures, f"at least {LEAST_SPEED_UP}x", figures[DIVIDED]["ratio"] >= LEAST_SPEED_UP


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=("memory", "rate"))
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        if args.only != "rate":
            results["memory"] = measure_memory(Path(scratch))
        if args.only != "memory":
            results["rate"] = measure_rate(Path(scratch), args.repeats)
    for name, (_, target, is_met) in results.items():
        print(f"{name}: the target of {target} is {'met' if is_met else 'missed'}")
    if args.json:
        figures = {name: result[0] for name, result in results.items()}
        args.json.write_text(
            json.dumps({"format": 1, "model": WORKLOAD.model, **figures}, indent=2)
        )
    if not all(is_met for *_, is_met in results.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
