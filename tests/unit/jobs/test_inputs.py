"""Input files, as people save them."""

import codecs
import gzip
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raylora import ConfigError
from raylora.jobs.inputs import json_records
from raylora.jobs.inputs.options import MAX_COLUMNS, MAX_NESTING, MAX_ROW_CHARS, ReadOptions
from raylora.jobs.inputs.reading import READ_ERROR, ROW, survey
from raylora.jobs.rows import JobRows
from raylora.jobs.writing.jsonl import plain_rows
from raylora.stage.schema import output_schema

ROWS = [
    {"model": "007", "prompt": "café, s'il vous plaît"},
    {"model": "NA", "prompt": 'two\nlines; "quoted"'},
    {"prompt": " costs 5 € "},
]
CSV = 'model,prompt\n007,"café, s\'il vous plaît"\nNA,"two\nlines; ""quoted"""\n, costs 5 € \n'
BODY = CSV.removeprefix("model,prompt\n")
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES) + "\n"
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=2)


def delimited(mark):
    return (
        CSV.replace("model,", f"model{mark}").replace(',"', f'{mark}"').replace("\n,", f"\n{mark}")
    )


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def read(path, **options):
    """The stage's rows, without their nulls."""
    chunks = survey(path, ReadOptions(**options)).chunks()
    rows = [row for chunk in chunks for row in chunk.requests.to_pylist()]
    assert [row.pop(ROW) for row in rows] == list(range(len(rows)))
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


ENCODINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "windows-1252": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-le-unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be-unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
    "blank-lines-around": lambda text: f"\n\n{text}\n  \n".encode(),
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", CSV), ("a.tsv", delimited("\t")), ("a.jsonl", JSONL), ("a.json", ARRAY)],
    ids=["csv", "tsv", "jsonl", "json"],
)
def test_encodings_and_line_ends(tmp_path, name, text, encode):
    assert read(save(tmp_path, name, encode(text))) == ROWS


