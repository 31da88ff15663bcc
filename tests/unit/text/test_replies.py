"""Calls and reasoning, out of the real engine. A constraint scripts what the model says."""

import json
import random
import re

import pytest
from transformers import AutoTokenizer

from raylora import LLM, LoRARequest, RequestError, SamplingParams
from raylora.text import templates
from raylora.text.prompt_encoder import PromptEncoder
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.replies import ReplyReader
from tests.support.sampling import completion, feed, ids_of
from tests.support.tiny import EOS, make_adapter
from tests.support.tool_calls import (
    ASK,
    ENGINE,
    MARKERS,
    TOOLS,
    assert_valid,
    called,
    hermes,
    saying,
    template,
    tool_model,
)

SKY, LAMP = ("sky", {"city": "Rome"}), ("lamp", {"on": True})
A, B = hermes("sky", city="Rome"), hermes("lamp", on=True)
BARE = '{"name": "sky", "parameters": {"city": "Rome"}}'
XML = "<tool_call>\n<function=sky>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def engines():
    made = {}

    def engine(markers=None):
        if markers not in made:
            made[markers] = LLM(tool_model(markers), **ENGINE)
        return made[markers]

    yield engine
    for each in made.values():
        each.shutdown()


@pytest.fixture
def llm(engines):
    return engines()


def chat(name=None, tools=TOOLS, tool_choice=None, messages=ASK, **options):
    options["chat_template"] = name and template(name)
    fields = {"tools": tools, "tool_choice": tool_choice, "chat_template_kwargs": options}
    return {"messages": messages, **fields}


def samples(llm, prompt, params, adapter=None):
    return llm.generate([prompt], SamplingParams(**params), adapter)[0].outputs


def parts(sample):
    return sample.reasoning, called(sample.tool_calls), sample.content


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "calls", "content"),
    [
        ("qwen3", f"<think>\nHm.\n</think>\n\nWait.\n{A}\n{B}", "Hm.", [SKY, LAMP], "Wait."),
        ("qwen3", f"<think>\n\n</think>\n\n{A}", None, [SKY], ""),
        ("qwen3", f"<think>Or {A}?</think>No.", f"Or {A}?", [], "No."),
        ("qwen3", "<think>And so", "And so", [], ""),
        ("qwen3_thinking_2507", f"Hm.\n</think>\n\n{A}", "Hm.", [SKY], ""),
        ("qwen2_5", hermes("sky", city=A), None, [("sky", {"city": A})], ""),
        ("qwen2_5", '<tool_call>{"name": "other"}</tool_call>', None, [("other", {})], ""),
        ("qwen2_5", A.removesuffix("</tool_call>"), None, [SKY], ""),
        ("qwen2_5", f"<tool_call>{{x</tool_call>{B}", None, [LAMP], "<tool_call>{x</tool_call>"),
        ("qwen3_coder", f"Wait.\n\n{XML}\n{XML}", None, [SKY, SKY], "Wait."),
        ("llama3_1", BARE, None, [SKY], ""),
        ("llama3_2", f"<|python_tag|>{BARE}; {BARE}; {{", None, [SKY, SKY], "; {"),
        (
            "mistral_medium_3_5",
            '[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]sky[ARGS]{"city":"Rome"}[TOOL_CALLS]lamp[ARGS]{',
            *("Hm.", [SKY], "Wait.[TOOL_CALLS]lamp[ARGS]{"),
        ),
        ("listing", f"[TOOL_CALLS] [{BARE}, {BARE}]", None, [SKY, SKY], ""),
    ],
)
def test_a_reply_is_split(llm, name, text, reasoning, calls, content):
    [sample] = samples(llm, chat(name), saying(text))
    assert parts(sample) == (reasoning, calls, content)
    assert (sample.text, sample.finish_reason) == (text, "stop")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "Use <think> and </think>."),
        ("qwen3", BARE),
        *(
            ("qwen3", f"<tool_call>{body}</tool_call>")
            for body in (
                '{"arguments": {}}',
                '{"name": "sky", "args": {"city": "Rome"}}',
                '{"name": "sky", "arguments": [1]}',
                '{"name": "sky", "arguments": {"a": NaN}}',
                '{"name": "sky", "arguments": {}, "arguments": {"a": 1}}',
                r'{"name": "sky", "arguments": "{\"a\": \"\ud800\"}"}',
                '{"name": "sky", "arguments": {}} and',
            )
        ),
        ("qwen3_coder", XML.replace("</parameter>", "")),
        ("qwen3_coder", XML.replace("Rome", "Rome\n<parameter=unit>\nC")),
        ("llama3_1", BARE.replace("sky", "Bob")),
        ("llama3_1", f"For example: {BARE}"),
        ("listing", f"[TOOL_CALLS] [{BARE}, 3]"),
    ],
)
def test_what_is_no_call_stays_text(llm, name, text):
    [sample] = samples(llm, chat(name), saying(text))
    assert (sample.text, *parts(sample)) == (text, None, [], None) and sample.tool_calls is None


