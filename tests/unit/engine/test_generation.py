"""Prompts and sampling parameters through the whole engine, on rows that name adapters."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from raylora import LLM, AdapterError, LoRARequest, SamplingParams
from raylora.errors import RequestError
from tests.support.parity import assert_exact, reference
from tests.support.tiny import (
    BOS,
    EOS,
    VOCAB_SIZE,
    adapted,
    load_base,
    make_adapter,
    save_adapter,
    tiny_model,
)

PROMPT = "The quick brown fox jumps over the lazy dog, and then"
HELLO = [{"role": "user", "content": "hi"}]
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=1)
# Random weights write mostly stray bytes. This keeps them to the letters a to z.
LETTERS = dict.fromkeys(range(68, 94), 50.0)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, num_scheduler_steps=8, block_size=16, max_num_seqs=32) as engine:
        yield engine


@pytest.fixture(scope="module")
def alice(model, tmp_path_factory):
    return LoRARequest("alice", 1, make_adapter(model, tmp_path_factory.mktemp("alice"), seed=1))


@pytest.fixture(scope="module")
def wider(model, tmp_path_factory):
    """Has an added token, <end>, as its EOS, and a template that writes it."""
    folder, base = tmp_path_factory.mktemp("wider"), load_base(model)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        base.resize_token_embeddings(VOCAB_SIZE + 1, mean_resizing=False)
    save_adapter(adapted(base, 2, modules_to_save=["embed_tokens", "lm_head"]), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{{ bos_token }}Q: {{ messages[0].content }}<end>A:"
    tokenizer.save_pretrained(folder)
    return LoRARequest("wider", 2, str(folder))


def with_files(adapter, folder, files):
    shutil.copytree(adapter.lora_path, folder)
    for name, text in files.items():
        Path(folder, name).write_text(text)
    return LoRARequest(folder.name, 9, str(folder))


def first_samples(llm, params, adapter, prompt=PROMPT):
    return [output.outputs[0] for output in llm.generate([prompt] * len(params), params, adapter)]


def test_each_parameter_takes_effect_on_the_adapters_logits(llm, model, alice):
    """Each row is certain of its next token, which is worked out from PEFT's logprobs."""
    cases = [
        {},
        {"temperature": 3, "top_k": 1},
        {"temperature": 3, "top_p": 1e-6},
        {"temperature": 3, "min_p": 1},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.7},
        {"logit_bias": LETTERS},
        {"logit_bias": {EOS: 100}, "min_tokens": 11},
    ]
    params = [replace(GREEDY, **case) for case in cases]
    outputs = llm.generate([PROMPT] * len(cases), params, alice)
    for row, output in zip(params, outputs, strict=True):
        prompt, (sample,) = output.prompt_token_ids, output.outputs
        raw = reference(model, alice.lora_path).logprobs(prompt + sample.token_ids)
        assert len(sample.token_ids) == 20
        for position, token_id in enumerate(sample.token_ids):
            logprobs = raw[len(prompt) - 1 + position]
            earlier = torch.tensor(sample.token_ids[:position], dtype=torch.long)
            counts = earlier.bincount(minlength=VOCAB_SIZE)
            scores = logprobs - row.frequency_penalty * counts - row.presence_penalty * (counts > 0)
            for biased, bias in (row.logit_bias or {}).items():
                scores[biased] += bias
            if position < row.min_tokens:
                scores[EOS] = -torch.inf
            assert scores[token_id] >= scores.max() - 1e-3, row
            assert sample.logprobs[position][token_id].logprob == pytest.approx(
                float(logprobs[token_id]), abs=1e-3
            )
    assert_exact(outputs[0], model, alice.lora_path)
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 5


def test_repetition_penalty_equals_transformers_generate(llm, model, alice):
    params = [replace(GREEDY, repetition_penalty=penalty) for penalty in (1, 1.8)]
    plain, penalised = llm.generate([PROMPT] * 2, params, alice)
    prompt = torch.tensor([plain.prompt_token_ids])
    expected = reference(model, alice.lora_path).model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        repetition_penalty=1.8,
        max_new_tokens=20,
        eos_token_id=None,
    )[0, prompt.shape[1] :]
    assert penalised.outputs[0].token_ids == expected.tolist() != plain.outputs[0].token_ids


