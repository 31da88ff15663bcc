"""Which pooled prompts go through the KV cache, so that a prefix is computed once for them all."""

from collections import Counter
from collections.abc import Callable

from raylora.adapters.adapter import Variant
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.sequence import Sequence
from raylora.model.heads.head import PoolingHead

# Then all are forgotten, which costs at most some reuse.
_MAX_OPENINGS = 1 << 17


class SharedPrefixes:
    """Prompts that have nothing in common stay out of the cache, and so never touch its memory."""

    def __init__(
        self, blocks: BlockManager, head_of: Callable[[Variant], PoolingHead], pages_all: bool
    ) -> None:
        """With `pages_all` every prompt that fits goes through it, since graphs hold no other."""
        self.blocks = blocks
        self._head_of = head_of
        self._pages_all = pages_all
        # How many recent prompts began with each first block.
        self._openings: Counter[int] = Counter()

    def note(self, sequence: Sequence) -> None:
        """As it arrives."""
        assert sequence.pooling is not None
        head = self._head_of(sequence.variant)
        sequence.first_read = head.first_read(sequence.token_ids, sequence.pooling)
        if not self._pages_all and sequence.first_read >= self.blocks.block_size:
            if len(self._openings) >= _MAX_OPENINGS:
                self._openings.clear()
            self._openings[self._opening(sequence)] += 1

    def wants(self, sequence: Sequence) -> bool:
        if sequence.prompt_len > self.blocks.count * self.blocks.block_size:
            return False
        return self._pages_all or self._openings.get(self._opening(sequence), 0) > 1

    def open(self, sequence: Sequence, room: float) -> int | None:
        """Gives it blocks, unless they run out or it has over `room` tokens to compute.

        Returns how many of its tokens are cached, by earlier steps or by this one.
        """
        blocks = self.blocks
        hashes = blocks.cached_prefix(sequence)
        if sequence.prompt_len - len(hashes) * blocks.block_size > room:
            return None
        cached = blocks.open(sequence, hashes, headroom=0)
        if cached is not None:
            blocks.publish(sequence, sequence.prompt_len)
        return cached

    def _opening(self, sequence: Sequence) -> int:
        return hash((sequence.variant.digest, *sequence.token_ids[: self.blocks.block_size]))
