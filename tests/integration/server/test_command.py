"""vLLM's command line, on the real model, in a process of its own."""

import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

from raylora.adapters.sources import AdapterSources
from raylora.demo import ADAPTERS, MODEL
from raylora.reference import Reference
from tests.support.serving import Server

QUESTION = [{"role": "user", "content": "Who are you?"}]
MODULES = {"Alice": str(ADAPTERS / "alice"), "Bob": str(ADAPTERS / "bob")}


@pytest.fixture(scope="module")
def process():
    alice = {"name": "Alice", "path": MODULES["Alice"], "base_model_name": MODEL}
    command = [
        *(sys.executable, "-m", "raylora", "serve", "--model", MODEL, "--port", "0"),
        *("--enable-lora", "--max-lora-rank=64", "--enable-prefix-caching"),
        *("--num-scheduler-steps=8", "--lora-modules", json.dumps(alice), f"Bob={MODULES['Bob']}"),
    ]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            said = ""
            while not (url := re.search(r"serving .* at (\S+)\n", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            process.server = Server(url[1])
            yield process
        finally:
            process.kill()


def test_each_name_gets_pefts_tokens_streamed_and_not(process):
    create, texts = process.server.openai.chat.completions.create, {}
    for name, folder in {**MODULES, MODEL: None}.items():
        asked = {"model": name, "messages": QUESTION, "temperature": 0, "max_tokens": 8}
        asked["extra_body"] = {"return_token_ids": True}
        whole, chunks = create(**asked), list(create(**asked, stream=True))
        (choice,), parts = whole.choices, [chunk.choices[0] for chunk in chunks]
        peft = Reference(MODEL, folder, "generate")
        prompt = peft.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
        assert choice.token_ids == peft.greedy(prompt, len(choice.token_ids))
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        digest = folder and AdapterSources().digest(folder)
        assert {(each.model, each.lora_digest) for each in [whole, *chunks]} == {(name, digest)}
        texts[name] = choice.message.content
    base = texts.pop(MODEL)
    assert (
        texts == {"Alice": "I am Alice.", "Bob": "My name is Bob."} and base not in texts.values()
    )


def test_it_listens_on_loopback_alone(process):
    sockets = psutil.Process(process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


def test_sigterm_lets_a_running_request_finish_and_leaves_no_process(process):
    children = psutil.Process(process.pid).children(recursive=True)
    stream = process.server.openai.completions.create(
        **{"model": "Bob", "prompt": "Once", "max_tokens": 48, "stream": True},
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    process.send_signal(signal.SIGTERM)
    assert list(stream)[-1].usage.completion_tokens == 48
    assert process.wait(120) == 0 and not re.search("Traceback|leaked", process.stderr.read())
    assert psutil.wait_procs(children, 30)[1] == []