def test_stops_inside_a_run_of_steps(llm, alice):
    letters = replace(GREEDY, logit_bias=LETTERS, presence_penalty=2, ignore_eos=False)
    (whole,) = first_samples(llm, [letters], alice)
    text, tokens = whole.text, whole.token_ids
    assert len(text) == 20 and whole.finish_reason == "length"

    before = llm.stats().multi_step_decodes
    for cut in (3, 10):
        stop, at = text[cut : cut + 3], tokens.index(tokens[cut])
        start = text.index(stop)
        changes = [
            {"stop": stop},
            {"stop_token_ids": [tokens[cut]]},
            {"max_tokens": cut},
            {"logit_bias": {EOS: 99}, "min_tokens": cut},
            {},
        ]
        by_text, by_id, by_length, by_eos, neighbour = first_samples(
            llm, [replace(letters, **change) for change in changes], alice
        )
        assert (by_text.text, by_text.token_ids) == (text[:start], tokens[: start + 3])
        assert (by_id.text, by_id.token_ids) == (text[:at], tokens[: at + 1])
        assert (by_text.stop_reason, by_id.stop_reason) == (stop, tokens[cut])
        assert (by_length.text, by_length.finish_reason) == (text[:cut], "length")
        assert (by_eos.token_ids[cut:], by_eos.finish_reason) == ([EOS], "stop")
        assert neighbour.token_ids == tokens
    assert llm.stats().multi_step_decodes > before


def test_n_samples_share_the_prompts_kv(llm, alice):
    params = SamplingParams(n=40, seed=3, max_tokens=4, ignore_eos=True)
    before = llm.stats()
    (output,) = llm.generate("n" * 200, params, alice)
    assert [sample.index for sample in output.outputs] == list(range(40))
    assert len({tuple(sample.token_ids) for sample in output.outputs}) > 35
    assert llm.stats().step_tokens - before.step_tokens <= 201 + 40 * (16 + 4)
    (fewer,) = llm.generate("n" * 200, replace(params, n=2), alice)
    assert fewer.outputs == output.outputs[:2]


def test_a_seeded_row_ignores_neighbours_scheduling_and_preemption(llm, model, alice, wider):
    seeded = [
        SamplingParams(seed=seed, max_tokens=40, ignore_eos=True, **case)
        for seed, case in enumerate([{}, {"top_p": 0.9}, {"top_k": 20, "repetition_penalty": 1.2}])
    ]
    alone = [first_samples(llm, [params], alice)[0].token_ids for params in seeded]
    assert first_samples(llm, seeded[:1], None)[0].token_ids != alone[0]
    unseeded = [SamplingParams(max_tokens=40, ignore_eos=True)] * 3
    cramped = {"block_size": 16, "num_gpu_blocks_override": 12, "max_model_len": 128}
    with LLM(model, num_scheduler_steps=1, max_num_batched_tokens=24, seed=5, **cramped) as other:
        for engine in (llm, other):
            samples = first_samples(engine, unseeded + seeded, [wider, None, alice] + [alice] * 3)
            assert [sample.token_ids for sample in samples[3:]] == alone
        assert other.stats().preemptions > 0


def test_unseeded_rows_differ(llm):
    samples = first_samples(llm, [SamplingParams(ignore_eos=True)] * 4, None)
    assert len({tuple(sample.token_ids) for sample in samples}) == 4


def test_prompt_logprobs_are_whole_when_the_prefix_is_cached(llm, model, alice):
    prompt = PROMPT * 3
    llm.generate(prompt, GREEDY, alice)
    cached, scored = llm.generate(
        [prompt] * 2, [GREEDY, replace(GREEDY, prompt_logprobs=2, n=2)], alice
    )
    assert cached.num_cached_tokens > 100 and cached.prompt_logprobs is None
    first, *rest = scored.prompt_logprobs
    assert (
        first is None and [next(iter(entries)) for entries in rest] == scored.prompt_token_ids[1:]
    )
    assert "".join(next(iter(entries.values())).decoded_token for entries in rest) == prompt
    assert_exact(scored, model, alice.lora_path)


def test_max_tokens_none_runs_to_the_models_length(llm):
    (sample,) = first_samples(llm, [replace(GREEDY, max_tokens=None)], None, "a" * 480)
    assert (len(sample.token_ids), sample.finish_reason) == (512 - 481, "length")


def test_structured_outputs_keep_the_adapter(llm, model, alice, wider):
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}},
        "required": ["n"],
        "additionalProperties": False,
    }
    constraints = [{"json": schema}, {"regex": r"[a-z]{12}-\d\d"}, {"choice": ["yes", "no"]}]
    params = [
        replace(GREEDY, max_tokens=250, ignore_eos=False, structured_outputs=c) for c in constraints
    ]
    texts = set()
    for adapter in (alice, wider, None):
        record, code, answer, free = llm.generate([PROMPT] * 4, [*params, GREEDY], adapter)
        assert 0 <= json.loads(record.outputs[0].text)["n"] <= 99
        assert answer.outputs[0].text in ("yes", "no")
        (sample,) = code.outputs
        assert re.fullmatch("[a-z]{12}-[0-9]{2}", sample.text) and sample.finish_reason == "stop"
        path = adapter and adapter.lora_path
        raw = reference(model, path).logprobs(code.prompt_token_ids + sample.token_ids[:11])
        assert sample.token_ids[:12] == (68 + raw[-12:, 68:94].argmax(1)).tolist()
        assert_exact(free, model, path)
        texts.add(sample.text)
    assert len(texts) == 3


