"""Decode steps and reranking, beside an earlier version: `python -m benchmarks.steps`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.workers import FIRST_RELEASE, ROOT
from benchmarks.workloads import GENERATOR, Row, Workload
from raylora.local_only import keep_local
from raylora.reference import Reference

_DECODE_TARGET, _RERANK_TARGET = 4.0, 2.0
_FREE_DECODER = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_DECODE_ROWS, _DECODE_ADAPTERS, _DECODE_STEPS = 256, 64, 48
# Such a run is short, so a repeat takes several.
_DECODE_RUNS = 7
_QUERIES, _DOCUMENTS, _SHARED_TOKENS, _DOCUMENT_TOKENS = 2, 16, 200, (32, 129)

# Rows -> the reply of `benchmarks.step_server`.
Ask = Callable[[list[Row]], dict[str, Any]]


@contextmanager
def _contender(home: Path, workload: Workload, folder: Path) -> Iterator[Ask]:
    """The version of raylora in `home`, in a process of its own."""
    adapters = [workload.adapter_path(folder, index) for index in range(len(workload.ranks))]
    settings = json.dumps([workload.model, workload.task, workload.engine_kwargs, adapters])
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.step_server", settings],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=home,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    ) as process:

        def ask(rows: list[Row]) -> dict[str, Any]:
            assert process.stdout is not None
            print(json.dumps([astuple(row) for row in rows]), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise SystemExit(f"the raylora in {home} failed on {workload.name}")
            return json.loads(line)

        yield ask


def _compare(
    workload: Workload,
    folder: Path,
    before: Path,
    turns: int,
    check: Callable[[Ask], None],
    milliseconds: Callable[[Ask, int], float],
) -> float:
    """The median of before's time over ours. They take turns, so a slow spell falls on both."""
    with ExitStack() as stack:
        homes = {"raylora": ROOT, "before": before}
        asks = [stack.enter_context(_contender(home, workload, folder)) for home in homes.values()]
        for ask in asks:
            check(ask)
        times = [[milliseconds(ask, draw) for ask in asks] for draw in range(1, turns + 1)]
    for name, own in zip(homes, zip(*times, strict=True), strict=True):
        median, spread = statistics.median(own), f"{min(own):.2f}-{max(own):.2f}"
        print(f"  {workload.name}, {name:<8}{median:8.2f} ms  ({spread})", flush=True)
    return statistics.median(old / new for new, old in times)


def decode(folder: Path, before: Path, repeats: int) -> float:
    """A step's CPU time is what more output tokens add to a call, over the steps that they add."""
    torch.manual_seed(0)
    model = str(folder / "free-decoder")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**_FREE_DECODER)).save_pretrained(model)
    # With more threads, their spinning between kernels would be most of the CPU time.
    settings = {"max_num_seqs": _DECODE_ROWS, "max_num_batched_tokens": 8192, "num_threads": 1}
    workload = Workload("decode step", model, "generate", (8,) * _DECODE_ADAPTERS, settings)
    workload.write_adapters(folder)

    def rows(draw: int, new_tokens: int) -> list[Row]:
        random, vocab_size = np.random.default_rng([draw, new_tokens]), _FREE_DECODER["vocab_size"]
        # Sixteen lengths, so that some rows need a new block at every step.
        prompts = (random.integers(vocab_size, size=1 + i % 16) for i in range(_DECODE_ROWS))
        return [Row(p.tolist(), new_tokens, i % _DECODE_ADAPTERS) for i, p in enumerate(prompts)]

    def check(ask: Ask) -> None:
        given = rows(0, 2 + _DECODE_STEPS)
        for row, output in list(zip(given, ask(given)["outputs"], strict=True))[::101]:
            reference = Reference(
                model, workload.adapter_path(folder, row.adapter or 0), "generate"
            )
            logprobs = reference.logprobs(row.token_ids + output[:-1])[-len(output) :]
            gaps = logprobs.amax(dim=1) - logprobs[range(len(output)), output]
            if len(output) != row.new_tokens or gaps.max() > 1e-3:
                raise SystemExit("a decode step's tokens are not those of transformers + PEFT")

    def milliseconds(ask: Ask, draw: int) -> float:
        short, long = ask(rows(draw, 2)), ask(rows(draw, 2 + _DECODE_STEPS))
        if long["steps"] - short["steps"] != _DECODE_STEPS:
            raise SystemExit(f"the {_DECODE_ROWS} rows did not decode together")
        return 1e3 * (long["cpu_seconds"] - short["cpu_seconds"]) / _DECODE_STEPS

    return _compare(workload, folder, before, _DECODE_RUNS * repeats, check, milliseconds)


