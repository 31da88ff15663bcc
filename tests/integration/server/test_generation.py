"""Chat and completions over HTTP, on a tiny model."""

import json
import re

import pytest
from pydantic import BaseModel

from raylora import LLM, SamplingParams
from raylora.adapters.sources import AdapterSources
from raylora.cli.main import main
from raylora.openai.requests import CHAT, COMPLETIONS
from tests.support.in_process import engines as engines
from tests.support.parity import reference
from tests.support.serving import served
from tests.support.tiny import make_adapter
from tests.support.tool_calls import ASK, TOOLS, assert_valid, called, hermes, saying, tool_model

IDS = [5, 9, 17, 4, 80]
GREEDY = {"temperature": 0, "max_tokens": 8}
CALLS = f"{hermes('sky', city='Rome')}\n{hermes('lamp', on=True)}"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("a", "run/b")):
        make_adapter(tool_model(), folder / name, seed)
    (folder / "a/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}!{% endfor %}"
    )
    return folder


@pytest.fixture(scope="module")
def server(root):
    with served(tool_model(), adapters=str(root)) as server:
        yield server


def joined(chunks):
    """The choices of a stream, in the shape of a whole answer's."""

    def add(whole, part):
        for key, value in part.items():
            if key not in whole or whole[key] is None:
                whole[key] = value
            elif isinstance(value, dict):
                add(whole[key], value)
            elif value is not None and key != "index":
                assert key not in ("role", "finish_reason", "prompt_token_ids")
                whole[key] += value

    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        add(choices.setdefault(choice["index"], {}), choice)
    for choice in choices.values():
        if delta := choice.pop("delta", None):
            choice["message"] = delta | {"refusal": None}
            for call in delta.get("tool_calls", ()):
                del call["index"]
                choice["message"]["content"] = delta["content"] or None
    return [choices[index] for index in sorted(choices)]


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(roughly, value)]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("name", ["a", "run/b", "base"])
def test_each_name_gets_pefts_tokens_and_logprobs_and_its_digest(server, root, name):
    folder = None if name == "base" else str(root / name)
    more = {"return_token_ids": True, "ignore_eos": True}
    answer = server.openai.completions.create(
        model=name, prompt=IDS, logprobs=0, extra_body=more, **GREEDY
    )
    (choice,) = answer.choices
    assert (answer.model, choice.prompt_token_ids) == (name, IDS)
    assert answer.lora_digest == (folder and AdapterSources().digest(folder))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 8)

    def expected(adapter):
        table = reference(tool_model(), adapter).logprobs(IDS + choice.token_ids[:-1])[4:]
        return table.argmax(1).tolist(), table[range(8), choice.token_ids].tolist()

    assert (choice.token_ids, choice.logprobs.token_logprobs) == tuple(roughly([*expected(folder)]))
    assert folder is None or choice.logprobs.token_logprobs != roughly(expected(None)[1])


SAMPLED = {"seed": 3, "max_tokens": 24, "return_token_ids": True}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": ASK, "n": 3, "logprobs": True, "top_logprobs": 2, **SAMPLED}),
        (CHAT, {"messages": ASK, "stop": ["e", "th"], "n": 4, **SAMPLED}),
        (CHAT, {"messages": ASK, "tools": TOOLS, **saying(f"<think>Hm.</think> Wait. {CALLS}")}),
        (CHAT, {"messages": ASK, "tools": TOOLS, **saying(CALLS)}),
        (CHAT, {"messages": ASK, "tools": TOOLS, **saying(" a <tool_call> is none ")}),
        (CHAT, {"messages": ASK, **saying("<think>Hm.</think>\n\nSunny, 20 °C ☀")}),
        (COMPLETIONS, {"prompt": ["One", "Two more"], "n": 2, "logprobs": 2, **SAMPLED}),
        (COMPLETIONS, {"prompt": "One", "echo": True, **SAMPLED}),
        (COMPLETIONS, {"prompt": [IDS, IDS[:2]], "echo": True, "logprobs": 1, **SAMPLED}),
    ],
)
def test_a_streams_chunks_join_to_the_whole_answer(server, route, body):
    whole = server.post(route, model="run/b", **body)
    chunks = server.chunks(route, model="run/b", stream_options={"include_usage": True}, **body)
    assert joined(chunks) == roughly(whole["choices"])
    assert [chunk["usage"] for chunk in chunks] == [None] * (len(chunks) - 1) + [whole["usage"]]
    assert {(each["model"], each["lora_digest"]) for each in chunks} == {
        ("run/b", whole["lora_digest"])
    }
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_the_answer_is_that_of_an_openai_batch_file(server, root, tmp_path, engines):
    body = {"model": "a", "messages": ASK, "n": 2, "seed": 1, "max_tokens": 9, "logprobs": True}
    line = {"custom_id": "1", "method": "POST", "url": CHAT, "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    files = [str(tmp_path / name) for name in ("in.jsonl", "out.jsonl")]
    assert main(["run", *files, "--model", tool_model(), "--adapters", str(root)]) == 0
    from_file = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]
    own = {"id": None, "created": None}
    assert server.post(CHAT, **body) | own == roughly(from_file) | own


