"""The methods, keywords and prompt keys of vLLM's `LLM` that raylora lacks.

As with its engine arguments, one is passed over only if results cannot tell.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from raylora.errors import RequestError

# For each name, the values other than None that ask for nothing, and why the rest are refused.
Lacking = Mapping[str, tuple[tuple[Any, ...], str]]
_Callable = TypeVar("_Callable", bound=Callable[..., Any])

_NO_BEARING = (), ""
_PER_TOKEN = "a pooling model gives one result for a prompt, not one for each token"

CUT_KEYWORD: Lacking = {"truncate_prompt_tokens": ((), "it is a key of tokenization_kwargs")}
SAMPLING_KEYWORDS: Lacking = {
    **CUT_KEYWORD,
    "best_of": ((1,), "sample with n > 1, and rank by cumulative_logprob"),
    "guided_decoding": ((), "it is now structured_outputs"),
    **dict.fromkeys(("skip_clone", "stream_interval", "output_text_buffer_length"), _NO_BEARING),
    **dict.fromkeys(
        ("logprob_token_ids", "prompt_logprob_token_ids", "prompt_logprob_start"),
        ((), "use logprobs, prompt_logprobs or LLM.likelihood"),
    ),
    "flat_logprobs": ((False,), "logprobs are a list of dicts"),
    "output_kind": ((), "outputs are cumulative"),
    "skip_reading_prefix_cache": ((False,), "give the prompt a cache_salt of its own"),
    "extra_args": (({},), "there are no custom logits processors"),
    "watermarking": ((False,), "there is no watermarking"),
    "thinking_token_budget": ((-1,), "only max_tokens limits reasoning"),
    "repetition_detection": ((), "use the penalties, or max_tokens"),
    "routed_experts_prompt_start": ((0,), "routed experts are not returned"),
    "trace_decode_token_ids": ((), "use LLM.likelihood to score given tokens"),
}
STRUCTURED_KEYWORDS: Lacking = {
    "disable_additional_properties": ((False,), "set additionalProperties in the schema"),
    "whitespace_pattern": ((), "only disable_any_whitespace changes the whitespace"),
    "structural_tag": ((), "use a grammar, or tool_choice"),
}
POOLING_KEYWORDS: Lacking = {
    **CUT_KEYWORD,
    "normalize": ((), "it is now use_activation"),
    **dict.fromkeys(("requires_token_ids", "skip_reading_prefix_cache"), _NO_BEARING),
    **dict.fromkeys(
        ("step_tag_id", "returned_token_ids", "late_interaction_params", "late_chunking_params"),
        ((), _PER_TOKEN),
    ),
    "task": ((), "give it to encode as pooling_task"),
    "extra_kwargs": (({},), "truncation is set in tokenization_kwargs"),
    "output_kind": ((), "a pooled result comes once"),
}
LORA_KEYWORDS: Lacking = {"is_3d_lora_weight": ((False,), "experts cannot be adapted")}
GENERATE_KEYWORDS: Lacking = {
    "priority": _NO_BEARING,
    "prompt_token_ids": ((), "give the token ids as the prompts"),
}
CHAT_KEYWORDS: Lacking = {
    **GENERATE_KEYWORDS,
    "parallel_tool_calls": ((True,), "it is a key of a tool_choice mapping"),
    "chat_template_content_format": (("auto", "string"), "raylora finds out what a template takes"),
}
PROMPT_KEYS: Lacking = {
    "media_io_kwargs": _NO_BEARING,
    **dict.fromkeys(("multi_modal_uuids", "prompt_token_offsets"), _NO_BEARING),
    **dict.fromkeys(("prompt_embeds", "prompt_is_token_ids"), ((), "give text or token ids")),
    **dict.fromkeys(("encoder_prompt", "decoder_prompt"), ((), "no encoder-decoder is supported")),
    **dict.fromkeys(("data", "data_format"), ((), "there are no IO plugins")),
}

# What `LLM` lacks, and what to do instead.
ATTRIBUTES = {
    **dict.fromkeys(
        ("enqueue", "enqueue_chat", "wait_for_completion"),
        "give one call all the prompts, or use AsyncLLM",
    ),
    "release_kv_cache_memory": "call sleep(), which frees the weights too",
    **dict.fromkeys(
        (
            *("init_weight_transfer_engine", "shutdown_weight_transfer_engine", "update_weights"),
            *("start_weight_update", "start_draft_weight_update", "finish_weight_update"),
            *("update_weight_version", "get_weight_version"),
        ),
        "train an adapter, and give each version to load_adapter()",
    ),
    **dict.fromkeys(
        ("llm_engine", "model_config", "collective_rpc", "apply_model", "get_model_inspection"),
        "the engine's parts are not exposed",
    ),
    **dict.fromkeys(("start_profile", "stop_profile"), "run a profiler around the call"),
    "get_metrics": "use stats()",
    "beam_search": "sample with n > 1, and rank by cumulative_logprob",
}


def without(lacking: Lacking, given: Mapping[str, Any]) -> dict[str, Any]:
    """The other entries. Raises for one that asks for what raylora lacks."""
    for name in filter(lacking.__contains__, given):
        harmless, reason = lacking[name]
        if reason and given[name] is not None and given[name] not in harmless:
            raise RequestError(f"{name} cannot be honoured: {reason}")
    return {name: value for name, value in given.items() if name not in lacking}


def also_taking(lacking: Lacking) -> Callable[[_Callable], _Callable]:
    """Lets a function, or a class's constructor, be called with these keywords too."""

    def decorate(target: Any) -> Any:
        if isinstance(target, type):
            cast(Any, target).__init__ = decorate(vars(target)["__init__"])
            return target

        @wraps(target)
        def call(*args: Any, **kwargs: Any) -> Any:
            usual = lacking.keys().isdisjoint(kwargs)
            return target(*args, **(kwargs if usual else without(lacking, kwargs)))

        return call

    return decorate


_CHAT_ORDER = (
    *("use_tqdm", "lora_request", "priority", "chat_template", "chat_template_content_format"),
    *("add_generation_prompt", "continue_final_message", "tools", "chat_template_kwargs"),
    *("tokenization_kwargs", "mm_processor_kwargs"),
)


def also_as_vllms_chat(chat: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """vLLM calls the first argument `messages`, and has `use_tqdm` third."""

    @wraps(chat)
    def call(llm: Any, *args: Any, **kwargs: Any) -> list[Any]:
        if "messages" in kwargs and not args:
            args = (kwargs.pop("messages"),)
        if len(args) > 2 and (isinstance(args[2], bool) or callable(args[2])):
            return chat(llm, *args[:2], **dict(zip(_CHAT_ORDER, args[2:], strict=False)), **kwargs)
        return chat(llm, *args, **kwargs)

    return call
