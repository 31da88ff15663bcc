"""The prompt forms, under vLLM's names. Each makes a plain dict."""

from typing import Any, NotRequired, TypedDict

from raylora.requests import Prompt

PromptType = Prompt | list[int]


class _Options(TypedDict, total=False):
    cache_salt: str
    # {"image": one or a list}
    multi_modal_data: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]


class TextPrompt(_Options):
    prompt: str


class TokensPrompt(_Options):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    token_type_ids: NotRequired[list[int]]
