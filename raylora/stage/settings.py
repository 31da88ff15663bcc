"""The stage's arguments, checked without torch, so that a driver can check them too."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from raylora.adapters.naming import AdapterNames
from raylora.adapters.sources import AdapterSources
from raylora.config import EngineConfig
from raylora.errors import AdapterError, ConfigError, unknown_name
from raylora.params import PoolingParams, SamplingParams
from raylora.requests import OPTION_COLUMNS
from raylora.stage.prompt_template import PromptTemplate
from raylora.storage.uris import LocalPath, parse
from raylora.tasks import TASKS, Task
from raylora.values import as_dict, as_settings, as_switch, as_text, check_fields

_SWITCHES = (
    *("should_continue_on_error", "require_adapter", "log_engine_metrics", "chat"),
    "return_token_ids",
)


@dataclass(frozen=True)
class StageSettings:
    """docs/stage.md describes each field."""

    model: str | os.PathLike[str]
    task_type: str = "generate"
    dynamic_lora_loading_path: str | os.PathLike[str] | None = None
    lora_modules: Mapping[Any, Any] | None = None
    sampling_params: Mapping[str, Any] | SamplingParams | None = None
    pooling_params: Mapping[str, Any] | PoolingParams | None = None
    tokenization_kwargs: Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    engine_kwargs: Mapping[str, Any] | None = None
    should_continue_on_error: bool = False
    require_adapter: bool = False
    log_engine_metrics: bool = True
    chat: bool = False
    system_prompt: str | None = None
    prompt_template: str | None = None
    default_adapter: Any = None
    return_token_ids: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.engine_kwargs, Mapping | None):
            raise ConfigError(f"engine_kwargs must be a dict, not {self.engine_kwargs!r}")
        self.engine_config()
        try:
            self.adapter_names().resolve(self.default_adapter)
        except AdapterError as error:
            raise ConfigError(f"default_adapter: {error}") from None
        with as_settings():
            check_fields(self, dict.fromkeys(_SWITCHES, as_switch))
            check_fields(self, dict.fromkeys(("system_prompt", "prompt_template"), as_text))
            self.template()
            defaults = {column: self.defaults(column) for column in OPTION_COLUMNS}
            for column in ("sampling_params", "pooling_params"):
                if column == self.task.params_column:
                    self.task.params_type.from_mapping({}, defaults[column])
                elif defaults[column]:
                    raise ConfigError(f"{column} has no meaning for task_type={self.task_type!r}")

    @property
    def task(self) -> Task:
        return TASKS[self.task_type]

    @property
    def chats(self) -> bool:
        """Whether a text prompt is the user's turn."""
        return self.chat or self.system_prompt is not None

    def check_default_adapter(self, remote: bool) -> None:
        """Many rows depend on it, so a typo should not wait for the engines."""
        request = self.adapter_names().resolve(self.default_adapter)
        try:
            if request and (remote or isinstance(parse(request.lora_path), LocalPath)):
                AdapterSources().open(request.lora_path).version()
        except AdapterError as error:
            raise ConfigError(f"default_adapter: {error}") from None

    def template(self) -> PromptTemplate | None:
        return None if self.prompt_template is None else PromptTemplate(self.prompt_template)

    def defaults(self, column: str) -> dict[str, Any]:
        """The job's values for one of the columns that hold options."""
        given = getattr(self, column)
        if isinstance(given, SamplingParams | PoolingParams):
            return {field.name: getattr(given, field.name) for field in fields(given)}
        return as_dict(column, given)

    def engine_config(self) -> EngineConfig:
        return EngineConfig.from_kwargs(self.model, self.task_type, self.engine_kwargs or {})

    def adapter_names(self) -> AdapterNames:
        return AdapterNames(self.model, self.dynamic_lora_loading_path, self.lora_modules)


def check_argument_names(arguments: Mapping[str, Any], others: tuple[str, ...] = ()) -> None:
    """`others` are the names that the caller takes for itself, which a typo may be nearest to."""
    known = {field.name for field in fields(StageSettings)}
    for name in arguments:
        if name in known:
            continue
        for holder, kind in (("engine_kwargs", EngineConfig), ("sampling_params", SamplingParams)):
            if name in {field.name for field in fields(kind)}:
                raise ConfigError(f"{name} belongs in {holder}: {holder}={{{name!r}: ...}}")
        raise ConfigError(unknown_name("argument", name, {*known, *others}))
