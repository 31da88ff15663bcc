"""A base model on the Hub runs with all of its files, or not at all."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from raylora import LLM, ConfigError, SamplingParams
from raylora.adapters.sources import fetch_model
from raylora.adapters.sources.hub_client import tree_at
from tests.support.folders import read_folder
from tests.support.hub_server import hub as hub
from tests.support.parity import assert_exact
from tests.support.tiny import tiny_model

OPTIONAL = {
    "generation_config.json": b'{"eos_token_id": 1}',
    "modules.json": b'[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}]',
    "1_Pooling/config.json": b'{"pooling_mode": "cls"}',
    "sentence_bert_config.json": b'{"max_seq_length": 8}',
    "tokenizer_config.json": b'{"eos_token": "."}',
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tool[use].jinja": b"{{ tools }}",
}
INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "extra.safetensors"}})
SMALL = {"config.json": b"{}", "model.safetensors.index.json": INDEX.encode(), **OPTIONAL}
USED = {**SMALL, "model-1.safetensors": b"1", "extra.safetensors": b"2"}
UNUSED = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"], b"x")


def failing(status, part=""):
    return lambda _, path: (status, {}, b"") if part in path else None


def test_the_snapshot_has_what_is_used_and_no_more(hub):
    hub.push("org/model", {**USED, **UNUSED})
    assert read_folder(fetch_model("org/model", weights=False)) == SMALL
    assert read_folder(fetch_model("hf://org/model")) == USED
    hub.requests.clear()
    fetch_model("org/model")
    assert hub.requests == [("HEAD", "/org/model/resolve/main/config.json")]


@pytest.mark.parametrize(
    ("status", "name"),
    [(429, "modules.json"), (429, "generation_config.json"), (503, "/tree/")]
    + [(503, name.partition("/")[0]) for name in OPTIONAL],
)
def test_a_file_that_the_hub_fails_to_send_is_not_taken_as_absent(hub, status, name):
    hub.push("org/model", USED)
    hub.intercept = failing(status, name)
    with pytest.raises(ConfigError, match=f"org/model.*status {status}"):
        fetch_model("org/model")
    hub.intercept = lambda *_: None
    assert read_folder(fetch_model("org/model")) == USED


def test_a_whole_snapshot_needs_no_hub_and_a_partial_one_is_refused(hub, monkeypatch):
    hub.push("org/model", USED)
    snapshot = fetch_model("org/model")
    tree_at.cache_clear()
    hub.intercept = failing(503)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert fetch_model("org/model") == snapshot
    assert not hub.pauses

    Path(snapshot, "modules.json").unlink()
    for offline, cause in {False: "status 503", True: r"lacks its modules\.json"}.items():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(ConfigError, match=f"{cause}.*hf download org/model"):
            fetch_model("org/model")
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE is set"):
        fetch_model("org/other")


def test_a_cache_without_a_listing_is_used_only_when_told_to_be_offline(hub, monkeypatch, caplog):
    hub.push("org/unlisted", USED)
    snapshot = Path(hf_hub_download("org/unlisted", "config.json")).parent
    hub.intercept = failing(503)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE=1"):
        fetch_model("org/unlisted")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model("org/unlisted") == fetch_model("org/unlisted") == str(snapshot)
    assert sum("taken as absent" in message for message in caplog.messages) == 1


def test_a_tokenizer_alone_and_what_is_no_model(hub):
    hub.push("org/tokenizer", {"tokenizer.json": b"{}"})
    hub.push("org/notes", {"README.md": b"notes"})
    assert read_folder(fetch_model("org/tokenizer", weights=False)) == {"tokenizer.json": b"{}"}
    for model, message in {
        "org/notes": r"no config\.json",
        "org/absent": "no such Hub repository",
        "/no/such/folder": "no such folder, and not a Hub id",
    }.items():
        with pytest.raises(ConfigError, match=message):
            fetch_model(model)


def test_the_engine_runs_its_revision_with_that_commits_own_eos(hub):
    model, greedy = tiny_model("llama"), SamplingParams(temperature=0, max_tokens=4, logprobs=2)
    hub.push("org/model", read_folder(model))
    with LLM("org/model") as llm:
        (whole,) = llm.generate(["Hello"], greedy)
    assert_exact(whole, model, None)
    tokens = list(whole.outputs[0].token_ids)
    assert len(tokens) > 1

    stop = {"generation_config.json": json.dumps({"eos_token_id": tokens[0]}).encode()}
    hub.push("org/model", {**read_folder(model), **stop}, branch="v2")
    hub.intercept = failing(503, "generation_config.json")
    with pytest.raises(ConfigError, match="status 503"):
        LLM("org/model", revision="v2")
    hub.intercept = lambda *_: None
    with LLM("org/model", revision="v2") as llm:
        assert list(llm.generate(["Hello"], greedy)[0].outputs[0].token_ids) == tokens[:1]
