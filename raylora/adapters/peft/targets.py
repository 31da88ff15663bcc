"""Which modules a PEFT config selects, and the rank and alpha of each, by PEFT's rules."""

import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from raylora.errors import AdapterError
from raylora.memo import memoized

MAX_PATTERN_LENGTH = 4096
MAX_REPEATS = 10_000
MAX_MATCH_SECONDS = 1.0
MAX_TOTAL_SECONDS = 3.0

_PLAIN = re.compile(r"(\^?\w+\\?\.)*\w+")
_LAYER_NUMBER = re.compile(r".*?\.[^.]*\.(\d+)\.")


@dataclass(frozen=True)
class Targeting:
    """The options that are about module names. A string is a regular expression."""

    targets: str | frozenset[str] | None
    parameters: frozenset[str]
    excluded: str | frozenset[str] | None
    layers: tuple[int, ...]
    layer_names: tuple[str, ...]
    saved: tuple[str, ...]
    rank: int | None
    alpha: float
    rank_pattern: tuple[tuple[str, int], ...]
    alpha_pattern: tuple[tuple[str, float], ...]

    @property
    def all_linear(self) -> bool:
        return isinstance(self.targets, str) and self.targets.lower() == "all-linear"


class Selection(NamedTuple):
    """What the config says about one module."""

    # None if the config has no targets, and so leaves it to the tensors.
    targeted: bool | None
    # It is, or lies inside, one of `modules_to_save`.
    saved: bool
    rank: int | None
    alpha: float
    # Whether a rank or alpha pattern matched.
    patterned: bool
    # Whether it is a target through `target_parameters`.
    by_weight: bool = False


def _select(targeting: Targeting, names: tuple[str, ...]) -> tuple[Selection, ...]:
    """One Selection per module, given the names that the model in training had for them."""
    return tuple(map(_Selector(targeting).select, names))


# Adapters trained by one recipe share a config, and a slow pattern costs the whole time limit.
select = memoized(_select, 64)


def names_module(entries: Iterable[str], name: str) -> bool:
    """Whether an entry is `name`, or its last dotted parts."""
    parts = name.split(".")
    return any(".".join(parts[start:]) in entries for start in range(len(parts)))


class _Selector:
    """Patterns come from strangers' files, so matching them is held to a time limit."""

    def __init__(self, targeting: Targeting) -> None:
        self._targeting = targeting
        self._saved = frozenset(targeting.saved)
        self._compiled: dict[tuple[str, str], Any] = {}
        self._candidates: dict[tuple[str, str], list[tuple[str, Any]]] = {}
        self._deadline = time.thread_time() + MAX_TOTAL_SECONDS

    def select(self, name: str) -> Selection:
        targeting = self._targeting
        parts = name.split(".")
        parents = (".".join(parts[: end + 1]) for end in range(len(parts)))
        saved = any(names_module(self._saved, parent) for parent in parents)
        by_weight = bool(targeting.parameters) and names_module(
            targeting.parameters, f"{name}.weight"
        )
        targeted = by_weight or (False if saved else self._targeted(name))
        if targeted is False and name != "lm_head":  # A tied head is a target without being listed.
            return Selection(targeted, saved, targeting.rank, targeting.alpha, False)
        key = f"{name}.weight" if by_weight else name
        rank = self._first_match("rank_pattern", key)
        alpha = self._first_match("alpha_pattern", key)
        return Selection(
            targeted,
            saved,
            targeting.rank if rank is None else rank,
            targeting.alpha if alpha is None else alpha,
            rank is not None or alpha is not None,
            by_weight,
        )

    def _targeted(self, name: str) -> bool | None:
        targeting = self._targeting
        if targeting.excluded and self._listed(targeting.excluded, name):
            return False
        if targeting.targets is None:
            return None
        if targeting.all_linear:
            return True
        if not self._listed(targeting.targets, name):
            return False
        if isinstance(targeting.targets, str) or name in targeting.targets:
            return True
        return not targeting.layers or self._layer_number(name) in targeting.layers

    def _listed(self, entries: str | frozenset[str], name: str) -> bool:
        if isinstance(entries, str):
            return self._match("(?:{})$", entries, name) is not None
        return names_module(entries, name)

    def _layer_number(self, name: str) -> int | None:
        if not self._targeting.layer_names:
            found = _LAYER_NUMBER.match(name)
            return int(found[1]) if found else None
        for pattern in self._targeting.layer_names:
            if found := self._match(r"(?:^|.*?\.){}\.(?P<idx>\d+)\.", pattern, name):
                return None if found["idx"] is None else int(found["idx"])
        return None

    def _first_match(self, option: str, name: str) -> Any:
        # A rank search lists every module by name, so most patterns plainly end otherwise.
        key = (option, name.rpartition(".")[2])
        if key not in self._candidates:
            self._candidates[key] = [
                (pattern, value)
                for pattern, value in getattr(self._targeting, option)
                if name.endswith(pattern.rpartition(".")[2]) or not _PLAIN.fullmatch(pattern)
            ]
        for pattern, value in self._candidates[key]:
            if self._match(r"(.*\.)?({})$", pattern, name):
                return value
        return None

    def _match(self, template: str, pattern: str, name: str) -> Any:
        if (template, pattern) not in self._compiled:
            self._compiled[template, pattern] = _compile(template, pattern)
        if time.thread_time() > self._deadline:
            raise _too_slow(pattern)
        compiled = self._compiled[template, pattern]
        if isinstance(compiled, re.Pattern):
            return compiled.match(name)
        try:
            return compiled.match(name, timeout=MAX_MATCH_SECONDS)
        except TimeoutError:
            raise _too_slow(pattern) from None


def _compile(template: str, pattern: str) -> Any:
    """A plain name goes to `re`; anything that can backtrack, to `regex`, which can time out."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise AdapterError(
            f"the pattern {pattern!r:.60} is longer than {MAX_PATTERN_LENGTH} characters; list "
            "the modules by name instead"
        )
    # Compiling unrolls counted repeats, and nested ones multiply.
    braces = re.findall(r"\{([^,}]*)", pattern)
    counts = (max(int(re.sub(r"\D", "", brace) or 1), 1) for brace in braces)
    if math.prod(counts) > MAX_REPEATS:
        raise AdapterError(
            f"the pattern {pattern!r:.60} repeats more than {MAX_REPEATS:,} times; list the "
            "modules by name instead"
        )
    # Global flags, as in "(?i)...", are valid only at the very start.
    flags = found[0] if (found := re.match(r"\(\?[a-z]+\)", pattern)) else ""
    source = flags + template.format(pattern.removeprefix(flags))
    try:
        plain = re.compile(source)
        return plain if _PLAIN.fullmatch(pattern) else regex.compile(source)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise AdapterError(
            f"the pattern {pattern!r:.60} is not a valid regular expression: {error}"
        ) from error


def _too_slow(pattern: str) -> AdapterError:
    return AdapterError(
        f"matching {pattern!r:.60} against the module names took over {MAX_MATCH_SECONDS:g} s; "
        "use simpler or fewer patterns"
    )
