"""The flags of `raylora serve`, and what stops it before it listens."""

import json
import socket

import pytest

from raylora.cli.main import build_parser, main
from raylora.cli.serve import read_settings
from raylora.config import EngineConfig
from tests.support.tiny import make_adapter, tiny_model


def settings_of(*words):
    return read_settings(build_parser(["serve"]).parse_args(["serve", *words]))


def test_vllms_flags_reach_the_engine_in_either_spelling():
    module = {"name": "a", "path": "/x/a=1", "base_model_name": "m"}
    settings = settings_of(
        *("--disable-log-requests", "m", "--served-model-name", "one", "two", "-tp", "1"),
        *("--enable-lora", "--max-lora-rank=64", "--no-enable-prefix-caching", "--swap-space", "4"),
        *("--num_scheduler_steps", "8", "--max-model-len", "8K", "--tokenizer", "7"),
        *("--gpu-memory-utilization", "0.5", "--enable-auto-tool-choice", "--api-key", "secret_1"),
        *("--lora-modules", json.dumps(module), "b_c=/x/b=2", "--tool-call-parser", "hermes"),
        *("--override-generation-config", '{"max_new_tokens": 5}', "--enable-chunked-prefill"),
    )
    assert EngineConfig.from_kwargs("m", "generate", settings.engine_arguments()) == EngineConfig(
        **{"model": "m", "max_lora_rank": 64, "enable_prefix_caching": False, "tokenizer": "7"},
        **{"num_scheduler_steps": 8, "max_model_len": 8192, "gpu_memory_utilization": 0.5},
        **{"scheduling_policy": "fcfs", "adapter_refresh_seconds": 10},
    )
    assert settings.lora_modules == {"a": "/x/a=1", "b_c": "/x/b=2"}
    assert (settings.base_names, settings.sampling_params) == (["one", "two"], {"max_tokens": 5})
    assert settings.api_key == ["secret_1"] and "secret" not in repr(settings)


@pytest.mark.parametrize(
    "mappings",
    [
        """--limit-mm-per-prompt {"image":2,"video":0}
        --mm-processor-kwargs {"size":{"a":1,"b":2},"do_pad":false}""",
        """--limit-mm-per-prompt image=2,video=0
        --mm-processor-kwargs.size {"a":1,"b":2} --mm-processor-kwargs {"do_pad":false}""",
        """--limit-mm-per-prompt.image 2 --limit_mm_per_prompt.video=0
        --mm-processor-kwargs.size.a 1 --mm-processor-kwargs.size.b 2
        --mm_processor_kwargs.do_pad false""",
    ],
    ids=["json", "older", "dotted"],
)
def test_the_flags_for_images_are_read_as_vllm_reads_them(mappings):
    config = settings_of(
        *("m", *mappings.split(), "--allowed-media-domains", "a.example", "127.0.0.1"),
        *("--allowed-local-media-path", "2026", "--mm-processor-cache-gb", "0.5"),
        *("--allowed-media-domains", "b.example", "--language-model-only"),
    ).engine_config()
    assert config.limit_mm_per_prompt == {"image": 2, "video": 0}
    assert config.mm_processor_kwargs == {"size": {"a": 1, "b": 2}, "do_pad": False}
    assert config.allowed_media_domains == ["a.example", "127.0.0.1", "b.example"]
    assert (config.allowed_local_media_path, config.mm_processor_cache_gb) == ("2026", 0.5)
    assert config.language_model_only


@pytest.mark.parametrize(
    ("text", "cause"),
    [("2", "takes a JSON object"), ("{image: 2}", "takes a JSON"), ("a=1,a.b=2", "a two values")],
)
def test_a_flag_that_takes_a_mapping_refuses_anything_else(capsys, text, cause):
    with pytest.raises(SystemExit):
        settings_of("m", "--limit-mm-per-prompt", text)
    assert cause in capsys.readouterr().err


def test_vllms_variables_are_read(monkeypatch):
    assert not settings_of("m").allow_runtime_lora_updating
    monkeypatch.setenv("VLLM_API_KEY", "k")
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    settings = settings_of("m", "--adapters", ".")
    assert settings.api_key == ["k"] and settings.allow_runtime_lora_updating


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name one model"),
        (["m", "--model", "n"], "name one model"),
        (["m", "--lora-modules", "a"], "NAME=PATH"),
        (["m", "--lora-modules", '{"name": "a"}'], "--lora-modules path must be text"),
        (["m", "--lora-modules", "a=x", "a=y"], "the name 'a' twice"),
        (["m", "--lora-modules", "m=x"], "the name of the base model and of an adapter"),
        (["m", "--adapters", "/no/such/root"], "adapters /no/such/root is not a folder"),
        (["m", "--allow-runtime-lora-updating"], "give --adapters"),
        (["m", "--api-key", ""], "api_key cannot be empty"),
        (["m", "--kv-cache-dtype", "fp8"], "kv_cache_dtype='fp8' cannot be honoured"),
        (["m", "--max-model-len", "long"], "max_model_len must be a whole number"),
        (["m", "--allowed-media-domains", "https://a.example"], "takes whole host names"),
        (["m", "--limit-mm-per-prompt.images", "2"], "did you mean 'image'"),
        (["m", "--max-pending-requests", "0"], "max_pending_requests must be at least 1"),
        (["m", "--port", "70000"], "cannot listen on 127.0.0.1 at port 70000"),
    ],
)
def test_a_bad_setting_is_refused_before_the_model_is_read(capsys, words, cause):
    assert main(["serve", *words]) == 2
    assert cause in capsys.readouterr().err


def test_a_port_that_is_taken_is_refused_before_the_model_is_read(capsys):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        assert main(["serve", "m", "--port", str(taken.getsockname()[1])]) == 2
    assert "Address already in use" in capsys.readouterr().err


def test_a_module_that_cannot_be_applied_stops_the_server_from_starting(capsys, tmp_path):
    other = make_adapter(tiny_model("gpt2"), tmp_path / "other")
    for path, cause in ((other, "'a': adapter a: "), (tmp_path / "gone", "'a': no adapter is at")):
        assert main(["serve", tiny_model(), "--port", "0", "--lora-modules", f"a={path}"]) == 2
        assert cause in capsys.readouterr().err