SAVED_FORMS = {
    "semicolons.csv": delimited(";"),
    "tabs.csv": delimited("\t"),
    "bars.csv": delimited("|"),
    "capitals.CSV": CSV,
    "header-spelling.csv": "Model , PROMPT\n" + BODY.replace(", costs 5 € ", '," costs 5 € "'),
    "title.csv": "Prompts, by tenant\n\n" + CSV,
    "title-is-a-column-name.csv": "Prompt,\n,\n" + CSV,
    "export-details.csv": "Model,llama\nExported,2026-01-01\n" + CSV,
    "excel-sep-line.csv": "sep=;\n" + delimited(";"),
    "blank-rows.csv": CSV.replace("NA,", "\n,\n  \nNA,") + ",\n,\n",
    "spaces-round-names.csv": CSV.replace("007", " 007 "),
    "unnamed-last-column.csv": "model,prompt,\n" + BODY.replace('ît"', 'ît",'),
    "joined.csv": CSV.replace("NA,", "\ufeffmodel,prompt\nNA,"),
    "joined.jsonl": "\n\ufeff".join(LINES),
    "key-spelling.jsonl": JSONL.replace('"model"', '"Model "'),
    "commas-after-rows.jsonl": ",\n".join(LINES),
    "array.jsonl": ARRAY,
    "lines.json": JSONL,
    "minified.json": json.dumps(ROWS),
    "trailing-comma.json": "[" + ",\n".join(LINES) + ",\n]",
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "compressed.jsonl.gz": gzip.compress(JSONL.encode()),
    "pandas-nan.jsonl": JSONL.replace('{"prompt"', '{"model": NaN, "prompt"'),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_saved_forms_read_as_the_clean_file(tmp_path, name):
    assert read(save(tmp_path, name, SAVED_FORMS[name])) == ROWS


def test_what_was_guessed_or_skipped_is_noted(tmp_path):
    notes = []
    text = "Title\nmodel,prompt,Max Tokens\na,é,3\n"
    survey(save(tmp_path, "a.csv", text.encode("cp1252")), note=notes.append)
    assert len(notes) == 3
    assert "Windows-1252" in notes[0]
    assert "the header is line 2" in notes[1]
    assert "--param-column max_tokens" in notes[2]


def test_commas_and_quotes_are_text_where_nothing_is_quoted(tmp_path):
    prompts = [{"prompt": "Hello, world; hi"}, {"prompt": '"Hello," she said'}]
    assert read(save(tmp_path, "a.csv", 'prompt\nHello, world; hi\n"Hello," she said\n')) == prompts
    path = save(tmp_path, "a.tsv", 'model\tprompt\na\t"open\nb\tx\n')
    assert [row["prompt"] for row in read(path, quoting=False)] == ['"open', "x"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет всем", "cp1251"), ("こんにちは世界", "shift_jis"), ("Καλημέρα κόσμε", "cp1253")],
    ids=["russian", "japanese", "greek"],
)
def test_another_code_page_fails_its_rows_until_it_is_named(tmp_path, text, encoding):
    path = save(tmp_path, "a.csv", ("prompt\n" + "hi\n" * 2000 + text).encode(encoding))
    *good, failed = read(path)
    assert good == [{"prompt": "hi"}] * 2000
    assert failed[READ_ERROR].startswith("a.csv, line 2002: ")
    assert "--encoding" in failed[READ_ERROR]
    assert read(path, encoding=encoding)[-1] == {"prompt": text}


@pytest.mark.parametrize(
    "text",
    ["é", "Äpfel über Öl", "£5 ± ½ °C", "dit\xa0«\xa0étape\xa0» €€€€", "„groß“" + " schön" * 200],
    ids=["letter", "german", "signs", "french", "sound-as-utf8-in-one-place"],
)
def test_western_text_is_read_however_little_there_is(tmp_path, text):
    assert read(save(tmp_path, "a.csv", f"prompt\n{text}".encode("cp1252"))) == [{"prompt": text}]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late_and_straddle_two_reads(tmp_path, encoding):
    prompts = ["x" * (2**21 - len("prompt\n\n") - 1), "é"]
    path = save(tmp_path, "a.csv", "\n".join(["prompt", *prompts]).encode(encoding))
    assert [row["prompt"] for row in read(path)] == prompts


def test_a_run_of_symbols_among_accents_is_still_western(tmp_path):
    prompts = ["Où êtes-vous né, Hélène ?", "Très âgé, déjà à l'été", "“…”—à côté"]
    path = save(tmp_path, "a.csv", "\n".join(["prompt", *prompts]).encode("cp1252"))
    assert [row["prompt"] for row in read(path)] == prompts


@pytest.mark.parametrize(
    ("text", "encoding"), [("garçon", "mac_roman"), ("дела", "cp1251"), ("κόσμε", "cp1253")]
)
def test_one_word_of_another_code_page_is_not_taken_for_western(tmp_path, text, encoding):
    good, failed = read(save(tmp_path, "a.csv", f"prompt\nhi\n{text}\n".encode(encoding)))
    assert good == {"prompt": "hi"} and "--encoding" in failed[READ_ERROR]


def test_a_note_guesses_another_code_page(tmp_path):
    text = "prompt\nhi\n" + "Привет, как дела? Где находится мой заказ\n" * 3
    path, notes = save(tmp_path, "a.tsv", text.encode("cp1251")), []
    survey(str(path), note=notes.append)
    assert notes == [f"{path} is not UTF-8; it may need --encoding cp1251"]


def test_a_stray_byte_does_not_change_how_the_other_rows_are_read(tmp_path):
    good, failed = read(save(tmp_path, "a.csv", "prompt\ncafé\n".encode() + b"caf\xe9\n"))
    assert good == {"prompt": "café"}
    assert failed[READ_ERROR].startswith("a.csv, line 3: the row holds bytes that are not utf-8")


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_wins_over_the_flag(tmp_path, marked):
    assert read(save(tmp_path, "a.csv", CSV.encode(marked)), encoding="cp1251") == ROWS


def test_flags_map_columns_and_leave_namesakes_alone(tmp_path):
    text = "Tenant,Question,model,messages,Limit,temperature,stop\n"
    text += "7,hi,Civic,3,8.0,.5,END\n8,yo,,,,,\n"
    params = {"max_tokens": "limit", "temperature": "temperature", "stop": "stop"}
    columns = {"model": "tenant", "prompt": "Question"}
    first, second = read(save(tmp_path, "a.csv", text), columns=columns, param_columns=params)
    assert json.loads(first.pop("sampling_params")) == {
        "max_tokens": 8,
        "temperature": 0.5,
        "stop": "END",
    }
    assert [first, second] == [{"model": "7", "prompt": "hi"}, {"model": "8", "prompt": "yo"}]


def test_a_decimal_comma_is_read(tmp_path):
    path = save(tmp_path, "a.csv", "prompt;temperature\nhi;0,7\n")
    [row] = read(path, param_columns={"temperature": "temperature"})
    assert row["sampling_params"] == '{"temperature": 0.7}'


def test_input_columns_reach_the_output_beside_results_of_the_same_name(tmp_path):
    path = save(tmp_path, "a.csv", "model,prompt,label,input_label\n./base,x,gold,mine\n007,y,,\n")
    source = replace(survey(path, task="classify"), base_name="./base")
    rows = JobRows(source)
    [table] = map(rows.for_stage, source.chunks())
    assert table["model"].to_pylist() == [None, "007"]
    for field in output_schema("classify"):
        table = table.append_column(field, pa.nulls(2, field.type))
    first = rows.from_stage(table).to_pylist()[0]
    assert [first[name] for name in ("model", "input_label_", "input_label", "label")] == [
        "./base",
        "gold",
        "mine",
        None,
    ]


def test_a_count_that_reads_two_ways_fails_its_row(tmp_path):
    path = save(tmp_path, "a.csv", "prompt;max_tokens\nhi;1.000\n")
    [row] = read(path, param_columns={"max_tokens": "max_tokens"})
    assert row[READ_ERROR].startswith("a.csv, line 2: max_tokens is '1.000'")


def nested(levels):
    return '{"prompt": "x", "deep": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


MALFORMED_JSON = {
    "syntax": ('{"prompt": oops}', "not valid JSON"),
    "not-an-object": ("[1, 2]", "must be a JSON object"),
    "a-number": ("12", "must be a JSON object"),
    "key-twice": ('{"model": "a", "prompt": "x", "model": "b"}', "'model' is given twice"),
    "key-spelt-twice": ('{"Model": "a", "MODEL": "b", "prompt": "x"}', "both read as 'model'"),
    "half-an-emoji": ('{"prompt": "\\ud83d"}', "surrogate"),
    "prompt-type": ('{"prompt": 12}', "prompt must be text"),
    "model-type": ('{"prompt": "x", "model": true}', "model: an adapter is named by text"),
    "token-type": ('{"tokenized_prompt": [1, 2.5]}', "whole number"),
    "deep": (nested(MAX_NESTING + 1), "nested deeper"),
    "very-deep": (nested(5000), "nested deeper"),
}


@pytest.mark.parametrize(("row", "cause"), MALFORMED_JSON.values(), ids=MALFORMED_JSON)
@pytest.mark.parametrize("layout", ["{}\n{}\n{}\n", "[{},\n{},\n{}]"], ids=["lines", "array"])
def test_a_malformed_json_row_fails_alone(tmp_path, layout, row, cause):
    before, failed, after = read(save(tmp_path, "a.json", layout.format(LINES[0], row, LINES[1])))
    assert [before, after] == ROWS[:2]
    assert list(failed) == [READ_ERROR]
    assert failed[READ_ERROR].startswith("a.json, line 2: ")
    assert cause in failed[READ_ERROR]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"a,Hello, world", "has 3 cell(s)"),
        (b"a,Hello,", "has 3 cell(s)"),
        (b"hello", "has 1 cell(s)"),
        (b'a,"say "hi" now"', "quote"),
        (b"a,\xff", "not utf-8"),
    ],
)
def test_a_malformed_csv_row_fails_alone(tmp_path, row, cause):
    *good, failed, after = read(save(tmp_path, "a.csv", CSV.encode() + row + b"\nb,last\n"))
    assert (good, after) == (ROWS, {"model": "b", "prompt": "last"})
    assert failed[READ_ERROR].startswith("a.csv, line 6: ")
    assert cause in failed[READ_ERROR]


