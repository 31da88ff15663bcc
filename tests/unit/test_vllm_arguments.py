"""vLLM's engine arguments, as `LLM` and `infer` read them."""

from dataclasses import dataclass

import pytest

from raylora import ConfigError
from raylora.config import EngineConfig


@dataclass
class StructuredOutputsConfig:
    """As vLLM's class of this name is when left alone."""

    backend: str = "auto"
    disable_any_whitespace: bool = False
    reasoning_parser: str = ""


@pytest.mark.parametrize(
    "given",
    [
        {"structured_outputs_config": {"backend": "xgrammar"}},
        {"structured_outputs_config": StructuredOutputsConfig()},
        {"tensor_parallel_size": 1, "quantization": None, "kv_cache_dtype": "auto"},
        {"swap_space": 4, "disable_log_stats": True, "runner": "generate"},
        {"max_model_len": -1, "generation_config": "vllm", "tokenizer_revision": "main"},
        {"hf_token": True, "enable_sleep_mode": True, "logits_processors": []},
    ],
)
def test_one_with_no_bearing_on_results_is_passed_over(given):
    config = EngineConfig.from_kwargs("org/model", "generate", given | {"seed": 3})
    assert config == EngineConfig("org/model", seed=3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"structured_outputs_config": {"disable_any_whitespace": True}}, "in each row's"),
        ({"structured_outputs_config": {"reasoning_parser": "qwen3"}}, "from the first token"),
        ({"structured_outputs_config": {"backnd": "auto"}}, "did you mean 'backend'"),
        ({"structured_outputs_config": "xgrammar"}, "must be a dict"),
        ({"tensor_paralel_size": 1}, "did you mean 'tensor_parallel_size'"),
        ({"mem_fraction_static": 0.8}, "did you mean 'gpu_memory_utilization'"),
        ({"load_format": "dummy"}, "load_format='dummy' cannot be honoured"),
        ({"load_format": "bitsandbytes"}, "set quantization='bitsandbytes'"),
        ({"quantization_config": {"load_in_8bit": True}}, "save the quantized model"),
        ({"logprobs_mode": "processed"}, "unknown logprobs_mode.*did you mean"),
        ({"scheduling_policy": "FCFS"}, "unknown scheduling_policy"),
        ({"override_pooler_config": {"pooling_type": "CLS"}}, "what the model declares"),
        ({"tokenizer_revision": "v2"}, "give a folder as tokenizer"),
        ({"kv_cache_memory_bytes": 1 << 30}, "num_gpu_blocks_override"),
        ({"runner": "pooling"}, "task_type decides it"),
        ({"hf_token": "a secret"}, "^hf_token cannot be honoured: set HF_TOKEN"),
    ],
)
def test_one_that_would_change_results_is_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig.from_kwargs("org/model", "generate", given)


def test_bitsandbytes_may_be_named_as_the_load_format_too():
    given = {"quantization": "bitsandbytes", "load_format": "bitsandbytes"}
    assert EngineConfig.from_kwargs("org/model", "generate", given).quantization == "bitsandbytes"
