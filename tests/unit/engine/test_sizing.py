"""Real models' shapes on described cards. tests/gpu holds the described steps to measured ones."""

import logging
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from raylora import LLM
from raylora.config import EngineConfig
from raylora.engine.device import choose_dtype, run_full_step
from raylora.engine.sizing import (
    Card,
    Host,
    check_weights_fit,
    choose_sizes,
    log_sizes,
    weight_bytes,
)
from raylora.errors import ConfigError
from raylora.kernels.reference import ReferenceKernels
from raylora.model.description import describe
from raylora.model.packed import PackedModel
from raylora.pipeline.placement import plan_placement
from raylora.tasks import TASKS
from tests.support import device_cases
from tests.support.real_shapes import save_config, step_bytes
from tests.support.tiny import tiny_model

MIB, GIB = 1 << 20, 1 << 30
# About what CUDA reports as the total of a T4, an L4, an L40S and an H100.
CARDS = {16: int(14.56 * GIB), 24: int(21.95 * GIB), 48: int(44.3 * GIB), 80: int(79.1 * GIB)}
CONTEXT_BYTES = 450 * MIB
HOST = Host(64 * GIB, core_share=1.0, gpus=1)
# Of Llama-3.1-8B's rank-64 adapter on all linear layers, as PEFT counts its parameters.
RANK_64_BYTES = 2 * 167_772_160
TOO_LARGE = {("8b", 16), ("14b", 16), ("14b", 24), ("32b", 16), ("32b", 24), ("32b", 48)}


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    @cache
    def described(name, task="generate", **overrides):
        return describe(save_config(name, tmp_path_factory.mktemp(name), **overrides), TASKS[task])

    return described


def sized(model, gigabytes, others=0, host=HOST, can_borrow=True, shares=False, **settings):
    """`others` is what other processes hold of the card."""
    config = EngineConfig(model.source, model.layout.task.name, **settings)
    total, held = CARDS[gigabytes], weight_bytes(model, torch.bfloat16)
    free = total - CONTEXT_BYTES - others
    check_weights_fit(model, torch.bfloat16, free)
    card = Card(total, free - held, held, partial(step_bytes, model))
    sizes = choose_sizes(config, model, torch.bfloat16, host, card, can_borrow, shares)
    log_sizes(config, model, sizes)
    return sizes


def taken(model, sizes):
    step = step_bytes(model, sizes.max_num_batched_tokens, sizes.max_num_seqs)
    cache = sizes.blocks * sizes.block_bytes
    return weight_bytes(model, torch.bfloat16) + step + cache + sizes.lora_device_bytes


def warnings_in(caplog):
    return [r.message for r in caplog.records if r.name == "raylora" and r.levelname == "WARNING"]


def test_an_8b_model_on_24_gb_serves_several_rank_64_adapters(described):
    model = described("8b")
    assert weight_bytes(model, torch.bfloat16) == 2 * 8_030_261_248
    sizes = sized(model, 24)
    assert sizes.lora_device_bytes // RANK_64_BYTES >= 4
    assert sizes.max_model_len == 16 * sizes.blocks >= 12_000


@pytest.mark.parametrize("gigabytes", CARDS)
@pytest.mark.parametrize("name", ["1b", "8b", "14b", "32b"])
def test_a_decoder_fills_its_share_of_the_card_or_is_refused(described, name, gigabytes):
    model, allowed = described(name), 0.9 * CARDS[gigabytes]
    if (name, gigabytes) in TOO_LARGE:
        with pytest.raises(ConfigError, match=r"weights .* take .* GiB free; use a larger"):
            sized(model, gigabytes)
        return
    sizes = sized(model, gigabytes)
    assert allowed - GIB < taken(model, sizes) <= allowed
    assert sizes.max_model_len >= 12_000 and sizes.max_num_batched_tokens >= 2048
    # Until adapters come, less than a block or two of their room is not KV cache.
    unused = sizes.arena_bytes - (sizes.blocks + sizes.borrowed_blocks) * sizes.block_bytes
    assert 0 <= unused < 2 * sizes.block_bytes


@pytest.mark.parametrize("gigabytes", CARDS)
@pytest.mark.parametrize("name", ["minilm", "xlm-roberta-large", "1b"])
def test_an_embedder_takes_what_a_step_can_use(described, name, gigabytes):
    model = described(name, "embed")
    sizes = sized(model, gigabytes)
    assert (sizes.blocks, sizes.max_model_len) == (0, model.max_positions)
    assert taken(model, sizes) <= 0.9 * CARDS[gigabytes]
    assert weight_bytes(model, torch.bfloat16) <= sizes.lora_device_bytes < 6 * GIB


def test_a_step_is_smaller_where_memory_is_short_unless_it_is_set(described):
    model = described("8b")
    assert sized(model, 80).max_num_batched_tokens == 8192 > sized(model, 24).max_num_batched_tokens
    assert sized(model, 24, max_num_batched_tokens=8192).max_num_batched_tokens == 8192


def test_a_pooling_step_is_as_large_as_fits(described):
    small, large = described("minilm", "embed"), described("8b", "embed")
    assert sized(small, 80).max_num_batched_tokens == 32768
    assert sized(large, 24).max_num_batched_tokens == 8192


@pytest.mark.parametrize("gigabytes", [24, 80])
@pytest.mark.parametrize("name", ["1b", "8b"])
def test_a_cache_of_pooled_prefixes_takes_nothing_from_the_rest(described, name, gigabytes):
    model = described(name, "embed")
    without, sizes = sized(model, gigabytes), sized(model, gigabytes, shares=True)
    assert replace(sizes, blocks=0, max_idle_blocks=0) == without
    assert taken(model, sizes) <= 0.9 * CARDS[gigabytes]
    short = sized(model, gigabytes, shares=True, max_model_len=8192)
    assert short.blocks * short.block_size >= short.max_num_batched_tokens


