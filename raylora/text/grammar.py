"""Structured outputs: which tokens a grammar allows next. llguidance is imported on first use."""

import re
import threading
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from raylora.errors import NotQuickError, RequestError
from raylora.memo import memoized
from raylora.params import StructuredOutputsParams, schema_keys
from raylora.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 64
_CACHED_EOS_SETS = 8
_MAX_MASK_THREADS = 8
_MAX_ERROR_CHARS = 600
_BASE_STACK_BYTES = 8 << 20
_STACK_BYTES_PER_KEY = 16 << 10
_stack_size_lock = threading.Lock()
# Left unbounded, a model that is unsure what comes next can fill max_tokens with blanks.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"
# Of `:`, `(`, `[` and `{` in a grammar: each may take its compiler a level deeper.
MAX_GRAMMAR_PARTS = 50_000
# Opens the grammar that enforces a `tool_choice`, so that its errors name what the user gave.
TOOL_GRAMMAR = "// tool_choice\n"


class Grammar:
    """One sample's place in its grammar."""

    def __init__(self, matcher: Any, token_count: int, stop_ids: Collection[int]) -> None:
        self.matcher = matcher
        self.mask_words = (token_count + 31) // 32
        # Beside EOS, what may follow a complete output.
        self.stop_ids = stop_ids

    @property
    def is_complete(self) -> bool:
        """Whether the output is valid as it stands."""
        return self.matcher.is_accepting() and not self.failure

    def advance(self, token_id: int) -> bool:
        """Takes a token of text. True if nothing can follow it."""
        if not self.matcher.consume_token(token_id):
            raise RequestError(self.failure)
        return self.matcher.is_stopped()

    @property
    def failure(self) -> str | None:
        if not self.matcher.is_error():
            return None
        return f"structured_outputs cannot go on: {_problem(self.matcher)}"


class GrammarCompiler:
    """Thread-safe. Samples with the same constraint and tokenizer share one compilation."""

    def __init__(self) -> None:
        # For as long as their tokenizer is loaded.
        self._tables: WeakKeyDictionary[Tokenizer, memoized[Any]] = WeakKeyDictionary()
        self._compiled = memoized(
            _compile_on_deep_stack, _CACHED_GRAMMARS, lambda params, table: (_key(params), table)
        )
        self._lock = threading.Lock()

    def start(
        self,
        params: StructuredOutputsParams,
        tokenizer: Tokenizer,
        eos_ids: frozenset[int],
        stop_ids: Collection[int],
        quick: bool,
    ) -> Grammar:
        """With `quick`, a grammar that has yet to be compiled is a NotQuickError."""
        with self._lock:
            if (tables := self._tables.get(tokenizer)) is None:
                tables = memoized(_token_table, _CACHED_EOS_SETS, lambda _, eos: eos)
                self._tables[tokenizer] = tables
        if quick and not (
            tables.knows(tokenizer, eos_ids)
            and self._compiled.knows(params, tables(tokenizer, eos_ids))
        ):
            raise NotQuickError(_key(params))
        table = tables(tokenizer, eos_ids)
        matcher = self._compiled(params, table)
        with self._lock:
            return Grammar(matcher.deep_copy(), table.vocab_size, stop_ids)


def _key(params: StructuredOutputsParams) -> Hashable:
    choices = params.choice and tuple(params.choice)
    return params.json, params.regex, choices, params.grammar, params.disable_any_whitespace


def _token_table(tokenizer: Tokenizer, eos_ids: frozenset[int]) -> Any:
    try:
        import llguidance
    except ImportError as error:
        raise RequestError("structured_outputs needs llguidance: pip install llguidance") from error
    if tokenizer.backend is None:
        raise RequestError("structured_outputs needs a tokenizer with a tokenizer.json")
    if not eos_ids:
        raise RequestError("structured_outputs needs an EOS token, and this model names none")
    size = max(*tokenizer.backend.get_vocab().values(), *eos_ids) + 1
    try:
        return llguidance.LLTokenizer(
            tokenizer.backend.to_str(), n_vocab=size, eos_token=sorted(eos_ids)
        )
    except ValueError as error:
        raise RequestError(f"structured_outputs cannot use this tokenizer: {error}") from error


