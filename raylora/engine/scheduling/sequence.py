"""The scheduler's unit of work: a sample to generate, a completion to score, a prompt to pool."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from raylora.adapters.adapter import Adapter, Variant
from raylora.engine.completion import Completion
from raylora.engine.plan import TokenScores
from raylora.engine.scheduling.slots import Lease
from raylora.errors import RequestError
from raylora.images.placement import PromptImages
from raylora.model.heads.head import Pooling
from raylora.outputs import PoolingOutput


@dataclass(eq=False, slots=True)
class Scoring:
    """Asks for the logprob of each of a sequence's given tokens, from `start` to its last."""

    token_ids: list[int]
    start: int
    # How many of the likeliest tokens to report beside each.
    top: int = 0
    scores: list[TokenScores] = field(default_factory=list)

    @property
    def position(self) -> int:
        """The next one whose logits are needed. Position i scores token i + 1."""
        return self.start - 1 + len(self.scores)

    @property
    def done(self) -> bool:
        return self.position == len(self.token_ids) - 1


@dataclass(eq=False, slots=True)
class Sequence:
    """What changes at every step is not here but in `RunningRows`."""

    variant: Variant
    # The prompt, then each generated token once the host has seen it.
    token_ids: list[int]
    prompt_len: int
    # With neither of these two, the sequence is only scored.
    completion: Completion | None = None
    pooling: Pooling | None = None
    token_type_ids: list[int] | None = None
    # Sequences share KV only if this is equal. It is unique to a request when prefix caching is
    # off, so that a request's samples still share their prompt.
    cache_scope: int = 0
    scoring: Scoring | None = None
    # Whether someone wants to hear of each token.
    streams: bool = False
    images: PromptImages | None = None

    # Its request's number, until a queue that cuts waves numbers it anew.
    arrival: int = -1
    # Held while the sequence runs.
    lease: Lease | None = None
    seat: int | None = None
    blocks: list[int] = field(default_factory=list)
    # One for each leading block that is full and can be found by others.
    block_hashes: list[bytes] = field(default_factory=list)
    rope_length: int = 0
    # Leading tokens whose KV was cached when it was admitted, be that of use or not.
    known_prefix: int = 0
    # Tokens before this one run on the base. 0 unless the adapter is an activated LoRA.
    active_from: int = field(init=False, default=0)
    # The first token whose state its pooling head reads, where there is a prefix cache.
    first_read: int = field(init=False, default=0)

    # Prompt tokens that the first admission found in the cache.
    cached_tokens: int | None = None
    # Of the weights that ran, as the runner reported it.
    digest: str | None = None
    pooled: PoolingOutput | None = None
    error: RequestError | None = None
    # Or cancelled. A step that was already under way may still compute it.
    finished: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.variant, Adapter):
            self.active_from = self.variant.active_from(self.token_ids)

    def step_end(self, stop: int) -> int:
        return self.images.step_end(stop) if self.images else stop

    @property
    def reusable_tokens(self) -> int:
        """How many may come from the prefix cache: those whose hidden state nothing needs."""
        if self.pooling is not None:
            return self.first_read
        if self.scoring is not None and not self.scoring.done:
            return self.scoring.position
        return len(self.token_ids) - 1


def int_array(lists: Iterable[list[int]]) -> np.ndarray:
    """int32, one list after another. `struct` reads a list several times as fast as numpy does."""
    packed = [struct.pack(f"{len(ids)}i", *ids) for ids in lists]
    return np.frombuffer(bytearray().join(packed), np.int32)
