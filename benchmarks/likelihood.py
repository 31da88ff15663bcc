"""Choices and sweeps: `python -m benchmarks.likelihood [choices] [SWEEP ...]`."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.workloads import GENERATOR, Workload
from raylora import LLM, LoRARequest
from raylora.local_only import keep_local
from raylora.reference import Reference

_RUN = Workload("checkpoints", GENERATOR, "generate", (16,) * 8)
_CONTEXT_TOKENS, _CHOICE_TOKENS, _CONTEXTS = 512, 4, 8
_MOST_FOR_FOUR_CHOICES, _LEAST_OVER_PEFT = 1.3, 3.0
# Each evaluation file's rows, and the words of the system turn that they share.
SWEEPS = {"accuracy": (32, 0), "loss": (96, 128), "loss-unshared": (96, 0)}


def choices(folder: Path, repeats: int) -> float:
    """The time of four choices after each context, over that of one."""
    rng, path = np.random.default_rng(0), _RUN.adapter_path(folder, 0)
    seconds: dict[int, list[float]] = {1: [], 4: []}
    with LLM(GENERATOR, device="cpu") as llm:
        for _ in range(1 + repeats):
            for count, taken in seconds.items():
                # New contexts, so that no cache carries over.
                contexts = rng.integers(1000, 30000, (_CONTEXTS, _CONTEXT_TOKENS)).repeat(count, 0)
                endings = rng.integers(1000, 30000, (len(contexts), _CHOICE_TOKENS)).tolist()
                prompts = [{"prompt_token_ids": context} for context in contexts.tolist()]
                began = time.perf_counter()
                outputs = llm.likelihood(
                    prompts, endings, LoRARequest("a", 1, path), use_tqdm=False
                )
                taken.append(time.perf_counter() - began)
    last = outputs[-1]
    table = Reference(GENERATOR, path, "generate").logprobs(last.prompt_token_ids + last.token_ids)
    expected = table[range(_CONTEXT_TOKENS - 1, len(table) - 1), last.token_ids]
    if (expected - torch.tensor(last.logprobs)).abs().max() > 1e-3:
        raise SystemExit("a choice's logprobs are not those of transformers + PEFT")
    return _compared({f"{count} choice(s)": taken[1:] for count, taken in seconds.items()})


def _rows(name: str) -> list[dict[str, Any]]:
    """Of random words, each of which is one token."""
    vocabulary = transformers.AutoTokenizer.from_pretrained(GENERATOR).vocab
    words = sorted(token[1:] for token in vocabulary if re.fullmatch("Ġ[a-z]{3,9}", token))
    rng, (count, shared) = np.random.default_rng(0), SWEEPS[name]

    def text(low: int, high: int) -> str:
        return " ".join(rng.choice(words, rng.integers(low, high + 1)))

    if name == "accuracy":
        return [
            {"prompt": text(64, 192), "choices": [f" {text(1, 8)}" for _ in range(4)], "answer": 0}
            for _ in range(count)
        ]
    system = [{"role": "system", "content": text(shared, shared)}] if shared else []
    return [
        {
            "prompt": [*system, {"role": "user", "content": text(16, 128)}],
            "completion": [{"role": "assistant", "content": text(8, 64)}],
        }
        for _ in range(count)
    ]


def sweep(name: str, folder: Path, repeats: int) -> float:
    """The time of a PEFT loop over that of `raylora sweep`, each a program from start to end."""
    input, root = folder / f"{name}.jsonl", str(Path(_RUN.adapter_path(folder, 0)).parent)
    input.write_text("".join(json.dumps(row) + "\n" for row in _rows(name)))
    seconds: dict[str, list[float]] = {"raylora sweep": [], "PEFT loop": []}
    for repeat in range(repeats):
        ours = ["raylora", "sweep", input, folder / f"{name}-{repeat}", "--json", "--device", "cpu"]
        commands = (
            [*ours, "--model", GENERATOR, "--adapters", root],
            ["benchmarks.peft_sweep", input, GENERATOR, root],
        )
        printed = []
        for command, taken in zip(commands, seconds.values(), strict=True):
            began = time.perf_counter()
            printed.append(json.loads(subprocess.check_output([sys.executable, "-m", *command])))
            taken.append(time.perf_counter() - began)
        ranking, theirs = printed
        for entry in ranking["adapters"]:
            if abs(entry[ranking["metric"]] - theirs[entry["name"] or ""]) > 1e-4:
                raise SystemExit(f"the two give {entry['name']} another {ranking['metric']}")
    return _compared(seconds)


def _compared(seconds: dict[str, list[float]]) -> float:
    """Prints both, and gives the second's median over the first's."""
    for name, taken in seconds.items():
        print(f"  {name:<16}{statistics.median(taken):8.2f} s  ({min(taken):.2f}-{max(taken):.2f})")
    first, second = map(statistics.median, seconds.values())
    return second / first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"choices, or any of {', '.join(SWEEPS)}")
    parser.add_argument("--repeats", type=int, default=1, help="of a sweep; choices has five times")
    options = parser.parse_args()
    if unknown := set(options.cases) - {"choices", *SWEEPS}:
        parser.error(f"unknown case {unknown.pop()!r}")
    keep_local()
    transformers.logging.disable_progress_bar()
    print(f"float32, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        _RUN.write_adapters(folder := Path(scratch))
        for case in options.cases or ("choices", *SWEEPS):
            print(case, flush=True)
            if case == "choices":
                ratio = choices(folder, 5 * options.repeats)
                target, met = f"at most {_MOST_FOR_FOUR_CHOICES}", ratio <= _MOST_FOR_FOUR_CHOICES
            else:
                ratio = sweep(case, folder, options.repeats)
                target, met = f"at least {_LEAST_OVER_PEFT}", ratio >= _LEAST_OVER_PEFT
            print(f"  {ratio:.2f}x, {target}: {'met' if met else 'UNMET'}", flush=True)


if __name__ == "__main__":
    main()
