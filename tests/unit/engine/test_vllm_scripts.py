"""The calls that vLLM's offline scripts make to generate, with only the import changed."""

import asyncio
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from raylora import (
    LLM,
    AsyncLLM,
    ConfigError,
    PoolingParams,
    RequestError,
    SamplingParams,
    TextPrompt,
    vllm_keywords,
)
from raylora.inputs import TokensPrompt
from raylora.lora.request import LoRARequest
from raylora.sampling_params import StructuredOutputsParams
from tests.support.parity import assert_exact
from tests.support.tiny import make_adapter, tiny_model
from tests.support.tool_calls import ASK, ENGINE, TOOLS, tool_model

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=1, ignore_eos=True)
HELLO = [{"role": "user", "content": "hi"}]
LONG_PROMPT = "A prompt that fills two blocks of the cache."


@pytest.fixture(scope="module")
def alice(tmp_path_factory):
    path = make_adapter(tiny_model(), tmp_path_factory.mktemp("alice"))
    return LoRARequest(
        lora_name="alice", lora_int_id=1, lora_path=path, base_model_name="x", load_inplace=True
    )


@pytest.fixture(scope="module")
def llm():
    settings = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "max_model_len": -1}
    with LLM(
        model=tiny_model(), tensor_parallel_size=1, generation_config="vllm", **settings
    ) as llm:
        yield llm


def test_every_prompt_form_is_exact(llm, alice):
    ids = llm.get_tokenizer().encode("Hello")
    forms = ["Hello", ids, TextPrompt(prompt="Hello"), TokensPrompt(prompt_token_ids=ids)]
    forms += [np.array(ids), {"prompt": "Hello", "multi_modal_data": {}, "cache_salt": "s"}]
    outputs = llm.generate(prompts=forms, sampling_params=GREEDY, lora_request=alice, priority=3)
    for form in forms:
        outputs += llm.generate(form, GREEDY, lora_request=alice, use_tqdm=False)
    assert len(outputs) == 2 * len(forms)
    for output in outputs:
        assert output.prompt_token_ids == ids and output.outputs[0].finished()
        assert_exact(output, tiny_model(), alice.path)


def test_async_llm_takes_them_too(alice):
    async def main():
        return [await anext(llm.generate(form, GREEDY, "id", alice)) for form in forms]

    forms = [[5, 6], {"prompt_token_ids": [5, 6], "cache_salt": "s"}]
    with AsyncLLM(tiny_model()) as llm:
        for output in asyncio.run(main()):
            assert_exact(output, tiny_model(), alice.path)


@pytest.mark.parametrize("key", ["multi_modal_data", "prompt_embeds", "encoder_prompt", "data"])
def test_a_prompt_that_is_not_text_fails_alone_and_by_name(llm, key):
    cause = "the prompt has an image" if key == "multi_modal_data" else f"{key} cannot be honoured"
    prompts = [{"prompt": "Hi", key: {"image": b""}}, "Hi"]
    error, output = llm.generate(prompts, GREEDY, return_exceptions=True)
    assert isinstance(error, RequestError) and str(error).startswith(cause)
    assert_exact(output, tiny_model(), None)


def test_a_salt_or_a_reset_keeps_a_prompt_from_the_cache(llm, alice):
    def cached(salt=None):
        (output,) = llm.generate({"prompt": LONG_PROMPT, "cache_salt": salt}, GREEDY, alice)
        assert_exact(output, tiny_model(), alice.path)
        return output.num_cached_tokens

    assert [*map(cached, [None, None, "a", "b", "a", "None"])] == [0, 32, 0, 0, 32, 0]
    assert llm.reset_prefix_cache() is True
    assert [cached(), cached(), cached("a")] == [0, 32, 0]
    with pytest.raises(RequestError, match="cache_salt"):
        llm.likelihood({"prompt": "Hi", "cache_salt": "a"}, "there")


def test_a_field_that_is_set_later_applies_and_is_checked(llm, alice):
    params = llm.get_default_sampling_params()
    params.temperature, params.max_tokens, params.logprobs = 0, 3, 1
    twin = params.clone()
    twin.stop, twin.structured_outputs = "b", StructuredOutputsParams(choice=["abc"])
    plain, stopped = llm.generate(["Hi"] * 2, [params, twin], alice)
    assert_exact(plain, tiny_model(), alice.path)
    assert (len(plain.outputs[0].token_ids), stopped.outputs[0].text) == (3, "a")
    params.top_p, twin.temprature = 2, 0
    errors = llm.generate(["Hi"] * 2, [params, twin], return_exceptions=True)
    assert "top_p must be" in str(errors[0]) and "did you mean 'temperature'" in str(errors[1])


def test_the_models_own_sampling_defaults(tmp_path):
    folder = Path(shutil.copytree(tiny_model(), tmp_path / "model"))
    saved = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 5, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(saved))
    with LLM(folder) as llm:
        params = llm.get_default_sampling_params()
        assert params == SamplingParams(temperature=0.6, top_k=20, max_tokens=5)
        params.top_k = 1
        assert llm.get_default_sampling_params().top_k == 20
    with LLM(folder, generation_config="vllm") as llm:
        assert llm.get_default_sampling_params() == SamplingParams()


def test_using_the_tokenizer_does_not_change_the_engines():
    with LLM(tiny_model()) as llm:
        tokenizer = llm.get_tokenizer()
        text = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
        ids = tokenizer.encode(text, add_special_tokens=False)
        tokenizer.add_tokens(["user"])
        tokenizer.chat_template, tokenizer.truncation_side = "{{ 1 }}", "left"
        tokenizer(["a", "long text"], padding=True, truncation=True, max_length=3)
        assert llm.get_tokenizer() is tokenizer
        assert llm.chat(HELLO)[0].prompt_token_ids == llm.generate(text)[0].prompt_token_ids == ids


