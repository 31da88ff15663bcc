"""What the engine computed for a row, kept so that a reference can be asked the same thing."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from raylora.audit.samples import Sample
from raylora.engine.llm import AsyncLLM
from raylora.errors import AdapterError, RequestError
from raylora.params import SamplingParams
from raylora.reference import Prompt, Reference, Row
from raylora.stage.rows import RowRequest
from raylora.stage.settings import StageSettings

_CANDIDATES = 5

# What is compared of one row, by name.
Values = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Probe:
    row: Row
    digest: str | None
    prompt_token_ids: list[int]
    # Logits as well as what is made of them: an activation can flatten a difference away.
    values: Values
    # The one of classify, or each token's.
    labels: list[str] = field(default_factory=list)
    offsets: list[tuple[int, int]] | None = None
    # generate: the greedy tokens, past any EOS.
    continuation: list[int] = field(default_factory=list)
    # generate: for each logprob, which new token it was a candidate for, and the candidate's id.
    candidates: list[tuple[int, int]] = field(default_factory=list)
    # generate: the greedy tokens when EOS counts, and whether the last of them ended the answer.
    answer: list[int] = field(default_factory=list)
    stopped: bool = False
    # Its pictures were generated, so it is no row of the user's.
    generated: bool = False

    def highest_token(self, prompt: Prompt) -> int:
        chosen = [max(choice.token_ids) for choice in prompt.choices]
        return max(prompt.token_ids + chosen + [token for _, token in self.candidates])

    def measure(self, reference: Reference, prompt: Prompt) -> Values:
        if prompt.completions or prompt.choices:
            return reference.likelihoods(prompt)
        if not self.candidates:
            return reference.results(prompt, self.row.pooling_params)
        # Fed the engine's continuation, so that one near tie does not change all that follows it.
        read = prompt.token_ids + self.continuation[:-1]
        steps, tokens = map(list, zip(*self.candidates, strict=True))
        table = reference.logprobs(
            read, len(self.continuation), len(prompt.token_ids), prompt.pixels
        )
        return {"logprobs": table[steps, tokens]}


def run_probes(
    samples: Sequence[Sample], settings: StageSettings, max_tokens: int
) -> list[list[Probe]]:
    """Each sample's probes. A row that fails adds to `Sample.errors`."""
    engine = AsyncLLM(settings.model, settings.task.name, **settings.engine_kwargs or {})
    greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
    probes: list[list[Probe]] = [[] for _ in samples]

    async def run(index: int, row: Row, request: RowRequest) -> None:
        async def compute(params: Any) -> Any:
            return await engine.compute(str(index), *request._replace(params=params))

        sample = samples[index]
        generated = sample.generated is not None and row is sample.generated[0]
        try:
            if settings.task.scores_completions:
                probe = _scored(row, await compute(request.params))
            elif settings.task.generates:
                output = await compute(replace(greedy, ignore_eos=True, logprobs=_CANDIDATES))
                probe = _generated(row, output, await compute(greedy))
            else:
                probe = _pooled(row, await compute(request.params))
            probes[index].append(replace(probe, generated=generated))
        except (RequestError, AdapterError) as error:
            (sample.image_errors if generated else sample.errors).append(str(error))

    async def run_all() -> None:
        # Dealt round the adapters, so that the engine's steps mix them as a job's would.
        hands = [
            [(index, *row) for row in (*sample.rows, sample.generated) if row]
            for index, sample in enumerate(samples)
        ]
        rows = [row for turn in itertools.zip_longest(*hands) for row in turn if row is not None]
        await asyncio.gather(*itertools.starmap(run, rows))

    try:
        asyncio.run(run_all())
        return probes
    finally:
        engine.shutdown()


def _scored(row: Row, output: Any) -> Probe:
    lists = {name: getattr(output, name) for name in ("logprobs", "choice_logprobs")}
    values = {name: torch.tensor(each) for name, each in lists.items() if each}
    return Probe(
        row, output.lora_digest, output.prompt_token_ids + (output.token_ids or []), values
    )


def _pooled(row: Row, output: Any) -> Probe:
    pooled = output.outputs
    arrays = {name: getattr(pooled, name) for name in ("logits", "data", "activated")}
    values = {name: torch.tensor(array) for name, array in arrays.items() if array is not None}
    labels = pooled.token_labels or ([] if pooled.label is None else [pooled.label])
    tokens = list(output.prompt_token_ids)
    return Probe(row, output.lora_digest, tokens, values, labels, pooled.token_offsets)


def _generated(row: Row, output: Any, heeding_eos: Any) -> Probe:
    completion, answer = output.outputs[0], heeding_eos.outputs[0]
    candidates, logprobs = [], []
    for step, entries in enumerate(completion.logprobs):
        for token, entry in entries.items():
            candidates.append((step, token))
            logprobs.append(entry.logprob)
    return Probe(
        row,
        output.lora_digest,
        list(output.prompt_token_ids),
        {"logprobs": torch.tensor(logprobs)},
        continuation=list(completion.token_ids),
        candidates=candidates,
        answer=list(answer.token_ids),
        stopped=answer.finish_reason == "stop",
    )