def test_an_adapters_template_and_added_token_are_for_its_rows_only(
    llm, model, alice, wider, tmp_path
):
    template = "{{ bos_token }}{{ messages[0].content }}!"
    templated = with_files(alice, tmp_path / "own", {"chat_template.jinja": template})
    adapters = [wider, alice, templated, None]
    outputs = llm.chat([HELLO] * 4, GREEDY, adapters)
    usual = "<s>[user] hi</s>[assistant] "
    assert [output.prompt for output in outputs] == ["<s>Q: hi<end>A:", usual, "<s>hi!", usual]
    assert VOCAB_SIZE in outputs[0].prompt_token_ids
    for output, adapter in zip(outputs, adapters, strict=True):
        assert output.prompt_token_ids.count(BOS) == 1
        assert_exact(output, model, adapter and adapter.lora_path)


def test_an_adapters_eos_is_for_its_rows_only(llm, alice, wider, tmp_path):
    ends_at_a = with_files(
        alice, tmp_path / "own", {"generation_config.json": '{"eos_token_id": [68]}'}
    )
    towards = [SamplingParams(max_tokens=3, logit_bias={token: 100}) for token in (68, 68, 68, 260)]
    samples = first_samples(llm, towards, [ends_at_a, alice, None, wider])
    assert [sample.token_ids for sample in samples] == [[68], [68] * 3, [68] * 3, [260]]
    assert [sample.text for sample in samples] == ["", "aaa", "aaa", ""]
    with pytest.raises(RequestError, match="outside this row's vocabulary of 260"):
        llm.generate(PROMPT, towards[-1], alice)


def test_each_bad_row_fails_alone(llm, model, alice, tmp_path):
    broken = with_files(alice, tmp_path / "own", {"tokenizer.json": "{"})
    banned = replace(GREEDY, logit_bias=dict.fromkeys(range(VOCAB_SIZE), -torch.inf))
    rows = [
        ("a" * 600, GREEDY, alice, "601 tokens and the limit is 511"),
        (None, GREEDY, alice, "not null"),
        ("", GREEDY, alice, "is empty"),
        ({"messages": [{"role": "user"}]}, GREEDY, alice, "no 'content'"),
        ({"prompt_token_ids": [999]}, GREEDY, alice, "outside this row's vocabulary"),
        (PROMPT, replace(GREEDY, structured_outputs={"regex": "("}), alice, "structured_outputs"),
        (PROMPT, banned, alice, "no token is allowed"),
        (PROMPT, GREEDY, broken, "tokenizer cannot be loaded"),
        (PROMPT, GREEDY, alice, None),
    ]
    prompts, params, adapters, messages = map(list, zip(*rows, strict=True))
    *errors, good = llm.generate(prompts, params, adapters, return_exceptions=True)
    assert [type(error) for error in errors] == [RequestError] * 7 + [AdapterError]
    for error, message in zip(errors, messages[:-1], strict=True):
        assert message in str(error)
    assert_exact(good, model, alice.lora_path)
    assert llm.stats().leases == 0


def test_truncation_on_request(llm, model, alice):
    (output,) = llm.generate("a" * 600 + "xyz", GREEDY, alice, {"truncate_prompt_tokens": 4})
    assert output.prompt_token_ids == [BOS, 91, 92, 93]
    assert_exact(output, model, alice.lora_path)


def test_processed_logprobs_are_of_the_distribution_that_was_sampled(model, alice):
    shaping = {"temperature": 0.7, "top_k": 5, "allowed_token_ids": list(LETTERS)}
    params = SamplingParams(**shaping, seed=0, max_tokens=6, logprobs=9, prompt_logprobs=0)
    with LLM(model, logprobs_mode="processed_logprobs") as llm:
        (output,) = llm.generate(PROMPT, params, alice)
        prompt, (sample,) = list(output.prompt_token_ids), output.outputs
        (given,) = llm.likelihood([prompt], [sample.token_ids], lora_request=alice)
    tokens = prompt + sample.token_ids
    raw = reference(model, alice.lora_path).logprobs(tokens[:-1])
    own = raw[range(len(raw)), tokens[1:]].tolist()
    scored = zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
    reported = [entries[token].logprob for entries, token in scored]
    assert reported + given.logprobs == pytest.approx(own, abs=1e-4)
    for entries, row in zip(sample.logprobs, raw[len(prompt) - 1 :], strict=True):
        values, places = (row[list(LETTERS)] / 0.7).topk(5)
        expected = dict(zip((places + 68).tolist(), values.log_softmax(0).tolist(), strict=True))
        assert {t: e.logprob for t, e in entries.items()} == pytest.approx(expected, abs=1e-4)
