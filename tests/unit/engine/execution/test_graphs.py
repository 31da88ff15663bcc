"""Steps on fixed buffers: that they are exact, and that a replay of one would be valid."""

from itertools import pairwise

import pytest
import torch

from raylora.kernels.triton.graphs import MAX_FIXED_RANK, decode_sizes, prefill_sizes
from tests.support import device_cases
from tests.support.device_cases import GREEDY, prompts_of, requests_for, triton_engine
from tests.support.parity import assert_exact
from tests.support.stepper import Recording, Stepper, check_bucket_edges, check_mixed_steps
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


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_padded_mixed_step_equals_an_eager_one(tmp_path, family):
    model = tiny_model(family, **ONE_LAYER if family == "llama" else {})
    prompts = (11, 12, 13) if family == "llama" else (13,)
    check_mixed_steps(Stepper(model), [make_adapter(model, tmp_path)], prompts)


def test_padding_leaves_the_cache_alone():
    stepper = Stepper(tiny_model("llama", **ONE_LAYER))
    cache = stepper.model.layers.caching[0].cache
    before = cache.keys.clone()
    spans = stepper.decoding([stepper.slot(None)] * 3, [1, 2, 3])
    stepper.graphs.replay(spans)
    stepper.graphs.replay(stepper.spans([stepper.slot(None)], [2], [2]))
    written = (cache.keys != before).flatten(1).any(1).nonzero().flatten().tolist()
    decoded = spans.block_tables[:, 0] * cache.block_size + spans.cached_lens
    assert written == sorted([2, 3, *decoded.tolist()])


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

    def record(bucket):
        with recording.of(stepper.model.kernels, monkeypatch):
            run_bucket(bucket)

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
    plain = stepper.slot(make_adapter(model, tmp_path / "plain", r=40))
    dora = stepper.slot(make_adapter(model, tmp_path / "dora", use_dora=True))
    slots = [plain, plain, dora, base, dora, plain, base, base]
    cached = [1000, 3, 16, 15, 700, 0, 31, 32]
    decodes = stepper.decoding([dora] * 5, [0] * 5), stepper.decoding(slots, cached)
    mixed = stepper.spans([dora], [0], [33]), stepper.spans(slots, cached, [1, 2, 40, 1] + [5] * 4)
    for pair in (decodes, mixed):
        first, second = (recorded(stepper, spans, monkeypatch) for spans in pair)
        launched = {name for name, _ in first.calls}
        assert {"lora_shrink", "lora_expand", "paged_attention", "merge_attn_states"} <= launched
        assert first.calls == second.calls
        assert first.host_traffic == []


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "qwen3", "lfm2"]
)
def test_pooling_steps_in_one_bucket_launch_exactly_the_same(tmp_path, monkeypatch, family):
    model = tiny_model(family)
    stepper = Stepper(model, task="embed")
    base, slot = stepper.slot(None), stepper.slot(make_adapter(model, tmp_path, task="embed"))
    pair = stepper.spans([slot], [0], [33]), stepper.spans([base, slot, base], [0] * 3, [1, 60, 3])
    first, second = (recorded(stepper, spans, monkeypatch) for spans in pair)
    assert {"lora_shrink", "paged_attention"} <= {name for name, _ in first.calls}
    assert first.calls == second.calls and first.host_traffic == []


@pytest.mark.parametrize(("adapted", "launches"), [(True, 16), (False, 10)])
def test_what_a_layer_launches(tmp_path, monkeypatch, adapted, launches):
    """Four matmuls, two norms, RoPE with the KV write, attention and its merge, and the gating.
    Adapters add four shrinks and two expands, and no other pass over the activations."""
    counts = []
    for layers in (1, 2):
        model = tiny_model("qwen3", num_hidden_layers=layers, max_position_embeddings=1024)
        stepper = Stepper(model)
        slot = stepper.slot(make_adapter(model, tmp_path / str(layers)) if adapted else None)
        recording = recorded(stepper, stepper.decoding([slot], [3]), monkeypatch)
        counts.append(recording.launches)
        assert any(name == "lora_shrink" for name, _ in recording.calls) == adapted
    assert counts[1] - counts[0] == launches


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
    for sizes, most, least_step in (
        (decode_sizes(max_rows), min(max_rows, 1024), 16),
        (prefill_sizes(max_rows), max_rows, 128),
    ):
        assert sizes == sorted(set(sizes)) and sizes[-1] == most
        for smaller, larger in pairwise([0, *sizes]):
            assert larger - smaller <= max(least_step, smaller // 4)
