"""The KV cache's blocks: who holds them, and which finished ones can be reused."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from raylora.engine.scheduling.sequence import Sequence


class BlockManager:
    """A full block is named by a hash of its tokens, all tokens before, and the weights used."""

    def __init__(self, count: int, block_size: int, max_idle: int) -> None:
        """Past `max_idle` cached blocks that nobody holds, those are reused before new ones.

        On CPU a block takes memory only once it is first written, so this bounds the memory.
        """
        self.count = count
        self.block_size = block_size
        # It seeds the hashes, so a new one hides every earlier block until that is reused.
        self.epoch = 0
        self._max_idle = max_idle
        self._untouched = 0
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        # Given up by `shrink`, and still held.
        self._leaving: set[int] = set()

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def _available(self) -> int:
        return self.count - self.used + len(self._leaving)

    def shrink(self, count: int) -> bool:
        """Give up the blocks from `count` on, for good. False while a sequence still holds one."""
        if count < self.count:
            for block in range(count, min(self.count, self._untouched)):
                self._idle.pop(block, None)
                if block in self._hash_of:
                    del self._by_hash[self._hash_of.pop(block)]
                if block in self._users:
                    self._leaving.add(block)
            self._free = [block for block in self._free if block < count]
            self.count = count
        return all(block < count for block in self._leaving)

    def open(self, sequence: Sequence, hashes: list[bytes], headroom: int) -> int | None:
        """Give a sequence these cached blocks and new ones: its cached tokens, or None."""
        shared = [self._by_hash[block_hash] for block_hash in hashes]
        already_held = sum(block in self._users for block in shared)
        needed = self._blocks_for(len(sequence.token_ids)) - already_held
        if needed + headroom > self._available:
            return None
        for block in shared:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        sequence.blocks, sequence.block_hashes = shared, hashes
        self.grow(sequence, len(sequence.token_ids))
        return len(hashes) * self.block_size

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for `tokens` in all, if there is any."""
        needed = self._blocks_for(tokens) - len(sequence.blocks)
        if needed > self._available:
            return False
        for _ in range(needed):
            sequence.blocks.append(self._take())
        return True

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Let others find the sequence's full blocks.

        That is safe as soon as they are scheduled, since a step writes all its KV before any of
        it is read. So rows that arrive together compute their common prefix once.
        """
        full = min(computed, len(sequence.token_ids)) // self.block_size
        hashes = sequence.block_hashes
        while len(hashes) < full:
            block = sequence.blocks[len(hashes)]
            hashes.append(self._next_hash(sequence, hashes))
            if block < self.count and self._by_hash.setdefault(hashes[-1], block) == block:
                self._hash_of[block] = hashes[-1]

    def close(self, sequence: Sequence) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(sequence.blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._leaving:
                    self._leaving.remove(block)
                elif block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._free.append(block)
        sequence.blocks, sequence.block_hashes = [], []

    def forget(self) -> None:
        """Empty the prefix cache. Every sequence must have been closed."""
        self._free.extend(self._idle)
        self._idle.clear()
        self._by_hash.clear()
        self._hash_of.clear()

    def cached_prefix(self, sequence: Sequence) -> list[bytes]:
        hashes: list[bytes] = []
        for _ in range(sequence.reusable_tokens // self.block_size):
            block_hash = self._next_hash(sequence, hashes)
            if block_hash not in self._by_hash:
                break
            hashes.append(block_hash)
        return hashes

    def _next_hash(self, sequence: Sequence, earlier: list[bytes]) -> bytes:
        assert sequence.lease is not None
        if earlier:
            parent = earlier[-1]
        else:
            salt = sequence.completion and sequence.completion.params.cache_salt
            parent = f"{sequence.cache_scope}/{sequence.rope_length}/{self.epoch}/{salt!r}".encode()
        # The blocks before an adapter's first token are the base's own.
        if len(earlier) == sequence.active_from // self.block_size:
            digest = sequence.lease.variant.digest
            parent += f"/{digest}/{sequence.active_from}".encode() if digest else b""
        start = len(earlier) * self.block_size
        tokens = array("i", sequence.token_ids[start : start + self.block_size])
        return blake2b(parent + tokens.tobytes(), digest_size=32).digest()

    def _take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._untouched < self.count and len(self._idle) <= self._max_idle:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
        self._users[block] = 1
        return block

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
