"""The scheduler's unit of work: one sample of a generation, or one prompt to pool."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raylora.adapters.adapter import Variant
    from raylora.adapters.pool import Lease


@dataclass(eq=False, slots=True)
class Sequence:
    variant: Variant
    # The prompt, then each generated token once the host has seen it.
    token_ids: list[int]
    prompt_len: int
    # The prompt and the most tokens that may follow it.
    max_length: int
    # Sequences share KV only if this is equal. It is unique to a request when prefix caching is
    # off, so that a request's samples still share their prompt.
    cache_scope: int = 0
    # Whether every prompt position must be computed, as prompt logprobs need.
    skips_cache: bool = False

    # Set by the waiting queue.
    arrival: int = -1
    # Held while the sequence runs.
    lease: Lease | None = None
    blocks: list[int] = field(default_factory=list)
    # One for each leading block that is full and can be found by others.
    block_hashes: list[bytes] = field(default_factory=list)
    rope_length: int = 0
    # Tokens whose KV is computed, or will be by steps already handed out.
    computed: int = 0
    # Prompt tokens that the first admission found in the cache.
    cached_tokens: int | None = None
    # Sampled tokens that only the device knows yet. They follow `token_ids`.
    unread: int = 0

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.unread

    @property
    def has_work(self) -> bool:
        """False once steps already handed out will finish it."""
        return self.computed < self.length and not (self.unread and self.length == self.max_length)