@pytest.mark.parametrize(("name", "call"), [("qwen3", A), ("qwen3_coder", XML)])
@pytest.mark.parametrize("lacking", [1, 13, 30])
def test_a_call_that_is_cut_off_stays_text(llm, name, call, lacking):
    [sample] = samples(llm, chat(name), saying(call * 2, max_tokens=2 * len(call) - lacking))
    assert parts(sample) == (None, [SKY], call[:-lacking].strip())


def test_arguments_are_the_models_own_text(llm):
    written = '{"a":1e999, "b": 0.10000000000000000001}'
    for arguments in (written, json.dumps(written)):
        text = f'<tool_call>{{"arguments": {arguments}, "name": "sky"}}</tool_call>'
        [sample] = samples(llm, chat(), saying(text))
        assert sample.tool_calls[0]["function"] == {"name": "sky", "arguments": written}


def test_calls_are_read_only_where_they_may_be_made(llm):
    said = saying(f"<think>Hm.</think>{A}{B}")
    single = {"type": "auto", "parallel_tool_calls": False}
    as_released = chat(tools=None)
    as_released["chat_template_kwargs"]["tools"] = TOOLS
    for prompt, calls, content in [
        (chat(tools=None), [], A + B),
        ("Hi", [], A + B),
        (chat(tool_choice="none"), [], A + B),
        (chat(tool_choice=single), [SKY], B),
        (as_released, [SKY, LAMP], ""),
    ]:
        assert parts(*samples(llm, prompt, said)) == ("Hm.", calls, content)


def test_only_the_prompts_end_opens_reasoning(llm):
    begun = [*ASK, {"role": "assistant", "content": "<think>So"}]
    ids = llm.generate(["Q<think>\n"])[0].prompt_token_ids
    for prompt, reasoning in [
        ("Q<think>\n", "a"),
        ({"prompt_token_ids": ids}, "a"),
        (chat("qwen2_5", messages=begun, continue_final_message=True), "a"),
        (chat(messages=[{"role": "user", "content": "<think>"}]), None),
    ]:
        assert samples(llm, prompt, saying("a</think>b"))[0].reasoning == reasoning


def test_special_markers_are_read_though_the_text_lacks_them(engines):
    body = json.dumps(A.removeprefix("<tool_call>").removesuffix("</tool_call>"))
    grammar = f'start: <think> "Hm." </think> "So" <pad> <tool_call> {body} </tool_call> "END."'
    params = {"structured_outputs": {"grammar": grammar}, "max_tokens": 200, "stop": "ND"}
    [sample] = samples(engines("special"), chat(), params)
    assert parts(sample) == ("Hm.", [SKY], "SoE") and "<" not in sample.text


FORMATS = ["qwen2_5", "qwen3_coder", "llama3_1", "mistral_medium_3_5", "listing"]


