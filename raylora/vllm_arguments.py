"""vLLM's engine arguments that raylora lacks. One is passed over only if results cannot tell."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

from raylora.errors import ConfigError, unknown_name
from raylora.tasks import TASKS

# At any value, these only say how vLLM loads, schedules, compiles or logs.
_NO_BEARING = {
    *("download_dir", "model_loader_extra_config", "safetensors_load_strategy", "swap_space"),
    *("async_scheduling", "long_prefill_token_threshold"),
    *("max_num_partial_prefills", "max_long_partial_prefills", "prefix_caching_hash_algo"),
    *("compilation_config", "cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("max_seq_len_to_capture", "attention_backend", "disable_cascade_attn"),
    *("distributed_executor_backend", "disable_custom_all_reduce", "fully_sharded_loras"),
    *("disable_log_stats", "enable_log_requests", "disable_log_requests", "use_tqdm_on_load"),
    *("guided_decoding_backend", "max_logprobs", "served_model_name"),
    *("attention_config", "kernel_config", "profiler_config", "enable_extensible_kv_cache"),
    *("optimization_level", "performance_mode", "enable_sleep_mode", "enable_expert_parallel"),
    *("offload_num_in_group", "offload_prefetch_step", "offload_params"),
    *("mm_processor_cache_type", "mm_encoder_tp_mode", "skip_mm_profiling"),
}
_OTHER_PARALLELISM = "use tensor_parallel_size for a larger engine, and concurrency for more"
# raylora's own matmuls, for a plain checkpoint. The others are formats of checkpoints.
INT8 = "int8"
QUANTIZATIONS = ("bitsandbytes", "compressed-tensors", "fp8", "mxfp4")
USE_A_SUPPORTED_CHECKPOINT = (
    "use the unquantized checkpoint that it was made from, or one in a format that loads: "
    f"{', '.join(QUANTIZATIONS)}"
)
_BY_TASK = "task_type decides it"
_CONVERSIONS = {"embed": ("embed",), "classify": ("classify",), "score": ("classify", "reward")}
# The values that ask for what raylora does anyway, and why the others are refused.
_Fixed = dict[str, tuple[tuple[Any, ...], str]]
_FIXED: _Fixed = {
    **dict.fromkeys(("pipeline_parallel_size", "data_parallel_size"), ((1,), _OTHER_PARALLELISM)),
    "quantization_config": (
        (),
        "a checkpoint's own is read; for other settings, save the quantized model and load that",
    ),
    "kv_cache_memory_bytes": ((), "set gpu_memory_utilization or num_gpu_blocks_override"),
    "kv_cache_dtype": (("auto",), "the KV cache has the model's dtype"),
    "lora_dtype": (("auto",), "adapters run in the model's dtype"),
    "load_format": (
        ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer"),
        "weights load from the model's own files",
    ),
    "config_format": (("auto", "hf"), "the model's config.json is read"),
    "model_impl": (("auto", "vllm", "transformers"), "transformers' model classes are run"),
    "tokenizer_mode": (("auto", "hf"), "the model's own tokenizer is used"),
    "skip_tokenizer_init": ((False,), "the engine always loads the model's tokenizer"),
    "generation_config": (("auto", "vllm"), "the model's own EOS ids are used"),
    **dict.fromkeys(
        ("speculative_config", "spec_method", "spec_model", "spec_tokens"),
        ((), "there is no speculative decoding"),
    ),
    **dict.fromkeys(("cpu_offload_gb", "offload_group_size"), ((0,), "weights stay on the device")),
    **dict.fromkeys(
        ("enable_return_routed_experts", "return_sampling_mask"),
        ((False,), "outputs have no such field"),
    ),
    "enable_prompt_embeds": ((False,), "a prompt is text or token ids"),
    "logits_processors": (([],), "there are no custom logits processors"),
    "hf_token": ((True,), "set HF_TOKEN in the environment (for actors, in runtime_env)"),
    **dict.fromkeys(("hf_overrides", "rope_scaling"), ((), "change the model's config.json")),
    **dict.fromkeys(
        ("pooler_config", "override_pooler_config"), ((), "pooling is what the model declares")
    ),
    "override_generation_config": (({},), "give defaults in sampling_params"),
}
# The fields of `structured_outputs_config`, but for those that pick among vLLM's grammar engines.
_GRAMMAR_ENGINE = ("backend", "disable_fallback")
_NO_REASONING = "a constraint applies from the first token"
_GRAMMAR_FIELDS: _Fixed = {
    "disable_any_whitespace": ((False,), "set it in each row's structured_outputs"),
    "disable_additional_properties": ((False,), "set additionalProperties in the schema"),
    "reasoning_parser": (("",), _NO_REASONING),
    "reasoning_parser_plugin": (("",), _NO_REASONING),
    "enable_in_reasoning": ((False, True), _NO_REASONING),
}
_BY_ARGUMENTS = ("runner", "convert", "task", "tokenizer_revision", "structured_outputs_config")
NAMES = frozenset({*_NO_BEARING, *_FIXED, *_BY_ARGUMENTS})


def own_arguments(
    engine_kwargs: Mapping[str, Any], task_type: str, own: Collection[str]
) -> dict[str, Any]:
    """Those whose name is in `own`. Each of the rest is passed over, or refused by name."""
    task = TASKS.get(task_type)
    fixed = _FIXED | {
        "runner": (("auto", "generate" if task and task.generates else "pooling"), _BY_TASK),
        "convert": (("auto", "none", *_CONVERSIONS.get(task_type, ())), _BY_TASK),
        "task": (("auto", task_type), _BY_TASK),
        "tokenizer_revision": (
            () if engine_kwargs.get("tokenizer") else (engine_kwargs.get("revision") or "main",),
            "the model's own tokenizer has its revision; for another, give a folder as tokenizer",
        ),
    }
    if engine_kwargs.get("load_format") == "bitsandbytes":  # Older vLLMs ask for both.
        paired = engine_kwargs.get("quantization") == "bitsandbytes"
        fixed["load_format"] = (("bitsandbytes",) * paired, "set quantization='bitsandbytes'")
    passed_over = {*own, *_NO_BEARING, "structured_outputs_config"}
    _check("engine argument", engine_kwargs, passed_over, fixed)
    grammar = engine_kwargs.get("structured_outputs_config") or {}
    if is_dataclass(grammar) and not isinstance(grammar, type):
        grammar = asdict(grammar)
    if not isinstance(grammar, Mapping):
        raise ConfigError(f"structured_outputs_config must be a dict, not {grammar!r}")
    _check("structured_outputs_config field", grammar, _GRAMMAR_ENGINE, _GRAMMAR_FIELDS)
    kept = {name: value for name, value in engine_kwargs.items() if name in own}
    if kept.get("max_model_len") in (-1, "auto"):  # As much as fits, which is our default.
        del kept["max_model_len"]
    return kept


def _check(kind: str, given: Mapping[str, Any], free: Collection[str], fixed: _Fixed) -> None:
    for name, value in given.items():
        if name in free:
            continue
        if name not in fixed:
            raise ConfigError(unknown_name(kind, name, {*free, *fixed}))
        harmless, reason = fixed[name]
        if value is not None and value not in harmless:
            raise refusal(name if name == "hf_token" else f"{name}={value!r}", reason)


def refusal(setting: str, reason: str) -> ConfigError:
    return ConfigError(f"{setting} cannot be honoured: {reason}")


def sizes_up_to(most: int) -> str:
    """For the refusal of a `tensor_parallel_size`."""
    return f"the sizes that work are 1 to {most}" if most > 1 else "the only size that works is 1"
