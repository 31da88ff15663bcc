"""LoRA on experts and routers, in each form that PEFT has saved."""

import json

import pytest
import torch
from safetensors.torch import save_file

from raylora import LLM, AdapterError
from tests.support.adapter_files import (
    CONFIG,
    WEIGHTS,
    drop_tensors,
    edit_config,
    edit_tensors,
    request,
)
from tests.support.parity import assert_exact
from tests.support.scheduling import greedy
from tests.support.tiny import load_base, make_adapter, tiny_model
from tests.support.verifying import verify

MODEL = tiny_model("qwen3_moe")
PROMPT = {"prompt_token_ids": list(range(10, 40))}
EXPERTS, HIDDEN, INNER, RANK = 4, 64, 24, 3
LAYERS = [f"model.layers.{layer}.mlp" for layer in range(2)]


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL) as engine:
        yield engine


def save(folder, tensors, **config):
    folder.mkdir()
    save_file({f"base_model.model.{key}": t for key, t in tensors.items()}, folder / WEIGHTS)
    (folder / CONFIG).write_text(
        json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 6} | config)
    )
    return folder


def assert_equals_merged(llm, folder, merged):
    (output,) = llm.generate(PROMPT, greedy(1, prompt_logprobs=0), request(folder))
    ids = torch.tensor(PROMPT["prompt_token_ids"])
    expected = merged(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    actual = [next(iter(entry.values())).logprob for entry in output.prompt_logprobs[1:]]
    assert actual == pytest.approx(expected.tolist(), abs=1e-3)
    return output


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_any_of_the_parameters_mix_in_one_batch(family, tmp_path):
    model, router = tiny_model(family), "gate" if family == "qwen3_moe" else "router"
    kinds = [
        {"target_parameters": ["experts.down_proj"]},
        {"target_parameters": ["1.mlp.experts.gate_up_proj", "0.mlp.experts.down_proj"]},
        {"target_parameters": [f"{router}.weight", "q_proj.weight"], "rank_pattern": {"weight": 2}},
        {
            "target_parameters": ["gate_up_proj", "down_proj"],
            "rank_pattern": {"gate_up_proj": 19},
            "alpha_pattern": {"1.mlp.experts.down_proj": 40},
            "use_rslora": True,
        },
        {"target_modules": ["v_proj"], "modules_to_save": [f"mlp.{router}"]},
    ]
    paths = [
        make_adapter(model, tmp_path / str(seed), seed, **{"target_modules": []} | kind)
        for seed, kind in enumerate(kinds)
    ] + [None]
    with LLM(model) as llm:
        outputs = llm.generate([PROMPT] * len(paths), greedy(4), list(map(request, paths)))
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, model, path)


@pytest.mark.parametrize("targets", [("gate_proj", "up_proj", "down_proj", "gate"), ("up_proj",)])
@torch.no_grad()
def test_experts_that_were_trained_as_modules_of_their_own(llm, targets, tmp_path):
    torch.manual_seed(0)
    merged, tensors = load_base(MODEL), {}
    for layer in LAYERS:
        mlp = merged.get_submodule(layer)
        weights = {"gate": mlp.gate.weight}
        for expert in range(EXPERTS):
            gate, up = mlp.experts.gate_up_proj[expert].chunk(2)
            own = {"gate_proj": gate, "up_proj": up, "down_proj": mlp.experts.down_proj[expert]}
            weights |= {f"experts.{expert}.{name}": weight for name, weight in own.items()}
        for name, weight in weights.items():
            if name.rpartition(".")[2] in targets:
                a, b = torch.randn(RANK, weight.shape[1]) / 9, torch.randn(len(weight), RANK) / 9
                tensors |= {f"{layer}.{name}.lora_A.weight": a, f"{layer}.{name}.lora_B.weight": b}
                weight += 2 * b @ a
    folder = save(tmp_path / "a", tensors, target_modules=targets)
    output = assert_equals_merged(llm, folder, merged)
    if len(targets) > 1:  # PEFT cannot convert an up_proj without its gate_proj.
        assert_exact(output, MODEL, str(folder))
    with pytest.raises(AdapterError, match=r"missing: layers\.1\.mlp\.experts\.2\.up_proj"):
        llm.generate(PROMPT, greedy(1), request(drop_tensors(folder, "1.mlp.experts.2.up_proj")))


def of_peft_0_18(folder, model, **config):
    """There, A read the parameter's second dimension, whichever that was."""
    torch.manual_seed(0)
    merged, tensors = load_base(model), {}
    for layer in LAYERS:
        weight = merged.get_submodule(layer).experts.gate_up_proj.data
        a = torch.randn(EXPERTS, RANK, weight.shape[1]) / 9
        b = torch.randn(weight.shape[2], RANK, EXPERTS) / 9
        weight += 2 * a.mT @ b.permute(2, 1, 0)
        tensors[f"{layer}.experts.lora_A.weight"] = a.flatten(0, 1)
        tensors[f"{layer}.experts.lora_B.weight"] = b.flatten(1)
    targets = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}
    return save(folder, tensors, **targets | config), merged


def test_the_transposed_pairs_of_peft_0_18(llm, tmp_path):
    folder, merged = of_peft_0_18(tmp_path / "a", MODEL, peft_version="0.18.1")
    assert_exact(assert_equals_merged(llm, folder, merged), MODEL, str(folder))
    assert_equals_merged(llm, edit_config(folder, drop=["peft_version"]), merged)


def test_only_its_version_says_which_way_a_square_pair_lies(tmp_path):
    model = tiny_model("qwen3_moe", moe_intermediate_size=HIDDEN // 2)
    old, merged = of_peft_0_18(tmp_path / "old", model, peft_version="0.18.1")
    new = make_adapter(
        model, tmp_path / "new", target_modules=[], target_parameters=["gate_up_proj"]
    )
    with LLM(model) as llm:
        assert_equals_merged(llm, old, merged)
        assert_exact(llm.generate(PROMPT, greedy(2), request(new))[0], model, new)
        with pytest.raises(AdapterError, match=r"is square.*set peft_version"):
            llm.generate(PROMPT, greedy(1), request(edit_config(old, drop=["peft_version"])))


def cut_ranks(tensors):
    return {key: t[:-1] if "experts.lora_A" in key else t for key, t in tensors.items()}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda f: drop_tensors(f, "layers.1.mlp.experts"), r"missing: layers\.1\.mlp\.experts"),
        (lambda f: drop_tensors(f, "experts"), r"missing: layers\.0\.mlp\.experts"),
        (lambda f: drop_tensors(f, "mlp.gate."), r"missing: the LoRA pair of layers\.0\.mlp\.gate"),
        (lambda f: edit_config(f, target_parameters=["gate.weight"]), "leftover tensors"),
        (lambda f: edit_config(f, rank_pattern={}), "is needed, for 4 expert.*of rank 8"),
        (lambda f: edit_tensors(f, cut_ranks), r"has shape \[31, 24\]"),
    ],
)
def test_tensors_and_config_that_disagree_are_refused(llm, spoil, cause, tmp_path):
    folder = make_adapter(MODEL, tmp_path, rank_pattern={"gate_up_proj": 16})
    with pytest.raises(AdapterError, match=cause):
        llm.generate(PROMPT, greedy(1), request(spoil(folder)))


def test_verify_covers_them(tmp_path):
    make_adapter(MODEL, tmp_path / "a")
    status, report = verify(tmp_path, MODEL, [{"model": "a", "prompt": "Hello"}])
    assert (status, report["a"]["verdict"]) == (0, "ok")
