"""Runs rows that are past a limit, in a process with a cap on its memory and its processor time.

It prints what became of each as JSON. Past a cap, the system ends it.
"""

import json
import resource
from pathlib import Path

import psutil

from raylora import LLM, SamplingParams
from tests.support.tiny import tiny_model

MORE_BYTES = 512 << 20
MORE_SECONDS = 20
CONTENT = "{{ messages[0].content }}"
GREEDY = SamplingParams(temperature=0, max_tokens=2)
LONG = "word " * 3_000_000


def chat(template=None, content="hi", turns=1):
    messages = [{"role": "user", "content": content}] * turns
    return {"messages": messages, "chat_template_kwargs": {"chat_template": template}}


def rows():
    cut = {"max_length": 100}
    doubling = "{% set n = namespace(s='ab') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}"
    yield "expands", chat("{{ 'a b' * 10000000 }}" + CONTENT), GREEDY, None
    yield "one huge string", chat("{{ 'a' * 10**11 }}" + CONTENT), GREEDY, None
    yield "doubles", chat(doubling + "{% endfor %}" + CONTENT), GREEDY, None
    yield "huge template", chat(CONTENT + "a" * 2_000_000), GREEDY, None
    yield "many turns", chat(turns=1_000_000), GREEDY, None
    yield "long text", LONG, GREEDY, None
    yield "long text, cut", LONG, GREEDY, cut
    yield "long word, cut", "a" * 15_000_000, GREEDY, cut
    yield "long chat", chat(content=LONG), GREEDY, None
    yield "long chat, cut", chat(content=LONG), GREEDY, cut
    yield "many ids, cut", {"prompt_token_ids": [5] * 15_000_000}, GREEDY, cut
    yield "logprobs", "hi", SamplingParams(n=4096, logprobs=512), None
    yield "open-ended logprobs", "hi", SamplingParams(n=4096, logprobs=9, max_tokens=None), None
    yield "prompt logprobs", "a" * 6000, SamplingParams(prompt_logprobs=1024), None
    yield "samples", "a" * 6000, SamplingParams(n=4096), None


def main():
    with LLM(tiny_model(max_position_embeddings=8192), num_gpu_blocks_override=512) as llm:
        (before,) = llm.generate(chat(), GREEDY)
        status = dict(
            line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
        )
        data = int(status["VmData"].split()[0]) * 1024 + MORE_BYTES
        seconds = int(sum(psutil.Process().cpu_times()[:2])) + MORE_SECONDS
        resource.setrlimit(resource.RLIMIT_DATA, (data, data))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        outcomes = {}
        for name, prompt, params, tokenization in rows():
            result, after = llm.generate(
                [prompt, chat()], [params, GREEDY], None, tokenization, return_exceptions=True
            )
            assert after.outputs[0].token_ids == before.outputs[0].token_ids
            failed = isinstance(result, Exception)
            outcomes[name] = str(result) if failed else len(result.prompt_token_ids)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
