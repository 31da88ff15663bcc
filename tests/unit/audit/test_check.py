"""`raylora check`."""

import json
import shutil

import pytest
import transformers

from raylora import LLM, RayLoRAError
from raylora.adapters.naming import AdapterNames
from raylora.adapters.sources import AdapterSources
from raylora.cli.main import main
from tests.support.adapter_files import WEIGHTS, copy, edit_config, edit_tensors, train, zero_b
from tests.support.tiny import VOCAB_SIZE, make_adapter, tiny_model

MODEL = tiny_model("qwen2")


def weightless(model, folder):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return weightless(MODEL, tmp_path_factory.mktemp("base") / MODEL.rpartition("/")[2])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    plain = make_adapter(MODEL, root / "plain", target_modules=["q_proj", "v_proj"])
    options = {"use_dora": True, "rank_pattern": {"up_proj": 32}, "modules_to_save": ["norm"]}
    train(MODEL, root / "run/checkpoint-9", vocab=VOCAB_SIZE + 1, **options)
    zero_b(make_adapter(MODEL, root / "untrained", target_modules=["q_proj", "embed_tokens"]))
    edit_config(copy(plain, root / "no-alpha"), lora_alpha=0)
    edit_config(copy(plain, root / "pissa [red]"), init_lora_weights="pissa")
    (copy(plain, root / "cut") / WEIGHTS).write_bytes(b"")
    return root


def check(capsys, model, *arguments):
    status = main(["check", "--model", str(model), *map(str, arguments), "--json"])
    return status, {finding["name"]: finding for finding in json.loads(capsys.readouterr().out)}


def test_a_root_is_judged_without_the_bases_weights(base, root, capsys):
    status, found = check(capsys, base, root)
    assert status == 1
    assert {name: finding["verdict"] for name, finding in found.items()} == {
        "plain": "ok",
        "run/checkpoint-9": "ok",
        "untrained": "no effect",
        "no-alpha": "refused",
        "pissa [red]": "refused",
        "cut": "refused",
    }
    plain, rich = found["plain"], found["run/checkpoint-9"]
    assert (plain["ranks"], plain["modules"], plain["features"]) == ([8], ["q_proj", "v_proj"], [])
    assert plain["digest"] == AdapterSources().digest(str(root / "plain"))
    assert not plain["warnings"]
    assert rich["ranks"] == [8, 32]
    assert rich["features"] == ["DoRA", "rank pattern", "saved modules", "vocabulary of 261"]
    assert "empty" in found["cut"]["reason"]


@pytest.mark.parametrize(
    ("names", "status"),
    [(["plain", "run"], 0), (["plain", "untrained"], 1), (["plain", "nowhere"], 1)],
)
def test_exit_status(names, status, base, root, capsys):
    actual, found = check(capsys, base, *(root / name for name in names))
    assert (actual, len(found)) == (status, 2)


def test_an_unusable_base_is_status_2(root, tmp_path, capsys):
    assert main(["check", "--model", str(tmp_path), str(root)]) == 2
    assert "config.json" in capsys.readouterr().err


def test_a_run_that_is_an_adapter_is_checked_with_its_checkpoints(base, root, tmp_path, capsys):
    checkpoints = [f"checkpoint-{step}" for step in range(1, 5)]
    for name in ("", *checkpoints):
        copy(root / "plain", tmp_path / "run" / name)
    status, found = check(capsys, base, tmp_path / "run")
    assert (status, list(found)) == (0, ["run", *checkpoints])


def test_table(base, root, capsys):
    assert main(["check", "--model", str(base), str(root)]) == 1
    lines = capsys.readouterr().out.splitlines()
    row = next(line for line in lines if line.startswith("run/checkpoint-9"))
    assert all(part in row for part in ("8-32", "DoRA", "ok"))
    assert any(line.startswith("pissa [red]: ") and "convert" in line for line in lines)
    assert "3 refused" in lines[-1]


def test_shapes_decide_which_base_fits(root, tmp_path, capsys):
    status, found = check(capsys, weightless(tiny_model("qwen3"), tmp_path / "b"), root / "plain")
    assert status == 1
    assert "shape" in found["plain"]["reason"]


