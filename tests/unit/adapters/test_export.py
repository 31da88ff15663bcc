"""A snapshot of whatever a trainer holds is, byte for byte, what `save_pretrained` writes."""

import json
import pickle
import shutil

import peft
import pytest
import torch

from raylora import AdapterError
from raylora.adapters.sources import AdapterSources
from raylora.adapters.sources.live import snapshot
from tests.support.adapter_files import CONFIG, WEIGHTS, train
from tests.support.kinds import KINDS
from tests.support.tiny import adapted, load_base, save_adapter, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = {
    f"{family}: {kind}": (family, options)
    for family, kinds in KINDS.items()
    for kind, options in kinds.items()
    if options and "save" not in options and (family != "llama" or kind not in KINDS["qwen2"])
} | {
    "untied rows": ("llama", KINDS["llama"]["trained tokens, by module"]),
    "experts": ("qwen3_moe", {}),
    "towers": ("gemma3", {}),
    "a classifier's head": ("bert", {"task": "classify", "labels": 3}),
    "an embedder": ("bert", {"task": "embed"}),
}


def saved(folder):
    return AdapterSources().digest(str(folder))


@pytest.mark.parametrize("case", CASES)
def test_every_kind_in_every_form(case, tmp_path):
    family, options = CASES[case]
    model = train(tiny_model(family), tmp_path, **options)
    config, wanted = model.peft_config["default"], saved(tmp_path)
    assert snapshot(model).digest == wanted
    assert snapshot(peft.get_peft_model_state_dict(model), config).digest == wanted
    assert snapshot(model.state_dict(), config).digest == wanted


@pytest.fixture
def model(tmp_path):
    return train(tiny_model(), tmp_path, modules_to_save=["norm"])


def test_wrappers_and_other_forms(model, tmp_path):
    wanted, config = saved(tmp_path), model.peft_config["default"]
    parallel = torch.nn.DataParallel(model)  # It keeps its model where DDP and DeepSpeed do.
    for wrapped in (parallel, torch.compile(parallel, backend="eager")):
        assert snapshot(wrapped).digest == snapshot(wrapped.state_dict(), config).digest == wanted
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    arrays = {name: each.detach().numpy() for name, each in trained.items()}
    as_saved = json.loads((tmp_path / CONFIG).read_text())
    for given in (config, config.to_dict(), as_saved, model.peft_config):
        assert snapshot(trained, given).digest == snapshot(arrays, given).digest == wanted
    assert snapshot(pickle.loads(pickle.dumps(snapshot(model)))).digest == wanted
    assert not config.inference_mode and all(each.requires_grad for each in trained.values())


def test_bfloat16_and_no_task_type(tmp_path):
    model = adapted(load_base(tiny_model()), task_type=None).bfloat16()
    assert snapshot(model).digest == saved(save_adapter(model, tmp_path))


def test_a_disabled_or_merged_adapter_is_taken_as_it_was_trained(model, tmp_path):
    with model.disable_adapter():
        assert snapshot(model).digest == saved(tmp_path)
    model.merge_adapter()
    assert snapshot(model).digest == saved(tmp_path)
    with pytest.raises(AdapterError, match=r"before.* merge_and_unload"):
        snapshot(model.merge_and_unload())
    model = adapted(load_base(tiny_model()), target_modules=["embed_tokens"])
    model.merge_adapter()
    with pytest.raises(AdapterError, match="apply twice; call unmerge_adapter"):
        snapshot(model)


def test_one_of_several_adapters(model, tmp_path):
    options = {"target_modules": ["k_proj"], "task_type": "CAUSAL_LM", "init_lora_weights": False}
    model.add_adapter("ref", peft.LoraConfig(r=2, modules_to_save=["norm"], **options))
    save_adapter(model, tmp_path)
    default, ref, configs = saved(tmp_path), saved(tmp_path / "ref"), model.peft_config
    assert snapshot(model, name="policy").digest == default != ref
    assert snapshot(model, name="ref").digest == snapshot(model, configs["ref"]).digest == ref
    model.set_adapter("ref")
    assert snapshot(model, name="policy").digest == ref
    weights = model.state_dict()
    assert snapshot(weights, configs, "default").digest == default
    assert snapshot(weights, {"ref": configs["ref"]}, "policy").digest == ref
    with pytest.raises(AdapterError, match=r"several adapters \(default, ref\)"):
        snapshot(weights, configs["ref"], "policy")
    with pytest.raises(AdapterError, match="none of the model's own"):
        snapshot(model, peft.LoraConfig(r=3))
    model.add_adapter("third", peft.LoraConfig(**options))
    model.base_model.set_adapter(["default", "third"])
    with pytest.raises(AdapterError, match="not just one of them is active"):
        snapshot(model, name="policy")


def test_transformers_own_add_adapter(tmp_path):
    model = load_base(tiny_model())
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), "mine")
    assert snapshot(model).digest == saved(save_adapter(model, tmp_path))


def test_it_warns_of_weights_that_are_trained_outside_the_adapter(model, caplog):
    snapshot(model)
    assert "outside its adapter" not in caplog.text
    model.lm_head.weight.requires_grad_()
    snapshot(model)
    assert "trains base_model.model.lm_head.weight outside its adapter" in caplog.text


def test_it_does_not_ask_the_hub_about_a_base_in_the_cache(model, tmp_path, monkeypatch):
    repo, commit = tmp_path / "hub" / "models--org--base", "0" * 40
    shutil.copytree(tiny_model(), repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    model.peft_config["default"].base_model_name_or_path = "org/base"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("peft.utils.save_and_load.check_file_exists_on_hf_hub", None)
    assert WEIGHTS in snapshot(model).contents


def test_what_is_no_adapter_names_the_cause(model):
    weights, config = peft.get_peft_model_state_dict(model), model.peft_config["default"]
    key = next(iter(weights))
    for arguments, cause in [
        (("a/folder",), "not a str; .* name a folder in a LoRARequest"),
        ((load_base(tiny_model()),), "LlamaForCausalLM has no PEFT adapter"),
        ((torch.nn.ModuleDict({"policy": model}),), r"get_submodule\('policy'\)"),
        ((weights,), "needs its config"),
        ((weights, "adapter_config.json"), "must be a LoraConfig or a dict"),
        ((weights, {"r": 8, "target_modules": "all-linear"}), "needs lora_alpha"),
        ((weights, {"r": object(), "lora_alpha": 8}), "cannot be written as JSON"),
        (({1: weights[key]}, config), "keys are names"),
        ((weights | {key: [1.0]}, config), "is a list, not a tensor"),
        ((weights | {key: weights[key].to("meta")}, config), "gather the weights"),
        ((weights | {key: weights[key].to_sparse()}, config), "not a dense tensor"),
        ((snapshot(model), config), "has its own config"),
    ]:
        with pytest.raises(AdapterError, match=f"^adapter in memory: .*{cause}"):
            snapshot(*arguments)
