"""What callers hand to the engine: prompts, and the adapter that each one names."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raylora.errors import ConfigError, RequestError
from raylora.vllm_keywords import LORA_KEYWORDS, also_taking

# Text, a pair to score, or a mapping with one of "prompt", "prompt_token_ids" (with optional
# "token_type_ids") and "messages" (with optional "chat_template_kwargs", "tools" and
# "tool_choice"). A mapping may also have "images" and "mm_processor_kwargs".
Prompt = str | tuple[str, str] | Mapping[str, Any]
# The columns in which a row may give its prompt.
PROMPT_COLUMNS = ("prompt", "messages", "tokenized_prompt", "text_1", "text_2")
OPTION_COLUMNS = (
    "sampling_params",
    "pooling_params",
    "tokenization_kwargs",
    "chat_template_kwargs",
)
TOOL_COLUMNS = ("tools", "tool_choice")
INPUT_COLUMNS = ("model", *PROMPT_COLUMNS, *OPTION_COLUMNS, *TOOL_COLUMNS)
# Only likelihood reads these. To any other task they are the user's own.
LIKELIHOOD_COLUMNS = ("completion", "choices")
# Only a model that takes images reads these. The second pair is Ray's name and vLLM's.
IMAGE_COLUMNS = ("images", "image")
MEDIA_DATA_COLUMNS = ("multimodal_data", "multi_modal_data")
IMAGE_SETTINGS_COLUMN = "mm_processor_kwargs"


@also_taking(LORA_KEYWORDS)
@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter. Its identity is the content at `lora_path`; name and id are labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    # A label too.
    base_model_name: str | None = None
    # It changes nothing: an adapter that was overwritten is read again anyway.
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            raise RequestError(
                f"lora_path must be a folder, a URI or a Hub id, not {self.lora_path!r}"
            )
        object.__setattr__(self, "lora_path", os.fspath(self.lora_path))

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path


def template_text(given: str | os.PathLike[str]) -> str:
    """A chat template, or the file that holds one."""
    if isinstance(given, str) and "{" in given:
        return given
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"chat_template is neither a template nor a file: {error}") from None
