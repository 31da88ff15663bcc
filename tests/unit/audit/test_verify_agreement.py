"""The engine and the reference, each by its own code, make the same of a row and of a folder."""

import json
import shutil

import pytest
import torch

from raylora.reference import Reference, Row
from tests.support.adapter_files import copy, edit_config, train
from tests.support.tiny import BOS, EOS, VOCAB_SIZE, make_adapter, tiny_model
from tests.support.verifying import (
    CALL,
    PICKY_TEMPLATE,
    TOOL,
    cross_encoder,
    edit_json,
    embedder,
    save_tokenizer,
    save_with_adapter,
    turns,
    verify,
)

LONG = "A sentence that goes on, and on, and on, and then on again."
PAIR = {"text_1": "a rather long query", "text_2": LONG}
CUTS = [
    {},
    {"max_length": 9},
    {"max_length": 9, "truncation": False},
    {"max_length": 9, "truncation_side": "right"},
    {"max_length": 9, "add_special_tokens": False},
    {"truncate_prompt_tokens": 9, "truncation_side": "left", "add_special_tokens": True},
]
PROMPTS = [
    {"prompt": LONG},
    {"prompt": f"<s>{LONG}</s>"},
    {"messages": turns(system="Be brief.", user="Why?")},
    {"tokenized_prompt": [BOS, *range(100, 120), EOS]},
]


def assert_ok(folder, model, names, rows, *flags):
    named = [row | {"model": name} for name in names for row in rows]
    status, found = verify(folder, model, named, "--max-tokens", "2", *flags)
    assert status != 2, found
    assert {name: (each["verdict"], each["notes"]) for name, each in found.items()} == {
        name: ("ok", []) for name in names
    }
    assert {each["rows"] for each in found.values()} == {len(rows)}


def cut_every_way(prompts, cuts=CUTS):
    return [prompt | {"tokenization_kwargs": cut} for prompt in prompts for cut in cuts]


@pytest.mark.parametrize(
    ("family", "task"), [("llama", "generate"), ("llama", "classify"), ("bert", "embed")]
)
def test_every_kind_of_prompt_under_every_truncation(family, task, tmp_path):
    model = tiny_model(family)
    make_adapter(model, tmp_path / "plain", task=task)
    closing = copy(tmp_path / "plain", tmp_path / "closing")
    save_tokenizer(model, closing, closes_with_eos=True, truncation_side="left")
    assert_ok(tmp_path, model, ["plain", "closing"], cut_every_way(PROMPTS), "--task", task)


def test_pairs(tmp_path):
    model = tiny_model("bert")
    make_adapter(model, tmp_path / "own", task="score")
    cuts = [{"truncation": way, "max_length": 70} for way in (True, "only_first", "only_second")]
    assert_ok(tmp_path, model, ["own"], cut_every_way([PAIR], CUTS + cuts), "--task", "score")


def test_a_jobs_defaults_and_the_models_limit(tmp_path):
    make_adapter(tiny_model(), tmp_path / "own")
    rows = [{"prompt": LONG}, {"messages": turns(user=LONG)}]
    flags = ["--tokenization-kwargs", '{"truncation": true}']
    flags += ["--chat-template-kwargs", '{"add_generation_prompt": false}']
    assert_ok(
        tmp_path, tiny_model(), ["own"], rows, *flags, "--engine-kwargs", '{"max_model_len": 20}'
    )


