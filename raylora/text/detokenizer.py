"""Turns generated tokens into text, and finds stop strings in it."""

from collections.abc import Sequence

from raylora.params import SamplingParams
from raylora.text.tokenizer import UNFINISHED, Tokenizer

_MAX_CHARACTER_BYTES = 4


def detokenize(tokenizer: Tokenizer, token_ids: Sequence[int], params: SamplingParams) -> str:
    text = tokenizer.decode(token_ids, params.skip_special_tokens)
    # With byte fallback, one stray byte voids the whole run of byte tokens around it.
    spoiled = tokenizer.has_byte_fallback and UNFINISHED in text
    if not spoiled and not _joins_added_tokens(params):
        return text
    stream = TextStream(tokenizer, params)
    return "".join(map(stream.push, token_ids)) + stream.unsettled


def _joins_added_tokens(params: SamplingParams) -> bool:
    return not params.skip_special_tokens and not params.spaces_between_special_tokens


class TextStream:
    """Decodes a token at a time, at a cost that does not grow with the text."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._skip = params.skip_special_tokens
        self._joined = tokenizer.added_tokens if _joins_added_tokens(params) else {}
        self._previous = -1
        self._pending: list[int] = []
        # The text of the pending tokens, which later tokens may still change.
        self.unsettled = ""

    def push(self, token_id: int) -> str:
        """The text that this token settles."""
        previous, self._previous = self._previous, token_id
        if token_id in self._joined and previous in self._joined and not self._pending:
            return self._joined[token_id]
        self._pending.append(token_id)
        text = self._tokenizer.decode(self._pending, self._skip)
        if not text.endswith(UNFINISHED):
            self._pending, self.unsettled = [], ""
            return text
        self.unsettled = text
        if len(self._pending) > 2 * _MAX_CHARACTER_BYTES:
            head = self._pending[:-_MAX_CHARACTER_BYTES]
            tail = self._pending[-_MAX_CHARACTER_BYTES:]
            settled, rest = (self._tokenizer.decode(ids, self._skip) for ids in (head, tail))
            if settled + rest == text:
                self._pending, self.unsettled = tail, rest
                return settled
        return ""


class StopStrings:
    """Watches one sample's text for its stop strings, wherever token boundaries fall."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._params = params
        self._stream = TextStream(tokenizer, params)
        self._longest = max(map(len, params.stop))
        self._pieces: list[str] = []
        # The end of the settled text, as far back as a stop string could begin.
        self._tail = ""
        # How much of the unsettled text has been searched.
        self._searched = 0
        # Once a stop string is found: the sample's text, cut there.
        self.text: str | None = None

    def push(self, token_id: int, may_stop: bool) -> str | None:
        """The stop string that this token completes, if any: of several, the first to end."""
        settled = self._stream.push(token_id)
        # One token can hold a stop string and the first byte of the next character.
        ahead = self._stream.unsettled.rstrip(UNFINISHED)
        window = self._tail + settled + ahead
        old = len(self._tail) + self._searched
        found = [
            (start + len(stop), start, stop)
            for stop in (self._params.stop if may_stop else ())
            if (start := window.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found:
            end, start, stop = min(found)
            text = "".join(self._pieces) + settled + ahead
            cut = end if self._params.include_stop_str_in_output else start
            self.text = text[: len(text) - len(window) + cut]
            return stop
        self._pieces.append(settled)
        self._tail = (self._tail + settled)[-self._longest :]
        self._searched = len(ahead)
        return None