def test_the_split_follows_what_the_user_asks_for(described):
    model = described("8b")
    usual, long = sized(model, 24), sized(model, 24, max_model_len=20_000)
    assert long.max_model_len == 20_000 <= 16 * long.blocks
    assert RANK_64_BYTES < long.lora_device_bytes < usual.lora_device_bytes
    for more in ({"max_lora_rank": 256}, {"max_loras": 5}):
        assert sized(model, 24, **more).lora_device_bytes > usual.lora_device_bytes
    assert sized(model, 24, max_loras=1).blocks > usual.blocks
    for fixed in ({"lora_device_bytes": GIB}, {"num_gpu_blocks_override": 99}):
        assert not sized(model, 24, **fixed).borrowed_blocks
    assert not sized(model, 24, can_borrow=False).borrowed_blocks


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"max_model_len": 30_000}, r"room for 2\d{4} tokens.*raise gpu_memory_utilization"),
        ({"gpu_memory_utilization": 0.7}, r"raise gpu_memory_utilization \(it is 0.7\)"),
        ({"lora_device_bytes": 8 * GIB}, "8.00 GiB for adapters.*lower .*lora_device_bytes"),
        ({"num_gpu_blocks_override": 4096}, "8.00 GiB for the KV cache.*lower"),
        ({"max_num_batched_tokens": 1 << 16}, "for a step.*lower max_num_batched_tokens"),
        ({"others": 6 * GIB}, "emptier GPU"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_remedy(described, settings, remedy):
    with pytest.raises(ConfigError, match=remedy):
        sized(described("8b"), 24, **settings)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (CARDS[16], CARDS[16]))
    with pytest.raises(ConfigError, match=r"take 14\.96 GiB, and the GPU has 14\.56 GiB free"):
        LLM(save_config("8b", tmp_path), dtype="float16", device="cuda")


def test_memory_that_other_processes_hold_is_left_alone(described):
    model = described("1b")
    assert taken(model, sized(model, 24, others=12 * GIB)) < CARDS[24] - CONTEXT_BYTES - 12 * GIB


@pytest.mark.parametrize("num_gpus", [1, 0.5, 0.25])
def test_actors_that_share_a_gpu_share_its_memory_and_the_hosts(described, num_gpus):
    model, node, host = described("1b"), {"CPU": 16, "GPU": 2}, HOST._replace(gpus=2)
    defaults = plan_placement({"node": node}, "auto", None, None, num_gpus).engine_defaults(node)
    sizes = sized(model, 48, host=host, **defaults)
    assert taken(model, sizes) / num_gpus <= 0.9 * CARDS[48]
    assert sizes.lora_host_bytes * 2 / num_gpus == pytest.approx(0.6 * host.available_bytes)


def test_sizes_are_logged_and_a_shorter_max_model_len_is_a_warning(described, caplog):
    caplog.set_level(logging.INFO, "raylora")
    sized(described("8b"), 80)
    sized(described("8b"), 24, max_model_len=8192)
    assert "max_model_len=8192" in caplog.text and "adapters may take 1.2" in caplog.text
    assert not warnings_in(caplog)
    sizes = sized(described("8b"), 24)
    (warning,) = warnings_in(caplog)
    assert f"is {sizes.max_model_len:,} and not the model's 131,072" in warning


def test_a_shorter_max_model_len_is_a_warning_on_cpu_too(described, caplog):
    model, config = described("1b"), EngineConfig("1b")
    small = HOST._replace(available_bytes=8 * GIB)
    log_sizes(config, model, choose_sizes(config, model, torch.float32, small, None, False))
    LLM(tiny_model(), num_gpu_blocks_override=2).shutdown()
    first, second = warnings_in(caplog)
    assert "39,312 and not the model's 131,072" in first and "32 and not the model's 512" in second


@pytest.mark.parametrize(
    ("name", "stored", "capability", "expected"),
    [
        ("minilm", "float32", 9, torch.float16),
        ("minilm", None, 8, torch.float16),
        ("minilm", "bfloat16", 8, torch.bfloat16),
        ("1b", "float32", 8, torch.bfloat16),
        ("1b", "float16", 9, torch.float16),
        ("1b", "bfloat16", 7, torch.float16),
    ],
)
def test_the_default_type_on_a_gpu(described, monkeypatch, name, stored, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    model = described(name, "embed", dtype=stored, num_hidden_layers=1)
    assert choose_dtype(EngineConfig(name), model, torch.device("cuda")) == expected
    assert choose_dtype(EngineConfig(name), model, torch.device("cpu")) == torch.float32


@pytest.mark.parametrize(("tokens", "seats"), [(64, 5), (2048, 2)])
@pytest.mark.parametrize(("family", "task"), [("gpt2", "generate"), ("roberta", "embed")])
def test_a_trial_step_is_as_large_as_any_and_keeps_within_the_positions(
    family, task, tokens, seats
):
    description = describe(tiny_model(family), TASKS[task])
    model, rows = PackedModel(description, ReferenceKernels("cpu", torch.float32)), []
    model.allocate(1, 0, 1, 16)
    model.layers.backbone.register_forward_hook(lambda *call: rows.append(call[2][0].shape[1]))
    run_full_step(model, tokens, seats)
    assert rows[0] >= min(tokens, seats * description.max_positions)


def test_the_kv_cache_has_the_adapters_room_until_they_come(tmp_path, monkeypatch):
    device_cases.check_borrowing(tmp_path, "cpu", torch.float32, monkeypatch)
