"""Tools reach the template as transformers writes them, in whatever form they come."""

import gc
import json
import time

import pyarrow as pa
import pytest

from raylora.errors import NotQuickError, RequestError
from raylora.text.call_formats import call_format, find_calls
from raylora.text.prompt_encoder import PromptEncoder
from raylora.text.tools import ToolChoice, functions_of, read_tool_choice, read_tools
from tests.support.sampling import tiny_processor
from tests.support.tool_calls import ASK, LAMP, REAL, SKY, TOOLS, template


def rendered(name, tools, **fields):
    prompt = {"messages": ASK, "tools": tools, **fields}
    prompt.setdefault("chat_template_kwargs", {})["chat_template"] = template(name)
    settings = {"max_len": 50_000, "truncate": False, "vocab_size": 260, "pair_types": False}
    return PromptEncoder(tiny_processor(), None, **settings)(prompt).text


def expected(name, tools, messages=ASK, opens=True):
    return tiny_processor().tokenizer.hf.apply_chat_template(
        messages, tools, chat_template=template(name), tokenize=False, add_generation_prompt=opens
    )


def tool(**parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1", "mistral_medium_3_5"])
def test_tools_are_written_as_transformers_writes_them(name):
    meant = tool(
        properties={
            "z": {"type": "string", "default": None},
            "default": {"enum": ["é", None, 1.0], "default": {"a": None}},
            "a": {"const": None},
        }
    )
    tools = [*TOOLS, meant]
    for given in (tools, json.dumps(tools), [json.dumps(each) for each in tools]):
        assert rendered(name, given) == expected(name, tools)
    for nothing in (None, [], "", "[]", float("nan")):
        assert rendered(name, nothing) == expected(name, None)


def test_what_arrow_adds_to_a_tool_is_taken_off():
    rows = [
        [tool(properties={"n": {"minimum": 1}, "s": {"type": "string"}})],
        [tool(properties={"n": {"minimum": 0.5}, "s": {"type": "string", "default": "x"}})],
        [tool(properties={"default": {"enum": ["a", None]}})],
        [tool(properties={})],
        *([each] for each in TOOLS),
    ]
    column = pa.array(rows)
    for cells in (column.to_pylist(), column.to_numpy(zero_copy_only=False)):
        for cell, tools in zip(cells, rows, strict=True):
            assert read_tools(cell, False) == tools
    assert rendered("qwen3", json.dumps(column[0].as_py())) == expected("qwen3", rows[0])


def test_a_rows_tools_take_the_place_of_those_in_the_templates_variables():
    first, second = [TOOLS[0]], [TOOLS[1]]
    options = {"chat_template_kwargs": {"tools": second}}
    assert rendered("qwen3", None, **options) == expected("qwen3", second)
    assert rendered("qwen3", first, tool_choice="x", **options) == expected("qwen3", first)


def nested(depth, width=1):
    node = {}
    for _ in range(depth):
        node = {"anyOf": [node] * width}
    return [tool(**node)]


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ("hammer", "tools is not valid JSON"),
        (TOOLS[0], "tools must be a list"),
        ([3], r"tools\[0\] must be a mapping"),
        ([TOOLS[0], {"type": "function"}], r"tools\[1\] has no function with a name"),
        ([{"type": "web_search"}], "only functions"),
        ([{"name": "a\nb"}], "not printable"),
        ([{"name": "a", "parameters": 3}], "parameters must be a mapping"),
        ([tool(default=b"x")], "not JSON"),
        ([lambda x: x], "cannot be described"),
        (TOOLS * 513, "the limit is 1024"),
        pytest.param(" " * 1_000_001, "1,000,000 characters", id="long"),
        ([tool(description="x" * 1000)] * 1001, "1,000,000 characters"),
        (nested(60), "100 levels"),
        (nested(40, 2), "100,000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tools_are_refused_quickly(tools, cause, request):
    # A full collection of all that earlier tests left behind takes seconds.
    gc.disable()
    request.addfinalizer(gc.enable)
    started = time.process_time()
    with pytest.raises(RequestError, match=cause):
        read_tools(tools, False)
    assert time.process_time() - started < 2


def test_many_tools_hold_up_no_other_row():
    with pytest.raises(NotQuickError):
        read_tools(TOOLS * 500, True)


SKY_ONLY = {"type": "function", "function": {"name": "sky"}}


@pytest.mark.parametrize(
    ("given", "choice"),
    [
        *((nothing, ToolChoice()) for nothing in ("", "auto", {"type": None}, float("nan"))),
        (" none", ToolChoice("none")),
        ('"required"', ToolChoice("required")),
        ({"type": "auto", "parallel_tool_calls": False}, ToolChoice("auto", None, False)),
        *(
            (named, ToolChoice("required", ("sky",), False))
            for named in ("sky", SKY_ONLY, json.dumps(SKY_ONLY), SKY_ONLY | {"name": None})
        ),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SKY_ONLY]}},
            ToolChoice("required", ("sky",)),
        ),
    ],
)
def test_each_form_of_tool_choice(given, choice):
    assert read_tool_choice(given, functions_of(TOOLS)) == choice


@pytest.mark.parametrize(
    "path", sorted(set(REAL.glob("*.jinja")) - set(REAL.glob("*_training.*"))), ids=lambda p: p.stem
)
def test_a_known_format_reads_back_what_its_template_writes(path):
    form = call_format(path.read_text())
    if path.stem.startswith(("qwen2_5_v2", "qwen3", "llama3_2", "mistral_medium")):
        assert form is not None
    if form is None:
        return
    for name, arguments in [
        ("sky", {"city": "12", "unit": None, "hours": [6, 18]}),
        ("sky", {"city": ' "é"\n{', "unit": "C"}),
        ("lamp", {"on": True, "level": 3}),
    ]:
        call = {"id": "a" * 9, "type": "function", "function": {"name": name}}
        call["function"]["arguments"] = arguments
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = expected(path.stem, TOOLS, [*ASK, turn], opens=False).rpartition("weather?")[2]
        text = text.rpartition("<|end_header_id|>")[2]
        if path.stem.startswith("smollm3") and name not in text:
            pytest.skip("it asks for calls in this format, but writes none")
        [found], _ = find_calls(form, text, {"sky": SKY, "lamp": LAMP}, True, True)
        assert (found.name, json.loads(found.arguments)) == (name, arguments)
