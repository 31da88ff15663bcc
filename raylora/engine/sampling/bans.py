"""The tokens that `bad_words` and `allowed_token_ids` rule out."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from raylora.errors import RequestError
from raylora.text.tokenizer import Tokenizer
from raylora.values import shown


class BadWords:
    """A word's last token is banned wherever the output ends with its other tokens."""

    def __init__(self, words: Sequence[str], tokenizer: Tokenizer, vocab_size: int) -> None:
        self.key = tuple(words), vocab_size
        self._always: set[int] = set()
        # The longer words, by their last token but one.
        self._after: dict[int, list[list[int]]] = {}
        for word in words:
            for ids in _spellings(word, tokenizer):
                if max(ids) >= vocab_size:  # With no embedding, it cannot be generated.
                    continue
                if len(ids) == 1:
                    self._always.add(ids[0])
                else:
                    self._after.setdefault(ids[-2], []).append(ids)
        self.needs_history = bool(self._after)

    def banned_after(self, output: list[int]) -> set[int]:
        near = self._after.get(output[-1], ()) if output else ()
        return self._always | {ids[-1] for ids in near if output[1 - len(ids) :] == ids[:-1]}


# A request's samples, and most jobs' rows, ask for the same words one after another.
_latest: WeakKeyDictionary[Tokenizer, BadWords] = WeakKeyDictionary()


def bad_words(words: Sequence[str], tokenizer: Tokenizer, vocab_size: int) -> BadWords:
    known = _latest.get(tokenizer)
    if known is None or known.key != (tuple(words), vocab_size):
        known = _latest[tokenizer] = BadWords(words, tokenizer, vocab_size)
    return known


def _spellings(word: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """As vLLM has them: bare, and after a space if that takes as many tokens."""
    bare, spaced = (tokenizer.encode(gap + word.lstrip(), None, False).ids for gap in ("", " "))
    if not bare:
        raise RequestError(f"bad_words has {shown(word)}, which makes no token")
    yield bare
    if len(spaced) == len(bare) and spaced[0] != bare[0]:
        yield spaced


@lru_cache(16)
def token_mask(token_ids: tuple[int, ...]) -> np.ndarray:
    """A row of `TokenMasks`, as far as its last set bit. Samples share it."""
    bits = np.zeros(max(token_ids) + 1, bool)
    bits[list(token_ids)] = True
    return np.packbits(bits, bitorder="little")
