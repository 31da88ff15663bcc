"""A model that costs next to nothing, so that what the stage spends on it is the host's own work.

As a program, it serves one version of the stage to `benchmarks.rows`, and so imports only what
every version exports.
"""

import asyncio
import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.workloads import EMBEDDER, Workload

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_RANK = 8
_WORDS = (8, 25)
# As `infer` runs a stage that pools on a CPU.
_BATCH_SIZE, _BATCHES_IN_FLIGHT = 256, 8


def write_workload(folder: Path, adapters: int) -> Workload:
    """A one-layer BERT with a real tokenizer, and its adapters."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = folder / "free"
    transformers.BertModel(transformers.BertConfig(**_SHAPE)).save_pretrained(model)
    transformers.AutoTokenizer.from_pretrained(EMBEDDER).save_pretrained(model)
    workload = Workload("free", str(model), "embed", (_RANK,) * adapters)
    workload.write_adapters(folder)
    return workload


def draw_rows(workload: Workload, folder: Path, adapters: int, count: int, draw: int) -> pa.Table:
    """Short texts. Neighbouring rows have different adapters.

    Words follow Zipf's law, as a language's do: about one in twenty is so rare that it is made of
    two of the vocabulary's, and hardly ever comes again.
    """
    vocabulary = json.loads(Path(workload.model, "tokenizer.json").read_bytes())["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha() and len(word) > 1]
    random = np.random.default_rng(draw)

    def word(rank: float) -> str:
        if rank < len(words):
            return words[int(rank)]
        return "".join(words[each] for each in random.integers(len(words), size=2))

    lengths = random.integers(*_WORDS, count)
    texts = [" ".join(map(word, 3 * random.pareto(1 / 3, length))) for length in lengths]
    names = [Path(workload.adapter_path(folder, adapter)).name for adapter in range(adapters)]
    return pa.table({"model": [names[row % adapters] for row in range(count)], "prompt": texts})


async def through(stage: Any, rows: pa.Table) -> pa.Table:
    places = asyncio.Semaphore(_BATCHES_IN_FLIGHT)

    async def one(start: int) -> pa.Table:
        async with places:
            return await stage(rows.slice(start, _BATCH_SIZE))

    return pa.concat_tables(await asyncio.gather(*map(one, range(0, len(rows), _BATCH_SIZE))))


def start_stage(model: str, root: str) -> Any:
    from raylora import LoRAEngineStage

    # With more threads, their spinning between kernels would be most of the CPU time.
    settings = {"device": "cpu", "num_threads": 1}
    stage = LoRAEngineStage(model, "embed", dynamic_lora_loading_path=root, engine_kwargs=settings)
    # As the actors of `infer` do.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 2, 2)
    return stage


def serve(model: str, root: str) -> None:
    """Each line names a file of rows. Results replace it, and the reply is the CPU seconds."""
    from pyarrow import feather

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    stage = start_stage(model, root)
    assert Path(sys.modules["raylora"].__path__[0]).parent == Path.cwd(), "the wrong raylora"
    for line in sys.stdin:
        rows = feather.read_table(line.strip(), memory_map=False)
        began = time.process_time()
        results = asyncio.run(through(stage, rows))
        seconds = time.process_time() - began
        feather.write_feather(results, line.strip())
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
