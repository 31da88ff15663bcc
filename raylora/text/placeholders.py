"""The tokens that stand for a prompt's images, in place of the one placeholder that each has."""

from collections.abc import Sequence
from typing import NamedTuple

from raylora.errors import RequestError
from raylora.text.chat import ChatTemplate
from raylora.text.tokenizer import Tokenizer


class Placeholders(NamedTuple):
    token: str
    # For each image in order, the text that the model's processor puts in that token's place.
    replacements: Sequence[str]
    # The token that features stand in, and how many of it the images have in all.
    feature_id: int
    features: int
    # The chat template of the model's processor, where that is to be used for the tokenizer's.
    template: ChatTemplate

    def expand(self, text: str, what: str) -> str:
        """As text, since the tokenizer may join an image's line breaks with those beside it."""
        first, *rest = text.split(self.token)
        self._check_count(len(rest), what)
        return first + "".join(map(str.__add__, self.replacements, rest))

    def expand_ids(self, ids: list[int], tokenizer: Tokenizer) -> list[int]:
        """Those that transformers' processor gave stay as they are."""
        if ids.count(self.feature_id) == self.features:
            return ids
        placeholder = tokenizer.added_ids.get(self.token)
        self._check_count(sum(token == placeholder for token in ids), "prompt_token_ids")
        own = (tokenizer.encode(text, None, False).ids for text in self.replacements)
        return [new for old in ids for new in (next(own) if old == placeholder else (old,))]

    def _check_count(self, count: int, what: str) -> None:
        if count != len(self.replacements):
            raise RequestError(
                f"there are {len(self.replacements)} image(s), and {what} has {count} of the "
                f"placeholder {self.token!r}; each image needs exactly one, which a chat template "
                "must write for an image part and the row's own text must not repeat"
            )