@pytest.mark.parametrize("markers", [None, "added", "special"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_random_model_is_made_to_call(engines, markers, name):
    params = {"n": 4, "max_tokens": 1500, "seed": 1, "logit_bias": {EOS: 2.0}}
    # Otherwise it would think for as long as it may.
    chosen = {"chat_template_kwargs": {"chat_template": template(name).replace("THINK]", "T]")}}
    single = {"type": "required", "parallel_tool_calls": False}
    for choice in ("required", single, "lamp"):
        made = samples(engines(markers), chat(tool_choice=choice) | chosen, params)
        for sample in made:
            assert_valid(sample.tool_calls)
            assert (sample.finish_reason, sample.content) == ("stop", "")
            assert choice == "required" or len(sample.tool_calls) == 1
        names = {name for sample in made for name, _ in called(sample.tool_calls)}
        assert choice != "lamp" or names == {"lamp"}
    if name in ("mistral_medium_3_5", "listing"):
        assert len(sample.tool_calls[0]["id"]) == 9


@pytest.mark.parametrize("markers", ["added", "special"])
def test_a_forced_call_may_follow_reasoning(engines, markers):
    ids = AutoTokenizer.from_pretrained(tool_model(markers)).convert_tokens_to_ids
    bias = {ids("<think>"): 50.0, ids("</think>"): 4.0, ids("a"): 6.0}
    params = {"n": 4, "max_tokens": 1500, "seed": 1, "logit_bias": bias}
    for prompt, thinks in [
        (chat("qwen3", tool_choice="lamp"), True),
        (chat("qwen3_thinking_2507", tool_choice="lamp"), True),
        (chat("qwen3", tool_choice="lamp", enable_thinking=False), False),
    ]:
        made = samples(engines(markers), prompt, params)
        for sample in made:
            assert_valid(sample.tool_calls)
        assert any(sample.reasoning for sample in made) == thinks


@pytest.mark.parametrize("name", [*FORMATS, "qwen3", "qwen3_6"])
def test_the_grammar_admits_what_the_template_writes(name):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    properties = {"a": optional, "b": {"type": ["integer", "string"]}, "c": {"type": "object"}}
    tools = function(parameters={"properties": properties | {"d": {"type": "boolean"}}})
    processor = PromptProcessor.load(tool_model("added"), None, False, [EOS])
    settings = {"max_len": 9000, "truncate": False, "vocab_size": 300, "pair_types": False}
    prompt = chat(name, tools, "required")
    encoded = PromptEncoder(processor, None, **settings)(prompt)
    reader = ReplyReader(processor, prompt, encoded, SamplingParams())
    for arguments in [
        {"a": "nullify", "b": 12},
        {"a": None, "b": "12 é"},
        {"c": {"x": 1}, "d": True},
    ]:
        call = {"id": "a" * 9, "function": {"name": "f", "arguments": json.dumps(arguments)}}
        turns = [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]
        whole = PromptEncoder(processor, None, **settings, generating=False)(
            chat(name, tools, messages=turns)
        )
        text = re.sub(r"(<\|im_end\|>\n|<\|eot_id\|>)$", "", whole.text.removeprefix(encoded.text))
        constraint = reader.params.structured_outputs
        sample = completion(0, (5,), processor, 300, structured_outputs=constraint, max_tokens=900)
        feed(sample, [*ids_of(text, processor), EOS])
        assert called(reader.read(sample.output()).tool_calls) == [("f", arguments)]


@pytest.mark.parametrize("markers", [None, "special"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "llama3_2", "listing"])
def test_what_a_sample_has_settled_is_how_its_finished_parts_begin(name, markers):
    processor = PromptProcessor.load(tool_model(markers), None, False, [EOS])
    encode = PromptEncoder(processor, None, 4096, False, 400, False)
    pieces = [*MARKERS, A, BARE, f"[TOOL_CALLS] [{BARE}]", "Hm", "é", " ", "\n", "<", "[", "{", "!"]
    rng, streamed = random.Random(0), 0
    for prompt in (chat(name), chat(name, tools=None)):
        encoded = encode(prompt)
        for _ in range(60):
            text = rng.choice(["", "<think>"]) + "".join(rng.choices(pieces, k=rng.randint(1, 7)))
            sample = completion(0, (5,), processor, 400, stop=["m!"], max_tokens=900)
            reader, settled = ReplyReader(processor, prompt, encoded, sample.params), []
            for token in [*ids_of(text, processor), EOS]:
                last = reader.read(feed(sample, [token]).output())
                settled.append(last.settled)
            content = last.text if last.content is None else last.content
            for begun, thought in settled:
                assert content.startswith(begun) and (last.reasoning or "").startswith(thought), (
                    text
                )
            streamed += any(map(any, settled))
    processor.shared.templates.close()
    assert streamed > 30


def function(**fields):
    return [{"type": "function", "function": {"name": "f", **fields}}]


def test_a_function_with_no_parameters_gets_no_arguments(llm):
    for name in ("qwen2_5", "qwen3_coder"):
        [sample] = samples(llm, chat(name, function(), "f"), {"max_tokens": 200})
        assert called(sample.tool_calls) == [("f", {})]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (chat(tool_choice="ski"), "unknown tool 'ski'; did you mean 'sky'"),
        (chat(tools=None, tool_choice="required"), "needs a row with messages and tools"),
        ({"prompt": "Hi", "tools": TOOLS, "tool_choice": "sky"}, "needs a row with messages"),
        (chat(tool_choice={"type": "custom"}), "unknown tool_choice type 'custom'"),
        (chat("gptoss", tool_choice="required"), "in no format that raylora knows"),
        (chat("smollm2"), "the chat template ignores `tools`"),
        (chat(None, function(parameters={"type": "dict"}), "f"), "of type 'object'"),
        (chat(None, function() + function(parameters={"title": "a"}), "f"), "two different"),
        (
            chat(None, function(parameters={"properties": {"a": {"type": "str"}}}), "f"),
            "^tool_choice cannot be enforced with these tools: [^|]*str$",
        ),
    ],
)
def test_what_cannot_be_done_is_the_rows_error(llm, prompt, cause):
    with pytest.raises(RequestError, match=cause):
        samples(llm, prompt, {})


