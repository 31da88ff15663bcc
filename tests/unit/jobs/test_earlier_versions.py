"""A job that 0.1.0 began holds one reading of its input, and one set of columns."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raylora.cli.main import main
from raylora.jobs.inputs.reading import ROW, survey
from raylora.jobs.rows import JobRows
from raylora.openai.answers import answers
from raylora.openai.requests import CHAT
from raylora.stage.schema import ERROR_COLUMN
from tests.support.committed_jobs import RayWanted, committed, run
from tests.support.committed_jobs import job as job
from tests.support.earlier_jobs import RESULTS, begun_by_the_release
from tests.unit.jobs.test_resume import FORMAT_1


def begun(text, rows, output="out", task="generate", **read_as):
    Path("in.csv").write_text(text)
    numbered = [{ROW: number, **row} for number, row in enumerate(rows)]
    return begun_by_the_release("in.csv", output, "model", "adapters", task, numbered, **read_as)


def test_rows_that_were_read_differently_are_computed_again(capsys):
    failed = {ERROR_COLUMN: "RequestError: in.csv, line 4: the row has 3 cell(s)"}
    rows = [{"model": "alice", "prompt": prompt} for prompt in ("same", "indented")]
    begun("model, prompt\nalice, same\nalice,     indented\na,b,c\nalice, left\n", [*rows, failed])
    for said in (True, False):
        with pytest.raises(RayWanted):
            run()
        assert ("1 finished row(s) differently, first row 1" in capsys.readouterr().err) == said
        assert committed() == [0, 2]


def test_a_row_that_is_refused_today_is_not_kept():
    rows = [{"model": "alice", "prompt": "x", "stop": stop} for stop in ("END", "['a', 'b']")]
    text = "model,prompt,stop\nalice,x,END\nalice,x,\"['a', 'b']\"\nalice,x,\n"
    begun(text, rows)
    state = Path("out/_raylora/job.json")
    state.write_text(
        state.read_text().replace('param_columns": {}', 'param_columns": {"stop": "stop"}')
    )
    with pytest.raises(RayWanted):
        run("out", "--param-column", "stop")
    assert committed() == [0]


@pytest.mark.parametrize("count", [2, 3])
def test_another_header_is_refused_and_nothing_is_lost(capsys, count):
    names = ("1,Explain: id", "model", "prompt")
    text = "id,prompt,model\n1,Explain: id|model|prompt,\n2,a|b|c,\n3,d|e|f,\n"
    inputs = pa.schema(dict.fromkeys(names, pa.string()))
    begun(text, [{"model": "b", "prompt": "c"}], inputs=inputs, count=count)
    assert run() == 2
    assert "read the same input as another table. Finish it with" in capsys.readouterr().err
    assert committed() == [0]


@pytest.mark.parametrize("task", ["classify", "score"])
@pytest.mark.parametrize("output", ["out", "out.parquet"])
def test_a_job_with_every_row_is_published_with_the_columns_that_it_has(task, output):
    row = {"model": "", "prompt": "x", "logits": "mine"}
    table = begun("model,prompt,logits\n,x,mine\n", [row], output, task)
    assert (run(output, "--task", task), run(output, "--task", task)) == (0, 0)
    expected = table if output == "out" else table.drop_columns(ROW)
    assert pq.read_table(output).equals(expected)


@pytest.mark.parametrize("task", ["classify", "score"])
def test_a_new_job_keeps_an_input_named_logits_beside_its_own(task):
    Path("in.csv").write_text("prompt,logits\nx,mine\n")
    schema = JobRows(survey("in.csv", task=task)).schema
    assert schema.field("input_logits").type == pa.string()
    assert schema.field("logits").type == pa.list_(pa.float32())


def test_bytes_that_were_not_recorded_are_not_made_up():
    positions = [
        [{"token_id": token_id, "logprob": -1.0, "rank": 1, "decoded_token": text}]
        for token_id, text in enumerate(["é", "\ufffd"])
    ]
    row = dict.fromkeys(RESULTS["generate"].names) | {
        **{"custom_id": "a", "url": CHAT, "input_index": 0, "top_logprobs": 0},
        **{"generated_tokens": [0, 1], "num_input_tokens": 1, "logprobs": positions},
    }
    [line] = answers([row], "base")
    content = line["response"]["body"]["choices"][0]["logprobs"]["content"]
    assert [each["bytes"] for each in content] == [[0xC3, 0xA9], None]


def test_a_saved_summary_with_no_count_of_empty_answers_claims_none(capsys):
    Path(".out.jsonl.raylora").mkdir()
    Path(".out.jsonl.raylora/job.json").write_text(FORMAT_1)
    old = {"format": 1, **json.loads(FORMAT_1)["published"]}
    Path(".out.jsonl.raylora/summary.json").write_text(json.dumps(old))
    Path("out.jsonl").write_text("results\n")
    assert main(["run", "in.csv", "out.jsonl", "--model", "model", "--max-tokens", "8"]) == 1
    assert "6 rows: 5 succeeded, 1 failed\n" in capsys.readouterr().out
    saved = json.loads(Path(".out.jsonl.raylora/summary.json").read_text())
    assert saved.items() >= {**old, "empty_answers": None, "cut_off_answers": None}.items()
