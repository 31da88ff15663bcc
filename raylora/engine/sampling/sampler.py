"""Chooses each row's next token from a step's logits, without waiting for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from raylora.engine.plan import Samples, SamplingPlan, TokenScores
from raylora.engine.sampling.logits_processors import process_logits
from raylora.engine.sampling.random_sample import random_sample
from raylora.kernels.interface import Draw
from raylora.kernels.transfer import Download, upload


class Sampled(NamedTuple):
    """A step's tokens: on the device at once, and on the host when read."""

    token_ids: torch.Tensor
    download: Download
    scored_rows: list[int]

    def read(self) -> Samples:
        token_ids, peaks, *columns = self.download.lists()
        rows = zip(self.scored_rows, *columns, strict=True)
        return Samples(token_ids, peaks, {row: TokenScores(*fields) for row, *fields in rows})


@torch.inference_mode()
def sample(
    logits: torch.Tensor,
    plan: SamplingPlan,
    draw: Draw | None = None,
    logprobs_mode: str = "raw_logprobs",
) -> Sampled:
    """`logits` is float32 [rows, V], -inf past a row's own vocabulary, and is overwritten."""
    tops = plan.params["logprobs"]
    rows = np.flatnonzero(tops >= 0)
    processed = len(rows) > 0 and logprobs_mode.startswith("processed")
    if len(rows):
        scored = upload(rows, logits.device)
    if len(rows) and not processed:
        logprobs = _reported(_rows_of(logits, scored), logprobs_mode)
    process_logits(logits, plan)
    peaks, token_ids = _row_maxima(logits)
    random_sample(logits, peaks, plan, token_ids, draw, mask=processed)
    if processed:
        # As in vLLM, a greedy row reports at a temperature of 1, with no filter.
        temperatures = plan.params["temperature"][rows, None]
        divisors = upload(np.where(temperatures, temperatures, 1), logits.device, np.float32)
        logprobs = _reported(_rows_of(logits, scored).div_(divisors), logprobs_mode)
    # Such a row fails when it is read, and until then it needs an id that is safe to embed.
    token_ids.mul_(peaks.isfinite())
    scores = _score_columns(logprobs, token_ids[scored], int(tops.max())) if len(rows) else []
    return Sampled(token_ids, Download([token_ids, peaks, *scores]), rows.tolist())


@torch.inference_mode()
def score_tokens(logits: torch.Tensor, token_ids: Sequence[int], top: int) -> list[TokenScores]:
    """The logprobs of `token_ids[i]`, and of the `top` likeliest tokens, under `logits[i]`."""
    actual = upload(token_ids, logits.device)
    columns = Download(_score_columns(logits.log_softmax(1, torch.float32), actual, top)).lists()
    return list(map(TokenScores, *columns))


def _rows_of(logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return logits if len(rows) == len(logits) else logits.index_select(0, rows)


def _reported(logits: torch.Tensor, logprobs_mode: str) -> torch.Tensor:
    return logits.clone() if logprobs_mode.endswith("logits") else logits.log_softmax(1)


def _row_maxima(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's highest logit and its first place. A NaN counts as the highest."""
    if logits.is_cuda:
        peaks, token_ids = logits.max(1)
        return peaks, token_ids
    # numpy's argmax uses SIMD and torch's does not. It would copy a strided table, but not a row.
    table = logits.numpy()
    places = table.argmax(1) if table.flags.c_contiguous else [row.argmax() for row in table]
    token_ids = torch.as_tensor(places, dtype=torch.int64)
    return logits.gather(1, token_ids[:, None])[:, 0], token_ids


def _score_columns(logprobs: torch.Tensor, token_ids: torch.Tensor, top: int) -> list[torch.Tensor]:
    """The fields of TokenScores, with an entry per row. Overwrites `logprobs`."""
    actual = logprobs.gather(1, token_ids[:, None])
    top_logprobs, top_ids = logprobs.topk(min(top, logprobs.shape[1]))
    # Counting in place, in floats, spares an int64 copy of the whole table.
    ranks = logprobs.gt_(actual).sum(1).long() + 1
    return [token_ids, actual[:, 0], ranks, top_ids, top_logprobs]
