"""Splits a sample into reasoning, tool calls and content, and enforces a call where asked."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raylora.errors import RequestError
from raylora.outputs import CompletionOutput
from raylora.params import SamplingParams, StructuredOutputsParams
from raylora.requests import Prompt
from raylora.text.call_formats import CALL_MARKERS, Call, CallFormat, call_format, find_calls
from raylora.text.detokenizer import detokenize
from raylora.text.grammar import TOOL_GRAMMAR
from raylora.text.lark import BLANKS, Lark
from raylora.text.prompt_encoder import EncodedChat, EncodedPrompt
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.templates import Response
from raylora.text.tokenizer import UNFINISHED, Tokenizer
from raylora.text.tools import Function, ToolChoice, functions_of, read_tool_choice
from raylora.values import as_dict

_THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_MARKERS = (*CALL_MARKERS, *(marker for pair in _THINKING for marker in pair))
_ANY_MARKER = re.compile("|".join(map(re.escape, _MARKERS)))
_MARKER_STARTS = tuple({marker[:end] for marker in _MARKERS for end in range(1, len(marker))})
# Enough of a prompt's end to hold a marker and the blanks after it.
_TAIL_TOKENS, _TAIL_CHARS = 16, 64
# Enough to hold the start of the assistant's turn.
_PREFIX_TOKENS = 512
_OPEN_SCHEMA_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
_AUTO = ToolChoice()
_WITH_SPECIAL_TOKENS = SamplingParams(skip_special_tokens=False)

# The content, the reasoning and the calls.
Parts = tuple[str, str, Sequence[Call]]


class ReplyReader:
    """For the samples of one request. `params` are what they are to be generated with."""

    def __init__(
        self,
        processor: PromptProcessor,
        prompt: Prompt,
        encoded: EncodedPrompt,
        params: SamplingParams,
    ) -> None:
        self._processor, self._prompt, self.params = processor, encoded, params
        self._chat = chat = encoded.chat if isinstance(encoded, EncodedChat) else None
        functions = functions_of(chat.variables.get("tools")) if chat else []
        given = prompt.get("tool_choice") if isinstance(prompt, Mapping) else None
        self._choice = choice = _AUTO if given is None else read_tool_choice(given, functions)
        self._functions = [] if choice.mode == "none" else functions
        self._format = call_format(chat.template) if chat else None
        # A format that the chat template shows comes first: a saved one may be another model's.
        self._saved = processor.response_template if chat and not self._format else None
        if choice.mode == "required":
            self.params = replace(params, structured_outputs=self._constraint())
        elif self._functions and not self._format and not self._saved:
            processor.shared.warn(
                "the chat template writes tool calls in no format that raylora knows, so calls "
                "stay in the text; save a response_template with the tokenizer to have them read"
            )

    def read(self, sample: CompletionOutput) -> CompletionOutput:
        """Fills in a sample's parts."""
        tokenizer = self._processor.tokenizer
        if tokenizer is None or not self.params.detokenize:
            return sample
        if sample.finish_reason is None:
            # A saved format reads only a whole reply.
            if self._chat and sample.token_ids and not self._saved:
                sample.settled = self._settled(sample, tokenizer)
            return sample
        parts = self._by_saved_format(sample, tokenizer) or self._by_markers(sample, tokenizer)
        if parts is not None:
            sample.content, reasoning, calls = parts
            sample.reasoning = reasoning or None
            sample.tool_calls = self._as_openai(calls, sample) if calls else None
        return sample

    def _constraint(self) -> StructuredOutputsParams:
        if self.params.structured_outputs is not None:
            raise RequestError(
                "tool_choice asks for a call, and structured_outputs (or response_format) for "
                "another output; give one of them"
            )
        if self._format is None or self._chat is None:
            raise RequestError(
                "tool_choice cannot be enforced: the chat template writes tool calls in no format "
                "that raylora knows (Hermes and Qwen, Llama 3, Mistral); use 'auto'"
            )
        schemas: dict[str, Any] = {}
        for function in self._functions:
            name, schema = function["name"], _enforced(function)
            is_chosen = self._choice.names is None or name in self._choice.names
            if is_chosen and schemas.setdefault(name, schema) != schema:
                raise RequestError(f"tools has two different functions named {name!r}")
        tokenizer = self._processor.require_tokenizer("tool_choice")
        lark, tail = Lark(tokenizer), self._tail(tokenizer)
        start = self._format.grammar(lark, schemas, self._choice.parallel)
        for opening, closing in _THINKING:
            if self._is_open(opening, closing, tail):
                start = f"{lark.until(closing)} {BLANKS} {start}"
            elif closing in self._chat.template and not tail.endswith(closing):
                start = f"({lark.marker(opening)} {lark.until(closing)} {BLANKS})? {start}"
        try:
            return StructuredOutputsParams(grammar=TOOL_GRAMMAR + lark.text(start))
        except RequestError as error:
            raise RequestError(f"tool_choice cannot be enforced: its {error}") from None

    def _tail(self, tokenizer: Tokenizer) -> str:
        text = self._prompt.text or tokenizer.decode(self._prompt.token_ids[-_TAIL_TOKENS:], False)
        return text[-_TAIL_CHARS:].rstrip()

    def _is_open(self, opening: str, closing: str, tail: str) -> bool:
        """Whether the prompt ends inside reasoning. An earlier turn's marker opens nothing."""
        chat = self._chat
        if chat and chat.variables.get("continue_final_message"):
            begun = chat.turns[-1]["content"]
            return begun.lstrip().startswith(opening) and closing not in begun
        return tail.endswith(opening)

    def _by_markers(self, sample: CompletionOutput, tokenizer: Tokenizer) -> Parts | None:
        reasoning, text = self._split(self._marked_text(sample, tokenizer), tokenizer)
        calls: Sequence[Call] = ()
        if self._functions and self._format:
            schemas = {each["name"]: _parameters(each) for each in self._functions}
            ended = sample.finish_reason == "stop"
            calls, text = find_calls(self._format, text, schemas, ended, self._choice.parallel)
        if reasoning is None and not calls:
            return None
        return text.strip(), (reasoning or "").strip(), calls

    def _split(self, text: str, tokenizer: Tokenizer) -> tuple[str | None, str]:
        """The reasoning, if the reply begins with any, and the rest."""
        tail = self._tail(tokenizer)
        for opening, closing in _THINKING:
            if text.lstrip().startswith(opening) or self._is_open(opening, closing, tail):
                reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
                return reasoning, rest
        return None, text

    def _settled(self, sample: CompletionOutput, tokenizer: Tokenizer) -> tuple[str, str]:
        """Holds back whatever the rest of the sample could turn into a marker, or strip."""
        text = self._marked_text(sample, tokenizer)
        if text != sample.text:
            held = max(map(len, self.params.stop), default=1) - 1
            text = text.rstrip(UNFINISHED)
            text = text[: max(0, len(text) - held)]
        if text.endswith(_MARKER_STARTS):
            text = text[: max(text.rfind("<"), text.rfind("["))]
        reasoning, text = self._split(text, tokenizer)
        form = self._format if self._functions else None
        if form and (text.lstrip()[:1] == "{" or (reasoning is None and text[:1].isspace())):
            text = ""
        text = _ANY_MARKER.split(text, maxsplit=1)[0]
        if reasoning is None:
            # With no call, the content is the sample's own text, where a stop string may cut it.
            return text[: len(sample.text)].rstrip(), ""
        return text.strip(), reasoning.strip()

    def _marked_text(self, sample: CompletionOutput, tokenizer: Tokenizer) -> str:
        """The sample's text, with the markers that `skip_special_tokens` took out of it."""
        hidden = tokenizer.special_ids
        markers = hidden.intersection(map(tokenizer.added_ids.get, _MARKERS))
        if not markers or markers.isdisjoint(sample.token_ids):
            return sample.text
        kept = (i for i in self._written(sample) if i in markers or i not in hidden)
        return self._decoded(list(kept), sample, tokenizer)

    def _written(self, sample: CompletionOutput) -> list[int]:
        """Without the EOS or stop token that ended it."""
        ids = sample.token_ids
        ended = ids[-1] in self._processor.eos_token_ids or ids[-1] == sample.stop_reason
        return ids[:-1] if ended else ids

    def _decoded(self, token_ids: list[int], sample: CompletionOutput, tokenizer: Tokenizer) -> str:
        text = detokenize(tokenizer, token_ids, _WITH_SPECIAL_TOKENS)
        if isinstance(stop := sample.stop_reason, str) and stop in text:
            return text.rpartition(stop)[0] + stop * self.params.include_stop_str_in_output
        return text

    def _by_saved_format(self, sample: CompletionOutput, tokenizer: Tokenizer) -> Parts | None:
        """Whatever it cannot read in full stays text."""
        if self._saved is None:
            return None
        response = Response(
            self._saved,
            tokenizer.decode(self._prompt.token_ids[-_PREFIX_TOKENS:], False),
            self._decoded(sample.token_ids, sample, tokenizer),
            [{"type": "function", "function": function} for function in self._functions],
            sample.finish_reason == "stop" and not isinstance(sample.stop_reason, str),
        )
        outcome = self._processor.shared.templates.parse(response)
        if problem := outcome.error or (outcome.limit and f"it {outcome.limit.value}"):
            self._processor.shared.warn(
                "a reply stays text, as the tokenizer's response_template cannot read it: "
                + problem.partition(":")[0]
            )
            return None
        content, reasoning, calls = json.loads(outcome.text)
        if not (reasoning or calls) or (calls and not self._functions):
            return None
        if len(self._written(sample)) < len(sample.token_ids):
            content = content.removesuffix(tokenizer.decode_token(sample.token_ids[-1])).rstrip()
        if len(calls) > 1 and not self._choice.parallel:
            content, calls = sample.text, calls[:1]
        return content, reasoning, [Call(*call) for call in calls]

    def _as_openai(self, calls: Sequence[Call], sample: CompletionOutput) -> list[dict[str, Any]]:
        """An id follows from the conversation and the sample, so a rerun gives the same."""
        form = self._format or CallFormat
        seed = hashlib.sha256(f"{self._prompt.token_ids}{sample.index}{sample.token_ids}".encode())
        listed = []
        for call in calls:
            seed.update(b".")
            name = form.id_prefix + seed.hexdigest()[: form.id_chars]
            listed.append({"id": name, "type": "function", "function": call._asdict()})
        return listed


def _parameters(function: Function) -> dict[str, Any]:
    try:
        return as_dict("parameters", function.get("parameters"))
    except RequestError:  # Tools in chat_template_kwargs may hold anything.
        return {}


def _enforced(function: Function) -> dict[str, Any]:
    """A function takes no argument that it does not list, unless its schema says so."""
    schema = _parameters(function) or {"properties": {}}
    if schema.setdefault("type", "object") != "object":
        raise RequestError(
            f"tool_choice cannot be enforced: the parameters of {function['name']!r} must be a "
            "JSON schema of type 'object'"
        )
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return schema
    if _OPEN_SCHEMA_KEYS.isdisjoint(schema) and all(name in listed for name in required):
        schema.setdefault("additionalProperties", False)
    return schema
