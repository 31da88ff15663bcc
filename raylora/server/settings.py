"""A server's settings, checked without torch or a model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from raylora.config import EngineConfig
from raylora.errors import ConfigError, unknown_name
from raylora.params import SamplingParams
from raylora.values import (
    Check,
    as_count,
    as_dict,
    as_list,
    as_settings,
    as_switch,
    as_text,
    check_fields,
)

# The largest image fits, in base64. Other JSON takes far longer to parse, and far more memory.
BODY_BYTES, TEXT_BYTES = 96 << 20, 16 << 20
# How long a check of a remote adapter is trusted. A local one is checked for every request.
_REFRESH_SECONDS = 10.0
# vLLM's arguments that pick the task. Which one they leave depends on the model's files.
_TASK_ARGUMENTS = ("task", "runner", "convert")


@dataclass(frozen=True)
class ServerSettings:
    """docs/server.md describes each field, under its flag."""

    model: str
    served_model_name: Sequence[str] = ()
    adapters: str | None = None
    lora_modules: Mapping[str, str] | None = None
    engine_kwargs: Mapping[str, Any] | None = None
    # Defaults for requests.
    sampling_params: Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    # Any name splits the reasoning from the content: the markers are the model's own.
    reasoning_parser: str | None = None
    api_key: Sequence[str] = field(default=(), repr=False)
    allow_runtime_lora_updating: bool = False
    trust_request_chat_template: bool = False
    # By default BODY_BYTES, of which TEXT_BYTES may be other than data: URLs.
    max_body_bytes: int | None = None
    max_pending_requests: int = 1024
    max_pending_bytes: int = 1 << 30

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any]) -> Self:
        known = [each.name for each in fields(cls)]
        for name in given.keys() - {*known}:
            raise ConfigError(unknown_name("server argument", name, known))
        if "model" not in given:
            raise ConfigError("the server needs a model")
        return cls(**given)

    def __post_init__(self) -> None:
        with as_settings():
            check_fields(self, _CHECKS)
            SamplingParams.from_mapping({}, self.sampling_params)
        self.engine_config()
        if self.allow_runtime_lora_updating and self.adapters is None:
            raise ConfigError(
                "adapters can be loaded at run time only from inside an adapter root; give "
                "--adapters, or do not allow it"
            )

    @property
    def base_names(self) -> Sequence[str]:
        return self.served_model_name or [os.fspath(self.model)]

    def engine_config(self) -> EngineConfig:
        """Checked, but for the task, which only the model's files decide."""
        plain = {k: v for k, v in self.engine_arguments().items() if k not in _TASK_ARGUMENTS}
        return EngineConfig.from_kwargs(self.model, "generate", plain)

    def engine_arguments(self) -> dict[str, Any]:
        defaults = {"scheduling_policy": "fcfs", "adapter_refresh_seconds": _REFRESH_SECONDS}
        return defaults | dict(self.engine_kwargs or {})


def _names(name: str, value: Any) -> list[str]:
    texts = [
        as_text(name, each) for each in ([value] if type(value) is str else as_list(name, value))
    ]
    if "" in texts:
        raise ConfigError(f"{name} cannot be empty")
    return texts


_CHECKS: dict[str, Check] = {
    **dict.fromkeys(("served_model_name", "api_key"), _names),
    **dict.fromkeys(("engine_kwargs", "sampling_params", "chat_template_kwargs"), as_dict),
    **dict.fromkeys(("allow_runtime_lora_updating", "trust_request_chat_template"), as_switch),
    **dict.fromkeys(("max_body_bytes", "max_pending_requests", "max_pending_bytes"), as_count),
}
