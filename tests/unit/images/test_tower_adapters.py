"""All that PEFT can do to a vision tower is applied, or fails the rows that have images."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from raylora import LLM, AdapterError, RequestError
from tests.support import quantized
from tests.support.adapter_files import (
    copy,
    drop_tensors,
    edit_config,
    edit_tensors,
    rename_keys,
    request,
)
from tests.support.image_rows import IMAGE, Case, asking, check_cases, first_logprobs, vlm
from tests.support.parity import assert_exact
from tests.support.scheduling import greedy
from tests.support.tiny import adapted, load_base, make_adapter
from tests.support.vision import assert_exact_with_images, make_vlm_adapter, png

ROW = asking(IMAGE, "What is it?"), [png(1)]
PROMPT = Case(None, *ROW).prompt
KINDS = {
    "idefics3": [
        {"target_modules": ["patch_embedding", "position_embedding"]},
        {"target_modules": ["patch_embedding", "position_embedding", "fc1"], "use_dora": True},
        {"target_modules": ["fc2", "patch_embedding"], "lora_bias": True, "use_rslora": True},
        {"target_modules": ["fc1"], "bias": "all", "alpha_pattern": {"layers.1.mlp.fc1": 64}},
        {"target_modules": ["fc2"], "modules_to_save": ["connector", "post_layernorm"]},
    ],
    "qwen3_vl": [{"target_modules": ["patch_embed.proj", "qkv"], "rank_pattern": {"qkv": 2}}],
    "gemma4": [{"target_modules": "all-linear", "modules_to_save": ["patch_embedder"]}],
}


@pytest.fixture(scope="module")
def llm():
    with LLM(vlm("idefics3")) as llm:
        yield llm


@pytest.mark.parametrize("family", KINDS)
def test_every_kind_beside_the_base(family, tmp_path):
    model = vlm(family)
    folders = [make_adapter(model, tmp_path / str(i), **k) for i, k in enumerate(KINDS[family])]
    with LLM(model) as llm:
        check_cases(llm, model, [Case(folder, *ROW) for folder in folders], tokens=1)
        # Nothing of an adapter stays on the tower.
        check_cases(llm, model, [Case(None, *ROW)], tokens=1)


def test_an_untrained_part_shares_the_bases_features(llm, tmp_path):
    model, row = vlm("idefics3"), (ROW[0], [png(20)])
    base = load_file(Path(model, "model.safetensors"))

    def untrained(tensors):
        for key in tensors:
            if "vision_model" in key and "lora_B" in key:
                tensors[key].zero_()
            elif "connector" in key:
                tensors[key] = base[key.removeprefix("base_model.model.")]

    folder = make_vlm_adapter(model, tmp_path, "language", "tower", modules_to_save=["connector"])
    edit_tensors(folder, untrained)
    before = llm.stats().images_encoded
    check_cases(llm, model, [Case(None, *row), Case(folder, *row)])
    assert llm.stats().images_encoded == before + 1


def test_each_version_of_a_live_adapter_has_its_own_features(llm, tmp_path):
    model = vlm("idefics3")
    for seed in (0, 1):
        trained = adapted(
            load_base(model), seed, target_modules=["fc1"], modules_to_save=["connector"]
        )
        trained.save_pretrained(folder := str(tmp_path / str(seed)))
        (output,) = llm.generate(PROMPT, greedy(1), llm.load_adapter("policy", trained))
        assert_exact_with_images(output, model, folder, *ROW)


@pytest.mark.parametrize(
    ("family", "new", "old"),
    [
        ("gemma3", "model.model.vision_tower.", "model.vision_tower.vision_model."),
        ("qwen2_5_vl", "model.model.visual.", "model.visual."),
    ],
)
def test_names_from_older_transformers(family, new, old, tmp_path):
    model = vlm(family)
    adapter = make_vlm_adapter(model, tmp_path / "new", "tower")
    renamed = rename_keys(copy(adapter, tmp_path / "old"), new, old)
    with LLM(model) as llm:
        (output,) = llm.generate(PROMPT, greedy(1), request(renamed))
    assert_exact_with_images(output, model, adapter, *ROW)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: drop_tensors(f, "layers.1.mlp.fc1"), "missing: the LoRA pair of vision_model"),
        (lambda f: drop_tensors(f, "connector"), "missing: connector.modality_projection"),
        (lambda f: rename_keys(f, "layers.1.mlp.fc1", "layers.7.mlp.fc1"), "has no place"),
        (lambda f: edit_config(f, target_modules=["up_proj"]), "does not target vision_model"),
        (lambda f: edit_config(f, rank_pattern={"fc1": 2}), "its scale is unknown"),
    ],
)
def test_a_faulty_tower_part_fails_only_rows_with_images(llm, tmp_path, damage, cause):
    model, options = vlm("idefics3"), {"modules_to_save": ["connector"]}
    sound = make_adapter(model, tmp_path / "sound", target_modules=["up_proj", "fc1"], **options)
    faulty = request(damage(copy(sound, tmp_path / "faulty")))
    error, text = llm.generate([PROMPT, "Hello"], greedy(1), faulty, return_exceptions=True)
    assert isinstance(error, AdapterError) and cause in str(error) and "faulty" in str(error)
    assert_exact(text, model, sound)


def test_an_activated_lora_reads_the_bases_images(llm, tmp_path):
    model = vlm("idefics3")
    options = {
        "alora_invocation_tokens": llm.get_tokenizer().encode("it?", add_special_tokens=False)
    }
    check_cases(
        llm, model, [Case(make_vlm_adapter(model, tmp_path / "a", "language", **options), *ROW)]
    )
    both = make_vlm_adapter(model, tmp_path / "b", "language", "tower", **options)
    with pytest.raises(AdapterError, match="activated LoRA that also changes the vision tower"):
        llm.generate(PROMPT, greedy(1), request(both))


def test_an_adapters_own_image_settings_apply_and_are_in_its_digest(llm, tmp_path):
    model = vlm("idefics3")
    plain = make_vlm_adapter(model, tmp_path / "plain", "language")
    saved = json.loads(Path(model, "preprocessor_config.json").read_text())
    own = {"do_image_splitting": False, "image_mean": [0.2, 0.3, 0.4]}
    folders = {}
    for name, changes in {
        "same": {},
        "own": own,
        "other": {"max_image_size": {"longest_edge": 8}},
    }.items():
        folders[name] = copy(plain, tmp_path / name)
        (folders[name] / "preprocessor_config.json").write_text(json.dumps(saved | changes))
    row = Case(None, ROW[0], [png(21)])
    before, named = llm.stats().images_encoded, [*map(request, [plain, *folders.values()])]
    first, same, second, error = llm.generate(
        [row.prompt] * 4, greedy(1), named, return_exceptions=True
    )
    assert llm.stats().images_encoded == before + 2
    assert first_logprobs(same) == pytest.approx(first_logprobs(first), abs=1e-4)
    assert_exact_with_images(second, model, plain, *row[1:], mm_processor_kwargs=own)
    assert len({output.lora_digest for output in (first, same, second)}) == 3
    assert isinstance(error, AdapterError) and "max_image_size" in str(error)


def test_a_checkpoint_without_its_tower_fails_only_rows_with_images(tmp_path):
    folder = shutil.copytree(vlm("idefics3"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    kept = {key: tensor.clone() for key, tensor in weights.items() if "connector" not in key}
    save_file(kept, folder / "model.safetensors")
    with LLM(folder) as llm:
        error, text = llm.generate([PROMPT, "Hello"], greedy(1), return_exceptions=True)
    assert isinstance(error, RequestError) and "no weights for model.connector" in str(error)
    assert_exact(text, vlm("idefics3"), None)


def test_a_tower_is_not_taken_from_a_checkpoint_that_has_changed(tmp_path):
    folder = shutil.copytree(vlm("idefics3"), tmp_path / "model")
    with LLM(folder) as llm:
        shutil.copy(Path(vlm("idefics3"), "model.safetensors"), tmp_path)
        (tmp_path / "model.safetensors").replace(folder / "model.safetensors")
        with pytest.raises(RequestError, match=r"model\.safetensors in .* has changed"):
            llm.generate(PROMPT, greedy(1))


@pytest.mark.parametrize("stored", [quantized.fp8, quantized.bitsandbytes])
def test_a_quantized_tower(stored, tmp_path):
    model = stored(vlm("idefics3"), tmp_path / "model")
    adapter = make_vlm_adapter(vlm("idefics3"), tmp_path / "adapter", "tower")
    with LLM(model) as llm:
        check_cases(llm, model, [Case(adapter, *ROW)], tokens=1)
