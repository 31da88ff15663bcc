"""One tokenizer, used with no padding, no truncation and no state that a call could change."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from raylora.attempts import Attempt, attempt_each
from raylora.text.word_cache import WordCache

# What a tokenizer gives for the bytes of an unfinished character.
UNFINISHED = "\ufffd"
# How a byte-level vocabulary spells each byte.
_BYTES = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
# More text is worth handing the GIL to the stepping thread while it is encoded.
_LONG_TEXT_CHARS = 2000
# Each with the second text of its pair, or None.
Texts = Sequence[tuple[str, str | None]]


class Tokens(NamedTuple):
    ids: list[int]
    # The tokenizer's own record, for a pair's `type_ids` and for offsets. None from a `WordCache`.
    details: Any


class Tokenizer:
    """Wraps a transformers tokenizer, and calls its Rust backend directly where it has one."""

    def __init__(self, tokenizer: Any) -> None:
        self.hf = tokenizer
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend is not None:
            self.backend.no_padding()
            self.backend.no_truncation()
            self.backend.encode_special_tokens = tokenizer.split_special_tokens
        self.bos_id: int | None = tokenizer.bos_token_id
        self.eos_id: int | None = tokenizer.eos_token_id
        self.pad_id: int | None = tokenizer.pad_token_id
        self.has_token_types = "token_type_ids" in tokenizer.model_input_names
        self.special_tokens: dict[str, Any] = tokenizer.special_tokens_map
        # Whether control tokens in a chat's own text are to be read as plain text.
        self.sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        self.added_tokens = {i: str(token) for i, token in tokenizer.added_tokens_decoder.items()}
        self.added_ids = {text: i for i, text in self.added_tokens.items()}
        # Those that `skip_special_tokens` leaves out.
        self.special_ids = frozenset(
            i for i, token in tokenizer.added_tokens_decoder.items() if token.special
        )

        probe = self.encode("a", None, True)
        added = probe.details.special_tokens_mask
        # An encoder's <s> is its CLS token, which is pooled, and is added whatever the text holds.
        self.adds_bos = (
            added[:1] == [1] and probe.ids[0] == self.bos_id and tokenizer.cls_token is None
        )
        self.closing_id = probe.ids[-1] if added[-1:] == [1] and 0 in added else None
        self._anchor = self.encode("a", None, False).ids
        self._anchor_chars = {skip: len(self._decode(self._anchor, skip)) for skip in (False, True)}
        self.has_byte_fallback = (
            self.backend is not None and self.backend.token_to_id("<0x80>") is not None
        )
        self._words = None if self.backend is None else WordCache.of(self.backend)
        self._token_texts: dict[int, str] = {}

    @cached_property
    def digest(self) -> bytes:
        """Equal for two tokenizers that encode, decode and fill in templates alike."""
        tokenizer = self.hf
        model = self.backend.to_str() if self.backend is not None else id(self)
        settings = (
            sorted(self.special_tokens.items()),
            tokenizer.split_special_tokens,
            tokenizer.truncation_side,
            self.sanitizes,
            self.has_token_types,
        )
        return hashlib.sha256(f"{model}{settings}".encode()).digest()

    def encode(
        self, text: str, pair: str | None, add_special_tokens: bool, offsets: bool = False
    ) -> Tokens:
        """With `offsets`, `details.offsets` has each token's characters, or is None."""
        if self.backend is None:
            encoded = self.hf(
                text,
                pair,
                add_special_tokens=add_special_tokens,
                return_token_type_ids=True,
                return_special_tokens_mask=True,
                verbose=False,
            )
            details = SimpleNamespace(**encoded, type_ids=encoded["token_type_ids"], offsets=None)
            return Tokens(encoded["input_ids"], details)
        if _is_long([(text, pair)]):
            return self._encode_batch([(text, pair)], add_special_tokens, offsets)[0]
        encoding = self.backend.encode(text, pair, add_special_tokens=add_special_tokens)
        return Tokens(encoding.ids, encoding)

    def encode_each(
        self, texts: Texts, add_special_tokens: bool, offsets: bool
    ) -> Sequence[Attempt[Tokens]]:
        with suppress(BaseException):  # Tried alone, the text that is to blame stands out.
            if self._words and not offsets and all(pair is None for _, pair in texts):
                rows = self._words.encode_each([text for text, _ in texts], add_special_tokens)
                return [Tokens(ids, None) for ids in rows]
            if self.backend is not None and _is_long(texts):
                return self._encode_batch(texts, add_special_tokens, offsets)
        encode = partial(self.encode, add_special_tokens=add_special_tokens, offsets=offsets)
        return attempt_each(encode, *zip(*texts, strict=True))

    def added_mask(self, tokens: Tokens, add_special_tokens: bool) -> list[int]:
        """1 for each token that the tokenizer put around the text."""
        if tokens.details is None and self._words:
            return self._words.added_mask(len(tokens.ids), add_special_tokens)
        return tokens.details.special_tokens_mask

    def _encode_batch(self, texts: Texts, add_special_tokens: bool, offsets: bool) -> list[Tokens]:
        assert self.backend is not None
        encode = self.backend.encode_batch if offsets else self.backend.encode_batch_fast
        inputs = [text if pair is None else (text, pair) for text, pair in texts]
        encodings = encode(inputs, add_special_tokens=add_special_tokens)
        return [Tokens(encoding.ids, encoding) for encoding in encodings]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        """The text that these tokens add to earlier text.

        SentencePiece drops the space that opens a sequence, so they are decoded behind an anchor.
        """
        text = self._decode([*self._anchor, *token_ids], skip_special_tokens)
        return text[self._anchor_chars[skip_special_tokens] :]

    def decode_token(self, token_id: int) -> str:
        text = self._token_texts.get(token_id)
        if text is None:
            text = self._token_texts[token_id] = self.decode([token_id], False)
        return text

    def partial_bytes(self, token_id: int) -> bytes | None:
        """The bytes of a token whose text has UNFINISHED, if the vocabulary spells them."""
        piece = self.hf.convert_ids_to_tokens(token_id)
        if self.has_byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTES.__getitem__, piece)) if _BYTES.keys() >= set(piece) else None

    def _decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if self.backend is not None:
            return self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        # A model's embedding table is often padded past its tokenizer.
        size = len(self.hf)
        return self.hf.decode(
            [token_id for token_id in token_ids if token_id < size],
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )


def _is_long(texts: Texts) -> bool:
    return sum(len(text) + len(pair or "") for text, pair in texts) >= _LONG_TEXT_CHARS
