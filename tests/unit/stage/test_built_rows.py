"""Chats, templates and a default adapter: in the stage, and as flags of the commands."""

import asyncio
import datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from raylora import ConfigError, RequestError
from raylora.cli.main import main
from raylora.stage.prompt_template import PromptTemplate
from raylora.stage.schema import ERROR_COLUMN
from raylora.stage.stage import LoRAEngineStage
from tests.support.in_process import engines, read_jsonl, write_jsonl  # noqa: F401
from tests.support.stage_jobs import job_for
from tests.support.verifying import turns, verify

JOB = job_for("generate")
GREEDY = ["--temperature", "0", "--max-tokens", "4", "--logprobs", "1"]


def chat_ids(**contents):
    return JOB.tokenizer.apply_chat_template(
        turns(**contents), add_generation_prompt=True, return_dict=False
    )


def computed(table, **arguments):
    stage = LoRAEngineStage(**JOB.arguments(**arguments))
    try:
        return pa.table(asyncio.run(stage(table))).to_pylist()
    finally:
        stage.shutdown()


def run(input, *flags, output="out.jsonl"):
    return main(["run", input, output, "--model", JOB.model, "--adapters", str(JOB.root), *flags])


def test_text_becomes_the_users_turn_and_a_rows_own_system_turn_wins():
    table = pa.table(
        {
            "model": ["alice", "bob", None, "alice"],
            "prompt": ["Hi", None, None, ""],
            "messages": [None, turns(user="Hi"), turns(system="Mine", user="Hi"), None],
        }
    )
    text, chat, own, empty = computed(
        table, system_prompt="Be brief", should_continue_on_error=True
    )
    JOB.assert_exact(text, "alice", chat_ids(system="Be brief", user="Hi"))
    JOB.assert_exact(chat, "bob", chat_ids(system="Be brief", user="Hi"))
    JOB.assert_exact(own, None, chat_ids(system="Mine", user="Hi"))
    assert "the prompt is empty" in empty[ERROR_COLUMN]
    JOB.assert_exact(computed(table[:1], chat=True)[0], "alice", chat_ids(user="Hi"))


@pytest.mark.parametrize("convert", [pa.table, pd.DataFrame])
def test_a_template_makes_the_prompt_and_a_default_names_the_adapter(convert):
    table = convert({"No.": [7, None], "prompt": ["{No.} {{x}}", "b"]})
    first, second = computed(table, prompt_template="{{{No.}}}: {prompt}", default_adapter="bob")
    JOB.assert_exact(first, "bob", JOB.tokenizer.encode("{7}: {No.} {{x}}"))
    JOB.assert_exact(second, "bob", JOB.tokenizer.encode("{}: b"))
    assert first["prompt"] == "{No.} {{x}}" and "model" not in first


def test_the_default_is_for_rows_that_name_nothing():
    table = pa.table({"model": [None, "alice", JOB.model], "prompt": ["a"] * 3})
    assert [row["lora_name"] for row in computed(table, default_adapter=7)] == ["7", "alice", None]


