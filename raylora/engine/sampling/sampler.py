"""Chooses each row's next token from a step's logits, without waiting for the device."""

from collections.abc import Sequence

import torch

from raylora.engine.completion import Completion, SampledToken
from raylora.engine.sampling.logits_processors import process_logits
from raylora.engine.sampling.logprobs import TokenScores, score_columns
from raylora.engine.sampling.random_sample import random_sample
from raylora.kernels.transfer import Download, upload
from raylora.outputs import PositionLogprobs
from raylora.text.prompt_processor import PromptProcessor


class Sampled:
    """A step's tokens: on the device at once, and on the host when read."""

    def __init__(
        self,
        token_ids: torch.Tensor,
        peaks: torch.Tensor,
        scored_rows: Sequence[int],
        scores: Sequence[torch.Tensor],
    ) -> None:
        self.token_ids = token_ids
        self._scored_rows = scored_rows
        self._download = Download([token_ids, peaks, *scores])

    def read(self) -> list[SampledToken]:
        token_ids, peaks, *columns = self._download.lists()
        scores: list[TokenScores | None] = [None] * len(token_ids)
        for row, *fields in zip(self._scored_rows, *columns, strict=True):
            scores[row] = TokenScores(*fields)
        return list(map(SampledToken, token_ids, peaks, scores))


class Sampler:
    def __init__(self, device: torch.device | str) -> None:
        self._device = torch.device(device)

    @torch.inference_mode()
    def sample(
        self, logits: torch.Tensor, completions: Sequence[Completion], positions: Sequence[int]
    ) -> Sampled:
        """`logits` is float32 [rows, V], -inf past a row's own vocabulary, and is overwritten.

        `positions[i]` is the index of the output token being drawn. It may run ahead of the tokens
        appended so far, unless the completion `needs_history`.
        """
        tops = {
            row: top for row, c in enumerate(completions) if (top := c.params.logprobs) is not None
        }
        if tops:
            scored = upload(list(tops), self._device)
            whole = len(tops) == len(completions)
            logprobs = (logits if whole else logits.index_select(0, scored)).log_softmax(1)

        process_logits(logits, completions, positions)
        peaks, token_ids = _row_maxima(logits)
        random_sample(logits, peaks, completions, positions, token_ids)
        # Such a row fails when it is read, and until then it needs an id that is safe to embed.
        token_ids.mul_(peaks.isfinite())

        scores = score_columns(logprobs, token_ids[scored], max(tops.values())) if tops else []
        return Sampled(token_ids, peaks, list(tops), scores)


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


@torch.inference_mode()
def score_prompt(
    logits: torch.Tensor, token_ids: Sequence[int], top: int, processor: PromptProcessor
) -> list[PositionLogprobs]:
    """The logprobs of `token_ids[i]`, and of the `top` likeliest tokens, under `logits[i]`."""
    actual = upload(token_ids, logits.device)
    columns = Download(score_columns(logits.log_softmax(1, torch.float32), actual, top)).lists()
    return [scores.by_token(processor, top) for scores in map(TokenScores, *columns)]
