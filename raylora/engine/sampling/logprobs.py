"""The model's own log-probabilities: before bias, penalties, temperature and filters."""

import math
from typing import NamedTuple

import torch

from raylora.outputs import Logprob, PositionLogprobs
from raylora.text.prompt_processor import PromptProcessor


class TokenScores(NamedTuple):
    """One position: the actual token, and the likeliest ones in order."""

    token_id: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]

    def by_token(self, processor: PromptProcessor, top: int) -> PositionLogprobs:
        decode = processor.decode_token
        entries = {self.token_id: Logprob(self.logprob, self.rank, decode(self.token_id))}
        for place, token_id in enumerate(self.top_ids[:top]):
            # -inf pads a row past its own vocabulary.
            if token_id != self.token_id and self.top_logprobs[place] > -math.inf:
                entries[token_id] = Logprob(self.top_logprobs[place], place + 1, decode(token_id))
        return entries


def score_columns(logprobs: torch.Tensor, token_ids: torch.Tensor, top: int) -> list[torch.Tensor]:
    """The fields of TokenScores, with an entry per row. Overwrites `logprobs`."""
    actual = logprobs.gather(1, token_ids[:, None])
    top_logprobs, top_ids = logprobs.topk(min(top, logprobs.shape[1]))
    # Counting in place, in floats, spares an int64 copy of the whole table.
    ranks = logprobs.gt_(actual).sum(1).long() + 1
    return [token_ids, actual[:, 0], ranks, top_ids, top_logprobs]
