"""Per-request parameters, with vLLM's names, meanings and defaults.

They are checked on construction, and again in the copy that a call takes.
"""

import json
import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from raylora.errors import RequestError, unknown_name
from raylora.values import (
    Check,
    as_count,
    as_dict,
    as_list,
    as_options,
    as_real,
    as_switch,
    as_text,
    as_token_ids,
    as_whole,
    check_fields,
    native,
    parse_json,
    shown,
)
from raylora.vllm_keywords import (
    POOLING_KEYWORDS,
    SAMPLING_KEYWORDS,
    STRUCTURED_KEYWORDS,
    also_taking,
)

MAX_SAMPLES = 4096
MAX_LOGPROBS = 1024
MAX_STOP_STRINGS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORDS_CHARS = 50_000
MAX_ALLOWED_TOKENS = 300_000
MAX_SALT_CHARS = 1024
MAX_CHOICES = 50_000
MAX_SCORED_CHOICES = 1024
MAX_GRAMMAR_CHARS = 1_000_000
MAX_REGEX_CHARS = 100_000
MAX_SCHEMA_DEPTH = 100
MAX_SCHEMA_KEYS = 20_000
# Scores stay finite in float32 under any mix of a bias, a penalty and a temperature this large.
_MAX_FACTOR = 1e9
# Colder than this is greedy.
_MIN_TEMPERATURE = 1e-5


def _limited_text(name: str, value: Any, limit: int = MAX_GRAMMAR_CHARS) -> str:
    text = as_text(name, value)
    if len(text) > limit:
        raise RequestError(f"{name} has {len(text)} characters; the limit is {limit}")
    return text


def _choices(name: str, value: Any) -> list[str]:
    choices = [as_text("each choice", item) for item in as_list(name, value, MAX_CHOICES)]
    if not choices:
        raise RequestError("choice must list at least one string")
    _limited_text(name, "".join(choices))
    return choices


def _schema_text(name: str, value: Any) -> str:
    schema = parse_json(name, _limited_text(name, value)) if isinstance(value, str) else value
    if not isinstance(schema, Mapping):
        raise RequestError(f"json must be a JSON schema (an object), not {shown(value)}")
    try:
        text = json.dumps(_clean_schema(schema, 1, "schema"), ensure_ascii=False, allow_nan=False)
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"the JSON schema holds a value that is not JSON: {error}") from None
    if (keys := schema_keys(text)) > MAX_SCHEMA_KEYS:
        raise RequestError(f"the JSON schema has {keys} keys; the limit is {MAX_SCHEMA_KEYS}")
    return _limited_text("the JSON schema", text)


def schema_keys(text: str) -> int:
    """At least as many as there are keys in a schema as `StructuredOutputsParams` keeps it."""
    return text.count('": ')


_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_LITERALS = {"const", "enum", "default", "examples"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}