def test_tokenizer_files(base, root, tmp_path, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(copy(root / "plain", tmp_path / "same"))
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(copy(root / "plain", tmp_path / "added"))
    (copy(root / "plain", tmp_path / "broken") / "tokenizer.json").write_text("{")
    _, found = check(capsys, base, tmp_path)
    assert found["same"]["features"] == []
    assert found["added"]["features"] == ["own tokenizer"]
    assert "<tool>" in found["added"]["warnings"][0]
    assert found["broken"]["verdict"] == "refused"


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def linked_from_outside(folder):
    (folder / WEIGHTS).rename(outside := folder.parents[1] / WEIGHTS)
    (folder / WEIGHTS).symlink_to(outside)


def overflowing(folder):
    edit_tensors(edit_config(folder, lora_alpha=1e29), lambda t: {k: t[k] * 1e15 for k in t})


DAMAGE = {
    "generate": {
        "sound": lambda folder: None,
        "link": linked_from_outside,
        "back\\slash": lambda folder: None,
        "overflow": overflowing,
        "template": written("chat_template.jinja", "{% for %}"),
        "huge template": written("chat_template.jinja", "{{ 'x' * 30000000 }}"),
        "eos": written("generation_config.json", '{"eos_token_id": "x"}'),
    },
    "score": {
        "sound": lambda folder: None,
        "tagger": lambda folder: edit_config(folder, task_type="TOKEN_CLS"),
        "problem": written("config.json", '{"problem_type": []}'),
        "activation": written("config_sentence_transformers.json", '{"activation_fn": "a.B"}'),
    },
}


@pytest.mark.parametrize("task", DAMAGE)
def test_check_refuses_what_a_job_refuses_with_its_cause(task, base, tmp_path, capsys):
    sound, root = make_adapter(MODEL, tmp_path / "sound", task=task), tmp_path / "root"
    for name, damage in DAMAGE[task].items():
        damage(copy(sound, root / name))
    _, found = check(capsys, base, root, "--task", task)
    assert found.pop("sound")["verdict"] == "ok"
    assert len(found) == len(DAMAGE[task]) - 1

    names, chat = AdapterNames(MODEL, root, None), {"messages": [{"role": "user", "content": "Hi"}]}
    with LLM(MODEL, task) as llm:
        run = llm.generate if task == "generate" else llm.encode
        for name, finding in found.items():
            with pytest.raises(RayLoRAError) as refusal:
                run([chat], None, names.resolve(name))
            assert finding["verdict"] == "refused"
            assert finding["reason"][-40:] in str(refusal.value)


def test_a_base_that_a_job_refuses_is_status_2(root, tmp_path, capsys):
    base = weightless(MODEL, tmp_path / "base")
    (base / "modules.json").write_text('[{"type": "own.Pooling", "path": ""}]')
    assert main(["check", "--model", str(base), "--task", "embed", str(root)]) == 2
    assert "own.Pooling" in capsys.readouterr().err


def test_heads_and_pooling(tmp_path, capsys):
    model = tiny_model("bert")
    make_adapter(model, tmp_path / "root/five", task="classify", num_labels=5)
    make_adapter(model, tmp_path / "root/headless", task="embed")
    (tmp_path / "root/five/config.json").write_text('{"id2label": {"0": "no", "1": "yes"}}')
    base = weightless(model, tmp_path / "base")
    _, found = check(capsys, base, tmp_path / "root", "--task", "classify")
    assert found["five"]["features"] == ["5-label head"]
    assert "names 2 labels but its head has 5" in found["five"]["warnings"][0]
    assert "classifier.weight" in found["headless"]["reason"]

    modules = [{"type": "sentence_transformers.models.LSTM", "path": ""}]
    (tmp_path / "root/headless/modules.json").write_text(json.dumps(modules))
    _, found = check(capsys, base, tmp_path / "root", "--task", "embed")
    assert "run classify" in found["five"]["reason"]
    assert "LSTM" in found["headless"]["reason"]