def test_the_clients_own_helpers_read_tool_calls_and_json(server):
    asked = {"model": "run/b", "messages": ASK, "seed": 0, "max_tokens": 400}
    asked["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    strict = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with server.openai.chat.completions.stream(**asked, tools=strict, **forced) as stream:
        (choice,) = stream.get_final_completion().choices
    assert choice.finish_reason == "tool_calls"
    assert_valid([call.model_dump() for call in choice.message.tool_calls])

    class Lamp(BaseModel):
        on: bool

    parsed = server.openai.chat.completions.parse(**asked, response_format=Lamp)
    assert isinstance(parsed.choices[0].message.parsed, Lamp)


def test_reasoning_leaves_the_content_with_tools_or_a_parser(server, root):
    body = {"model": "base", "messages": ASK, **saying(text := f"<think>Hm.</think>So. {CALLS}")}
    (plain,) = server.post(CHAT, **body)["choices"]
    assert (plain["message"]["content"], plain["message"]["reasoning"]) == (text, "Hm.")
    (calling,) = server.post(CHAT, tools=TOOLS, **body)["choices"]
    assert calling["message"]["content"] == "So."
    assert called(calling["message"]["tool_calls"])[1] == ("lamp", {"on": True})
    with served(tool_model(), reasoning_parser="qwen3") as parsing:
        (split,) = joined(parsing.chunks(CHAT, **body))
    assert (split["message"]["content"], split["message"]["reasoning"]) == (f"So. {CALLS}", "Hm.")


def test_echo_with_no_new_tokens_scores_the_prompt(server, root):
    answer = server.openai.completions.create(
        model="a", prompt=IDS, max_tokens=0, echo=True, logprobs=1
    )
    (choice,) = answer.choices
    own = reference(tool_model(), str(root / "a"))
    expected = own.logprobs(IDS)[range(4), IDS[1:]].tolist()
    assert choice.logprobs.token_logprobs == [None, *roughly(expected)]
    assert choice.logprobs.top_logprobs[0] is None and choice.text == own.tokenizer.decode(IDS)
    assert (choice.finish_reason, answer.usage.completion_tokens) == ("length", 0)


def test_a_chat_echoes_the_turn_that_it_goes_on_with(server):
    turns = [*ASK, {"role": "assistant", "content": "It is"}]
    asked = {"continue_final_message": True, "echo": True, **saying(" warm")}
    (choice,) = server.post(CHAT, model="base", messages=turns, **asked)["choices"]
    assert choice["message"]["content"] == "It is warm"


def test_tokenize_reads_a_prompt_as_its_adapter_does(server):
    counted = {
        name: server.post("/tokenize", model=name, messages=ASK, return_token_strs=True)
        for name in ("a", "base")
    }
    for name, each in counted.items():
        chat = server.post(CHAT, model=name, messages=ASK, return_token_ids=True, max_tokens=1)
        assert (each["tokens"], each["lora_digest"]) == (
            chat["prompt_token_ids"],
            chat["lora_digest"],
        )
        assert each["count"] == len(each["tokens"]) == len(each["token_strs"])
    text = server.post("/detokenize", model="a", tokens=counted["a"]["tokens"])["prompt"]
    assert text == "What is the weather?!" and counted["a"]["count"] < counted["base"]["count"]
    long = server.post("/tokenize", model="base", prompt="x y " * 5000)
    assert long["count"] > long["max_model_len"] == 4096


def test_a_chat_goes_on_past_16_tokens_and_the_server_may_have_other_defaults(server):
    body = {"model": "base", "messages": ASK, "structured_outputs": {"choice": ["z " * 40]}}
    assert server.post(CHAT, **body)["choices"][0]["message"]["content"] == "z " * 40
    endless = {"model": "base", "prompt": IDS, "ignore_eos": True, "return_token_ids": True}
    assert server.post(COMPLETIONS, **endless)["usage"]["completion_tokens"] == 16
    defaults = {"max_tokens": 3, "temperature": 0}
    with served(tool_model(), sampling_params=defaults) as other, LLM(tool_model()) as llm:
        (expected,) = llm.generate([IDS], SamplingParams(**defaults), None)[0].outputs
        assert other.post(COMPLETIONS, **endless)["choices"][0]["token_ids"] == expected.token_ids


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {}, "body.messages is missing"),
        (CHAT, {"messages": ASK, "temprature": 0}, "did you mean 'temperature'"),
        (CHAT, {"messages": ASK, "chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
        (COMPLETIONS, {"prompt": {"messages": ASK}}, "must be text"),
        (COMPLETIONS, {"prompt": ["fine", [10**6]], "max_tokens": 2000}, "input 1: .* vocabulary"),
        (COMPLETIONS, {"prompt": [5] * 5000}, "5000 tokens"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 1000}, "limit of 8,192 choices"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "max_tokens must be at least 1"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "body.suffix is not supported"),
        ("/v1/embeddings", {"input": "a"}, "--task embed"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, route, body, cause, stream):
    sent = json.dumps({"model": "a", "stream": stream, **body})
    answer = server.http.post(route, content=sent, headers={"content-type": "application/json"})
    if answer.status_code == 200:  # Another of its prompts had begun.
        assert stream and answer.text.endswith("data: [DONE]\n\n")
        error = json.loads(answer.text.split("data: ")[-2])["error"]
    else:
        assert answer.status_code == 400
        error = answer.json()["error"]
    assert re.search(cause, error["message"]) and error["code"] == "invalid_request"
    server.wait_for("raylora:adapter_leases", 0)
