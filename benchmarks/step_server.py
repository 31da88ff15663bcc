"""Serves one version of `LLM` to `benchmarks.steps`, and so imports only what all export."""

import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import raylora
from benchmarks.workloads import Row
from raylora import LLM, LoRARequest, SamplingParams


def _outputs(llm: LLM, rows: list[Row], adapters: list[Any]) -> list[list[Any]]:
    prompts: list[Any] = [{"prompt_token_ids": row.token_ids} for row in rows]
    named = [adapters[row.adapter or 0] for row in rows]
    if not rows[0].new_tokens:
        return [each.outputs.data.tolist() for each in llm.encode(prompts, lora_request=named)]
    params = SamplingParams(temperature=0, max_tokens=rows[0].new_tokens, ignore_eos=True)
    return [each.outputs[0].token_ids for each in llm.generate(prompts, params, named)]


def serve(model: str, task: str, settings: dict[str, Any], paths: list[str]) -> None:
    """Answers each line of rows with a line of results. Libraries' own output goes to stderr."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    assert Path(raylora.__path__[0]).parent == Path.cwd(), "the wrong raylora"
    adapters = [LoRARequest(str(index), index + 1, path) for index, path in enumerate(paths)]
    with LLM(model, task, device="cpu", **settings) as llm:
        # Or a pass over the libraries' own objects would fall on some runs and not on others.
        gc.collect()
        gc.freeze()
        for line in sys.stdin:
            rows = [Row(*row) for row in json.loads(line)]
            steps, wall, cpu = llm.stats().steps, time.perf_counter(), time.process_time()
            reply = {
                "outputs": _outputs(llm, rows, adapters),
                "seconds": time.perf_counter() - wall,
                "cpu_seconds": time.process_time() - cpu,
                "steps": llm.stats().steps - steps,
            }
            print(json.dumps(reply), file=replies, flush=True)
        gc.unfreeze()  # Triton's bindings would report leaks.


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
