"""All that passes between the scheduler and the runner: a step's plan, and its output.

Both are plain data that could be sent to another process. They hold no request and no tensor that
lives on a device.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raylora.adapters.adapter import Adapter
from raylora.model.heads.head import Pooling
from raylora.model.step import Spans
from raylora.outputs import PoolingOutput

# A sample's parameters, as a row of an array. A temperature of 0 is greedy, and `stream` names its
# random numbers. `logprobs` is -1 if none are wanted.
_REALS = ("temperature", "top_p", "min_p", "repetition", "frequency", "presence")
SAMPLING_ROW = np.dtype(
    [(name, np.float64) for name in _REALS]
    + [(name, np.int64) for name in ("top_k", "stream", "logprobs")]
)


class Load(NamedTuple):
    slot: int
    # In bytes, from the start of the device's room for adapters.
    offset: int
    adapter: Adapter


class Evict(NamedTuple):
    slot: int


class Entries(NamedTuple):
    """A value for each of some logits. No place repeats, so writing them is deterministic."""

    rows: np.ndarray
    token_ids: np.ndarray
    values: np.ndarray


class TokenMasks(NamedTuple):
    rows: np.ndarray
    # uint8 [rows, bytes]: a bit per token, lowest first, set if it may come next.
    allowed: np.ndarray


@dataclass(frozen=True)
class SamplingPlan:
    """A row for each span that reaches the end of its sequence."""

    spans: np.ndarray
    params: np.ndarray  # of SAMPLING_ROW
    # Which output token each row draws.
    positions: np.ndarray
    bias: Entries | None = None
    # The tokens that penalties apply to, and how often each was generated.
    seen: Entries | None = None
    # Of grammars and `allowed_token_ids`.
    masks: TokenMasks | None = None
    # -inf for the tokens that would complete a bad word, or end a sample before its `min_tokens`.
    banned: Entries | None = None


class PromptScoring(NamedTuple):
    """Asks for the logprob of `token_ids[i]` after the step's token `first + i`."""

    span: int
    first: int
    token_ids: list[int]
    top: int


@dataclass(frozen=True)
class StepPlan:
    # Sorted by slot. A token id of `-1 - i` stands for row i of the step before's samples, which
    # only the device knows yet.
    spans: Spans
    # In order. The moves come before the step, and the prefetches overlap it.
    moves: list[Load | Evict]
    prefetches: list[Load | Evict]
    sampling: SamplingPlan | None
    prompt_scoring: list[PromptScoring]
    # For each span, if the task pools.
    pooling: list[Pooling]
    # Whether the next step cannot be planned without this one's output.
    read_at_once: bool


class TokenScores(NamedTuple):
    """One position: the actual token, and the likeliest ones in order."""

    token_id: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Samples(NamedTuple):
    token_ids: list[int]
    # Each row's highest logit once its parameters were applied. Unless it is finite, there was
    # nothing to draw from, and the row's token is a placeholder.
    peaks: list[float]
    # By row, for those that asked.
    scores: dict[int, TokenScores]


@dataclass
class StepOutput:
    # For each span, the digest of the weights that computed it.
    digests: list[str | None] = field(default_factory=list)
    replayed: bool = False
    samples: Samples | None = None
    # For each of the plan's `prompt_scoring`.
    prompt_scores: list[list[TokenScores]] = field(default_factory=list)
    # For each span; None where the model's output is not finite.
    pooled: list[PoolingOutput | None] = field(default_factory=list)
    # The error, if the step ran out of memory. Nothing else is then set.
    out_of_memory: str | None = None
