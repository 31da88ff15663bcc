"""Tables that could be taken for others: each gives the rows that were meant, or says why not."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raylora import ConfigError
from raylora.jobs.inputs.options import MAX_ROW_CHARS, ReadOptions
from raylora.jobs.inputs.reading import READ_ERROR, survey
from raylora.requests import INPUT_COLUMNS, TOOL_COLUMNS
from tests.unit.jobs.test_inputs import ROWS, read, save

TURNS = [{"role": "user", "content": 'it\'s "so"\nnaïve'}]


def notes_on(path, task=None, **options):
    notes = []
    survey(path, ReadOptions(**options), task, notes.append)
    return notes


def save_table(folder, kind, rows):
    path = folder / f"a.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pandas(pd.DataFrame(rows)), path)
    elif kind == "csv":
        pd.DataFrame(rows).to_csv(path, index=False)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


KINDS = pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])


def test_an_empty_model_cell_beside_its_twin_is_not_the_base_model(tmp_path):
    path = save(tmp_path, "a.csv", "model,Model,prompt\n,alice,a\n")
    with pytest.raises(ConfigError, match=r"'model' and 'Model'.*--column model=model"):
        survey(path)
    assert read(path, columns={"model": "Model"}) == [{"model": "alice", "prompt": "a"}]
    assert read(path, columns={"model": "model"}) == [{"prompt": "a"}]


@KINDS
@pytest.mark.parametrize("name", [name for name in INPUT_COLUMNS if name not in TOOL_COLUMNS])
def test_a_twin_of_any_stage_column_is_refused(tmp_path, kind, name):
    twin = name.title().replace("_", " ")
    path = save_table(tmp_path, kind, [{"prompt": "a", name: "b", twin: "c"}])
    with pytest.raises(ConfigError, match=f"'{name}' and '{twin}' both read as '{name}'"):
        survey(path)


@KINDS
@pytest.mark.parametrize("key", ["modle", "Models", "adapter"])
def test_a_row_with_a_misspelt_model_key_is_named(tmp_path, kind, key):
    rows = [{"model": "a", "prompt": "x"}] * 1500 + [{key: "b", "prompt": "y"}]
    [note] = notes_on(save_table(tmp_path, kind, rows))
    assert re.match(f"row 1500 has '{key}'.* no 'model', so it runs on the base model", note)


@KINDS
@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("modle", "--column model=modle"),
        ("lora_name", "--column model=lora_name"),
        ("sampling_param", "--column sampling_params=sampling_param"),
        ("samplingParams", "--column sampling_params=samplingParams"),
        ("Message", "--column messages=Message"),
        ("chat_template_args", "--column chat_template_kwargs=chat_template_args"),
        ("System Prompt", "a system turn belongs in a `messages` column"),
    ],
)
def test_a_column_that_looks_applied_and_is_not_is_named(tmp_path, kind, name, remedy):
    [note] = notes_on(save_table(tmp_path, kind, [{"prompt": "x", name: "y"}]))
    assert note.startswith(f"the column {name!r} is only passed through") and remedy in note


def test_an_answer_that_a_reward_model_would_not_read_is_named(tmp_path):
    path = save_table(tmp_path, "jsonl", [{"prompt": "2 + 2?", "chosen": "4"}])
    [note] = notes_on(path, "score")
    assert "'chosen' is only passed through" in note and not notes_on(path, "generate")


@KINDS
def test_an_empty_model_beside_its_lookalike_is_named(tmp_path, kind):
    rows = [{"model": "", "adapter": name, "prompt": "x"} for name in ("", "b")]
    [note] = notes_on(save_table(tmp_path, kind, rows))
    assert note.startswith("row 1 has 'adapter'")


def test_a_remedy_can_be_pasted_into_a_shell(tmp_path):
    [note] = notes_on(save(tmp_path, "a.csv", "# model,prompt\nalice,x\n"))
    assert note.endswith("--column 'model=# model'")


def test_ordinary_columns_get_no_note(tmp_path):
    path = save(tmp_path, "a.csv", "model,prompt,prompt_id,text,mode,id\na,x,1,t,fast,1\n")
    assert notes_on(path) == []
    path = save(tmp_path, "b.csv", "tenant,prompt,model,adapter\n,x,Civic,USB\n")
    assert notes_on(path, columns={"model": "tenant"}) == []


ASKS = "Explain these columns: id|model|prompt"


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        (f"id,prompt\n1,{ASKS}\n", [ASKS]),
        (f"id,prompt\n1,{ASKS}\n2,a|b|c\n3,d|e|f\n", [ASKS, "a|b|c", "d|e|f"]),
        (f"id,prompt\n\n1,{ASKS}\n2,a|b|c\n", [ASKS, "a|b|c"]),
        (f"Title\n\nid,prompt\n1,x\n2,{ASKS}\n3,a|b|c\n", ["x", ASKS, "a|b|c"]),
        (f"prompt\n{ASKS}\nhi\n", [ASKS, "hi"]),
        ("prompt\nCompare model, prompt, messages\n", ["Compare model, prompt, messages"]),
        ('id,prompt\n1,"Read this:\nmodel,prompt\na,b"\n', ["Read this:\nmodel,prompt\na,b"]),
        (f"prompt\n{ASKS}\nIs a|b|c\n", [ASKS, "Is a|b|c"]),
        ("prompt\nDefine: model, prompt\nHi, you\n", ["Define: model, prompt", "Hi, you"]),
        ("Prompt,v2\nmodel,prompt\n,x\n", ["x"]),
        ("Prompt\nid,prompt\n1,x\n2,y\n", ["x", "y"]),
        ("Prompt, v2\nmodel;prompt\n;x\n;y\n", ["x", "y"]),
    ],
)
def test_the_first_line_that_fits_is_the_header(tmp_path, text, prompts):
    assert read(save(tmp_path, "a.csv", text)) == [{"prompt": prompt} for prompt in prompts]


def test_a_row_that_could_be_the_header_is_named(tmp_path):
    [note] = notes_on(save(tmp_path, "a.csv", "Export,prompt\nDate,2026\nmodel,prompt\na,x\n"))
    assert "line 1 is the header, and line 3 a row" in note


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("model, prompt\nalice,     indented\n", "    indented"),
        ("model, prompt\nalice,tight\n", "tight"),
        ('model, prompt\nalice,   "  a, b"\n', "  a, b"),
        ("prompt, model\n    indented, alice\n", "    indented"),
        ("model,prompt, id\nalice,  indented, 1\n", "  indented"),
        ('id; model; prompt\n"a ""b"";\n c"; alice;   5" long\n', '  5" long'),
        ("model,  prompt\nalice,  lined up\n", "lined up"),
    ],
)
def test_only_the_headers_own_padding_is_dropped_from_a_cell(tmp_path, text, prompt):
    path = save(tmp_path, "a.csv", text)
    assert read(path) == [{"model": "alice", "prompt": prompt}]
    [note] = notes_on(path)
    assert "dropped" in note


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", [None, "index", "split", "table", "records"])
@pytest.mark.parametrize("count", [1, 3])
def test_each_of_pandas_layouts_gives_its_rows(tmp_path, orient, indent, count):
    text = pd.DataFrame(ROWS[:count]).to_json(orient=orient, indent=indent)
    assert read(save(tmp_path, "a.json", text)) == ROWS[:count]
    chats = pd.DataFrame([{"Messages": TURNS}] * count).to_json(orient=orient, indent=indent)
    assert read(save(tmp_path, "b.json", chats)) == [{"messages": json.dumps(TURNS)}] * count


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_an_index_that_names_the_rows_is_kept(tmp_path, orient):
    text = pd.DataFrame(ROWS, index=["x", "y", "z"]).to_json(orient=orient)
    [(inputs, _)] = survey(save(tmp_path, "a.json", text)).chunks()
    assert inputs["index"].to_pylist() == ["x", "y", "z"]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"data": ROWS}),
        json.dumps({"version": 2, "tags": ["a"], "examples": ROWS}, indent=2),
        '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
        json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    ],
    ids=["data", "beside-other-keys", "a-row-to-a-line", "lists"],
)
def test_rows_inside_one_object_are_read(tmp_path, text):
    assert read(save(tmp_path, "a.json", text)) == ROWS


@pytest.mark.parametrize(
    "row", [{"messages": TURNS}, {"tokenized_prompt": [1, 2]}, {"prompt": "x", "seen": ROWS}]
)
def test_a_file_of_one_row_is_not_a_table(tmp_path, row):
    [only] = read(save(tmp_path, "a.json", json.dumps(row)))
    assert list(only) == list(row)[:1]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"model": "alice", "data": ROWS}, "'model' is beside the rows"),
        ({"temperature": 0, "data": ROWS}, "'temperature' is beside the rows"),
        ({"train": ROWS, "test": ROWS}, "several tables, 'train', 'test'"),
        ({"model": ["a"], "prompt": ["x", "y"]}, "do not have the same rows"),
        ({"data": [{"question": "x"}]}, "Does this one object hold all the rows"),
        ([["alice", "x"]], "must be a JSON object"),
        ({"data": [{"prompt": "x" * (MAX_ROW_CHARS // 16)}] * 16}, "longer than the limit"),
    ],
    ids=["model", "parameter", "two", "ragged", "no-prompt", "no-names", "too-long"],
)
def test_any_other_table_is_refused_with_the_remedy(tmp_path, value, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*orient='records', lines=True"):
        survey(save(tmp_path, "a.json", json.dumps(value)))


def test_a_stray_line_above_a_table_in_one_object_is_named(tmp_path):
    path, notes = save(tmp_path, "a.json", f"// exported\n{json.dumps({'data': ROWS})}"), []
    with pytest.raises(ConfigError, match="its columns are 'data'"):
        survey(path, ReadOptions(), None, notes.append)
    assert "line 1: not valid JSON" in notes[0]


def test_lists_and_dicts_that_pandas_wrote_in_a_csv_are_read(tmp_path):
    params = {"stop": ["a", "b"], "ignore_eos": True, "seed": None, "temperature": 0.5}
    [row] = read(save_table(tmp_path, "csv", [{"messages": TURNS, "sampling_params": params}]))
    assert list(map(json.loads, row.values())) == [TURNS, params]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("messages", np.array(TURNS * 2)),
        ("messages", "[{'role': 'user', 'content': 'a' 'b'}]"),
        ("messages", "[{'role': 'user', 'content': str(1)}]"),
        ("messages", [{"role": "user", "content": "x" * 500_000}]),
        ("messages", "[" * 1000 + "'a'" + "]" * 1000),
        ("tokenized_prompt", np.array([1, 2])),
        ("stop", ["a", "b"]),
    ],
    ids=["numpy", "joined", "a-call", "long", "deep", "numpy-ids", "stop"],
)
def test_other_python_notation_fails_its_row_with_the_remedy(tmp_path, name, value):
    path = save_table(tmp_path, "csv", [{"prompt": "x", "stop": None, name: str(value)}])
    [row] = read(path, param_columns={"stop": "stop"})
    assert re.match(f"a.csv, line 2: {name} .*json.dumps", row[READ_ERROR])


def test_turns_in_the_prompt_column_get_the_remedy(tmp_path):
    path = save_table(tmp_path, "jsonl", [{"prompt": TURNS}] * 2)
    assert "--column messages=" in read(path)[0][READ_ERROR]
    assert read(path, columns={"messages": "prompt"}) == [{"messages": json.dumps(TURNS)}] * 2


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_turns_that_a_csv_made_text_of_are_named(tmp_path, write):
    path = save_table(tmp_path, "csv", [{"prompt": "[1] x"}, *[{"prompt": write(TURNS)}] * 2])
    [note] = notes_on(path)
    assert "line 3: 'prompt' looks like chat turns" in note and "messages=prompt" in note
    assert notes_on(path, columns={"messages": "prompt"}) == []


@pytest.mark.parametrize("stray", ["```json", "// exported today", "model,prompt"])
def test_a_line_that_is_not_json_is_quoted(tmp_path, stray):
    first, second = read(save(tmp_path, "a.jsonl", stray + '\n{"prompt": "x"}\n'))
    assert first[READ_ERROR].endswith(f"at character 1, {stray!r}")
    assert second == {"prompt": "x"}


def test_a_prompt_name_that_looks_like_a_number_stays_text(tmp_path):
    path = save(tmp_path, "a.csv", "prompt,kind\nx,2024\n")
    [row] = read(path, param_columns={"prompt_name": "kind"})
    assert json.loads(row["pooling_params"]) == {"prompt_name": "2024"}
