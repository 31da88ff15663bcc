"""`raylora sweep`, with the real engine."""

import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from raylora.adapters.checkpoints import find_checkpoints
from raylora.adapters.sources import AdapterSources
from raylora.cli.main import main
from tests.support.in_process import engines, read_jsonl, write_jsonl  # noqa: F401
from tests.support.parity import reference
from tests.support.tiny import EOS, make_adapter, tiny_model

pytestmark = pytest.mark.usefixtures("engines")
BASE = tiny_model("llama")
TOKENIZER = AutoTokenizer.from_pretrained(BASE)
NAMES = ["checkpoint-2", "checkpoint-10"]
TEXTS = [{"prompt": f"Question {n}:", "completion": " yes" + "!" * (n % 5)} for n in range(12)]
CHOICES = [" a", " b", " c"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    for seed, name in enumerate([*NAMES, "checkpoint-30"]):
        make_adapter(BASE, root / name, seed)
    return root


@pytest.fixture(autouse=True)
def run_folder(trained, tmp_path):
    for name in NAMES:
        shutil.copytree(trained / name, tmp_path / "run" / name)


@pytest.fixture
def sweep(capsys):
    """The exit status and the JSON, with its entries by name; or 2 and the error."""

    def run(rows, *flags, output="out", model=BASE, root="run"):
        input = rows if isinstance(rows, str) else write_jsonl("eval.jsonl", rows)
        status = main(
            ["sweep", input, output, "--model", model, "--adapters", root, "--json", *flags]
        )
        printed = capsys.readouterr()
        if status == 2:
            return status, printed.err
        result = json.loads(printed.out)
        return status, result | {"by_name": {each["name"]: each for each in result["adapters"]}}

    return run


def logprobs(folder, prompt, completion, ending=()):
    whole, start = [*TOKENIZER.encode(prompt + completion), *ending], len(TOKENIZER.encode(prompt))
    table = reference(BASE, folder).logprobs(whole[:-1])[start - 1 :]
    return table[range(len(table)), whole[start:]].tolist()


def loss(folder, rows):
    each = [x for row in rows for x in logprobs(folder, row["prompt"], row["completion"], [EOS])]
    return -sum(each) / len(each)


def best_choice(folder, prompt, choices=CHOICES):
    return max(range(len(choices)), key=lambda at: sum(logprobs(folder, prompt, choices[at])))


def test_loss_is_per_token_and_ranks_the_base_too(sweep, trained, engines):  # noqa: F811
    status, result = sweep(TEXTS, output="out.jsonl")

    losses = {name: loss(name and trained / name, TEXTS) for name in [None, *NAMES]}
    assert (status, result["metric"]) == (0, "loss")
    assert [each["name"] for each in result["adapters"]] == sorted(losses, key=losses.get)
    assert result["best"] == min(losses, key=losses.get)
    for name, entry in result["by_name"].items():
        assert entry["loss"] == pytest.approx(losses[name], abs=1e-4)
        assert name is None or abs(entry["loss"] - losses[None]) > 1e-2
        assert entry["interval"][0] < entry["loss"] < entry["interval"][1]
        assert (entry["rows"], entry["failed"]) == (12, 0)
        assert entry["digest"] == (name and AdapterSources().digest(str(trained / name)))
    rows = read_jsonl("out.jsonl")
    expected = [(name, name, row["prompt"]) for name in losses for row in TEXTS]
    assert [(row["model"], row["lora_name"], row["prompt"]) for row in rows] == expected
    assert engines[0].adapter_reads == engines[0].adapter_loads == 2


@pytest.mark.parametrize("output", ["out", "out.csv"])
def test_a_rerun_computes_only_new_checkpoints(sweep, trained, output):
    _, first = sweep(TEXTS, output=output)
    _, again = sweep(TEXTS, output=output)
    assert (first["this_run"]["rows"], again["this_run"]["rows"]) == (36, 0)
    assert again["adapters"] == first["adapters"]

    # The trainer saves another, which sorts before one that is done, and deletes its oldest.
    shutil.copytree(trained / "checkpoint-30", "run/checkpoint-5")
    shutil.rmtree("run/checkpoint-2")
    status, later = sweep(TEXTS, output=output)
    assert (status, later["this_run"]["rows"]) == (0, 12)
    assert later["by_name"].keys() == {None, "checkpoint-5", "checkpoint-10"}
    assert later["by_name"]["checkpoint-10"]["loss"] == first["by_name"]["checkpoint-10"]["loss"]
    expected = loss(trained / "checkpoint-30", TEXTS)
    assert later["by_name"]["checkpoint-5"]["loss"] == pytest.approx(expected, abs=1e-4)
    deleted = first["by_name"]["checkpoint-2"]["loss"]
    assert any(f"earlier rows of checkpoint-2 ({deleted:.4f})" in note for note in later["notes"])
    if output == "out":
        assert len(pq.read_table("out")) == 48
    else:
        assert len(Path(output).read_text().splitlines()) == 49


def test_an_interrupted_sweep_goes_on(sweep, monkeypatch, trained):
    def stop(self, done, failed, total):
        if done > 12:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("raylora.cli.display.Display.progress", stop)
        write_jsonl("eval.jsonl", TEXTS)
        assert main(["sweep", "eval.jsonl", "out", "--model", BASE, "--adapters", "run"]) == 130
    _, result = sweep(TEXTS)
    assert result["this_run"]["rows"] == 12
    assert sorted(pq.read_table("out")["__row__"].to_pylist()) == list(range(36))


def test_changed_weights_rows_or_metric_are_never_mixed_in(sweep, trained):
    rows = [{**row, "answer": "x"} for row in TEXTS]
    sweep(rows)
    assert "has changed" in sweep(rows[1:])[1]
    assert "sweep was 'loss' and is 'exact_match'" in sweep(rows, "--metric", "exact_match")[1]
    shutil.copytree(trained / "checkpoint-30", "run/checkpoint-2", dirs_exist_ok=True)
    assert "the adapter 'checkpoint-2' has changed" in sweep(rows)[1]
    _, result = sweep(rows, "--redo-changed-adapters")
    assert result["this_run"]["rows"] == 12
    expected = loss(trained / "checkpoint-30", TEXTS)
    assert result["by_name"]["checkpoint-2"]["loss"] == pytest.approx(expected, abs=1e-4)


def test_the_adapter_that_a_resumed_run_saves_at_its_end_is_computed_again(sweep, trained):
    for name, rows in (("checkpoint-10", 48), ("checkpoint-30", 12)):
        shutil.copytree(trained / name, "run", dirs_exist_ok=True)
        status, result = sweep(TEXTS)
        assert (status, result["this_run"]["rows"]) == (0, rows)
        expected = loss(trained / name, TEXTS)
        assert result["by_name"]["run"]["loss"] == pytest.approx(expected, abs=1e-4)


def test_failures_are_shown_and_improve_no_loss(sweep, trained):
    shutil.copytree("run/checkpoint-2", "run/half-written")
    Path("run/half-written/adapter_model.safetensors").write_bytes(b"cut")
    shutil.copytree("run/checkpoint-2", "run/picky")
    refusal = "{{ raise_exception('too hard') if 'Question 3' in messages[0].content }}"
    Path("run/picky/chat_template.jinja").write_text(refusal + TOKENIZER.chat_template)

    status, result = sweep([*TEXTS, {"prompt": "No completion"}], "--chat")

    entries = result["by_name"]
    assert status == 1 and [each["name"] for each in result["adapters"][3:]] == [
        "half-written",
        "picky",
    ]
    assert [entries[name]["failed"] for name in (None, "picky", "half-written")] == [1, 2, 13]
    for name, cause in {"half-written": "AdapterError", "picky": "too hard"}.items():
        assert entries[name]["loss"] is None and not entries[name]["tied_with_best"]
        assert cause in entries[name]["error"]
    _, clean = sweep(TEXTS, "--chat", "--include", "checkpoint-*", output="clean")
    assert len(clean["adapters"]) == 3
    for name, entry in clean["by_name"].items():
        assert entries[name]["loss"] == pytest.approx(entry["loss"], abs=1e-5)

    shutil.copytree("run/checkpoint-2", "run/half-written", dirs_exist_ok=True)
    _, mended = sweep([*TEXTS, {"prompt": "No completion"}], "--chat")
    assert mended["this_run"]["rows"] == 13
    assert mended["by_name"]["half-written"]["loss"] == pytest.approx(entries[NAMES[0]]["loss"])


@pytest.mark.parametrize("form", ["text", "index", "csv"])
def test_accuracy_of_choices(sweep, trained, form):
    prompts = [f"{n * 'ab'} {n}?" for n in range(10)]
    picks = {
        name: [best_choice(name and trained / name, p) for p in prompts] for name in [None, *NAMES]
    }
    truth = picks[NAMES[1]]
    answers = truth if form == "index" else [CHOICES[at].strip() for at in truth]
    rows = [
        {"prompt": prompt, "choices": CHOICES, "answer": answer}
        for prompt, answer in zip([*prompts, "Unanswerable"], [*answers, "z"], strict=True)
    ]
    if form == "csv":
        with open("eval.csv", "w", newline="") as file:
            csv.writer(file).writerows(
                [["Prompt", "Choices", "Answer"], *(r.values() for r in rows)]
            )

    status, result = sweep("eval.csv" if form == "csv" else rows)

    assert (status, result["metric"]) == (1, "accuracy")
    assert len({tuple(each) for each in picks.values()}) > 1
    for name, entry in result["by_name"].items():
        right = sum(a == b for a, b in zip(picks[name], truth, strict=True))
        assert (entry["accuracy"], entry["failed"]) == (pytest.approx(right / 11), 1)
        assert "'z' is neither one of the choices nor an index" in entry["error"]


def test_a_cell_that_is_a_text_and_an_index_follows_the_other_rows(sweep):
    digits = ["1", "2", "3"]
    pick = best_choice(None, "Pick ", digits)

    def base_accuracy(output, *answers):
        with open(f"{output}.csv", "w", newline="") as file:
            rows = (["Pick ", json.dumps(digits), answer] for answer in answers)
            csv.writer(file).writerows([["prompt", "choices", "answer"], *rows])
        status, result = sweep(f"{output}.csv", "--include", NAMES[0], output=output)
        return result if status == 2 else result["by_name"][None]["accuracy"]

    assert base_accuracy("texts", 3, 1, 1, 2, 2, 2) == pytest.approx([2, 3, 1][pick] / 6)
    assert base_accuracy("indexes", 0, 1, 1, 2, 2, 2) == pytest.approx([1, 2, 3][pick] / 6)
    assert "one choice's text and another's index" in base_accuracy("unclear", 1, 2)


def test_exact_match_is_of_a_greedy_answer(sweep, trained):
    prompts, folder = [f"Say {n}" for n in range(6)], trained / NAMES[0]
    greedy = (reference(BASE, folder).greedy(TOKENIZER.encode(prompt), 3) for prompt in prompts)
    answers = [TOKENIZER.decode(tokens, skip_special_tokens=True) for tokens in greedy]
    rows = [{"Q": p, "A": ["other", f" {a}\n"]} for p, a in zip(prompts, answers, strict=True)]
    flags = ["--prompt-template", "{Q}", "--column", "answer=A", "--max-tokens", "3"]

    _, result = sweep(rows, *flags)

    assert (result["metric"], result["best"]) == ("exact_match", NAMES[0])
    assert result["by_name"][NAMES[0]]["exact_match"] == 1 > result["by_name"][None]["exact_match"]
    assert result["by_name"][NAMES[0]]["beats_base"]
    assert "one greedy answer" in sweep(rows, *flags, "--sampling-params", '{"n": 2}')[1]


def test_exact_match_leaves_reasoning_out(sweep):
    scripted = {"structured_outputs": {"choice": ["<think>4 or 5?</think>\n4"]}}
    rows = [
        {"prompt": "2 + 2?", "answer": answer, "sampling_params": scripted} for answer in (4, 5)
    ]
    assert sweep(rows)[1]["by_name"][None]["exact_match"] == 0.5


def test_labels_by_name_or_index_on_a_base_with_no_head(sweep):
    base = tiny_model("bert")
    folder = make_adapter(base, "heads/checkpoint-1", task="classify", num_labels=3)
    encode, model = AutoTokenizer.from_pretrained(base).encode, reference(base, folder, "classify")
    texts = [f"text {n}" * n for n in range(1, 9)]
    labels = [int(model.pool(encode(text)).argmax()) for text in texts]
    labels[:3] = f"label_{labels[0]}", str(labels[1]), (labels[2] + 1) % 3
    rows = [{"prompt": text, "label": label} for text, label in zip(texts, labels, strict=True)]

    assert "`label` with --task classify" in sweep(rows, model=base, root="heads")[1]
    status, result = sweep(rows, "--task", "classify", model=base, root="heads")

    assert (status, result["by_name"]["checkpoint-1"]["accuracy"]) == (0, 7 / 8)
    assert result["by_name"][None]["accuracy"] is None
    assert "no trained" in result["by_name"][None]["error"]


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([{"prompt": "a"}], [], "has nothing to rank by; its columns are 'prompt'"),
        ([{**TEXTS[0], "model": "x"}], [], "has a 'model' column"),
        (TEXTS, ["--metric", "accuracy"], "nothing to rank by under --metric accuracy"),
        (TEXTS, ["--include", "step*"], "no adapter's name matches step*"),
        (TEXTS, ["--report", "eval.jsonl"], "must end in .html"),
        (TEXTS, ["--prompt-template", "{Body}"], "prompt_template names 'Body'"),
        (TEXTS, ["--max-tokens", "3"], "ranked by loss, which generates nothing"),
        ([{"prompt": "a", "choices": "b|c", "answer": 0}], [], 'a list, as in ["Lima", "Rome"]'),
        ([{"prompt": "a", "choices": CHOICES, "answer": n} for n in (1, 3)], [], "choices from 1"),
        ([{"prompt": "a", "answer": " "}], [], "the row has no answer"),
    ],
)
def test_what_cannot_be_ranked_is_refused_before_any_engine(sweep, engines, rows, flags, cause):  # noqa: F811
    status, error = sweep(rows, *flags)
    assert status == 2 and cause in error and not engines