def _clean_schema(node: Any, depth: int, role: str) -> Any:
    """Undoes what an Arrow struct does to a schema: other rows' keys as nulls, ints as floats."""
    if depth > MAX_SCHEMA_DEPTH:
        raise RequestError(f"the JSON schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    node = native(node)
    if isinstance(node, list | tuple):
        return [_clean_schema(item, depth + 1, role) for item in node]
    if not isinstance(node, Mapping):
        return int(node) if isinstance(node, float) and node.is_integer() else node
    cleaned = {}
    for key, item in node.items():
        if role == "literal" or (role == "schema" and key in _LITERALS):
            item_role = "literal"
        else:
            item_role = "names" if role == "schema" and key in _SCHEMAS_BY_NAME else "schema"
        if item is not None or role == "literal":
            cleaned[key] = _clean_schema(item, depth + 1, item_role)
    # `const: null` is meant only where nothing else constrains the value.
    if role == "schema" and "const" in node and cleaned.keys() <= _ANNOTATIONS:
        cleaned["const"] = None
    return cleaned


_STRUCTURED_CHECKS: dict[str, Check] = {
    "json": _schema_text,
    "regex": partial(_limited_text, limit=MAX_REGEX_CHARS),
    "choice": _choices,
    "grammar": _limited_text,
    "json_object": as_switch,
    "disable_any_whitespace": as_switch,
}


@also_taking(STRUCTURED_KEYWORDS)
@dataclass(frozen=True)
class StructuredOutputsParams:
    """Constrains the output by just one of `json`, `regex`, `choice`, `grammar`, `json_object`."""

    # A schema, as a mapping or as JSON text. It is kept as text.
    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool = False
    disable_any_whitespace: bool = False
    # Lark or GBNF.
    grammar: str | None = None

    def __post_init__(self) -> None:
        check_fields(self, _STRUCTURED_CHECKS)
        given = [self.json, self.regex, self.choice, self.grammar, self.json_object or None]
        if (count := len(given) - given.count(None)) != 1:
            raise RequestError(
                "structured_outputs takes exactly one of json, regex, choice, grammar and "
                f"json_object, not {count}"
            )


def _structured_outputs(name: str, value: Any) -> StructuredOutputsParams | None:
    if isinstance(value, StructuredOutputsParams):
        return value
    options = as_options(name, value, _STRUCTURED_CHECKS)
    return StructuredOutputsParams(**options) if options else None


def _seed(name: str, value: Any) -> int | None:
    seed = as_whole(name, value, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed


def _stop_strings(name: str, value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else as_list(name, value, MAX_STOP_STRINGS)
    stops = [as_text("each stop string", item) for item in items]
    if "" in stops:
        raise RequestError("stop cannot hold an empty string")
    return stops


def _bad_words(name: str, value: Any) -> list[str] | None:
    words = [as_text("each bad word", item) for item in as_list(name, value, MAX_BAD_WORDS)]
    if not all(word.strip() for word in words):
        raise RequestError("bad_words cannot hold an empty or blank string")
    _limited_text(name, "".join(words), MAX_BAD_WORDS_CHARS)
    return words or None


def _allowed_token_ids(name: str, value: Any) -> list[int]:
    if token_ids := as_token_ids(name, as_list(name, value, MAX_ALLOWED_TOKENS)):
        return token_ids
    raise RequestError("allowed_token_ids is empty; None allows every token")


def _logit_bias(name: str, value: Any) -> dict[int, float] | None:
    biases = {}
    for key, bias in as_dict(name, value).items():
        if bias is None:
            continue
        # JSON objects and Arrow structs have only strings for keys.
        digits = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token_id = as_whole("each token id in logit_bias", int(key) if digits else key, 0)
        banned = isinstance(bias, float) and bias == -math.inf
        biases[token_id] = (
            bias if banned else as_real(f"logit_bias[{token_id}]", bias, -_MAX_FACTOR, _MAX_FACTOR)
        )
    return biases or None


_SAMPLING_CHECKS: dict[str, Check] = {
    "n": partial(as_whole, low=1, high=MAX_SAMPLES),
    "presence_penalty": partial(as_real, low=-2, high=2),
    "frequency_penalty": partial(as_real, low=-2, high=2),
    "repetition_penalty": partial(as_real, low=1 / _MAX_FACTOR, high=_MAX_FACTOR),
    "temperature": partial(as_real, low=0, high=_MAX_FACTOR),
    "top_p": partial(as_real, low=0, high=1, above=True),
    "top_k": partial(as_whole, low=-1),
    "min_p": partial(as_real, low=0, high=1),
    "seed": _seed,
    "stop": _stop_strings,
    "stop_token_ids": as_token_ids,
    "ignore_eos": as_switch,
    "min_tokens": partial(as_whole, low=0),
    "logprobs": partial(as_whole, low=0, high=MAX_LOGPROBS),
    "prompt_logprobs": partial(as_whole, low=0, high=MAX_LOGPROBS),
    "detokenize": as_switch,
    "skip_special_tokens": as_switch,
    "spaces_between_special_tokens": as_switch,
    "include_stop_str_in_output": as_switch,
    "logit_bias": _logit_bias,
    "structured_outputs": _structured_outputs,
    "bad_words": _bad_words,
    "allowed_token_ids": _allowed_token_ids,
    "cache_salt": partial(_limited_text, limit=MAX_SALT_CHARS),
}
_SAMPLING_NAMES = {*_SAMPLING_CHECKS, "max_tokens"}


@dataclass
class _Settable:
    """Parameters whose fields a script may set, as it may vLLM's."""

    def __post_init__(self) -> None:
        """Checks the fields."""

    def clone(self) -> Self:
        """A copy that shares nothing that could change. Its fields are checked anew."""
        twin, known = copy(self), self.__dataclass_fields__
        for name in vars(self).keys() - known.keys():
            raise RequestError(unknown_name(f"{type(self).__name__} field", name, known))
        twin.__post_init__()
        return twin


@also_taking(SAMPLING_KEYWORDS)
@dataclass(unsafe_hash=True)
class SamplingParams(_Settable):
    """How to generate. docs/generation.md describes each field."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    # 0 or -1: every token.
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    # None: until the model's length is reached.
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logit_bias: Mapping[int, float] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    # Only requests with the same one share cached prompts.
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        check_fields(self, _SAMPLING_CHECKS)
        if self.max_tokens is not None:
            self.max_tokens = as_count("max_tokens", self.max_tokens)
            if self.min_tokens > self.max_tokens:
                raise RequestError(
                    f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})"
                )
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True; use stop_token_ids instead")

    @classmethod
    def from_mapping(
        cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> "SamplingParams":
        """A row's parameters over a job's. A null value means the default.

        The exception is `max_tokens: None` in `defaults`, which lifts the limit as it does in the
        constructor. In a row it cannot be told from a field that the row left out.
        """
        defaults = as_dict("sampling_params", defaults)
        options = as_options("sampling_params", defaults, _SAMPLING_NAMES)
        if "max_tokens" in defaults:
            options.setdefault("max_tokens", None)
        return cls(**options | as_options("sampling_params", values, _SAMPLING_NAMES))

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        """As the constructor, but each `logit_bias` is clamped to ±100, as OpenAI's API has it."""
        params = cls(**values)
        if biases := params.logit_bias:
            params.logit_bias = {token: min(max(b, -100.0), 100.0) for token, b in biases.items()}
        return params

    @property
    def greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


_POOLING_CHECKS: dict[str, Check] = {
    "dimensions": as_count,
    "use_activation": as_switch,
    "prompt_name": as_text,
}


@also_taking(POOLING_KEYWORDS)
@dataclass(unsafe_hash=True)
class PoolingParams(_Settable):
    """How to pool. None leaves the choice to the model and the task."""

    # embed: keep this many leading dimensions.
    dimensions: int | None = None
    # Normalise an embedding; apply softmax or sigmoid to a head's logits.
    use_activation: bool | None = None
    # Which of a sentence-transformers model's prompts goes before the text.
    prompt_name: str | None = None

    def __post_init__(self) -> None:
        check_fields(self, _POOLING_CHECKS)

    @classmethod
    def from_mapping(
        cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> "PoolingParams":
        """A row's parameters over a job's. A null value means the default."""
        options = as_options("pooling_params", defaults, _POOLING_CHECKS)
        return cls(**options | as_options("pooling_params", values, _POOLING_CHECKS))


def _completion(name: str, value: Any) -> str | list[Any]:
    if not isinstance(value := native(value), list | tuple):
        return as_text(name, value)
    if not value:
        raise RequestError(f"{name} is an empty list")
    is_chat = all(isinstance(turn, Mapping) for turn in value)
    return list(value) if is_chat else as_token_ids(name, value)


def _scored_choices(name: str, value: Any) -> list[str]:
    if isinstance(value, str) and value.lstrip()[:1] != "[":
        raise RequestError(f'{name} must be a list, as in ["Lima", "Rome"], not {shown(value)}')
    value = parse_json(name, value) if isinstance(value, str) else value
    if not (items := as_list(name, value, MAX_SCORED_CHOICES)):
        raise RequestError(f"{name} is an empty list")
    return [as_text(f"{name}[{index}]", item) for index, item in enumerate(items)]


@dataclass(frozen=True)
class LikelihoodParams:
    """What to score after a prompt. With neither, it is the last turn of the prompt's messages."""

    # Text, token ids or chat turns.
    completion: str | Sequence[Any] | None = None
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_fields(self, {"completion": _completion, "choices": _scored_choices})