def test_a_forced_call_excludes_another_constraint(llm):
    with pytest.raises(RequestError, match="give one of them"):
        samples(llm, chat(tool_choice="sky"), saying("a"))


def test_an_unknown_format_is_a_warning_unless_a_call_is_forced(llm, caplog):
    assert samples(llm, chat("gptoss"), saying(A))[0].tool_calls is None
    assert "so calls stay in the text" in caplog.text


def adapter(folder, chat_template, response_template=None):
    make_adapter(tool_model(), folder)
    (folder / "chat_template.jinja").write_text(chat_template)
    if response_template:
        settings = json.dumps({"response_template": response_template})
        (folder / "tokenizer_config.json").write_text(settings)
    return LoRARequest(folder.name, 1, folder)


def test_adapters_with_different_templates_share_a_batch(llm, tmp_path):
    starts = {"llama3_2": '{"name": "sky", "parameters": ', "qwen3_coder": "<tool_call>\n<func"}
    adapters = [adapter(tmp_path / name, template(name)) for name in starts]
    params = SamplingParams(max_tokens=500)
    outputs = llm.generate([chat(tool_choice="sky")] * 2, params, adapters)
    for output, start in zip(outputs, starts.values(), strict=True):
        assert output.outputs[0].text.startswith(start)
        assert_valid(output.outputs[0].tool_calls)


OWN = "{{ tools | tojson }}{{ messages[0].content }}[me]"
SAVED = {
    "start_anchor": "[me]",
    "fields": {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {
            "open_pattern": r"CALL (?P<name>\w+)\n",
            "close": "DONE",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


def test_a_saved_response_template_reads_another_format(llm, tmp_path):
    own, text = adapter(tmp_path / "own", OWN, SAVED), "((Hm.))So CALL lamp\nlevel: 12\nDONE"
    whole = ("Hm.", [("lamp", {"level": 12})], "So")
    assert parts(*samples(llm, chat(), saying(text), own)) == whole
    cut = saying(text, max_tokens=len(text) - 6)
    assert parts(*samples(llm, chat(), cut, own)) == (None, [], None)
    assert parts(*samples(llm, chat(tools=None), saying("((Hm.))So"), own)) == ("Hm.", [], "So")

    tokenizer = AutoTokenizer.from_pretrained(tool_model(), response_template=SAVED)
    tokenizer.chat_template = OWN
    tokenizer.save_pretrained(tmp_path / "base")
    with LLM(tool_model(), tokenizer=str(tmp_path / "base"), **ENGINE) as other:
        assert parts(*samples(other, chat(), saying(text))) == whole


def test_a_response_template_that_never_ends_is_given_up(llm, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(templates, "MAX_SECONDS", 0.5)
    slow = {"start_anchor": "[me]", "fields": {"thinking": {"open_pattern": "(a|aa)+$"}}}
    text = "a" * 90 + "!"
    made = samples(llm, chat(), saying(text, n=50), adapter(tmp_path / "slow", OWN, slow))
    assert {sample.text for sample in made} == {text}
    assert "response_template cannot read it: it ran for more than" in caplog.text
