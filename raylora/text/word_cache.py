"""Remembers each word's tokens, for a tokenizer whose words are tokenised each by itself.

BERT's kind is one. It keeps no such cache, as BPE does, and takes longer over a text than a GPU
takes to embed it.
"""

from itertools import chain
from typing import Any, Self

# Then all are forgotten. A full cache takes about 15 MB.
_MAX_WORDS = 1 << 16
# A longer one, such as an address or a sentence of Chinese, is unlikely to come again.
_MAX_WORD_CHARS = 32
# A normalizer, a pre-tokenizer and a model that never look across a space.
_BY_WORDS = {(first, "BertPreTokenizer", "WordPiece") for first in ("BertNormalizer", "NoneType")}


class WordCache:
    """Thread-safe."""

    def __init__(self, backend: Any, opening: list[int], closing: list[int]) -> None:
        self._backend = backend
        self._opening, self._closing = opening, closing
        self._known: dict[str, Any] = {}

    @classmethod
    def of(cls, backend: Any) -> Self | None:
        """None unless nothing in the tokenizer can reach across a space."""
        parts = backend.normalizer, backend.pre_tokenizer, backend.model
        added = (token.content for token in backend.get_added_tokens_decoder().values())
        if tuple(type(part).__name__ for part in parts) not in _BY_WORDS or not all(
            text.isascii() and text.isprintable() and " " not in text for text in added
        ):
            return None
        probe, word = backend.encode("a"), backend.encode("a", add_special_tokens=False).ids
        mask = probe.special_tokens_mask
        if len(word) != 1 or mask.count(0) != 1:
            return None
        return cls(backend, probe.ids[: mask.index(0)], probe.ids[mask.index(0) + 1 :])

    def added_mask(self, length: int, add_special_tokens: bool) -> list[int]:
        """The `special_tokens_mask` of a result of this length."""
        ends = (len(self._opening), len(self._closing)) if add_special_tokens else (0, 0)
        return [1] * ends[0] + [0] * (length - sum(ends)) + [1] * ends[1]

    def encode_each(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """As the tokenizer would. Words that are new go to it in one call."""
        if len(known := self._known) > _MAX_WORDS:
            known = self._known = {}
        split = [text.split(" ") for text in texts]
        tokens: dict[str, Any] = {word: known.get(word) for word in set(chain.from_iterable(split))}
        if new := [word for word, ids in tokens.items() if ids is None]:
            encodings = self._backend.encode_batch_fast(new, add_special_tokens=False)
            for word, encoding in zip(new, encodings, strict=True):
                tokens[word] = tuple(encoding.ids)
                if len(word) <= _MAX_WORD_CHARS:
                    known[word] = tokens[word]
        opening, closing = (self._opening, self._closing) if add_special_tokens else ([], [])
        look_up = tokens.__getitem__
        return [[*opening, *chain.from_iterable(map(look_up, words)), *closing] for words in split]