def test_cells_are_written_as_people_read_them():
    cells = {"a": datetime.datetime(2026, 1, 2), "b": 2.5, "c": ["é", 1], "d.e[0]!r:>3": 0}
    filled = PromptTemplate("{a} {b} {c} {d.e[0]!r:>3}").fill(cells)
    assert filled == '2026-01-02 2.5 ["é", 1] 0'
    with pytest.raises(RequestError, match="no prompt: there is nothing in 'a', 'b'"):
        PromptTemplate("Reply to {a}{b}").fill({"a": " "})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt_template": "Hello"}, "names no column.*takes no images"),
        ({"prompt_template": " "}, "names no column.*no text"),
        ({"prompt_template": "{a} }"}, "written twice"),
        ({"prompt_template": "{}"}, "around no name"),
        ({"system_prompt": 3}, "system_prompt must be text"),
        ({"default_adapter": "../x"}, "default_adapter: .* is outside"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        LoRAEngineStage(**JOB.arguments(**arguments))


def test_a_sheet_of_tickets_is_answered(engines, capsys):  # noqa: F811
    Path("in.csv").write_text("Tickets\n\nsubject;Body;Tools\nLamp;It {broke};['a' 'b']\n;;saw\n")
    flags = ["--prompt-template", "{Subject}: {Body}", "--default-adapter", "alice", *GREEDY]

    assert run("in.csv", *flags, "--system", "Be kind") == 1

    answered, empty = read_jsonl("out.jsonl")
    JOB.assert_exact(answered, "alice", chat_ids(system="Be kind", user="Lamp: It {broke}"))
    assert answered["Tools"] == "['a' 'b']" and "the row has no prompt" in empty[ERROR_COLUMN]
    printed = capsys.readouterr()
    assert "No chat template was applied" not in printed.out
    assert "if it means 'tools', pass --column tools=Tools" in printed.err
    assert run("in.csv", *flags, "--system", "Be rude") == 2
    assert "system_prompt was 'Be kind' and is 'Be rude'" in capsys.readouterr().err
    assert run("in.csv", *flags, output="raw.jsonl") == 1
    assert "pass --chat" in capsys.readouterr().out


def test_a_missing_template_column_is_named_before_anything_starts(engines, capsys):  # noqa: F811
    input = write_jsonl("in.jsonl", [{"Subject": "a", "Text": "b"}])
    assert run(input, "--prompt-template", "{Subject}: {Body}", "--default-adapter", "bob") == 2
    assert "prompt_template names 'Body', and there is no such column" in capsys.readouterr().err
    assert not engines and not Path(".out.jsonl.raylora").exists()


@pytest.mark.parametrize("header", ["model,body", "Model,body"])
def test_a_template_leaves_its_columns_their_names_and_their_roles(engines, header):  # noqa: F811
    Path("in.csv").write_text(f"{header}\nbob,Hi\n")
    flags = ["--prompt-template", r"[{Model}]\n{Body}", "--default-adapter", "alice", *GREEDY]
    assert run("in.csv", *flags) == 0
    (row,) = read_jsonl("out.jsonl")
    JOB.assert_exact(row, "bob", JOB.tokenizer.encode("[bob]\nHi"))
    assert (row["model"], row["body"]) == ("bob", "Hi")


def test_the_sheet_that_fills_the_template_is_read_under_a_given_chat_template(engines):  # noqa: F811
    with pd.ExcelWriter("in.xlsx") as book:
        pd.DataFrame({"Subject": ["a"], "Reply": ["b"]}).to_excel(book, sheet_name="Macros")
        pd.DataFrame({"Subject": ["c"], "Body": [4]}).to_excel(book, sheet_name="Tickets")
    Path("own.jinja").write_text("Q: {{ messages[0].content }} A:")
    flags = ["--prompt-template", "{Subject} {Body}", "--chat", "--chat-template", "own.jinja"]
    assert run("in.xlsx", *flags, "--default-adapter", "bob", *GREEDY) == 0
    JOB.assert_exact(*read_jsonl("out.jsonl"), "bob", JOB.tokenizer.encode("Q: c 4 A:")[1:])


def test_a_mistyped_default_adapter_is_named_before_anything_starts(engines, capsys):  # noqa: F811
    assert run(write_jsonl("in.jsonl", [{"prompt": "a"}]), "--default-adapter", "alise") == 2
    assert "alise" in capsys.readouterr().err and not engines


def test_other_tasks_pass_likelihoods_columns_through(engines):  # noqa: F811
    row = {"model": "alice", "prompt": "a", "Completion": 7, "choices": {"x": 1}}
    assert run(write_jsonl("in.jsonl", [row]), *GREEDY) == 0
    assert row.items() <= read_jsonl("out.jsonl")[0].items()


@pytest.mark.parametrize("options", ["{}", '{"max_length": 30, "add_eos_token": true}'])
def test_verify_reads_built_rows_and_likelihoods(options):
    answer = turns(assistant="Blue")
    rows = [
        {"prompt": "Name a colour, any colour at all.", "completion": "Blue"},
        {"prompt": "Colour?", "completion": [9, 8], "choices": ["Red", "Sky blue"]},
        {"prompt": turns(user="Colour?"), "completion": answer},
        {"messages": turns(user="Colour?") + answer},
    ]
    flags = ["--task", "likelihood", "--default-adapter", "bob", "--tokenization-kwargs", options]
    for more in ([], ["--system", "Be brief"]):
        status, report = verify(JOB.root, JOB.model, rows, *flags, *more)
        assert (status, report["bob"]["rows"]) == (0, 4), report
        assert report["bob"]["distance_from_base"] > 0.01
