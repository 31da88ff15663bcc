"""What a run says of its answers and of how it ended, with results committed by hand."""

import json
from contextlib import nullcontext
from pathlib import Path

import pyarrow as pa
import pytest

from raylora.errors import RayLoRAError
from raylora.jobs.advice import advise
from raylora.jobs.inputs.reading import survey
from raylora.jobs.resume.summary import Summary
from raylora.stage.schema import ERROR_COLUMN, output_schema
from raylora.stage.settings import StageSettings
from tests.support.committed_jobs import NUM_ROWS, commit, committed, opened, results, run
from tests.support.committed_jobs import job as job

GOOD, EMPTY, CUT = ("Hi", "stop"), (" \n", "stop"), ("Once upon", "length")


def answer(output, *answers):
    """Each is one row's samples. The rest fail."""
    rows = results(range(NUM_ROWS), dict.fromkeys(range(len(answers), NUM_ROWS), "RequestError: x"))
    values = rows.to_pylist()
    for row, samples in zip(values, answers, strict=False):
        row["generated_text"], row["finish_reason"] = samples[0]
        if len(samples) > 1:
            row["outputs"] = [{"text": text, "finish_reason": why} for text, why in samples]
    with opened(output) as owned:
        owned.parts.commit(pa.Table.from_pylist(values, rows.schema))


def summary(capsys, output="out"):
    run(output, "--json")
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("output", "state"), [("out", "out/_raylora"), ("o.jsonl", ".o.jsonl.raylora")]
)
def test_empty_and_cut_off_answers_are_counted_with_a_remedy(capsys, output, state):
    answer(output, [GOOD], [EMPTY], [CUT], [CUT, EMPTY, CUT])
    assert run(output) == 1
    shown = capsys.readouterr().out
    assert "4 succeeded, 2 failed; answers: 2 empty, 3 cut off" in shown
    assert "min_tokens" in shown and "Raise --max-tokens (it is 16)" in shown
    assert "chat template" not in shown
    printed, saved = summary(capsys, output), json.loads(Path(state, "summary.json").read_text())
    for each in (printed, saved):
        assert (each["empty_answers"], each["cut_off_answers"]) == (2, 3)
        assert len(each["advice"]) == 2 and all(text in shown for text in each["advice"])


def test_good_answers_get_no_advice(capsys):
    answer("out", *[[GOOD]] * NUM_ROWS)
    assert summary(capsys).items() >= {"empty_answers": 0, "cut_off_answers": 0}.items()
    assert run() == 0
    assert "answer" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("model/chat_template.jinja", "{{ messages }}"),
        ("model/tokenizer_config.json", '{"chat_template": "{{ messages }}"}'),
        ("adapters/alice/chat_template.jinja", "{{ messages }}"),
    ],
)
@pytest.mark.parametrize("last_row_is_plain", [True, False])
def test_plain_text_for_a_model_with_a_template_is_named(capsys, file, text, last_row_is_plain):
    Path(file).write_text(text)
    rows = ["alice,x,[]"] * (NUM_ROWS - 1) + ["alice,x," if last_row_is_plain else "alice,,[]"]
    Path("in.csv").write_text("\n".join(["model,prompt,messages", *rows]))
    answer("out", [EMPTY])
    said = summary(capsys)
    assert said["chat_template_unused"] == last_row_is_plain
    assert ("a `messages` column" in said["advice"][0]) == last_row_is_plain


@pytest.mark.parametrize("cross_encoder", [False, True])
def test_a_pair_for_a_head_whose_model_has_a_template_is_named(cross_encoder):
    Path("model/chat_template.jinja").write_text("{{ messages }}")
    if cross_encoder:
        Path("model/config_sentence_transformers.json").write_text("{}")
    Path("in.csv").write_text("text_1,text_2\n2 + 2?,4\n")
    said = advise(Summary(rows=1), survey("in.csv", task="score"), StageSettings("model", "score"))
    assert said.chat_template_unused == ("reward models" in "".join(said.advice)) != cross_encoder


@pytest.mark.parametrize(
    ("error", "status", "cause"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (SystemExit(143), 143, "terminated"),
        (RayLoRAError("Ray died."), 2, "error: Ray died"),
    ],
)
def test_a_stopped_run_says_how_many_rows_are_saved(capsys, monkeypatch, error, status, cause):
    def stopped_stream(read, num_rows, **arguments):
        [table] = read()
        table = table.slice(0, 3)
        for field in output_schema("generate"):
            cells = pa.array([""] * 3) if field.name == ERROR_COLUMN else pa.nulls(3, field.type)
            table = table.append_column(field, cells)
        yield table
        raise error

    monkeypatch.setattr("raylora.pipeline.connect.connect", lambda *_: nullcontext(stopped_stream))
    commit("out", [0, 1])
    assert run() == status
    *_, ray, engines, last = capsys.readouterr().err.splitlines()
    assert ray.endswith("2/6 rows, starting Ray") and "the engines: loading model" in engines
    assert last == f"raylora run: {cause}. 5 of 6 rows are saved; run the same command to go on"
    assert committed() == [0, 1, 2, 3, 4]


def test_ctrl_c_while_the_input_is_read_says_how_to_go_on(capsys, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    commit("out", [0, 1])
    monkeypatch.setattr("raylora.jobs.job.survey", interrupted)
    assert run() == 130
    assert capsys.readouterr().err.endswith("not begun to compute; run the same command to go on\n")
    assert committed() == [0, 1]
