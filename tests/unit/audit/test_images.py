"""`raylora verify` and `raylora check` on a base that takes images."""

import base64
import json
import shutil
from pathlib import Path

import pytest

from raylora.cli.main import main
from tests.support.adapter_files import copy, edit_tensors, zero_b
from tests.support.verifying import edit_json, verify
from tests.support.vision import make_vlm_adapter, png, tiny_vlm

ASK = {"prompt": "What is it?"}
SETTINGS = "preprocessor_config.json"


@pytest.fixture(scope="module")
def model():
    return tiny_vlm("idefics3")


@pytest.fixture(scope="module")
def root(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    text = make_vlm_adapter(model, root / "text", "language")
    tower = make_vlm_adapter(model, root / "tower", "tower", r=4, modules_to_save=["connector"])
    both = make_vlm_adapter(model, root / "both", "language", "tower", "projector")
    zero_b(copy(both, root / "untrained"))
    for name, source in (("misfit", both), ("misfit-tower", tower)):
        edit_tensors(
            copy(source, root / name),
            lambda t: {k.replace("encoder.layers.1", "encoder.layers.7"): t[k] for k in t},
        )
    for name, settings in (("small", "size"), ("other-tiles", "max_image_size")):
        file = shutil.copy(Path(model, SETTINGS), copy(text, root / name))
        edit_json(file, **{settings: {"longest_edge": 24}})
    for seed in range(2):
        (root / f"{seed}.png").write_bytes(png(seed))
    return root


def verdicts(report):
    return {name: each["verdict"] for name, each in report.items()}


def check(model, root, capsys):
    main(["check", "--model", model, str(root), "--json"])
    return {each["name"]: each for each in json.loads(capsys.readouterr().out)}


def test_check_says_what_each_does_to_the_tower(model, root, capsys):
    found = check(model, root, capsys)

    assert verdicts(found) == {
        **dict.fromkeys(("text", "tower", "both", "misfit", "small", "other-tiles"), "ok"),
        "untrained": "no effect",
        "misfit-tower": "refused",
    }
    assert found["both"]["features"] == ["projector LoRA", "tower LoRA"]
    assert found["tower"]["features"] == ["saved projector weights", "tower LoRA"]
    assert found["tower"]["ranks"] == [4]
    assert "only rows with images" in found["tower"]["warnings"][0]
    assert (found["small"]["features"], found["small"]["warnings"]) == (["own image settings"], [])
    assert found["small"]["digest"] != found["text"]["digest"]
    for said in (found["misfit"]["warnings"][0], found["misfit-tower"]["reason"]):
        assert "rows with images fail" in said and "layers.7" in said
    assert "max_image_size" in found["other-tiles"]["warnings"][0]


def test_rows_of_text_are_joined_by_one_with_a_picture(model, root, capsys):
    rows = [ASK | {"model": name} for name in ("both", "tower", "misfit", "small")]
    _, report = verify(root, model, rows, "--pictures", "2", "--max-tokens", "2")

    assert verdicts(report) == {"both": "ok", "tower": "no effect", "misfit": "ok", "small": "ok"}
    assert [(each["rows"], each["image_rows"]) for each in report.values()] == [
        (1, 1),
        (1, 1),
        (1, 0),
        (1, 1),
    ]
    assert "it does change a row with images" in report["tower"]["notes"][-1]
    assert "a row with images would fail" in report["misfit"]["notes"][0]
    assert report["small"]["digest"] == check(model, root / "small", capsys)["small"]["digest"]


def test_the_users_images_are_compared_in_each_form(model, root):
    url = f"data:image/png;base64,{base64.b64encode(png(2)).decode()}"
    parts = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": url}}]
    rows = [
        ASK | {"model": "tower", "images": ["0.png", "1.png"]},
        ASK | {"model": "tower", "image": "1.png", "mm_processor_kwargs": {"resample": 0}},
        {"model": "both", "messages": [{"role": "user", "content": parts}]},
        {"model": "both", "prompt": "Is <image> red?", "images": ["0.png"]},
        ASK | {"model": "misfit", "images": ["0.png"]},
        ASK | {"model": "text", "images": ["../0.png"]},
    ]
    flags = ("--mm-processor-kwargs", "size.longest_edge=32", "--max-tokens", "2")
    _, report = verify(root, model, rows, *flags)

    assert verdicts(report) == {"tower": "ok", "both": "ok", "misfit": "failed", "text": "failed"}
    assert report["tower"]["image_rows"] == report["both"]["image_rows"] == 2
    assert "is outside" in report["text"]["notes"][0]


def test_a_rare_row_with_images_is_drawn(model, root):
    rows = [ASK | {"model": "tower"}] * 200 + [ASK | {"model": "tower", "images": ["0.png"]}]
    status, report = verify(root, model, rows, "--rows", "1", "--max-tokens", "1")
    assert (status, report["tower"]["rows"], report["tower"]["image_rows"]) == (0, 2, 1)


@pytest.mark.parametrize(
    ("task", "cells", "kind"),
    [
        ("generate", {}, "with a generated picture"),
        ("embed", {}, "with a generated picture"),
        ("likelihood", {"images": ["0.png"], "choices": ["Red", "Blue"]}, "with images"),
    ],
)
def test_a_dropped_tower_lora_is_a_mismatch(model, root, monkeypatch, task, cells, kind):
    rows, flags = [ASK | cells | {"model": "both"}], ("--task", task, "--max-tokens", "2")
    assert verify(root, model, rows, *flags)[0] == 0

    monkeypatch.setattr("raylora.adapters.peft.format.read_tower", lambda *_: None)
    _, report = verify(root, model, rows, *flags)
    assert report["both"]["verdict"] == "mismatch"
    assert [note.partition(",")[0] for note in report["both"]["notes"]] == [kind]
    if task == "generate":
        assert verify(root, model, rows, *flags, "--pictures", "0")[0] == 0
