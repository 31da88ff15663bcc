"""Which names a server answers to, and changing them while it runs."""

import shutil

import openai
import pytest

from raylora.adapters.sources import AdapterSources
from raylora.openai.requests import COMPLETIONS
from tests.support.serving import served
from tests.support.tiny import make_adapter, tiny_model

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
HELLO = {"prompt": "Hello", "max_tokens": 2}


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("names")
    for seed, name in enumerate(("root/a", "root/run/7", "outside", "module")):
        make_adapter(tiny_model(), top / name, seed)
    shutil.copytree(top / "root/a", top / "root/damaged")
    (top / "root/damaged/adapter_model.safetensors").write_bytes(b"cut")
    (top / "root/link").symlink_to(top / "outside")
    (top / "root/notes.txt").write_text("")
    return top


@pytest.fixture(scope="module")
def server(top):
    with served(tiny_model(), **naming(top)) as server:
        yield server


def naming(top):
    return {"adapters": str(top / "root"), "lora_modules": {"m": str(top / "module")}}


def digest(folder):
    return AdapterSources().digest(str(folder))


def served_digest(server, name):
    return server.post(COMPLETIONS, model=name, **HELLO)["lora_digest"]


def test_the_list_has_the_base_the_modules_and_the_folders(server, top):
    cards = {card.id: card.parent for card in server.openai.models.list()}
    assert cards == {"base": None} | dict.fromkeys(("m", "a", "damaged", "run/7"), "base")
    assert server.openai.models.retrieve("run/7").lora_digest == digest(top / "root/run/7")
    assert served_digest(server, "m") == digest(top / "module")
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("b")


@pytest.mark.parametrize("stream", [False, True])
def test_any_other_name_is_not_found(server, top, stream):
    paths = [top / "root/a", top / "outside", top / "module", tiny_model()]
    near = ["A", "a ", "a/", "M", "run", "run/7.0", "notes.txt", "a/adapter_config.json", "x" * 300]
    leaving = ["link", "../outside", "run/../../outside", "%2e%2e/outside", "a\0", "x" * 5000]
    for name in ["nobody", "", None, 7, ["a"], *map(str, paths), *near, *leaving]:
        error = server.post(COMPLETIONS, 404, model=name, stream=stream, **HELLO)["error"]
        assert (error["code"], error["param"]) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError, match="there is no model 'nobody'"):
        server.openai.completions.create(model="nobody", stream=stream, **HELLO)


def test_with_no_root_only_modules_are_served(server, top, monkeypatch):
    monkeypatch.chdir(top)
    with served(tiny_model(), server.service) as bare:
        for name in ("outside", str(top / "outside"), "hf://org/repo"):
            bare.refusal(COMPLETIONS, 404, model=name, **HELLO)


def test_a_damaged_adapter_is_refused_by_its_name_and_not_its_path(server, top):
    message = server.refusal(COMPLETIONS, 400, model="damaged", **HELLO)
    assert message.startswith("adapter damaged: ") and str(top) not in message


def test_a_new_or_overwritten_folder_is_served_at_once(server, top):
    server.refusal(COMPLETIONS, 404, model="new", **HELLO)
    for source in ("outside", "module"):
        shutil.copytree(top / source, top / "root/new", dirs_exist_ok=True)
        assert served_digest(server, "new") == digest(top / source)
    shutil.rmtree(top / "root/new")
    server.refusal(COMPLETIONS, 404, model="new", **HELLO)


def test_a_store_tells_a_missing_adapter_from_an_outage(server, top, bucket, monkeypatch):
    monkeypatch.setattr("raylora.storage.stores.S3_ATTEMPTS", 1)
    bucket.put("a", {file.name: file.read_bytes() for file in (top / "module").iterdir()})
    with served(tiny_model(), server.service, adapters=bucket.uri("")) as remote:
        assert served_digest(remote, "a") == digest(top / "module")
        remote.refusal(COMPLETIONS, 404, model="b", **HELLO)
        bucket.server.intercept = lambda *_: (503, "ServiceUnavailable")
        assert bucket.name not in remote.refusal(COMPLETIONS, 503, model="b", **HELLO)


def test_loading_is_off_unless_asked_for(server):
    for route in (LOAD, UNLOAD):
        message = server.refusal(route, 404, lora_name="x", lora_path="a")
        assert "--allow-runtime-lora-updating" in message


def test_adapters_are_loaded_and_unloaded_inside_the_root(server, top):
    allowed = {"allow_runtime_lora_updating": True, **naming(top)}
    with served(tiny_model(), server.service, **allowed) as server:
        loaded = server.post(LOAD, lora_name="x", lora_path=str(top / "root/a"))
        assert loaded.startswith("Success") and digest(top / "root/a") in loaded
        assert served_digest(server, "x") == digest(top / "root/a")

        for name in ("x", "m", "a", "damaged"):
            assert "load_inplace" in server.refusal(LOAD, 400, lora_name=name, lora_path="run/7")
        server.post(LOAD, lora_name="run/7", lora_path="run/7/")
        again = {"lora_name": "x", "load_inplace": True}
        for path in (
            top / "outside",
            top / "root/../outside",
            "../outside",
            "link",
            "",
            "hf://a/b",
        ):
            assert "inside" in server.refusal(LOAD, 400, lora_path=str(path), **again)
        server.refusal(LOAD, 400, lora_path="damaged", **again)
        server.refusal(LOAD, 404, lora_path="nothing", **again)
        server.refusal(LOAD, 400, lora_name="base", lora_path="a", load_inplace=True)
        assert served_digest(server, "x") == digest(top / "root/a")
        server.post(LOAD, lora_path="run/7", **again)
        assert served_digest(server, "x") == digest(top / "root/run/7")

        for name in ("x", "m", "a"):
            server.post(UNLOAD, lora_name=name)
            server.refusal(COMPLETIONS, 404, model=name, **HELLO)
            server.refusal(UNLOAD, 404, lora_name=name)
        server.refusal(UNLOAD, 404, lora_name="nobody")
        server.refusal(UNLOAD, 400, lora_name="base")
        assert [card.id for card in server.openai.models.list()] == ["base", "run/7", "damaged"]
        server.post(LOAD, lora_name="a", lora_path="a")
        assert served_digest(server, "a") == digest(top / "root/a")
