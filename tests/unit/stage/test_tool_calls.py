"""Tool calls as columns: in the stage, in a job's rows and in OpenAI's answers."""

import asyncio
import json

import numpy as np
import pyarrow as pa
import pytest
from openai.types.chat import ChatCompletion

from raylora.jobs.inputs.reading import ROW, survey
from raylora.jobs.rows import JobRows
from raylora.jobs.writing.jsonl import plain_rows
from raylora.openai.answers import HAS_TOOLS_COLUMN, answers
from raylora.openai.requests import CHAT
from raylora.stage.schema import ERROR_COLUMN, PARSED_COLUMNS
from raylora.stage.stage import LoRAEngineStage
from tests.support.tool_calls import (
    ASK,
    ENGINE,
    TOOLS,
    assert_valid,
    called,
    hermes,
    saying,
    tool_model,
)
from tests.unit.stage.test_stage import each_format, table_of

CALL = hermes("lamp", on=True)
THOUGHT = f"<think>Hm.</think>Wait.{CALL}"
NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def stage():
    made = LoRAEngineStage(tool_model(), engine_kwargs=ENGINE, should_continue_on_error=True)
    yield made
    made.shutdown()


def run(stage, batch):
    return pa.table(asyncio.run(stage(batch)))


def row(*texts, **more):
    return {"messages": ASK, "tools": TOOLS, "sampling_params": json.dumps(saying(*texts, **more))}


@each_format
def test_calls_and_reasoning_are_columns(stage, convert):
    forced = {"tool_choice": "sky", "chat_template_kwargs": NO_THINKING}
    rows = [
        row(THOUGHT),
        row("Fog.") | {"tools": TOOLS[1:]},
        row(CALL, "Fog.", n=12, seed=0),
        row() | forced | {"sampling_params": '{"max_tokens": 500}'},
        row("Fog.") | {"tool_choice": "nobody"},
    ]
    both, plain, several, made, failed = run(stage, convert(table_of(rows))).to_pylist()
    assert (both["generated_text"], both["finish_reason"]) == (THOUGHT, "stop")
    assert (both["reasoning"], called(both["tool_calls"])) == ("Hm.", [("lamp", {"on": True})])
    assert both["parsed_outputs"] == [
        {"content": "Wait.", "reasoning": "Hm.", "tool_calls": both["tool_calls"]}
    ]
    assert [plain[name] for name in PARSED_COLUMNS] == [None] * 3 and not plain[ERROR_COLUMN]
    pairs = list(zip(several["outputs"], several["parsed_outputs"], strict=True))
    assert {(sample["text"], parts["content"]) for sample, parts in pairs} == {
        (CALL, ""),
        ("Fog.", "Fog."),
    }
    ids = [call["id"] for _, parts in pairs for call in parts["tool_calls"] or ()]
    assert len(set(ids)) == sum(sample["text"] == CALL for sample, _ in pairs)
    assert_valid(made["tool_calls"])
    assert "unknown tool 'nobody'" in failed[ERROR_COLUMN]


def test_an_inputs_own_column_keeps_its_name_however_often_the_stage_runs(stage, caplog):
    first = run(stage, table_of([row(THOUGHT) | {"reasoning": "mine"}]))
    assert "that result is 'raylora_reasoning'" in caplog.text
    as_released = first.drop_columns(["raylora_reasoning", "tool_calls", "parsed_outputs"])
    params = [json.dumps(saying("<think>Oh.</think>"))]
    for earlier in (first, as_released):
        earlier = earlier.drop_columns("sampling_params").append_column("sampling_params", [params])
        [again] = run(stage, earlier).to_pylist()
        assert again.keys() == {*first.column_names, f"input_{ERROR_COLUMN}"}
        assert (again["reasoning"], again["raylora_reasoning"]) == ("mine", "Oh.")
        assert again["tool_calls"] is None


