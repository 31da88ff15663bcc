"""The prompt forms, under vLLM's names. Each makes a plain dict."""

from typing import NotRequired, TypedDict

from raylora.requests import Prompt

PromptType = Prompt | list[int]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    token_type_ids: NotRequired[list[int]]
    cache_salt: NotRequired[str]
