"""An argument parser that answers a misspelt flag or command with the nearest known one."""

import argparse
import re
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

from raylora.cli.engine_flags import MappingFlag
from raylora.cli.terminal import printable

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(=.*)?", re.DOTALL)
_NAME = re.compile(r"^--[\w-]+")


class SuggestingParser(argparse.ArgumentParser):
    """Names an unknown flag before any other fault, such as the missing flag that it stands for."""

    # For the parser whose first word is a command.
    commands: Collection[str] = ()
    # Whether --max_model_len stands for --max-model-len, as it does in vLLM.
    takes_underscores = False
    _words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.takes_underscores:
            args = [_NAME.sub(lambda name: name[0].replace("_", "-"), word) for word in args]
        if args:
            args = [*self._undotted(iter(args))]
        self._words = list(args or ())
        parsed, extra = super().parse_known_args(args, namespace)
        if extra:
            self.error(f"unrecognized arguments: {' '.join(extra)}")
        return parsed, extra

    def _undotted(self, words: Iterator[str]) -> Iterator[str]:
        """vLLM's `--flag.key value`, as `--flag=key=value`."""
        for word in words:
            flag, _, key = word.partition(".")
            if key and isinstance(self._option_string_actions.get(flag), MappingFlag):
                word = f"{flag}={key}" if "=" in key else f"{flag}={key}={next(words, '')}"
            yield word

    def error(self, message: str) -> NoReturn:
        if unknown := self._unknown_word():
            self.exit(2, f"{self.prog}: error: {printable(unknown)}\n")
        super().error(printable(message))

    def _unknown_word(self) -> str | None:
        words = self._words[: 1 if self.commands else None]
        flags = {"--help", *re.findall(r"(?<![\w-])--?\w[\w-]*", self.format_usage())}
        for word in words[: words.index("--") if "--" in words else None]:
            flag = _FLAG.fullmatch(word)
            # The usage leaves out flags that are only tolerated.
            if flag and flag[1] not in flags and flag[1] not in self._option_string_actions:
                return self._nearest("flag", flag[1], flags)
            if not flag and self.commands and word not in self.commands:
                return self._nearest("command", word, self.commands)
        return None

    def _nearest(self, kind: str, word: str, known: Collection[str]) -> str:
        # The dashes would make every flag look like every other.
        by_name = {name.lstrip("-"): name for name in sorted(known)}
        typed = word.lstrip("-").lower().replace("_", "-")
        longer = [name for name in by_name if name.startswith(typed)]
        nearest = get_close_matches(typed, longer or by_name, 1, 0 if longer else 0.6)
        hint = f"did you mean {by_name[nearest[0]]}?" if nearest else f"see {self.prog} --help"
        return f"unknown {kind} {word}; {hint}"
