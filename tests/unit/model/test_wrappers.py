"""The text model inside a multimodal checkpoint, and adapters saved from either class."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from raylora import LLM, AdapterError, ConfigError
from tests.support.adapter_files import copy, edit_tensors, request, train
from tests.support.in_process import engines, read_jsonl  # noqa: F401
from tests.support.parity import assert_exact
from tests.support.scheduling import greedy
from tests.support.tiny import (
    VOCAB_SIZE,
    adapted,
    load_base,
    make_adapter,
    save_adapter,
    tiny_model,
)
from tests.support.verifying import edit_json, turns, verify

PROMPT = {"prompt_token_ids": list(range(10, 30))}
TARGETS = ["q_proj", "v_proj", "lm_head"]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "idefics3"])
@torch.no_grad()
def test_an_adapter_of_the_text_class(family, tmp_path):
    model = tiny_model(family)
    whole = load_base(model)
    text = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model, text.lm_head = whole.get_decoder(), whole.lm_head
    trained = adapted(
        text,
        target_modules=r"model\.layers\.\d\..*proj",
        rank_pattern={"^model.layers.1.mlp.up_proj": 2},
    )
    adapter = save_adapter(trained, tmp_path)
    with LLM(model) as llm:
        (output,) = llm.generate(PROMPT, greedy(1), request(adapter))
    assert_exact(output, model, adapter)
    expected = (
        trained.eval()(input_ids=torch.tensor([PROMPT["prompt_token_ids"]]))
        .logits[0, -1]
        .log_softmax(0)
    )
    for token, entry in output.outputs[0].logprobs[0].items():
        assert entry.logprob == pytest.approx(float(expected[token]), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "renames"),
    [
        (
            "gemma3",
            {
                "model.language_model.": "language_model.model.",
                "lm_head": "language_model.lm_head",
                "model.vision_tower.": "vision_tower.vision_model.",
            },
        ),
        ("qwen2_5_vl", {"model.language_model.": "model.", "model.visual.": "visual."}),
    ],
)
def test_names_from_before_transformers_4_52(family, renames, tmp_path):
    def rename(key):
        path = key.removeprefix("base_model.model.")
        old, new = next(
            ((old, new) for old, new in renames.items() if path.startswith(old)), ("", "")
        )
        return f"base_model.model.{new}{path.removeprefix(old)}"

    model = tiny_model(family)
    adapter = make_adapter(model, tmp_path / "new", target_modules=[*TARGETS, "qkv"])
    old = edit_tensors(copy(adapter, tmp_path / "old"), lambda t: {rename(k): t[k] for k in t})
    with LLM(model) as llm:
        (output,) = llm.generate(PROMPT, greedy(3), request(old))
    assert_exact(output, model, adapter)
    assert_exact(output, model, str(old))


def test_the_towers_weights_are_never_read(tmp_path):
    model = tiny_model("gemma3")
    folder = shutil.copytree(model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    text = {key: t.clone() for key, t in weights.items() if "language_model" in key}
    assert len(text) < len(weights)
    save_file(text, folder / "model.safetensors")
    with LLM(folder) as llm:
        assert_exact(llm.generate(PROMPT, greedy(2))[0], model, None)


def test_an_adapter_of_the_tower_alone_is_flagged(tmp_path, caplog):
    model = tiny_model("idefics3")
    tower = make_adapter(
        model,
        tmp_path / "tower",
        target_modules=".*vision_model.*q_proj",
        modules_to_save=["connector"],
    )
    with LLM(model) as llm:
        own, base = llm.generate([PROMPT] * 2, greedy(2), [request(tower), None])
    assert own.outputs[0].token_ids == base.outputs[0].token_ids
    assert "no effect on text" in caplog.text


def test_a_tower_is_a_leftover_on_a_base_that_has_none(tmp_path):
    adapter = make_adapter(tiny_model("idefics3"), tmp_path, target_modules=["q_proj"])
    with LLM(tiny_model("llama")) as llm, pytest.raises(AdapterError, match="leftover tensors"):
        llm.generate(PROMPT, greedy(1), request(adapter))


def test_added_tokens_run_unless_every_layer_embeds_them(tmp_path):
    options = {
        "vocab": VOCAB_SIZE + 2,
        "target_modules": ["q_proj"],
        "modules_to_save": ["embed_tokens", "lm_head"],
    }
    prompt, model = {"prompt_token_ids": [5, VOCAB_SIZE + 1, 6]}, tiny_model("qwen3_vl")
    train(model, tmp_path / "a", **options)
    with LLM(model) as llm:
        assert_exact(
            llm.generate(prompt, greedy(2), request(tmp_path / "a"))[0], model, str(tmp_path / "a")
        )
    train(tiny_model("gemma4"), tmp_path / "b", **options)
    with LLM(tiny_model("gemma4")) as llm, pytest.raises(AdapterError, match="for every layer"):
        llm.generate(prompt, greedy(2), request(tmp_path / "b"))


def test_a_wrapper_around_another_family_is_refused_by_name(tmp_path):
    folder = shutil.copytree(tiny_model("idefics3"), tmp_path / "model")
    edit_json(folder / "config.json", text_config={"model_type": "phi"})
    with pytest.raises(ConfigError, match="architecture 'phi'"):
        LLM(folder)


def test_a_head_of_its_own_is_kept_though_the_config_ties_it(tmp_path):
    """Mistral 3's config ties them unless it says otherwise."""
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    adapter = make_adapter(tiny_model("llama"), tmp_path / "a")
    with LLM(folder) as llm:
        (output,) = llm.generate(PROMPT, greedy(3), request(adapter))
    assert_exact(output, tiny_model("llama"), adapter)
    assert_exact(output, str(folder), adapter)
    make_adapter(folder, tmp_path / "head", target_modules=["lm_head"])
    status, report = verify(tmp_path, folder, [{"model": "head", "prompt": "Hi there"}])
    assert (status, report["head"]["verdict"]) == (0, "ok")


def test_an_adapter_with_its_bases_config_is_no_model(tmp_path):
    make_adapter(tiny_model("llama"), tmp_path)
    shutil.copytree(tiny_model("llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="is an adapter; `model` must name the base"):
        LLM(tmp_path)


def test_a_processors_template_that_reads_only_parts(tmp_path):
    folder = shutil.copytree(tiny_model("smolvlm"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    template = (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content if part.type == 'text' %}"
        "{{ part.text }}{% endfor %};{% endfor %}"
    )
    edit_json(folder / "chat_template.json", chat_template=template)
    chat = turns(system="Be brief.", user="Hi")
    with LLM(folder) as llm:
        assert llm.chat(chat, greedy(1))[0].prompt == "system: Be brief.;user: Hi;"
    make_adapter(folder, tmp_path / "a")
    status, report = verify(tmp_path, folder, [{"model": "a", "messages": chat}])
    assert (status, report["a"]["verdict"]) == (0, "ok")
