"""`quantization="int8"`, through the engine."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from raylora import LLM, LoRARequest, SamplingParams
from raylora.cli.main import main
from raylora.errors import ConfigError
from raylora.kernels.cpu.backend import CPUKernels
from raylora.kernels.operands import BASE_SLOT
from raylora.kernels.select import select_kernels
from raylora.model.description import describe
from raylora.model.packed import PackedModel
from raylora.tasks import TASKS
from tests.support.parity import reference
from tests.support.tiny import load_base, make_adapter, tiny_model
from tests.support.verifying import verify

PROMPT = list(range(10, 50))
_READ = SamplingParams(temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0, ignore_eos=True)


def results(llm, task, prompts, requests):
    """Each row's embedding, or the logprobs of its prompt and then of its answer."""
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    if task == "embed":
        return [each.outputs.data for each in llm.encode(prompts, lora_request=requests)]
    rows = []
    for each in llm.generate(prompts, _READ, lora_request=requests):
        tokens = [*each.prompt_token_ids[1:], *each.outputs[0].token_ids]
        entries = [*each.prompt_logprobs[1:], *each.outputs[0].logprobs]
        rows.append(torch.tensor([e[t].logprob for e, t in zip(entries, tokens, strict=True)]))
    return rows


def exactly(model, adapter, task):
    own = reference(model, adapter, task)
    if task == "embed":
        return own.pool(PROMPT)
    return own.logprobs(PROMPT[:-1])[range(len(PROMPT) - 1), PROMPT[1:]]


@pytest.mark.parametrize(
    ("family", "task", "lora"),
    [
        ("qwen3", "generate", {"use_dora": True}),
        ("qwen3_moe", "generate", {}),
        ("bert", "embed", {}),
    ],
)
def test_rows_are_near_peft_far_from_the_base_and_alike_in_any_batch(family, task, lora, tmp_path):
    # Every token gets all experts, or rounding would send a few to others.
    model = tiny_model(family, **{"num_experts_per_tok": 4} if "moe" in family else {})
    adapter = make_adapter(model, tmp_path, task=task, **lora)
    request = LoRARequest("tuned", 1, adapter)
    llm = LLM(model, task, device="cpu", quantization="int8")
    [alone] = results(llm, task, [PROMPT], [request])
    others = [list(range(start, start + 90)) for start in range(60, 68)]
    mixed = results(llm, task, [*others, PROMPT], [None, request] * 4 + [request])[-1]
    llm.shutdown()
    assert torch.equal(alone, mixed)
    expected, base = exactly(model, adapter, task), exactly(model, None, task)
    error = (alone[: len(expected)] - expected).abs().mean()
    assert 1e-5 < error < 0.1 * (base - expected).abs().mean()


def test_the_head_its_tied_embedding_and_routers_are_not_rounded():
    name = tiny_model("qwen3_moe", tie_word_embeddings=True)
    model = PackedModel(describe(name, TASKS["generate"], None, "int8"), CPUKernels(int8=True))
    saved = load_base(name).model
    exact = {"embed_tokens": True, "layers.0.mlp.gate": True, "layers.0.self_attn.q_proj": False}
    for module, is_exact in exact.items():
        held, weight = model.base_tensor(module, "weight"), saved.get_submodule(module).weight
        assert type(held) is torch.Tensor and torch.equal(held, weight) == is_exact
        assert (held - weight).abs().max() <= weight.abs().max() / 250


@pytest.mark.parametrize(
    ("backend", "device", "dtype", "remedy"),
    [
        ("auto", "cuda", torch.float32, "device='cpu'"),
        ("triton", "cpu", torch.float32, "kernel_backend='cpu'"),
        ("auto", "cpu", torch.bfloat16, "dtype='float32'"),
    ],
)
def test_what_cannot_run_it_is_refused(backend, device, dtype, remedy):
    with pytest.raises(ConfigError, match=f"quantization='int8' cannot be honoured.*set {remedy}"):
        select_kernels(backend, torch.device(device), dtype, "int8")


def test_a_cpu_without_vnni_is_warned(monkeypatch, caplog):
    monkeypatch.setattr("raylora.kernels.cpu.int8_panels.HAS_VNNI", False)
    with caplog.at_level(logging.WARNING, "raylora"):
        select_kernels("auto", torch.device("cpu"), torch.float32, "int8")
    assert "no VNNI" in caplog.text


@pytest.mark.parametrize(("family", "task"), [("llama", "generate"), ("bert", "embed")])
def test_verify_reports_how_far_rows_move(family, task, tmp_path, capsys):
    model, flags = tiny_model(family), ("--task", task, "--quantization", "int8")
    make_adapter(model, tmp_path / "tuned", task=task)
    rows = [{"model": "tuned", "prompt": f"Row {index}"} for index in range(2)]
    status, found = verify(tmp_path, model, rows, *flags)
    tuned, moved = found["tuned"], found["tuned"]["int8"]
    assert status == 0 and tuned["distance_from_reference"] <= tuned["tolerance"] <= 1e-3
    assert tuned["distance_from_reference"] < moved["mean"] < moved["largest"]
    assert moved["largest"] < tuned["distance_from_base"] / 4
    if task == "generate":
        assert moved["cosine"] is None and 12 <= moved["same_decisions"] <= moved["decisions"] == 16
        return
    assert 0.99 < moved["cosine"] < 1
    where = ("--model", model, "--adapters", str(tmp_path))
    assert main(["verify", str(tmp_path / "rows.jsonl"), *where, *flags]) == 0
    assert f"{moved['cosine']:.5f}" in capsys.readouterr().out


def test_verify_fails_an_adapter_that_only_int8_drops(tmp_path, monkeypatch):
    plan_lora = CPUKernels.plan_lora

    def dropping(kernels, segments, bank):
        if kernels._int8:
            segments = replace(segments, slots=np.full_like(segments.slots, BASE_SLOT))
        return plan_lora(kernels, segments, bank)

    monkeypatch.setattr(CPUKernels, "plan_lora", dropping)
    make_adapter(model := tiny_model("llama"), tmp_path / "tuned")
    rows = [{"model": "tuned", "prompt": "Hello"}]
    status, found = verify(tmp_path, model, rows, "--quantization", "int8")
    assert status == 1 and found["tuned"]["verdict"] == "no effect"
