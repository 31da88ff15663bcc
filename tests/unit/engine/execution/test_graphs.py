"""Decode steps on fixed buffers: that they are exact, and that a replay of one would be valid."""

from itertools import pairwise

import pytest
import torch

from raylora.kernels.triton.graphs import MAX_FIXED_RANK, bucket_sizes
from tests.support import device_cases
from tests.support.device_cases import GREEDY, prompts_of, requests_for, triton_engine
from tests.support.parity import assert_exact
from tests.support.stepper import Recording, Stepper, check_bucket_edges
from tests.support.tiny import DECODERS, make_adapter, tiny_model

ONE_LAYER = {"num_hidden_layers": 1}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen3", torch.float32),
        ("gemma2", torch.float32),
        ("llama", torch.float16),
        ("qwen3_5_text", torch.float16),
    ],
    ids=str,
)
def test_generation_equals_peft(tmp_path, family, dtype):
    device_cases.check_generation(tmp_path, "cpu", dtype, family)


@pytest.mark.parametrize(
    ("family", "task", "dtype"),
    [
        ("bert", "embed", torch.float16),
        ("modernbert", "classify", torch.float32),
        ("mpnet", "embed", torch.float32),
        ("deberta-v2", "classify", torch.float32),
        ("qwen3_5_text", "embed", torch.float32),
    ],
    ids=str,
)
def test_pooling_equals_peft(tmp_path, family, task, dtype):
    device_cases.check_pooling(tmp_path, "cpu", dtype, family, task)


def test_likelihoods_on_the_triton_kernels(tmp_path):
    device_cases.check_likelihood(tmp_path, "cpu", torch.float32)


def test_a_batch_that_shrinks_while_slots_are_refilled(tmp_path):
    device_cases.check_shrinking_batch(tmp_path, "cpu", torch.float32, rows=4)


def test_results_repeat(tmp_path):
    device_cases.check_repeatable(tmp_path, "cpu", torch.float32, lengths=[3])


def test_a_padded_step_equals_an_eager_one(tmp_path):
    model = tiny_model("llama", **ONE_LAYER)
    check_bucket_edges(Stepper(model), [make_adapter(model, tmp_path)], sizes=(2, 3, 5))


def test_padding_leaves_the_cache_alone():
    stepper = Stepper(tiny_model("llama", **ONE_LAYER))
    cache = stepper.model.layers.caching[0].cache
    before = cache.keys.clone()
    spans = stepper.decoding([stepper.slot(None)] * 3, [1, 2, 3])
    stepper.graphs.replay(spans)
    written = (cache.keys != before).flatten(1).any(1).nonzero().flatten().tolist()
    assert written == (spans.block_tables[:, 0] * cache.block_size + spans.cached_lens).tolist()


@pytest.mark.parametrize(
    ("lora_config", "replays"),
    [
        ({"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, True),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, True),
        ({"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}, False),
        ({"target_modules": ["k_proj"], "r": MAX_FIXED_RANK + 1, "lora_alpha": 256}, False),
    ],
    ids=["vocabulary-lora", "vocabulary-replaced", "norm", "linear", "high-rank"],
)
def test_what_a_graph_cannot_hold_runs_eagerly(tmp_path, lora_config, replays):
    model = tiny_model("llama", **ONE_LAYER)
    adapters = [make_adapter(model, tmp_path, **lora_config), None]
    with triton_engine(model, "cpu", torch.float32) as llm:
        outputs = llm.generate(prompts_of([3, 4]), GREEDY, requests_for(adapters))
        assert (llm.stats().graph_replays > 0) == replays
    for output, adapter in zip(outputs, adapters, strict=True):
        assert_exact(output, model, adapter)


def test_enforce_eager_uses_no_graph():
    model = tiny_model(**ONE_LAYER)
    with triton_engine(model, "cpu", torch.float32, enforce_eager=True) as llm:
        (output,) = llm.generate(prompts_of([3]), GREEDY)
        assert llm.stats().graph_replays == 0
    assert_exact(output, model, None)


def recorded(stepper, spans, monkeypatch):
    """What a graph would hold for this batch."""
    recording, run_bucket = Recording(), stepper.graphs.run_bucket

    def record(rows):
        with recording.of(stepper.model.kernels, monkeypatch):
            run_bucket(rows)

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(stepper.graphs, "run_bucket", record)
        stepper.graphs.replay(spans)
    return recording


@pytest.mark.parametrize(
    ("family", "config"),
    [*((name, {}) for name in DECODERS), ("llama", DYNAMIC_ROPE)],
    ids=str,
)
def test_batches_in_one_bucket_launch_exactly_the_same(tmp_path, monkeypatch, family, config):
    model = tiny_model(family, max_position_embeddings=1024, **config)
    stepper = Stepper(model)
    base = stepper.slot(None)
    first = recorded(stepper, stepper.decoding([base] * 5, [0] * 5), monkeypatch)

    plain = stepper.slot(make_adapter(model, tmp_path / "plain", r=40))
    dora = stepper.slot(make_adapter(model, tmp_path / "dora", use_dora=True))
    slots = [plain, plain, dora, base, dora, plain, base, base]
    spans = stepper.decoding(slots, [1000, 3, 16, 15, 700, 0, 31, 32])
    second = recorded(stepper, spans, monkeypatch)

    assert {"lora_shrink", "lora_expand", "write_kv", "paged_attention", "merge_attn_states"} <= {
        name for name, _ in first.calls
    }
    assert first.calls == second.calls
    assert first.host_traffic == []


def test_the_recording_notices_what_would_break_a_replay(monkeypatch):
    stepper = Stepper(tiny_model("llama", **ONE_LAYER))
    spans = stepper.decoding([stepper.slot(None)] * 2, [3, 4])
    recordings = [Recording(), Recording()]
    for recording in recordings:
        # An eager step's tables are the same size each time, but at new addresses.
        step = stepper.model.prepare(spans)
        with recording.of(stepper.model.kernels, monkeypatch):
            stepper.model.run(step, stepper.model.embed(step))
            step.positions.tolist()
            bool(step.positions.any())
    assert recordings[0].calls != recordings[1].calls
    assert recordings[0].host_traffic == ["tolist", "aten._local_scalar_dense.default"]


@pytest.mark.parametrize("max_rows", [1, 3, 16, 100, 256, 300, 5000])
def test_buckets_cover_every_size_with_little_padding(max_rows):
    sizes = bucket_sizes(max_rows)
    assert sizes == sorted(set(sizes)) and sizes[0] == 1 and sizes[-1] == min(max_rows, 1024)
    for smaller, larger in pairwise(sizes):
        assert larger - smaller <= max(16, smaller // 4)