def test_chat_takes_vllms_keywords_and_order_and_our_own(llm, alice):
    outputs = [
        *llm.chat(messages=[HELLO, HELLO], sampling_params=GREEDY, lora_request=alice),
        *llm.chat(conversations=HELLO, sampling_params=GREEDY, lora_request=alice),
        *llm.chat(HELLO, GREEDY, alice, {}, {}),
        *llm.chat(HELLO, GREEDY, False, alice, None, None, "string"),
        *llm.chat(HELLO, GREEDY, False, lora_request=alice, chat_template_content_format="auto"),
    ]
    assert [output.prompt for output in outputs] == ["<s>[user] hi</s>[assistant] "] * 6
    for output in outputs:
        assert_exact(output, tiny_model(), alice.path)


def test_chat_options_reach_the_template(llm):
    def prompt(messages=HELLO, **options):
        return llm.chat(messages, GREEDY, **options)[0].prompt

    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    continued = prompt(begun, add_generation_prompt=False, continue_final_message=True)
    assert continued == "<s>[user] hi</s>[assistant] Well,"
    assert prompt(add_generation_prompt=False) == "<s>[user] hi</s>"
    assert prompt(chat_template_kwargs={"add_generation_prompt": False}) == "<s>[user] hi</s>"
    template = "{{ tools | map(attribute='function.name') | join }}{{ x }}{{ messages[0].content }}"
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
    assert prompt(tools=tools, chat_template=template, chat_template_kwargs={"x": 1}) == "now1hi"
    with pytest.raises(RequestError, match="chat_template_content_format cannot be honoured"):
        prompt(chat_template_content_format="openai")


def test_chat_enforces_a_tool_choice():
    choice = {"type": "function", "function": {"name": "lamp"}}
    params = SamplingParams(max_tokens=200, temperature=0)
    with LLM(tool_model(), **ENGINE) as llm:
        options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
        (output,) = llm.chat(messages=ASK, sampling_params=params, tool_choice=choice, **options)
    assert [call["function"]["name"] for call in output.outputs[0].tool_calls] == ["lamp"]


@pytest.mark.parametrize("form", [str, Path, Path.read_text])
def test_the_constructor_takes_a_template_or_its_file(form, tmp_path):
    (file := tmp_path / "chat.jinja").write_text("Q: {{ messages[0].content }}")
    with LLM(tiny_model(), chat_template=form(file)) as llm:
        assert llm.chat(HELLO)[0].prompt == "Q: hi"
        assert llm.chat(HELLO, chat_template="{{ messages[0].content }}")[0].prompt == "hi"
    with pytest.raises(ConfigError, match="neither a template nor a file"):
        LLM(tiny_model(), chat_template="missing.jinja")


def test_a_bar_shows_if_asked_for_or_on_a_terminal(llm, capsys, monkeypatch):
    llm.generate(["Hi"] * 3, GREEDY)
    assert capsys.readouterr() == ("", "")
    llm.likelihood("Hi", ["a", "b", "c"], use_tqdm=True)
    printed = capsys.readouterr()
    assert not printed.out and re.search("Processed prompts.*3/3", printed.err)

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    llm.generate("Hi", GREEDY, use_tqdm=False)
    assert not terminal.getvalue()
    llm.generate("Hi", GREEDY)
    assert "Processed prompts" in terminal.getvalue()


def test_a_callers_own_tqdm_counts_failures_too(llm):
    from tqdm import tqdm

    def make(**options):
        bars.append(tqdm(file=io.StringIO(), **options))
        return bars[-1]

    bars = []
    llm.generate(["Hi", "", "There"], GREEDY, use_tqdm=make, return_exceptions=True)
    with pytest.raises(RequestError):
        llm.generate("", use_tqdm=make)
    assert [(bar.n, bar.total, bar.disable) for bar in bars] == [(3, 3, True), (1, 1, True)]


@pytest.mark.parametrize(
    ("make", "lacking"),
    [
        (SamplingParams, vllm_keywords.SAMPLING_KEYWORDS),
        (PoolingParams, vllm_keywords.POOLING_KEYWORDS),
        (lambda **k: StructuredOutputsParams(regex="a", **k), vllm_keywords.STRUCTURED_KEYWORDS),
        (lambda **k: LoRARequest("a", 1, "b", **k), vllm_keywords.LORA_KEYWORDS),
    ],
)
def test_a_keyword_that_is_lacking_passes_only_if_it_asks_for_nothing(make, lacking):
    for name, (harmless, reason) in lacking.items():
        assert all(make(**{name: value}) == make() for value in (None, *harmless))
        if reason:
            with pytest.raises(RequestError, match=f"^{name} cannot be honoured"):
                make(**{name: [7]})


def test_a_method_that_is_lacking_says_what_to_do(llm):
    with pytest.raises(AttributeError, match="has no release_kv_cache_memory: call sleep"):
        llm.release_kv_cache_memory()
    assert not hasattr(llm, "beam_search") and not hasattr(llm, "generat")


def test_the_migration_page_names_all_that_is_lacking():
    page = (Path(__file__).parents[3] / "docs/migrating.md").read_text()
    tables = [table for name, table in vars(vllm_keywords).items() if re.match("[A-Z_]+$", name)]
    names = {name for table in tables if isinstance(table, dict) for name in table}
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []
