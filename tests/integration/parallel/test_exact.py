"""Ranks on gloo give what transformers + PEFT give."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from raylora import LLM, SamplingParams
from raylora.model.families import FAMILIES
from tests.support import image_rows, parallel, quantized
from tests.support.adapter_files import request
from tests.support.device_cases import assert_parity, prompts_of
from tests.support.invariance import check_invariance, mixed_adapters
from tests.support.kinds import GREEDY, PROMPT
from tests.support.parallel import OWN_KINDS, PLANNED, assert_own, on_others
from tests.support.parity import reference
from tests.support.scheduling import EVERY_MIX, describe, run_with, scheduled_adapters
from tests.support.steering import wait_until
from tests.support.tiny import make_adapter, tiny_model

# With four ranks, these have fewer KV heads than ranks in every way that a family can.
CUT_THEIR_OWN_WAY = ("phi3", "olmo3", "gpt_oss", "gemma4_text", "lfm2", "qwen3_moe")


@pytest.fixture(scope="module", autouse=True)
def ranks():
    with parallel.shared_ranks():
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return functools.cache(lambda name: parallel.train_kinds(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(
    ("family", "size"),
    [(family, 2) for family in (*OWN_KINDS, "odd")]
    + [(family, 4) for family in ("qwen2", "phi3", "olmo2", "odd")],
)
def test_every_kind_of_adapter_in_one_batch(trained, family, size):
    parallel.check_kinds(*trained(family), size)


@pytest.mark.parametrize(
    ("family", "size"), [(name, 2) for name in PLANNED] + [(name, 4) for name in CUT_THEIR_OWN_WAY]
)
def test_every_family_that_has_a_plan(family, size, tmp_path):
    parallel.check_family(tmp_path, family, size)


def test_no_family_with_a_plan_is_left_out():
    from transformers import CONFIG_MAPPING

    inner = {reference(tiny_model(name), None).config.model_type for name in PLANNED}
    assert {name for name in FAMILIES if CONFIG_MAPPING[name].base_model_tp_plan} <= inner


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return scheduled_adapters(tmp_path_factory.mktemp("adapters"))


def pytest_generate_tests(metafunc):
    """Four ranks are slow on few cores, so they get every mix only from `make test-matrix`."""
    if "switches" in metafunc.fixturenames:
        few = [mix for mix in EVERY_MIX if sum(mix) in (1, len(mix))]
        by_size = {2: EVERY_MIX, 4: EVERY_MIX if metafunc.config.getoption("every_mix") else few}
        cases = [
            pytest.param(mix, size, id=f"{describe(mix)}-{size}")
            for size, mixes in by_size.items()
            for mix in mixes
        ]
        metafunc.parametrize(("switches", "size"), cases)


def test_every_mix_of_scheduling_features(adapters, switches, size, monkeypatch):
    # Half of them as a GPU steps: the other ranks then get tokens that only rank 0 has drawn.
    runs_ahead = (sum(switches) + size // 2) % 2 == 0
    monkeypatch.setattr("raylora.kernels.cpu.backend.CPUKernels.runs_ahead", runs_ahead)
    run_with(tiny_model(), adapters, "cpu", 8, switches, tensor_parallel_size=size)


def test_a_hybrid_resumes_from_its_snapshots(tmp_path):
    model = tiny_model("qwen3_5_text")
    paths = [make_adapter(model, tmp_path / str(i), seed=i) for i in range(3)]
    run_with(model, paths, "cpu", 18, EVERY_MIX[-1], tensor_parallel_size=2)


def test_steps_replay_from_graphs(tmp_path):
    parallel.check_graphs(tmp_path, "cpu", torch.float32)


@pytest.mark.parametrize("size", [2, 4])
def test_heads_of_different_sizes(tmp_path, size):
    parallel.check_heads(tmp_path, size)


def test_embeddings(tmp_path):
    model = tiny_model("qwen3")
    paths = [make_adapter(model, tmp_path, task="embed", use_dora=True), None]
    with LLM(model, "embed", tensor_parallel_size=2) as llm:
        outputs = llm.encode(prompts_of([40, 9]), None, list(map(request, paths)))
    for output, path in zip(outputs, paths, strict=True):
        assert_own(output, model, path, "embed")


def test_a_reranker_whose_two_tokens_lie_on_different_ranks(tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    base, folder = tiny_model("qwen3"), str(tmp_path / "reranker")
    body = Transformer(base, transformer_task="text-generation")
    body.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    CrossEncoder(modules=[body, LogitScore(250, 9)], device="cpu").save(folder, None, False)
    targets = (["q_proj"], ["lm_head"])
    paths = [make_adapter(base, tmp_path / t[0], target_modules=t) for t in targets] + [None]
    scores = {}
    for size in (1, 2):
        with LLM(folder, "score", tensor_parallel_size=size) as llm:
            outputs = llm.score("Who?", ["Bob."] * 3, lora_request=list(map(request, paths)))
        scores[size] = [output.outputs.score for output in outputs]
    assert scores[2] == pytest.approx(scores[1], abs=1e-5)
    assert len({round(score, 3) for score in scores[2]}) == 3


def test_likelihoods_activated_lora_and_seeded_samples(tmp_path):
    model = tiny_model()
    plain = make_adapter(model, tmp_path / "plain")
    activated = make_adapter(model, tmp_path / "activated", 1, alora_invocation_tokens=PROMPT[4:6])
    sampled = SamplingParams(seed=3, n=2, top_k=20, repetition_penalty=1.3, ignore_eos=True)
    prompt = {"prompt_token_ids": PROMPT}
    with LLM(model, tensor_parallel_size=2) as llm:
        (scored,) = llm.likelihood([prompt], [[250, 5, 140, 9] * 3], request(plain))
        (late,) = llm.generate(prompt, GREEDY, request(activated))
        (drawn,) = llm.generate(prompt, sampled, request(plain))
    assert_parity(scored, model, plain, "cpu", torch.float32, "likelihood")
    assert_own(late, model, activated)
    with LLM(model) as llm:
        assert drawn.outputs == llm.generate(prompt, sampled, request(plain))[0].outputs


@pytest.mark.parametrize(("family", "size"), [("llama", 4), ("olmo2", 2)])
def test_batch_invariance(family, size, tmp_path):
    model = tiny_model(family)
    paths = mixed_adapters(family, model, tmp_path)
    check_invariance(model, paths, rows=4, length=24, schedules=1, tensor_parallel_size=size)


def with_both_tables(model, folder):
    """The config says tied, and the file's two tables differ."""

    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)

    return quantized.edited(model, folder, add_head)