def test_limits(tmp_path):
    assert read(save(tmp_path, "deep.jsonl", nested(MAX_NESTING))) == [{"prompt": "x"}]
    long = "x" * MAX_ROW_CHARS
    for name, text in {
        "a.jsonl": f'{{"prompt": "{long}"}}\n{{"prompt": "ok"}}\n',
        "a.csv": f"prompt\n{long}y\nok\n",
    }.items():
        failed, good = read(save(tmp_path, name, text))
        assert "longer than the limit of 16,000,000" in failed[READ_ERROR]
        assert good == {"prompt": "ok"}
    wide = "\n".join(json.dumps({"prompt": "x", f"k{n}": 1}) for n in range(MAX_COLUMNS))
    with pytest.raises(ConfigError, match="4,096 columns"):
        read(save(tmp_path, "wide.jsonl", wide))


REFUSED = {
    "open-quote.csv": ('model,prompt\na,x\nb,"open\nc,y\n', "line 3: a quote"),
    "no-header.csv": ("tenant,text\na,x\n", "line 1: .*'tenant,text'.*--prompt-column"),
    "twice.csv": ("model,prompt,model\na,x,b\n", "line 1: two columns are named 'model'"),
    "japanese.csv": ("prompt\nこんにちは世界\n".encode("shift_jis"), "line 2: .*--encoding"),
    "workbook.csv": (b"PK\x03\x04rest", "is a workbook"),
    "no-prompt.jsonl": ('{"text": "x"}\n', "its columns are 'text'.*--prompt-column"),
    "python.jsonl": ("{'prompt': 'x'}\n", "line 1: not valid JSON.*No row"),
    "cut-in-row.json": (ARRAY[:-12], "line 10: the file ends inside this row"),
    "cut-after-row.json": (ARRAY[:-1], "ends inside the array"),
    "lost-brace.json": ('[{"prompt": "x",\n{"prompt": "y"}\n]', "line 3: this ] closes no"),
    "lost-quote.json": ('[{"prompt": "x},\n{"prompt": "y"}]', "line 1: a quote is not closed"),
    "brackets.json": ("[" * 1_000_000, "nested deeper"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "(?i)truncated"),
    "cut.parquet": (b"PAR1 and no more", "as Parquet"),
    "a.docx": (b"", "does not tell its format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_ambiguous_is_refused_with_its_place(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(ConfigError, match=f"{name}.*{cause}" if cause[0] != "(" else cause):
        survey(save(tmp_path, name, content))


def test_uneven_json_rows_have_one_schema_and_keep_their_own_requests(tmp_path):
    schemas = [{"properties": {"b": {}, "a": {}}}, {"properties": {"a": {"const": None}}}]
    rows = [
        {"id": n, "w": 0, "prompt": "x", "sampling_params": {"seed": 2**60}} for n in range(1500)
    ]
    rows += [
        {"id": "z", "w": 0.7, "model": 7, "prompt": "x", "tags": ["a"], "sampling_params": params}
        for params in ({"structured_outputs": {"json": schema}} for schema in schemas)
    ]
    source = survey(save(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))))
    chunks = list(source.chunks())
    assert len(chunks) == 2
    inputs = pa.concat_tables(chunk.inputs for chunk in chunks)
    requests = pa.concat_tables(chunk.requests for chunk in chunks)
    assert inputs.select(["id", "w", "model", "tags"]).take([0, 1501]).to_pylist() == [
        {"id": "0", "w": 0.0, "model": None, "tags": None},
        {"id": "z", "w": 0.7, "model": 7, "tags": ["a"]},
    ]
    assert requests["sampling_params"].to_pylist() == [
        json.dumps(r["sampling_params"]) for r in rows
    ]
    assert requests["model"][-1].as_py() == "7"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(VALUES, min_size=1, max_size=4), st.sampled_from([None, 1]), st.integers(30, 60))
