"""A streamed answer. Joined, its chunks are the answer that would have come whole."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from raylora.openai import answers
from raylora.openai.answers import Row
from raylora.openai.live_rows import Echo, generated_row
from raylora.openai.requests import CHAT
from raylora.outputs import CompletionOutput, RequestOutput


@dataclass(slots=True)
class _Sent:
    """How much of one choice the client has."""

    tokens: int = 0
    text: int = 0
    reasoning: int = 0
    # Of the next token in a completion's logprobs.
    offset: int = 0
    begun: bool = False
    ended: bool = False


class Chunks:
    """`columns` are those that `read_body` gave for the request."""

    def __init__(self, columns: Row, key: str, created: int, base_model: str) -> None:
        self._columns, self._base_model = columns, base_model
        self._is_chat = columns["url"] == CHAT
        self._heading = answers.heading(columns["url"], key, created)
        if self._is_chat:
            self._heading["object"] = "chat.completion.chunk"
        self._sent: dict[int, _Sent] = defaultdict(_Sent)
        self._prompt_tokens: dict[int, int] = {}
        self._generated_tokens = 0

    def of(self, input_index: int, output: RequestOutput, echo: Echo | None) -> Iterator[Row]:
        """A chunk for each of the input's samples that has news."""
        first = input_index * len(output.outputs)
        news = [new for each in output.outputs if (new := self._unsent(first, each))]
        row = self._columns | generated_row(replace(output, outputs=news), echo)
        self._heading |= answers.weights_used(row, self._base_model)
        self._prompt_tokens[input_index] = row["num_input_tokens"]
        for sample in row["outputs"]:
            sent = self._sent[index := first + sample["index"]]
            choice = answers.choice(row, sample)
            chunk = self._heading | {"choices": [choice]}
            if self._is_chat:
                choice["delta"] = _delta(choice.pop("message"), sent)
                chunk |= {} if sent.begun else answers.about_prompt(row)
            else:
                _shorten(choice, sent)
            choice["index"] = index
            sent.tokens += len(sample["token_ids"])
            self._generated_tokens += len(sample["token_ids"])
            sent.begun, sent.ended = True, sample["finish_reason"] is not None
            yield chunk

    def usage(self) -> Row:
        """So far."""
        return answers.usage(sum(self._prompt_tokens.values()), self._generated_tokens)

    def with_usage(self) -> Row:
        """The last chunk, for a request that asks for it."""
        return self._heading | {"choices": [], "usage": self.usage()}

    def _unsent(self, first: int, sample: CompletionOutput) -> CompletionOutput | None:
        """With only its new tokens, and all of its text."""
        sent = self._sent[first + sample.index]
        if sent.ended or (sent.tokens == len(sample.token_ids) and not sample.finished()):
            return None
        logprobs = sample.logprobs and sample.logprobs[sent.tokens :]
        return replace(sample, token_ids=sample.token_ids[sent.tokens :], logprobs=logprobs)


def _delta(message: Row, sent: _Sent) -> Row:
    delta: Row = {} if sent.begun else {"role": message["role"]}
    if (text := (message["content"] or "")[sent.text :]) or not sent.begun:
        delta["content"] = text
        sent.text += len(text)
    if reasoning := message.get("reasoning", "")[sent.reasoning :]:
        delta["reasoning"] = reasoning
        sent.reasoning += len(reasoning)
    if "tool_calls" in message:
        delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(message["tool_calls"])]
    return delta


def _shorten(choice: Row, sent: _Sent) -> None:
    choice["text"] = choice["text"][sent.text :]
    sent.text += len(choice["text"])
    if logprobs := choice["logprobs"]:
        logprobs["text_offset"] = [sent.offset + each for each in logprobs["text_offset"]]
        sent.offset += sum(map(len, logprobs["tokens"]))
    if sent.begun:
        choice.pop("prompt_token_ids", None)
