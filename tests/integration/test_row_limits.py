"""Preparing a row is bounded in time and memory, and holds up no other row."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from raylora import LLM, AsyncLLM, LoRARequest, RequestError, SamplingParams
from raylora.text import templates
from tests.support.parity import assert_exact
from tests.support.tiny import make_adapter, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=2, logprobs=1)
LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
CONTENT = "{{ messages[0].content }}"


def chat(content, template=None):
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "chat_template_kwargs": {"chat_template": template}}


def renderers():
    children = [child for child in psutil.Process().children() if child.status() != "zombie"]
    return {child for child in children if "raylora.text.template_worker" in child.cmdline()}


def test_rows_past_a_limit_fail_or_are_cut_under_a_cap_on_memory_and_time():
    command = [sys.executable, "-m", "tests.support.capped_rows"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    causes = {
        "expands": "limit of 20,000,000 characters",
        "one huge string": "limit of 512 MiB",
        "doubles": "limit of 512 MiB",
        "huge template": "the limit is 1,000,000",
        "many turns": "the limit is 50000",
        "long text": "15,000,000 characters, which make too many tokens, and the limit is 8191",
        "long chat": "too many tokens",
        "logprobs": "33,619,968 logprobs, and the limit is 5,000,000",
        "open-ended logprobs": "the limit is 5,000,000",
        "prompt logprobs": "the limit is 5,000,000",
        "samples": "the limit of 20,000,000",
    }
    for name, cause in causes.items():
        assert cause in outcomes.pop(name), name
    assert len(outcomes) == 4 and set(outcomes.values()) == {100}


def finished_in_order(llm, rows):
    """Each row's name and outcome, in the order that they finished."""
    finished = []

    async def run(name, prompt, params=GREEDY, adapter=None):
        try:
            finished.append((name, await llm.compute(name, prompt, params, adapter, None)))
        except RequestError as error:
            finished.append((name, str(error)))

    async def run_all():
        await asyncio.gather(*(run(*row) for row in rows))

    asyncio.run(run_all())
    return finished


def test_a_template_that_loops_fails_its_own_rows_and_no_other_row_waits(tmp_path):
    alice, looping = (make_adapter(tiny_model(), tmp_path / name) for name in ("alice", "looping"))
    Path(looping, "chat_template.jinja").write_text(LOOP + CONTENT)
    adapters = {path: LoRARequest("a", 1, path) for path in (alice, looping)}
    before = renderers()
    with AsyncLLM(tiny_model()) as llm:
        # At the limit for each, these rows would outlast the test's own.
        rows = [("looping", chat("hi"), GREEDY, adapters[looping])] * 20
        rows += [("good", chat("hi"), GREEDY, adapters[alice]), ("good", "hi")]
        finished = finished_in_order(llm, rows)
        assert [name for name, _ in finished] == ["good"] * 2 + ["looping"] * 20
        assert_exact(next(o for _, o in finished if o.lora_digest), tiny_model(), alice)
        for _, error in finished[2:] + finished_in_order(llm, rows[:1] * 1000):
            assert "the chat template ran for more than the limit of 5 s" in error
    assert renderers() == before


def test_a_template_that_loops_on_some_rows_serves_the_others(monkeypatch):
    monkeypatch.setattr(templates, "MAX_SECONDS", 1.0)
    # The second is one call into C, which no signal handler can end.
    for endless in (LOOP, "{{ range(99999) | batch(1) | sum(start=[]) | length }}"):
        template = f"{{% if messages[0].content == 'loop' %}}{endless}{{% endif %}}{CONTENT}"
        with AsyncLLM(tiny_model()) as llm:
            rows = [(text, chat(text, template)) for text in ("loop", "hi")]
            (_, good), (_, bad) = finished_in_order(llm, rows)
            ((_, again),) = finished_in_order(llm, rows[1:])
        assert good.prompt == again.prompt == "hi" and "ran for more than the limit" in bad


def test_a_killed_renderer_is_replaced():
    before = renderers()
    with LLM(tiny_model()) as llm:
        (first,) = llm.generate(chat("hi"), GREEDY)
        (renderer,) = renderers() - before
        renderer.kill()
        renderer.wait()
        assert llm.generate(chat("hi"), GREEDY)[0].prompt == first.prompt


def test_only_its_own_rows_wait_for_a_large_schema():
    properties = {f"p{index}": {"type": "string"} for index in range(6000)}
    schema = {"json": {"type": "object", "properties": properties}}
    large = SamplingParams(max_tokens=1, structured_outputs=schema)
    small = SamplingParams(structured_outputs={"choice": ["yes"]})
    with AsyncLLM(tiny_model()) as llm:
        finished_in_order(llm, [("first step", "hi")])
        rows = [("large", "hi", large)] * 20 + [("plain", "hi"), ("small", "hi", small)]
        finished = finished_in_order(llm, rows)
    assert [name for name, _ in finished[2:]] == ["large"] * 20
    assert dict(finished)["small"].outputs[0].text == "yes"


@pytest.mark.parametrize("room", [40, 3])
def test_each_adapters_own_tokenizer_loads_with_it_and_within_the_budget(
    tmp_path, monkeypatch, room
):
    from raylora.text import grammar, tokenizer_files

    adapters = []
    for index in range(20):
        folder = make_adapter(tiny_model(), tmp_path / str(index), index, target_modules=["q_proj"])
        Path(folder, "added_tokens.json").write_text(json.dumps({f"<{index}>": 260}))
        adapters.append(LoRARequest(str(index), index, folder))
    built = []
    for module, name in ((tokenizer_files, "load_adapter_tokenizer"), (grammar, "_token_table")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real: built.append(1) or real(*a))
    params = SamplingParams(structured_outputs={"choice": ["yes"]})
    with LLM(tiny_model(), lora_host_bytes=room * 280_000) as llm:
        outputs = llm.generate(["hi"] * 200, params, adapters * 10)
        held = llm.stats().host_adapter_bytes
    assert {output.outputs[0].text for output in outputs} == {"yes"}
    assert min(room, 20) * 261 * 1024 < held <= room * 280_000
    assert len(built) == 2 * 20 if room > 20 else len(built) <= 2 * llm.stats().adapter_reads
