"""Every error that raylora raises on purpose, and the wording that their messages share."""

import logging
from collections.abc import Callable, Hashable, Iterable
from difflib import get_close_matches
from functools import lru_cache
from typing import Literal, Self

# What SGLang, transformers, older vLLM and our own flags call a setting.
_OTHER_TOOLS_NAMES = {
    **{
        f"guided_{kind}": "structured_outputs"
        for kind in ("decoding", "json", "choice", "regex", "grammar")
    },
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "mem_fraction_static": "gpu_memory_utilization",
    "context_length": "max_model_len",
    "max_running_requests": "max_num_seqs",
    "adapters": "dynamic_lora_loading_path",
    "system": "system_prompt",
    **dict.fromkeys(("score_prompt", "add_eos_token"), "tokenization_kwargs"),
    "load_in_4bit": "quantization",
    "tp_size": "tensor_parallel_size",
}

# No adapter is at the location, or its store gives no answer.
Fault = Literal["missing", "outage"]


class RayLoRAError(Exception):
    """The base of all of raylora's errors. `code` names the kind, for programs."""

    code = "error"


class ConfigError(RayLoRAError, ValueError):
    """A setting or a base model that cannot be used. Nothing has run."""

    code = "invalid_config"


class RequestError(RayLoRAError, ValueError):
    """One request's prompt or parameters are unusable. Other requests go on."""

    code = "invalid_request"


class AdapterError(RayLoRAError):
    """An adapter cannot be applied exactly. Only the requests that named it fail."""

    code = "adapter_error"
    # The message without the adapter's name, once `naming` has put that in.
    reason: str | None = None
    # None if the adapter itself is at fault.
    fault: Fault | None = None

    def because(self, fault: Fault | None) -> Self:
        self.fault = fault
        return self

    def naming(self, adapter: str) -> Self:
        if self.reason is not None:
            return self
        named = type(self)(f"adapter {adapter}: {self}")
        named.reason = str(self)
        return named.because(self.fault)


class EngineDeadError(RayLoRAError):
    """The engine has stopped, and no request on it will finish."""

    code = "engine_dead"


class EngineAsleepError(RayLoRAError):
    """The engine has given its memory back, and takes no request until `wake_up`."""

    code = "engine_asleep"


class NotQuickError(Exception):
    """Preparing this row would hold up the rows behind it. No caller ever sees this."""

    def __init__(self, cause: Hashable) -> None:
        # Equal for rows that wait for the same thing.
        self.cause = cause


class RankError(Exception):
    """One of an engine's processes has died or hangs. Callers see an EngineDeadError."""


_KINDS = {kind.__name__: kind for kind in RayLoRAError.__subclasses__()}


def error_text(error: Exception) -> str:
    """An error as a row stores it and as a traceback ends: `RequestError: ...`."""
    # The message may quote text that is not valid Unicode, which Arrow refuses.
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()


def parse_error(text: str) -> RayLoRAError:
    """The reverse of `error_text`, for where only text has survived."""
    kind, _, message = text.partition(": ")
    return _KINDS.get(kind, RayLoRAError)(message)


def warning_once() -> Callable[[str], None]:
    """A function that logs each of its messages once, however many rows give rise to it."""
    return lru_cache(1024)(lambda message: logging.getLogger("raylora").warning("%s", message))


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a misspelt name: the nearest known one, or all of them."""
    choices = sorted(known)
    meant = _OTHER_TOOLS_NAMES.get(str(name))
    nearest = [meant] if meant in choices else get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(choices)}"
    return f"unknown {kind} {name!r}; {hint}"


def some_of(names: Iterable[str], limit: int = 4, separator: str = ", ") -> str:
    """A list short enough for a message: `a, b and 7 more`."""
    listed = list(names)
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return separator.join(name[:500] for name in listed[:limit]) + rest
