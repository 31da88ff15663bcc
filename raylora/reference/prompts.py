"""A row's tokens, from transformers' own tokenizer by the rules of docs/generation.md."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from raylora.reference.chat import Chat
from raylora.reference.rows import Row


class Scored(NamedTuple):
    token_ids: list[int]
    # The tokens from here on are scored.
    start: int


@dataclass(frozen=True)
class Pixels:
    """What a processor made of a row's images."""

    tensors: dict[str, torch.Tensor]
    # The token whose places the images' features take, and how many of them there are.
    token_id: int
    count: int
    # The model's inputs that mark those places. They switch on M-RoPE or two-way attention.
    marks: list[str]

    def inputs(self, ids: torch.Tensor, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        moved = {
            name: tensor.to(ids.device, dtype if tensor.is_floating_point() else None)
            for name, tensor in self.tensors.items()
        }
        return moved | dict.fromkeys(self.marks, (ids == self.token_id).long())


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    token_type_ids: list[int] | None = None
    # How many of the tokens are a sentence-transformers prompt, which pooling may leave out.
    prompt_length: int | None = None
    # The parts of the row that its chat template did not write.
    left_out: list[str] = field(default_factory=list)
    # For a likelihood: its completion if it has one, and its choices.
    completions: list[Scored] = field(default_factory=list)
    choices: list[Scored] = field(default_factory=list)
    # For one text: each token's characters in it.
    offsets: list[tuple[int, int]] | None = None
    pixels: Pixels | None = None


@dataclass(frozen=True)
class Truncation:
    strategy: str
    limit: int
    # None: the tokenizer's own.
    side: str | None

    @classmethod
    def read(
        cls, options: Mapping[str, Any], max_len: int, unasked: bool, generating: bool
    ) -> "Truncation":
        lengths = [
            options[key] for key in ("max_length", "truncate_prompt_tokens") if key in options
        ]
        strategy = options.get("truncation", unasked or bool(lengths))
        if not isinstance(strategy, str):
            strategy = "longest_first" if strategy else "do_not_truncate"
        limit = int(min([max_len, *(length for length in lengths if length > 0)]))
        return cls(strategy, limit, options.get("truncation_side", "left" if generating else None))

    def cuts(self, token_ids: list[int]) -> bool:
        return self.strategy != "do_not_truncate" and len(token_ids) > self.limit

    def apply(self, token_ids: list[int], opening: int = 0, closing: int = 0) -> list[int]:
        """So many tokens at each end stay, whichever side is cut."""
        if not self.cuts(token_ids):
            return token_ids
        end, room = len(token_ids) - closing, self.limit - opening - closing
        start = end - room if self.side == "left" else opening
        return token_ids[:opening] + token_ids[start : start + room] + token_ids[end:]


def encode_row(
    tokenizer: Any, row: Row, cut: Truncation, eos_token_ids: Collection[int] | None
) -> Prompt:
    """`tokenizer` may be None for token ids. `eos_token_ids` is None unless the row generates."""
    generating, eos = eos_token_ids is not None, eos_token_ids or ()
    special = row.tokenization_kwargs.get("add_special_tokens", row.messages is None)
    if cut.side is None and tokenizer is not None:
        cut = replace(cut, side=tokenizer.truncation_side)
    if row.token_ids is not None:
        closed = not generating and row.token_ids[-1:] == _closing(tokenizer)
        return Prompt(cut.apply(row.token_ids, closing=closed))
    if row.messages is None:
        return _encode_texts(tokenizer, row.texts, special, cut, eos)
    chat = Chat(tokenizer, row.messages, row.chat_template_kwargs, generating)
    if special:
        prompt = _encode_texts(tokenizer, (chat.text,), True, cut, eos)
    else:
        token_ids = chat.token_ids()
        prompt = Prompt(cut.apply(token_ids, opening=token_ids[0] == tokenizer.bos_token_id))
    return replace(prompt, left_out=list(chat.left_out()), offsets=None)


def _encode_texts(
    tokenizer: Any, texts: tuple[str, ...], special: bool, cut: Truncation, eos: Collection[int]
) -> Prompt:
    def encode(**truncation: Any) -> Prompt:
        encoded = tokenizer(
            *texts,
            add_special_tokens=special,
            return_special_tokens_mask=True,
            return_offsets_mapping=tokenizer.is_fast and len(texts) == 1,
            **truncation,
        )
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        # An encoder's first token is its CLS, which is added whatever the text holds.
        doubled = added[0] and ids[:2] == [tokenizer.bos_token_id] * 2 and not tokenizer.cls_token
        closed = added[-1] and ids[-1] in eos
        kept = slice(bool(doubled), len(ids) - bool(closed))
        types, offsets = encoded.get("token_type_ids"), encoded.get("offset_mapping")
        return Prompt(ids[kept], types and types[kept], offsets=offsets and offsets[kept])

    prompt = encode(truncation=False, verbose=False)
    if not cut.cuts(prompt.token_ids):
        return prompt
    with truncating(tokenizer, cut.side):
        # The tokenizer also counts the two tokens that `encode` may then take off.
        attempts = (encode(truncation=cut.strategy, max_length=cut.limit + n) for n in (2, 1))
        fitting = (each for each in attempts if not cut.cuts(each.token_ids))
        return next(fitting, None) or encode(truncation=cut.strategy, max_length=cut.limit)


@contextmanager
def truncating(tokenizer: Any, side: str | None) -> Iterator[None]:
    own = tokenizer.truncation_side
    tokenizer.truncation_side = side or own
    try:
        yield
    finally:
        tokenizer.truncation_side = own


def _closing(tokenizer: Any) -> list[int] | None:
    """The token that the tokenizer ends every text with, which a head may have learnt to read."""
    if tokenizer is None:
        return None
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][-1:] if encoded["special_tokens_mask"][-1] else None
