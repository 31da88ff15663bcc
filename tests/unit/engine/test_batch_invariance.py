"""With `batch_invariant`, no bit of a row's result depends on how it was scheduled.

`--every-mix` takes every family on both backends, with more seeds.
"""

import pytest
from transformers.activations import NewGELUActivation

from raylora import LLM, ConfigError
from raylora.kernels import select
from raylora.kernels.triton import backend as triton_backend
from tests.support.device_cases import SMALL
from tests.support.invariance import check_invariance, mixed_adapters, odd_model
from tests.support.taggers import save_tagger, train_tagger
from tests.support.tiny import DECODERS, ENCODERS, make_adapter, tiny_model
from tests.unit.model.heads.test_logit_score import save_reranker
from tests.unit.model.heads.test_pooling import sentence_model
from tests.unit.model.test_families import LONGROPE

# Between them: every kind of adapter, cache and router, and transformers' own MLP and norms.
ALWAYS = ("qwen3", "gpt2", "gemma4_text", "gpt_oss", "qwen3_5_moe_text")
INTERPRETED = {"kernel_backend": "triton", "rows": 4, "length": 21}


@pytest.fixture
def seeds(pytestconfig):
    return range(3 if pytestconfig.getoption("--every-mix") else 1)


@pytest.fixture
def only_in_the_matrix(pytestconfig):
    def skip(when=True):
        if when and not pytestconfig.getoption("--every-mix"):
            pytest.skip("`make test-matrix` runs it")

    return skip


@pytest.mark.parametrize("family", DECODERS)
def test_generation(family, tmp_path, seeds, only_in_the_matrix):
    only_in_the_matrix(family not in ALWAYS)
    model = odd_model(family)
    paths = mixed_adapters(family, model, tmp_path)
    first, *_ = [check_invariance(model, paths, seed=seed) for seed in seeds]
    assert first.preemptions and first.prefix_hit_tokens and first.prefill_chunks
    assert first.multi_step_decodes and (first.adapter_evictions or len(paths) < 4)


def test_the_property_fails_without_the_setting(tmp_path):
    model = odd_model("llama", **SMALL)
    paths, settings = (
        [make_adapter(model, tmp_path), None],
        {"batch_invariant": False, "kernel_backend": "triton"},
    )
    with pytest.raises(AssertionError, match="differs"):
        check_invariance(model, paths, rows=2, length=12, exact=False, **settings)


ROPES = {
    "dynamic": {
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
        "max_position_embeddings": 24,
    },
    "longrope": {
        "rope_parameters": LONGROPE | {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    },
}


@pytest.mark.parametrize(
    ("family", "rope", "settings"),
    [
        ("qwen2", None, {"logprobs_mode": "processed_logprobs"}),
        ("qwen3_moe", None, {"quantization": "int8"}),
        ("gpt_oss", None, {"dtype": "bfloat16", "length": 21}),
        ("lfm2", None, {"task": "likelihood"}),
        ("mistral", "dynamic", {}),
        ("mistral", "longrope", {}),
    ],
    ids=str,
)
def test_other_settings(family, rope, settings, tmp_path, seeds):
    model = odd_model(family, **ROPES.get(rope, {}))
    paths = mixed_adapters(family, model, tmp_path)
    for seed in seeds:
        check_invariance(model, paths, seed=seed, exact=False, **settings)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("task", ["embed", "classify"])
@pytest.mark.parametrize("family", [*ENCODERS, "qwen3", "qwen3_5_text"])
def test_pooling(family, task, backend, tmp_path, seeds, only_in_the_matrix):
    usual = {"modernbert": "classify", "deberta-v2": "classify", "qwen3": "embed"}
    only_in_the_matrix(backend == "triton" or usual.get(family) != task)
    model = odd_model(family, 3 if task == "classify" else None)
    paths = mixed_adapters(family, model, tmp_path, task)
    for seed in seeds:
        check_invariance(model, paths, task, seed, **INTERPRETED if backend == "triton" else {})


def test_heads_that_are_torchs(tmp_path):
    embedder, modes = tmp_path / "embedder", ("max", "weightedmean")
    sentence_model(modes, dense=True, normalise=True).save(str(embedder), create_model_card=False)
    check_invariance(str(embedder), [None], "embed", length=30, exact=False, max_model_len=40)
    check_invariance(save_reranker("qwen3", tmp_path / "reranker"), [None], "score", exact=False)
    tagger, paths = save_tagger("bert", tmp_path / "tagger"), [tmp_path / "a", tmp_path / "b"]
    for seed, path in enumerate(paths):
        train_tagger(tagger, path, 3, seed)
    check_invariance(tagger, [*paths, None], "token_classify")


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 0}),
        ("qwen3_5_moe_text", {"num_hidden_layers": 2}),
    ],
    ids=["patches and a window", "states and experts"],
)
def test_a_small_model_on_the_triton_kernels(family, overrides, tmp_path):
    model = odd_model(family, **SMALL | overrides)
    paths = mixed_adapters(family, model, tmp_path)
    paths = paths[::2] if len(paths) > 3 else paths
    settings = INTERPRETED | {"rows": 3, "length": 21 if family == "qwen3" else 12}
    assert check_invariance(model, paths, schedules=1, **settings).graph_replays


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("family", DECODERS)
def test_generation_on_the_triton_kernels(family, dtype, tmp_path, only_in_the_matrix):
    only_in_the_matrix()
    if dtype == "float16" and family not in ALWAYS:
        pytest.skip("it shares its kernels with those that run")
    model = odd_model(family)
    paths = mixed_adapters(family, model, tmp_path)
    check_invariance(model, paths, dtype=dtype, exact=dtype == "float32", **INTERPRETED)


def test_a_model_that_rounds_by_its_batch_is_refused(monkeypatch):
    forward = NewGELUActivation.forward
    by_batch = lambda self, x: forward(self, x) * (1 + 1e-6 * x.shape[1])  # noqa: E731
    monkeypatch.setattr(NewGELUActivation, "forward", by_batch)
    with pytest.raises(ConfigError, match=r"batch_invariant=True cannot.*depends on its batch"):
        LLM(tiny_model("gpt2"), batch_invariant=True)


def test_kernels_that_fail_their_check_leave_no_fallback(monkeypatch):
    def launch(*args, **named):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(select, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(triton_backend, "launcher", lambda device: launch)
    with pytest.raises(ConfigError, match=r"batch_invariant=True cannot.*find C compiler"):
        LLM(tiny_model("llama", **SMALL), kernel_backend="triton", batch_invariant=True)


def test_sound_triton_kernels_pass_every_start_up_check(monkeypatch, only_in_the_matrix):
    only_in_the_matrix()
    monkeypatch.setattr(select, "CHECKED_DEVICES", ("cpu",))
    model = tiny_model("qwen3_5_moe_text", **SMALL | {"num_hidden_layers": 2})
    with LLM(model, kernel_backend="triton", batch_invariant=True, max_num_seqs=4) as llm:
        llm.generate("Hello")
        assert llm.stats().graph_replays
