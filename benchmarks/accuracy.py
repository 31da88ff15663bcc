"""Whether contenders' outputs are right, and what int8 costs on real text."""

import math
import pydoc_data.topics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.contenders import lora_requests
from benchmarks.workers import Worker
from benchmarks.workloads import Row, Workload
from raylora import LLM, LoRARequest, SamplingParams
from raylora.host import trim_allocator
from raylora.reference import Reference

_CHECKED_ROWS = 3
# By whether the contender is exact: how far a greedy token's logprob may be from the likeliest.
_LOGPROB_GAP = {True: 1e-3, False: 0.5}
_EMBEDDING_GAP, _ROUNDED_COSINE = 1e-4, 0.9
_PASSAGES, _PASSAGE_WORDS = {"generate": 32, "embed": 128}, range(40, 200)


def check_outputs(workers: Sequence[Worker], workload: Workload, folder: Path) -> None:
    """Some rows of each one's warm-up and last run, against transformers + PEFT."""
    by_adapter = defaultdict(list)
    for worker in workers:
        for rows, outputs in (worker.warm_up, worker.last_run):
            for at in {i * (len(rows) - 1) // (_CHECKED_ROWS - 1) for i in range(_CHECKED_ROWS)}:
                by_adapter[rows[at].adapter].append((worker.contender, at, rows[at], outputs[at]))
    for adapter, cases in by_adapter.items():
        path = None if adapter is None else workload.adapter_path(folder, adapter)
        reference = Reference(workload.model, path, workload.task)
        for contender, at, row, output in cases:
            if not _agrees(reference, row, output, contender.exact):
                raise SystemExit(f"{contender.name} is wrong on {workload.name} row {at}")
        del reference  # Or two would be held at once.
        trim_allocator()


def _agrees(reference: Reference, row: Row, output: list[Any], exact: bool) -> bool:
    if row.new_tokens:
        logprobs = reference.logprobs(row.token_ids + output[:-1])[-len(output) :]
        gaps = logprobs.amax(dim=1) - logprobs[range(len(output)), output]
        return len(output) == row.new_tokens and bool(gaps.max() <= _LOGPROB_GAP[exact])
    expected, actual = reference.pool(row.token_ids), torch.tensor(output)
    if exact:
        return bool((expected - actual).abs().max() <= _EMBEDDING_GAP)
    return bool(F.cosine_similarity(expected, actual, dim=0) >= _ROUNDED_COSINE)


def lowest_cosine(first: Any, second: Any) -> float:
    return float(F.cosine_similarity(torch.as_tensor(first), torch.as_tensor(second)).min())


def passages(count: int) -> list[str]:
    """Paragraphs from all over the language reference that comes with Python."""
    topics = pydoc_data.topics.topics.values()
    paragraphs = (part.split() for text in topics for part in text.split("\n\n"))
    prose = (words for words in paragraphs if sum(map(str.isalpha, words)) > 0.7 * len(words))
    texts = list(dict.fromkeys(" ".join(words) for words in prose if len(words) in _PASSAGE_WORDS))
    return texts[:: len(texts) // count][:count]


def int8_on_real_text(workload: Workload, folder: Path) -> float:
    """int8 against float32: the lowest cosine, or the ratio of perplexities.

    The passages run on the base, and again on the workload's adapters. The worse of the two counts.
    """
    texts = passages(_PASSAGES[workload.task])
    adapters = lora_requests(LoRARequest, workload, folder)
    dealt = [adapters[index % len(adapters)] for index in range(len(texts))]
    measure: Callable[..., Any] = _perplexity if workload.task == "generate" else _embeddings
    results = []
    for quantization in ("int8", None):
        llm = LLM(workload.model, workload.task, device="cpu", quantization=quantization)
        results.append([measure(llm, texts, named) for named in (None, dealt)])
        llm.shutdown()
    if workload.task == "generate":
        return max(rounded / exact for rounded, exact in zip(*results, strict=True))
    return min(map(lowest_cosine, *results))


def _perplexity(llm: LLM, texts: list[str], named: list[LoRARequest] | None) -> float:
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    logprobs = [
        entries[token].logprob
        for output in llm.generate(texts, params, lora_request=named)
        for token, entries in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
        if entries
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def _embeddings(llm: LLM, texts: list[str], named: list[LoRARequest] | None) -> torch.Tensor:
    return torch.stack([output.outputs.data for output in llm.encode(texts, lora_request=named)])
