"""The KV cache's blocks: who holds them, and which finished ones can be reused."""

from collections import OrderedDict
from collections.abc import Iterator
from hashlib import sha256
from itertools import takewhile
from struct import Struct

from raylora.engine.scheduling.sequence import Sequence


class BlockManager:
    """A full block is named by a hash of its tokens and images, all before, and the weights."""

    def __init__(self, count: int, block_size: int, max_idle: int) -> None:
        """Once `max_idle` blocks have been written, cached ones are reused before new ones.

        On CPU a block takes memory only once it is first written, so this bounds the memory.
        """
        self.count = count
        self.block_size = block_size
        # It seeds the hashes, so a new one hides every earlier block until that is reused.
        self.epoch = 0
        self._max_idle = max_idle
        self._pack = Struct(f"{block_size}i").pack
        self._untouched = 0
        self._free: list[int] = []
        # Each with the digest of the last sequence that held it.
        self._idle: OrderedDict[int, str | None] = OrderedDict()
        self._users: dict[int, int] = {}
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        # Given up by `shrink`, and still held.
        self._leaving: set[int] = set()

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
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
        if needed + headroom > self.available:
            return None
        for block in shared:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        new = self.take(self._blocks_for(len(sequence.token_ids)) - len(shared))
        sequence.blocks, sequence.block_hashes = shared + new, hashes
        return len(hashes) * self.block_size

    def take(self, count: int) -> list[int]:
        """At most as many as are `available`, for the caller to add to sequences' blocks."""
        kept = max(len(self._free) - count, 0)
        taken = self._free[kept:]
        del self._free[kept:]
        if lacking := count - len(taken):
            first = self._untouched
            new = max(lacking - len(self._idle), self._max_idle - first)
            self._untouched += max(min(new, lacking, self.count - first), 0)
            taken += range(first, self._untouched)
            for _ in range(count - len(taken)):
                block, _ = self._idle.popitem(last=False)
                del self._by_hash[self._hash_of.pop(block)]
                taken.append(block)
        self._users.update(dict.fromkeys(taken, 1))
        return taken

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Let others find the sequence's full blocks.

        That is safe as soon as they are scheduled, since a step writes all its KV before any of
        it is read. So rows that arrive together compute their common prefix once.
        """
        full = min(computed, len(sequence.token_ids)) // self.block_size
        first = len(sequence.block_hashes)
        hashes = [*self._hashes(sequence, sequence.block_hashes, full)]
        sequence.block_hashes += hashes
        for block, block_hash in zip(sequence.blocks[first:full], hashes, strict=True):
            if block < self.count and self._by_hash.setdefault(block_hash, block) == block:
                self._hash_of[block] = block_hash

    def close(self, sequence: Sequence) -> None:
        digest = sequence.variant.digest
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(sequence.blocks):
            if (users := self._users.pop(block)) > 1:
                self._users[block] = users - 1
            elif block in self._hash_of:
                self._idle[block] = digest
            elif block in self._leaving:
                self._leaving.remove(block)
            else:
                self._free.append(block)
        sequence.blocks, sequence.block_hashes = [], []

    def discard(self, digest: str) -> list[bytes]:
        """Frees the blocks that an adapter's sequences left, and returns their hashes."""
        blocks = [block for block, last in self._idle.items() if last == digest]
        hashes = [self._hash_of.pop(block) for block in blocks]
        for block, block_hash in zip(blocks, hashes, strict=True):
            del self._idle[block], self._by_hash[block_hash]
        self._free += blocks
        return hashes

    def forget(self) -> None:
        """Empty the prefix cache. Every sequence must have been closed."""
        self._free.extend(self._idle)
        self._idle.clear()
        self._by_hash.clear()
        self._hash_of.clear()

    def cached_prefix(self, sequence: Sequence) -> list[bytes]:
        hashes = self._hashes(sequence, [], sequence.reusable_tokens // self.block_size)
        return [*takewhile(self._by_hash.__contains__, hashes)]

    def _hashes(self, sequence: Sequence, earlier: list[bytes], stop: int) -> Iterator[bytes]:
        """Those of its blocks that come after the `earlier` ones, and before block `stop`."""
        assert sequence.lease is not None
        if earlier:
            parent = earlier[-1]
        else:
            salt = sequence.completion and sequence.completion.params.cache_salt
            parent = f"{sequence.cache_scope}/{sequence.rope_length}/{self.epoch}/{salt!r}".encode()
        size, pack, token_ids = self.block_size, self._pack, sequence.token_ids
        images = sequence.images.keys.items() if sequence.images else ()
        for index in range(len(earlier), stop):
            # Every image has the same tokens, so its key joins the block that it starts in.
            for start, key in images:
                parent += key if start // size == index else b""
            # The blocks before an adapter's first token are the base's own.
            if index == sequence.active_from // self.block_size:
                digest = sequence.lease.variant.digest
                parent += f"/{digest}/{sequence.active_from}".encode() if digest else b""
            parent = sha256(parent + pack(*token_ids[index * size : (index + 1) * size])).digest()
            yield parent

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
