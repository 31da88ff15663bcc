"""`raylora verify`."""

import json
import re
import sys

import pytest

from raylora.adapters.peft.config import PeftConfig
from raylora.adapters.sources import AdapterSources
from raylora.cli.main import main
from tests.support.adapter_files import copy, edit_config, train, zero_b
from tests.support.tiny import VOCAB_SIZE, make_adapter, tiny_model

MODEL = tiny_model("llama")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    make_adapter(MODEL, root / "plain")
    make_adapter(MODEL, root / "rs", seed=1, use_rslora=True, lora_alpha=4)
    train(MODEL, root / "grown", seed=2, vocab=VOCAB_SIZE + 40, use_dora=True)
    zero_b(copy(root / "plain", root / "idle"))
    edit_config(copy(root / "plain", root / "pissa"), init_lora_weights="pissa")
    return root


@pytest.fixture
def arguments(root, tmp_path):
    def build(rows, *extra, model=MODEL, adapters=root):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return ["verify", str(path), "--model", model, "--adapters", str(adapters), *extra]

    return build


@pytest.fixture
def verify(arguments, capsys):
    def run(*given, **options):
        status = main([*arguments(*given, **options), "--json"])
        return status, {each["name"]: each for each in json.loads(capsys.readouterr().out)}

    return run


def rows_for(*names, count=2):
    return [{"model": name, "prompt": f"Row {i}"} for i in range(count) for name in names]


def verdicts(found):
    return {name: each["verdict"] for name, each in found.items()}


def test_good_adapters_pass(verify, root):
    chat = {"model": "rs", "messages": [{"role": "user", "content": "Hello"}]}
    added = {"model": "grown", "tokenized_prompt": [0, VOCAB_SIZE + 3]}
    status, found = verify([*rows_for("plain", None, count=9), chat, added], "--rows", "3")
    assert status == 0
    assert {name: each["rows"] for name, each in found.items()} == {
        "plain": 3,
        None: 3,
        "rs": 1,
        "grown": 1,
    }
    plain = found["plain"]
    assert (
        plain["distance_from_reference"] < plain["tolerance"] == 1e-3 < plain["distance_from_base"]
    )
    assert plain["digest"] == AdapterSources().digest(str(root / "plain"))
    assert found["grown"]["distance_from_base"] is None


def test_an_engine_that_ignores_an_option_is_caught(verify, monkeypatch):
    monkeypatch.setattr(PeftConfig, "scale", lambda self, alpha, rank: alpha / rank)
    status, found = verify(rows_for("plain", "rs"))
    assert (status, verdicts(found)) == (1, {"plain": "ok", "rs": "mismatch"})
    assert found["rs"]["distance_from_reference"] > 0.01


def test_an_adapter_with_no_effect_is_caught(verify):
    status, found = verify(rows_for("plain", "idle"))
    assert (status, verdicts(found)) == (1, {"plain": "ok", "idle": "no effect"})


def test_an_adapter_or_a_row_that_cannot_run_fails(verify):
    rows = [*rows_for("pissa", "nowhere", "../outside", "plain"), {"model": "plain", "prompt": ""}]
    status, found = verify(rows)
    assert status == 1
    assert list(verdicts(found).values()) == ["failed"] * 4
    assert "convert" in found["pissa"]["notes"][0]
    assert found["plain"]["rows"] == 2 and "empty" in found["plain"]["notes"][0]
    assert found["plain"]["distance_from_reference"] < 1e-3


def test_unreadable_rows_are_counted(arguments, capsys):
    words = arguments(rows_for("plain"))
    with open(words[1], "a") as file:
        file.write('{"model": "rs", "prompt": cut\n' * 2)
    assert main(words) == 0
    assert re.search(r"2 unreadable row.*line 3", capsys.readouterr().err)


def test_16_bit_tolerance_follows_pefts_own_error(verify):
    status, found = verify(rows_for("plain", "idle"), "--dtype", "bfloat16")
    assert (status, verdicts(found)) == (1, {"plain": "ok", "idle": "no effect"})
    assert 1e-3 < found["plain"]["distance_from_reference"] < found["plain"]["tolerance"]


@pytest.mark.parametrize("task", ["embed", "classify", "score"])
def test_pooling_tasks(task, verify, tmp_path):
    model = tiny_model("bert")
    make_adapter(model, tmp_path / "root/own", task=task)
    rows = [{"model": "own", "prompt": "one text"}]
    if task == "score":
        cut = {"tokenization_kwargs": {"truncation": True, "max_length": 12}}
        pair = {"model": "own", "text_1": "a query", "text_2": "a passage, a long one"}
        rows = [pair, pair | cut]
    status, found = verify(rows, "--task", task, model=model, adapters=tmp_path / "root")
    assert (status, found["own"]["rows"]) == (0, len(rows))
    # The bare base has no head, and a random one would be no measure.
    assert (found["own"]["distance_from_base"] is None) == (task != "embed")


def test_table_of_a_few_adapters(arguments, capsys):
    assert main(arguments(rows_for("plain", "rs", "grown", None), "--max-adapters", "1")) == 0
    output = capsys.readouterr().out
    assert "from PEFT" in output and "(base model)" in output
    assert output.splitlines()[-1] == "2 ok"


def test_rows_that_name_no_adapter_prove_nothing(arguments, capsys):
    assert main(arguments([{"tenant": "plain", "prompt": "Hello"}])) == 2
    assert "--model-column" in capsys.readouterr().err


def test_without_peft(arguments, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main(arguments(rows_for("plain"))) == 2
    assert "`verify` extra: pip install peft" in capsys.readouterr().err
