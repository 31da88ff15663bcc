"""Cuts cover what they divide, and a size that cannot be had says which can."""

import itertools

import pytest
import torch

from raylora import LLM, ConfigError
from raylora.cli.main import main
from raylora.model.description import describe
from raylora.model.sharding.cuts import Cutter
from raylora.tasks import TASKS
from tests.support.tiny import make_adapter, tiny_model


def assert_round_trip(cut, count):
    whole, ranks = torch.arange(count), range(len(cut.spans))
    assert torch.equal(cut.join([cut.take(whole, 0, rank) for rank in ranks], 0), whole)
    widths = [cut.width(rank) for rank in ranks]
    assert min(widths) > 0 and widths[0] == max(widths), "rank 0's sizes must serve for all"


def test_features_are_shared_out_evenly_at_any_size():
    for count, size in itertools.product([*range(8, 200), 2880, 50257, 151936], range(1, 9)):
        cut = Cutter(size).features(count, "features")
        assert_round_trip(cut, count)
        assert_round_trip(cut.then(cut), 2 * count)
        assert cut.width(0) <= 1.125 * count / size + 1


def test_each_query_head_lies_beside_its_own_kv_head():
    for kv_heads, group in itertools.product(range(1, 9), repeat=2):
        for size in range(1, kv_heads * group + 1):
            queries, keys = Cutter(size).heads(kv_heads * group, kv_heads, "heads")
            assert_round_trip(queries, kv_heads * group)
            assert_round_trip(keys, kv_heads)
            for (own,), (its_keys,) in zip(queries.spans, keys.spans, strict=True):
                share = len(own) // len(its_keys)
                assert [head // group for head in own] == [
                    k for k in its_keys for _ in range(share)
                ]


def test_the_sharding_follows_transformers_plan(monkeypatch):
    from transformers import LlamaConfig

    def divided():
        cuts = describe(tiny_model(), TASKS["generate"], ranks=2).sharding.cuts
        return {name.rpartition(".")[2] for name in cuts if name.startswith("layers")}

    assert len(divided()) == 7
    plan = {key: style for key, style in LlamaConfig.base_model_tp_plan.items() if "mlp" not in key}
    monkeypatch.setattr(LlamaConfig, "base_model_tp_plan", plan)
    assert divided() == {"q_proj", "k_proj", "v_proj", "o_proj"}
    del plan["layers.*.self_attn.o_proj"]
    with pytest.raises(ConfigError, match="in a way that raylora lacks, so the only size"):
        divided()


@pytest.mark.parametrize(
    ("family", "task", "size", "cause"),
    [
        (
            "llama",
            "generate",
            5,
            "4 attention heads to share out, so the sizes that work are 1 to 4",
        ),
        ("llama", "generate", 10**12, "the sizes that work are 1 to 4"),
        ("qwen3_5", "generate", 4, "2 linear-attention heads .* 1 to 2"),
        ("gpt2", "generate", 2, "no tp_plan .* the only size that works is 1"),
        ("bert", "embed", 2, "no tp_plan .* the only size that works is 1"),
        *(("llama", "generate", size, "tensor_parallel_size must be") for size in (0, 1.5, True)),
    ],
)
def test_a_size_that_cannot_be_had(family, task, size, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_model(family), task, tensor_parallel_size=size)


@pytest.mark.parametrize(("device", "sizes"), [("cuda", "are 1 to 3"), ("cuda:2", "works is 1")])
def test_too_few_gpus(device, sizes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(ConfigError, match=f"tensor_parallel_size=4 .* GPU.* {sizes}"):
        LLM(tiny_model(), device=device, tensor_parallel_size=4)


def test_check_refuses_the_sizes_that_a_job_would(tmp_path, capsys):
    words = ["check", make_adapter(tiny_model(), tmp_path), "--model", tiny_model(), "-tp"]
    assert (main([*words, "4"]), main([*words, "8"])) == (0, 2)
    assert "1 to 4" in capsys.readouterr().err