def as_bin(model, folder):
    shutil.copytree(model, folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return str(folder)


def in_two_types(model, folder):
    def narrow_matrices(tensors):
        tensors.update({name: t.bfloat16() for name, t in tensors.items() if t.ndim > 1})

    quantized.edited(model, folder, narrow_matrices)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "float32"
    return str(folder)


def same(model, folder):
    return model


@pytest.mark.parametrize(
    ("family", "saved", "settings"),
    [
        ("qwen2", with_both_tables, {}),
        ("qwen3_moe", as_bin, {}),
        ("qwen3_5_moe_text", in_two_types, {}),
        ("qwen2", quantized.bitsandbytes, {}),
        ("qwen3_moe", quantized.fp8, {}),
        ("gpt_oss", quantized.mxfp4, {}),
        ("llama", same, {"quantization": "bitsandbytes"}),
    ],
)
def test_checkpoints_load_as_on_one_device(family, saved, settings, tmp_path):
    model = str(saved(tiny_model(family), tmp_path / "model"))
    adapter = make_adapter(tiny_model(family), tmp_path / "adapter", use_dora=True)
    logprobs = {}
    for size in (1, 2):
        with LLM(model, tensor_parallel_size=size, **settings) as llm:
            outputs = llm.likelihood(
                [{"prompt_token_ids": PROMPT}] * 2, [PROMPT] * 2, [request(adapter), None]
            )
        logprobs[size] = torch.tensor([output.logprobs for output in outputs])
    torch.testing.assert_close(logprobs[2], logprobs[1], atol=1e-4, rtol=0)
    assert (logprobs[2][0] - logprobs[2][1]).abs().max() > 0.01


def test_int8_stays_as_near_as_on_one_device():
    model, logprobs = tiny_model("qwen3_moe"), []
    for settings in (
        {},
        {"quantization": "int8"},
        {"quantization": "int8", "tensor_parallel_size": 2},
    ):
        with LLM(model, **settings) as llm:
            (output,) = llm.likelihood([{"prompt_token_ids": PROMPT}], [PROMPT * 8])
        logprobs.append(torch.tensor(output.logprobs))
    alone, divided = ((each - logprobs[0]).abs().median() for each in logprobs[1:])
    assert 0 < divided < 2 * alone


def holdings(follower):
    """The bytes of a rank's base, of one KV block, and of each adapter."""
    return held_by(follower.runner.model), [s.weights.nbytes for s in follower.shards.values()]


def held_by(model):
    weights = {
        id(each.packed): each.packed
        for each in model.layers.owners.values()
        if hasattr(each, "packed")
    }
    base = sum((w.panels if hasattr(w, "panels") else w.weight).nbytes for w in weights.values())
    return base, sum(side[0].nbytes for layer in model.layers.caching for side in layer.cache)


def test_each_rank_holds_only_its_shard(tmp_path):
    model = tiny_model("qwen2", hidden_size=128, intermediate_size=512, vocab_size=1024)
    adapter = make_adapter(model, tmp_path, modules_to_save=["lm_head", "embed_tokens"], r=1)
    with LLM(model) as llm:
        llm.generate("Hi", GREEDY, request(adapter))
        whole = *held_by(llm._engine.loop.runner.model), llm.stats().device_adapter_bytes
    with LLM(model, tensor_parallel_size=2) as llm:
        llm.generate("Hi", GREEDY, request(adapter))
        first = *held_by(llm._engine.loop.runner.model), llm.stats().device_adapter_bytes
        ((second, (its_adapter,)),) = on_others(llm, holdings)
    for shard in (first, (*second, its_adapter)):
        assert [own / total for own, total in zip(shard, whole, strict=True)] == pytest.approx(
            [0.5] * 3, abs=0.01
        )


def test_adapters_add_no_collective(trained, monkeypatch):
    model, _, folders = trained("llama")
    with LLM(model, tensor_parallel_size=2) as llm:
        backend, calls, counts = llm._engine.ranks.group._backend, [], set()
        exchange = backend.exchange
        monkeypatch.setattr(backend, "exchange", lambda *both: calls.append(1) or exchange(*both))
        for folder in folders.values():
            llm.generate(
                {"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=1), request(folder)
            )
            counts.add(len(calls))
            calls.clear()
    # The embedding, two in each of two layers, and the logits.
    assert counts == {6}


def test_shards_leave_with_their_adapter(adapters):
    with LLM(tiny_model(), tensor_parallel_size=2, max_cpu_loras=1) as llm:
        for path in adapters * 2:
            (output,) = llm.generate({"prompt_token_ids": PROMPT}, GREEDY, request(path))
            assert_own(output, tiny_model(), path)
        wait_until(lambda: on_others(llm, parallel.count_shards) == [1])


def test_live_adapters_through_sleep(tmp_path):
    parallel.check_sleeping(tmp_path)


@pytest.mark.parametrize("where", ["a layer", "the head"])
@pytest.mark.parametrize(("size", "rank"), [(2, 0), (2, 1), (4, 2)])
def test_all_ranks_shrink_a_step_that_one_has_no_room_for(size, rank, where, tmp_path):
    parallel.check_out_of_memory(tmp_path, size, rank, where)


def plant_checks(follower, spoilt):
    """As on a GPU, the Triton kernels and graphs are checked at start-up."""
    follower.patch = patch = pytest.MonkeyPatch()
    patch.setattr("raylora.kernels.select.CHECKED_DEVICES", ("cpu",))
    if spoilt == "kernels":
        patch.setattr("raylora.kernels.self_check.kernel_fault", lambda *_: "planted")
    else:
        patch.setattr("raylora.kernels.self_check.kernel_fault", lambda *_: None)
        patch.setattr("raylora.engine.execution.graphs.difference", lambda *_: "planted")


def undo(follower):
    follower.patch.undo()


@pytest.mark.parametrize(("spoilt", "kernels"), [("kernels", "reference"), ("graphs", "triton")])
def test_all_ranks_fall_back_when_one_fails_a_start_up_check(
    spoilt, kernels, adapters, monkeypatch, caplog
):
    with LLM(tiny_model(), tensor_parallel_size=2) as llm:
        on_others(llm, plant_checks, spoilt)
    monkeypatch.setattr("raylora.kernels.select.CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr("raylora.kernels.self_check.kernel_fault", lambda *_: None)
    try:
        with LLM(tiny_model(), tensor_parallel_size=2, kernel_backend="triton") as llm:
            (output,) = llm.generate({"prompt_token_ids": PROMPT}, GREEDY, request(adapters[2]))
            assert llm._engine.loop.runner.model.kernels.name == kernels
            assert not llm.stats().graph_replays
    finally:
        on_others(llm, undo)
    assert "planted on rank 1" in caplog.text
    assert_own(output, tiny_model(), adapters[2])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4_both_ways"])
def test_images_are_encoded_on_one_rank_for_all(family, tmp_path):
    model = image_rows.vlm(family)
    with LLM(model, tensor_parallel_size=2, max_num_batched_tokens=50) as llm:
        image_rows.check_cases(llm, model, image_rows.mixed_cases(model, tmp_path)[2::3])