def test_any_json_values_come_back_from_parquet_unchanged(tmp_path_factory, values, indent, chunk):
    folder = tmp_path_factory.mktemp("values")
    rows = [{"prompt": 'x]}",', "value": value} for value in values]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK", chunk)
        source = survey(save(folder, "a.json", json.dumps(rows, indent=indent)))
        [(inputs, requests)] = source.chunks(quote_strings=True)
    pq.write_table(inputs.append_column(ROW, requests[ROW]), folder / "a.parquet")
    assert list(plain_rows([pq.read_table(folder / "a.parquet")])) == rows


def test_a_parquet_folder_keeps_types_and_partitions(tmp_path):
    when = pa.array([0], pa.timestamp("us", "Asia/Tokyo"))
    for name, temperature in (("007", 0), ("NA", 0.7)):
        (tmp_path / f"model={name}").mkdir()
        table = pa.table(
            {
                "Prompt": pa.array(["x"]).dictionary_encode(),
                "when": when,
                "sampling_params": [{"temperature": temperature}],
            }
        )
        pq.write_table(table, tmp_path / f"model={name}" / "0.parquet")
    save(tmp_path, "_SUCCESS", "")
    save(tmp_path, "README.md", "about")
    assert read(str(tmp_path)) == [
        {"model": "007", "prompt": "x", "sampling_params": '{"temperature": 0.0}'},
        {"model": "NA", "prompt": "x", "sampling_params": '{"temperature": 0.7}'},
    ]
    assert survey(f"file://{tmp_path}").schema.field("when").type == when.type


