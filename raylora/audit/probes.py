"""What the engine computed for a row, kept so that a reference can be asked the same thing."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from raylora.audit.samples import Sample
from raylora.engine.llm import AsyncLLM
from raylora.errors import AdapterError, RequestError
from raylora.params import PoolingParams, SamplingParams
from raylora.reference import Reference
from raylora.stage.rows import RowRequest
from raylora.stage.settings import StageSettings
from raylora.tasks import Task

_CANDIDATES = 5


@dataclass(frozen=True)
class Probe:
    digest: str | None
    # What the model read. For generate, that is the prompt and all but the last new token.
    token_ids: list[int]
    # Logprobs, an embedding, or a head's logits: an activation can flatten a difference away.
    values: torch.Tensor
    # generate: for each value, which new token it was a candidate for, and the candidate's id.
    candidates: list[tuple[int, int]]
    pair: tuple[str, str] | None = None

    @property
    def highest_token(self) -> int:
        return max(self.token_ids + [token for _, token in self.candidates])

    def measure(self, reference: Reference) -> torch.Tensor:
        if self.candidates:
            steps, tokens = map(list, zip(*self.candidates, strict=True))
            return reference.logprobs(self.token_ids, last=steps[-1] + 1)[steps, tokens]
        types = self.pair and reference.token_types(self.pair, self.token_ids)
        return reference.pool(self.token_ids, types, logits=True)


def run_probes(
    samples: Sequence[Sample], settings: StageSettings, max_tokens: int
) -> list[list[Probe]]:
    """Each sample's probes. A row that fails adds to `Sample.errors`."""
    task = settings.task
    engine = AsyncLLM(settings.model, task.name, **settings.engine_kwargs or {})
    params: Any = PoolingParams(use_activation=None if task.head == "embedding" else False)
    if task.generates:
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=_CANDIDATES
        )
    probes: list[list[Probe]] = [[] for _ in samples]

    async def run(index: int, request: RowRequest) -> None:
        try:
            output = await engine.compute(str(index), *request._replace(params=params))
            probes[index].append(_probe(request, output, task))
        except (RequestError, AdapterError) as error:
            samples[index].errors.append(str(error))

    async def run_all() -> None:
        # Dealt round the adapters, so that the engine's steps mix them as a job's would.
        hands = [[(i, request) for request in sample.requests] for i, sample in enumerate(samples)]
        rows = [row for turn in itertools.zip_longest(*hands) for row in turn if row is not None]
        await asyncio.gather(*itertools.starmap(run, rows))

    try:
        asyncio.run(run_all())
        return probes
    finally:
        engine.shutdown()


def _probe(request: RowRequest, output: Any, task: Task) -> Probe:
    prompt = list(output.prompt_token_ids)
    if not task.generates:
        pair = request.prompt if isinstance(request.prompt, tuple) else None
        return Probe(output.lora_digest, prompt, torch.from_numpy(output.outputs.data), [], pair)
    completion = output.outputs[0]
    candidates, values = [], []
    for step, entries in enumerate(completion.logprobs):
        for token, entry in entries.items():
            candidates.append((step, token))
            values.append(entry.logprob)
    read = prompt + list(completion.token_ids[:-1])
    return Probe(output.lora_digest, read, torch.tensor(values), candidates)