def _compile_on_deep_stack(params: StructuredOutputsParams, token_table: Any) -> Any:
    """llguidance follows `$ref` by recursion, and a stack overflow would end the process.

    The recursion passes each key of the schema at most once, which bounds the stack it needs.
    """
    keys = schema_keys(params.json) if isinstance(params.json, str) else 0
    if params.grammar and (keys := sum(map(params.grammar.count, ":([{"))) > MAX_GRAMMAR_PARTS:
        limit = f"it has {keys:,} rules, keys and brackets; the limit is {MAX_GRAMMAR_PARTS:,}"
        raise _unusable(params, limit)
    with ThreadPoolExecutor(1, thread_name_prefix="raylora-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_BASE_STACK_BYTES + keys * _STACK_BYTES_PER_KEY)
            try:
                compiled = pool.submit(_compile, params, token_table)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def _compile(params: StructuredOutputsParams, token_table: Any) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    try:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(token_table, _grammar_source(params), log_level=0, limits=limits)
        # Some grammars, such as one that nothing matches, fail only when asked for a mask.
        if not matcher.is_error():
            matcher.compute_bitmask()
        problem = _problem(matcher)
    except ValueError as error:
        problem = str(error)[:_MAX_ERROR_CHARS]
    if problem:
        raise _unusable(params, problem)
    return matcher


def _unusable(params: StructuredOutputsParams, problem: str) -> RequestError:
    if (params.grammar or "").startswith(TOOL_GRAMMAR):
        # Its places are in a grammar that the user never saw.
        problem = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|(?s:.*)", "", problem)
        return RequestError(f"tool_choice cannot be enforced with these tools: {problem}")
    given = (name for name in ("regex", "choice", "grammar") if getattr(params, name) is not None)
    return RequestError(f"structured_outputs: unusable {next(given, 'JSON schema')}: {problem}")


def _problem(matcher: Any) -> str:
    message = matcher.get_error().partition("<backtrace>")[0].removesuffix("<non-verbose/>")
    message = message.strip()[:_MAX_ERROR_CHARS]
    return "no text can match it" if message == "NoExtensionBias" else message


def _grammar_source(params: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, grammar_from, regex_to_lark

    if params.grammar is not None:
        return grammar_from("grammar", params.grammar)
    if params.regex is not None:
        # Whoever writes \d wants 0-9, and not the digits of every script.
        return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(params.regex, 'd')}/")
    if params.choice:
        return LLMatcher.grammar_from_regex(f"({'|'.join(map(_literal, params.choice))})")
    schema = params.json if isinstance(params.json, str) else '{"type": "object"}'
    if params.disable_any_whitespace:
        return LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False})
    return LLMatcher.grammar_from_json_schema(
        schema, defaults={"whitespace_pattern": _JSON_WHITESPACE}
    )


def _literal(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


@cache
def _executor(threads: int) -> Any:
    from llguidance import LLExecutor

    return LLExecutor(min(threads, _MAX_MASK_THREADS))


def allowed_tokens(
    grammars: Sequence[Grammar], avoided: Sequence[Collection[int]], width: int, threads: int
) -> np.ndarray:
    """uint8 [grammars, at least width / 8]: a bit per token, lowest first, set if it may come next.

    A row's `avoided` tokens are left out unless its grammar allows nothing else.
    """
    from llguidance.numpy import fill_next_token_bitmask_par

    rows_by_words = defaultdict(list)
    for row, grammar in enumerate(grammars):
        rows_by_words[grammar.mask_words].append(row)
    masks = np.zeros((len(grammars), max((width + 31) // 32, *rows_by_words)), np.int32)
    for words, rows in rows_by_words.items():
        filled = np.zeros((len(rows), words), np.int32)
        matchers = [(grammars[row].matcher, index) for index, row in enumerate(rows)]
        fill_next_token_bitmask_par(_executor(threads), matchers, filled)
        masks[rows, :words] = filled

    allowed = masks.view(np.uint8)
    for row, grammar in enumerate(grammars):
        if grammar.stop_ids and grammar.is_complete:
            ids = np.array(list(grammar.stop_ids))
            np.bitwise_or.at(allowed[row], ids // 8, (1 << ids % 8).astype(np.uint8))
    pairs = [(row, token_id) for row, ids in enumerate(avoided) for token_id in ids]
    if not pairs:
        return allowed
    pair_rows, ids = np.array(pairs).T
    narrowed = allowed.copy()
    np.bitwise_and.at(narrowed, (pair_rows, ids // 8), ~(1 << ids % 8).astype(np.uint8))
    return np.where(narrowed.any(axis=1, keepdims=True), narrowed, allowed)