def test_folders_that_could_be_misread_are_refused(tmp_path):
    save(tmp_path, "a.csv", CSV)
    save(tmp_path, "b.jsonl", JSONL)
    with pytest.raises(ConfigError, match=r"mixes formats \(a\.csv, b\.jsonl\)"):
        read(str(tmp_path))
    assert read(str(tmp_path), format="jsonl") == ROWS
    save(tmp_path, "c.csv", "tenant,prompt\na,x\n")
    with pytest.raises(ConfigError, match=r"c\.csv has no column named 'model'"):
        read(str(tmp_path), format="csv")


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_only_pending_rows_are_read_and_a_changed_file_is_noticed(tmp_path, kind):
    def write(name, numbers):
        rows = [{"prompt": str(number)} for number in numbers]
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
        else:
            save(tmp_path, f"{name}.jsonl", "\n".join(map(json.dumps, rows)))

    for first in range(0, 4500, 1500):
        write(f"{first:04}", range(first, first + 1500))
    source = survey(str(tmp_path))
    picked = [0, 1023, 1024, 3001, 4499]
    chunks = list(source.chunks(np.isin(np.arange(4500), picked)))
    for side in zip(*chunks, strict=True):
        assert pa.concat_tables(side)["prompt"].to_pylist() == list(map(str, picked))
    assert pa.concat_tables(chunk.requests for chunk in chunks)[ROW].to_pylist() == picked
    write("1500", range(1500))
    with pytest.raises(ConfigError, match=f"1500.{kind} changed while"):
        list(source.chunks())