def rerank(folder: Path, before: Path, repeats: int) -> float:
    """A row's time. Each query has its own adapter, which brings the head."""
    workload = Workload("rerank row", GENERATOR, "score", (16,) * _QUERIES)
    _write_rerankers(workload, folder)

    def rows(draw: int, documents: int) -> list[Row]:
        """Draws have the same lengths and new tokens, so that no cache can carry over."""
        shape, content = np.random.default_rng(0), np.random.default_rng([1, draw])
        made = []
        for query in range(_QUERIES):
            shared = content.integers(1000, 30000, _SHARED_TOKENS).tolist()
            for length in shape.integers(*_DOCUMENT_TOKENS, documents):
                made.append(Row(shared + content.integers(1000, 30000, length).tolist(), 0, query))
        return made

    def check(ask: Ask) -> None:
        given = rows(0, 2)
        scores = ask(given)["outputs"]
        for query in range(_QUERIES):
            reference = Reference(GENERATOR, workload.adapter_path(folder, query), "score")
            for row, (score,) in zip(given, scores, strict=True):
                if row.adapter == query and abs(reference.pool(row.token_ids) - score) > 1e-4:
                    raise SystemExit("a score is not that of transformers + PEFT")

    def milliseconds(ask: Ask, draw: int) -> float:
        given = rows(draw, _DOCUMENTS)
        return 1e3 * ask(given)["seconds"] / len(given)

    return _compare(workload, folder, before, repeats, check, milliseconds)


def _write_rerankers(workload: Workload, folder: Path) -> None:
    Workload(workload.name, workload.model, "generate", workload.ranks).write_adapters(folder)
    width = transformers.AutoConfig.from_pretrained(workload.model).hidden_size
    for adapter in range(len(workload.ranks)):
        path = Path(workload.adapter_path(folder, adapter))
        weights, config = path / "adapter_model.safetensors", path / "adapter_config.json"
        head = {"base_model.model.score.weight": torch.randn(1, width) / width}
        save_file({name: t.clone() for name, t in load_file(weights).items()} | head, weights)
        changes = {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))


_CASES = {
    "decode": (decode, "256-row decode step: before's host time / ours", _DECODE_TARGET),
    "rerank": (rerank, "rerank with a shared 200 tokens: raylora / before", _RERANK_TARGET),
}


def measure(
    before: Path, repeats: int, cases: Iterable[str] = _CASES
) -> list[tuple[str, float, float]]:
    """What was measured, its ratio, and the least that it should be."""
    results = []
    for compare, what, target in (_CASES[case] for case in cases):
        with tempfile.TemporaryDirectory() as folder:
            results.append((what, compare(Path(folder), before.absolute(), repeats), target))
    return results


def main() -> None:
    # That module has these figures in its own table.
    from benchmarks.cpu import check_out

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(_CASES)}; default all")
    parser.add_argument(
        "--before", type=Path, help=f"a folder with a raylora package; default {FIRST_RELEASE}'s"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(_CASES):
        parser.error(f"unknown case {unknown.pop()!r}")
    keep_local()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        before = options.before or Path(scratch, "before")
        if options.before is None:
            check_out(FIRST_RELEASE, before)
        for what, ratio, target in measure(before, options.repeats, options.cases or _CASES):
            verdict = "met" if ratio >= target else "UNMET"
            print(f"{what:<54}{ratio:7.2f}x   at least {target} {verdict}")


if __name__ == "__main__":
    main()