def test_adapters_are_named_by_their_place_in_a_run(trained):
    shutil.copytree(trained / "checkpoint-30", "run", dirs_exist_ok=True)
    Path("run/runs/tensorboard").mkdir(parents=True)
    shutil.copytree("run", "other/run")
    assert list(find_checkpoints("run")) == [*NAMES, "run"]
    assert list(find_checkpoints(["run/checkpoint-10", trained], "*-?0")) == [
        "checkpoint-10",
        f"{trained.name}/checkpoint-10",
        f"{trained.name}/checkpoint-30",
    ]
    assert len(set(find_checkpoints(["run", "other/run"]).values())) == 6


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_and_the_table_keep_users_text_as_text(capsys, trained):
    name = "<img src=x onerror=a>[red]\x1b-step-7"
    shutil.rmtree("run/checkpoint-2")
    Path("run/checkpoint-10").rename(f"run/{name}")
    rows = [{**row, "prompt": f"<script>{row['prompt']}</script>"} for row in TEXTS]
    words = [write_jsonl("eval.jsonl", rows), "out", "--model", BASE, "--adapters", "run"]

    assert main(["sweep", *words, "--report", "pages/report.html"]) == 0

    table, page = capsys.readouterr().out, Page(Path("pages/report.html").read_text())
    assert "[red]\\x1b-step-7" in table and "\x1b" not in table and "(base model)" in table
    assert {"script", "img", "link"}.isdisjoint(page.tags)
    assert {"src", "href", "onerror"}.isdisjoint(page.attributes)
    assert page.tags.count("circle") == 1 and name in page.text
    folder = trained / "checkpoint-10"
    furthest = max(rows, key=lambda row: abs(loss(folder, [row]) - loss(None, [row])))
    values = f"{loss(folder, [furthest]):.3f}{loss(None, [furthest]):.3f}"
    assert f"{furthest['prompt']}{furthest['completion']}{values}" in page.text