def test_chats(tmp_path):
    make_adapter(tiny_model(), tmp_path / "own")
    (tmp_path / "own/chat_template.jinja").write_text(PICKY_TEMPLATE)
    whole = "{{ messages | tojson }}{{ tools | tojson }}{{ 'developer' }}{{ mood }}"
    calling = [
        *turns(developer=[{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]),
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
    ]
    chats = [
        (turns(developer="Be brief.", user="Why?"), {}),
        (turns(user="Why?", assistant="Since"), {"continue_final_message": True}),
        (calling, {"chat_template": whole, "tools": [TOOL], "mood": "calm", "unset": None}),
    ]
    rows = [{"messages": messages, "chat_template_kwargs": kwargs} for messages, kwargs in chats]
    assert_ok(tmp_path, tiny_model(), ["own"], rows)


def test_folders_with_some_of_a_tokenizers_files(tmp_path):
    model, plain = tiny_model(), tmp_path / "plain"
    make_adapter(model, plain)
    files = {
        "settings": {"tokenizer_config.json": {"eos_token": "<pad>"}},
        "map": {"special_tokens_map.json": {"eos_token": "<unk>"}},
        "inline": {"tokenizer_config.json": {"chat_template": "In {{ messages[0].content }}"}},
        "legacy": {"chat_template.json": {"chat_template": "Old {{ messages[0].content }}"}},
        "ends": {"generation_config.json": {"eos_token_id": list(range(0, VOCAB_SIZE, 2))}},
    }
    for name, contents in files.items():
        copy(plain, tmp_path / name)
        for file, values in contents.items():
            edit_json(tmp_path / name / file, **values)
    shutil.copy(f"{model}/tokenizer.json", copy(plain, tmp_path / "vocabulary"))
    train(model, tmp_path / "grown", vocab=VOCAB_SIZE + 1)
    save_tokenizer(model, tmp_path / "grown", extra_special_tokens=["<new>"])
    rows = [{"prompt": "A <new> one"}, {"messages": turns(user="A <new> one")}]
    assert_ok(tmp_path, model, [*files, "vocabulary", "grown"], rows)


def test_classifiers(tmp_path):
    model = tiny_model("bert", num_labels=3)
    configs = {
        "named": {"id2label": {"0": "no", "1": "yes"}},
        "tags": {"problem_type": "multi_label_classification"},
        "numbers": {"problem_type": "regression"},
    }
    for name, config in configs.items():
        make_adapter(model, tmp_path / name, task="classify", num_labels=2)
        edit_json(tmp_path / name / "config.json", **config)
    rows = [{"prompt": LONG}, {"prompt": LONG, "pooling_params": {"use_activation": False}}]
    assert_ok(tmp_path, model, [*configs, None], rows, "--task", "classify")


def test_embedders(tmp_path):
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    embedder(**prompts).save(str(base := tmp_path / "base"), create_model_card=False)
    make_adapter(base, tmp_path / "plain", task="embed")
    save_tokenizer(base, copy(tmp_path / "plain", tmp_path / "tokenizer"))
    trained = {"dense": embedder("cls", dense=True), "chat": embedder(chat=True, **prompts)}
    for name, model in trained.items():
        save_with_adapter(model, tmp_path / name)
        edit_config(tmp_path / name, base_model_name_or_path="/a/path/on/the/trainer")
        reference = Reference(base, tmp_path / name, "embed")
        vector = reference.results(reference.encode(Row(texts=(LONG,))), {})["data"]
        torch.testing.assert_close(vector, model.encode(LONG, convert_to_tensor=True))
    rows = [
        *cut_every_way([PROMPTS[0], *PROMPTS[2:]], [{}, {"max_length": 30}]),
        {"prompt": "Short", "pooling_params": {"dimensions": 4}},
        {"prompt": "Short", "pooling_params": {"use_activation": False}},
    ]
    assert_ok(tmp_path, base, ["plain", "tokenizer", *trained, None], rows, "--task", "embed")


def test_cross_encoders(tmp_path):
    base = copy(tiny_model("bert", num_labels=1), tmp_path / "base")
    identity = "torch.nn.modules.linear.Identity"
    edit_json(base / "config.json", sbert_ce_default_activation_function=identity)
    make_adapter(base, tmp_path / "plain", task="score")
    trained = cross_encoder(activation_fn=torch.nn.Tanh(), max_length=30)
    save_with_adapter(trained, tmp_path / "own", task_type="SEQ_CLS")
    reference, pair = Reference(base, tmp_path / "own", "score"), tuple(PAIR.values())
    score = reference.results(reference.encode(Row(texts=pair)), {})["activated"]
    assert float(score) == pytest.approx(trained.predict(pair), abs=1e-5)
    assert_ok(tmp_path, base, ["plain", "own", None], [PAIR], "--task", "score")


def test_a_16_bit_engine_on_an_embedder(tmp_path):
    save_with_adapter(embedder(dense=True), tmp_path / "own")
    flags = ("--task", "embed", "--dtype", "bfloat16")
    status, found = verify(tmp_path, tiny_model("bert"), [{"model": "own", "prompt": LONG}], *flags)
    assert status == 0, json.dumps(found)