@pytest.mark.parametrize(
    ("name", "head", "row", "tail"),
    [
        ("a.jsonl", "", '{"prompt": "%s"}\n', ""),
        ("a.json", "[", '{"prompt": "%s"},', "]"),
        ("a.csv", "prompt\n", "%s\n", ""),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_memory_does_not_follow_the_size_of_the_file(tmp_path, name, head, row, tail):
    path = save(tmp_path, name, head + row % ("x" * 50_000) * 1000 + tail)
    tracemalloc.start()
    try:
        assert sum(len(chunk.requests) for chunk in survey(path).chunks()) == 1000
        assert tracemalloc.get_traced_memory()[1] < 25_000_000
    finally:
        tracemalloc.stop()


def openai(url, **body):
    return {"custom_id": "a", "method": "POST", "url": f"/v1/{url}", "body": body}


def test_openai_requests_become_stage_rows(tmp_path):
    turns, schema = [{"role": "user", "content": "hi"}], {"type": "integer"}
    requests = [
        openai(
            "chat/completions",
            model="007",
            messages=turns,
            max_completion_tokens=5,
            logprobs=True,
            top_logprobs=2,
            user="u",
            tools=None,
            response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
        ),
        {**openai("completions", model="NA", prompt=["x", [1, 2]]), "custom_id": "b"},
    ]
    chat, text, ids = read(save(tmp_path, "a.jsonl", "\n".join(map(json.dumps, requests))))
    assert (chat["model"], json.loads(chat["messages"])) == ("007", turns)
    assert json.loads(chat["sampling_params"]) == {
        "max_tokens": 5,
        "logprobs": 2,
        "structured_outputs": {"json": schema},
    }
    assert text == {"model": "NA", "prompt": "x", "sampling_params": '{"max_tokens": 16}'}
    assert ids["tokenized_prompt"] == [1, 2]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (openai("responses", input="x"), "unknown url"),
        (openai("embeddings", input="x"), "whose task is generate"),
        (openai("completions", prompt=[]), "body.prompt is missing"),
        (openai("completions", prompt="x", echo=True), "body.echo is not supported"),
        (
            openai("chat/completions", messages=[], functions=[{}]),
            "body.functions is not supported",
        ),
        (openai("chat/completions", messages=[], top_logprobs=1), "top_logprobs needs"),
        (openai("completions", prompt="x", response_format={"type": "xml"}), "response_format"),
        ({**openai("completions", prompt="x"), "custom_id": None}, "no custom_id"),
        ({**openai("completions"), "body": [1]}, "body must be a mapping"),
    ],
)
def test_an_openai_request_that_cannot_be_honoured_fails_alone(tmp_path, request_, cause):
    lines = map(json.dumps, [openai("completions", prompt="x"), request_])
    good, failed = read(save(tmp_path, "a.jsonl", "\n".join(lines)))
    assert good["prompt"] == "x"
    assert cause in failed[READ_ERROR]


def test_no_row_of_a_folder_falls_back_to_the_base_model(tmp_path):
    save(tmp_path, "keys/a.jsonl", '{"model": "alice", "prompt": "a"}\n')
    save(tmp_path, "keys/b.jsonl", '{"adapter": "bob", "prompt": "b"}\n')
    with pytest.raises(ConfigError, match=r"b\.jsonl has no column named 'model'"):
        survey(str(tmp_path / "keys"))

    save(tmp_path, "cells/model=alice/a.csv", "model,prompt\n,a\nbob,b\n")
    empty, other = read(str(tmp_path / "cells"))
    assert empty["model"] == "alice"
    assert "names 'bob'" in other[READ_ERROR]

    request = {"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "a"}}
    save(tmp_path, "batch/model=alice/a.jsonl", json.dumps(request))
    (row,) = read(str(tmp_path / "batch"))
    assert "body.model does not" in row[READ_ERROR]


def test_stray_quotes_in_a_tsv_do_not_swallow_rows(tmp_path):
    path = save(tmp_path, "a.tsv", 'model\tprompt\nalice\t"To be\nbob\tx\nalice\tis 27"\n')
    with pytest.raises(ConfigError, match=r"line 2.*--no-quoting"):
        survey(path)
    assert [row["model"] for row in read(path, quoting=False)] == ["alice", "bob", "alice"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'model,prompt,"notes, misc"\nalice,  indented,x\n'),
        ("a.csv", "Prompt,v2\nmodel,prompt\nalice,  indented\n"),
        ("a.jsonl", '{"model": "alice", "prompt": "  indented", "url": "x", "body": {"a": 1}}'),
    ],
)
def test_other_columns_and_titles_do_not_change_how_a_row_is_read(name, content, tmp_path):
    assert read(save(tmp_path, name, content)) == [{"model": "alice", "prompt": "  indented"}]