def job(stage, folder, lines, released=False):
    """A job's rows through the stage, as `raylora run` takes them to a JSONL file."""
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    source = survey(str(folder / "in.jsonl"))
    rows = JobRows(source, source.is_openai)
    if released:
        newer = {*PARSED_COLUMNS, "raylora_reasoning", HAS_TOOLS_COLUMN}
        results = [f for f in list(rows.schema)[len(source.schema) :] if f.name not in newer]
        committed = pa.schema([*source.schema, *results])
        rows = JobRows(source, source.is_openai, committed)
        assert rows.schema.equals(committed) and not rows.renamed_results
    tables = rows.pending(np.packbits(np.ones(source.num_rows, bool)), True)
    done = [rows.from_stage(run(stage, table)) for table in tables]
    assert all(ROW in table.column_names for table in done)
    return list(plain_rows(done))


def test_a_job_keeps_an_inputs_own_column_and_a_released_job_its_prompts(stage, tmp_path):
    lines = [row(THOUGHT) | {"reasoning": "mine"}, row(THOUGHT) | {"tools": None}]
    new, toolless = job(stage, tmp_path, lines)
    assert (new["reasoning"], new["raylora_reasoning"]) == ("mine", "Hm.") and new["tool_calls"]
    old, _ = job(stage, tmp_path, lines, released=True)
    assert old["reasoning"] == "mine" and old["tools"] == new["tools"]
    assert old["num_input_tokens"] == toolless["num_input_tokens"] < new["num_input_tokens"]


def requests(*bodies):
    return [
        {"custom_id": str(index), "method": "POST", "url": CHAT, "body": {"messages": ASK, **body}}
        for index, body in enumerate(bodies)
    ]


def choices(stage, folder, *bodies):
    lines = answers(job(stage, folder, requests(*bodies)), "base")
    bodies = [(line["response"] or pytest.fail(str(line["error"])))["body"] for line in lines]
    return [ChatCompletion.model_validate(body, strict=True).choices for body in bodies]


def test_openai_answers_have_calls_as_openais_do(stage, tmp_path):
    tools = {"tools": TOOLS}
    forced = tools | {"max_tokens": 900, "chat_template_kwargs": NO_THINKING, "n": 3}
    named = {"type": "function", "function": {"name": "sky"}}
    [both], [only], [cut], [plain], [none], [toolless], *made = choices(
        stage,
        tmp_path,
        tools | saying(THOUGHT),
        tools | saying(CALL),
        tools | saying(CALL * 2, max_tokens=len(CALL) + 5),
        tools | saying("<think>Hm.</think>Fog."),
        tools | saying(CALL) | {"tool_choice": "none"},
        saying(THOUGHT),
        forced | {"tool_choice": named},
        forced | {"tool_choice": "required", "parallel_tool_calls": False},
    )

    def seen(choice):
        message = choice.message
        reasoning = message.model_extra.get("reasoning")
        return choice.finish_reason, message.content, reasoning, len(message.tool_calls or ())

    assert seen(both) == ("tool_calls", "Wait.", "Hm.", 1)
    assert seen(only) == ("tool_calls", None, None, 1)
    assert seen(cut) == ("length", CALL[:5], None, 1)
    assert seen(plain) == ("stop", "Fog.", "Hm.", 0)
    assert seen(none) == ("stop", CALL, None, 0)
    assert seen(toolless) == ("stop", THOUGHT, "Hm.", 0)
    for choice in made[0] + made[1]:
        assert seen(choice) == ("tool_calls", None, None, 1)
        assert_valid(choice.message.model_dump()["tool_calls"])

    # The answer goes back as a turn, as the client dumps it.
    result = {"role": "tool", "tool_call_id": only.message.tool_calls[0].id, "content": "Lit."}
    turns = [*ASK, only.message.model_dump(), result]
    [[last]] = choices(stage, tmp_path, tools | saying("Done.") | {"messages": turns})
    assert seen(last) == ("stop", "Done.", None, 0)


def test_a_released_batch_job_answers_no_request_without_its_calls(stage, tmp_path):
    lines = requests(saying(THOUGHT), {"tools": TOOLS, **saying(CALL)})
    served, refused = answers(job(stage, tmp_path, lines, released=True), "base")
    assert served["response"]["body"]["choices"][0]["message"]["content"] == THOUGHT
    assert "run requests with tools into a new output" in refused["error"]["message"]
