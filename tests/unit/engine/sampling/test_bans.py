"""`bad_words` and `allowed_token_ids`, against greedy decoding by transformers + PEFT."""

import asyncio
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch

from raylora import LLM, LoRARequest, RequestError, SamplingParams
from raylora.engine.sampling.bans import BadWords
from raylora.stage.stage import LoRAEngineStage
from tests.support.parity import reference
from tests.support.sampling import ids_of, sentencepiece_processor
from tests.support.tiny import BOS, EOS, VOCAB_SIZE, make_adapter, tiny_model

LETTERS = ids_of("abcd")
WORDS = ["aa", "bb", "cc", "dd", "aca", "cdc", "bad", "cdb"]


@pytest.fixture(scope="module")
def alice(tmp_path_factory):
    return LoRARequest("alice", 1, make_adapter(tiny_model(), tmp_path_factory.mktemp("alice")))


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model()) as llm:
        yield llm


def expected(prompt, adapter, count, allowed, banned=()):
    """`banned` has the tokens of each word."""
    output = []
    for _ in range(count):
        scores = reference(tiny_model(), adapter and adapter.path).logprobs(prompt + output)[-1]
        choices = [
            token
            for token in allowed
            if not any([*output, token][-len(word) :] == word for word in banned)
        ]
        output.append(choices[int(scores[choices].argmax())])
    return output


def greedy(**others):
    return SamplingParams(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | others)


@pytest.mark.parametrize("steps", [1, 8])
def test_they_hold_under_every_way_of_scheduling(alice, either_pace, steps):
    kinds = [
        (greedy(allowed_token_ids=LETTERS, bad_words=WORDS, n=2), LETTERS, WORDS),
        (greedy(allowed_token_ids=LETTERS, bad_words=["a", "c"]), LETTERS, "ac"),
        (greedy(allowed_token_ids=LETTERS), LETTERS, ()),
        (greedy(), range(VOCAB_SIZE), ()),
    ]
    rows = [(*kind, adapter) for kind in kinds for adapter in (alice, None)]
    settings = {"block_size": 4, "num_gpu_blocks_override": 14, "max_num_batched_tokens": 9}
    with LLM(tiny_model(), num_scheduler_steps=steps, **settings) as llm:
        outputs = llm.generate(["Say abc"] * 8, [row[0] for row in rows], [row[3] for row in rows])
        assert llm.stats().preemptions and bool(llm.stats().multi_step_decodes) == (steps > 1)
    for output, (_, allowed, words, adapter) in zip(outputs, rows, strict=True):
        tokens = expected(output.prompt_token_ids, adapter, 12, allowed, [*map(ids_of, words)])
        assert [sample.token_ids for sample in output.outputs] == [tokens] * len(output.outputs)
    drawn = [tuple(output.outputs[0].token_ids) for output in outputs]
    assert drawn[0] != drawn[1] and len(set(drawn[::2])) == len(kinds)


def test_each_sample_has_its_own_history_and_the_prompt_is_no_part_of_it(llm):
    params = SamplingParams(n=40, seed=0, temperature=5, allowed_token_ids=LETTERS, bad_words=WORDS)
    texts = [sample.text for sample in llm.generate("a", params)[0].outputs]
    assert not any(word in text for word in WORDS for text in texts)
    assert {text[0] for text in texts} == set("abcd") == set("".join(texts))


def test_logprobs_stay_the_models_own(llm, alice):
    (output,) = llm.generate("Hi", greedy(allowed_token_ids=LETTERS[:1], logprobs=0), alice)
    scores = reference(tiny_model(), alice.path).logprobs(output.prompt_token_ids)[-1]
    first = output.outputs[0].logprobs[0][LETTERS[0]]
    torch.testing.assert_close(first.logprob, scores[LETTERS[0]].item(), atol=1e-3, rtol=0)


def test_a_word_is_spelt_by_the_rows_own_tokenizer(llm, alice, tmp_path):
    folder = Path(shutil.copytree(alice.path, tmp_path / "swapped"))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(tiny_model(), name), folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    params = greedy(allowed_token_ids=LETTERS[:2], bad_words=["a"], max_tokens=2)
    outputs = llm.generate(["Hi"] * 3, params, [alice, LoRARequest("own", 2, folder), None])
    assert [output.outputs[0].text for output in outputs] == ["bb"] * 3
    assert [output.outputs[0].token_ids[0] for output in outputs] == ids_of("bab")


def test_a_word_is_banned_after_a_space_too_if_that_takes_as_many_tokens():
    processor = sentencepiece_processor()
    processor.tokenizer.backend.pre_tokenizer.prepend_scheme = "never"
    try:
        words = BadWords([" ab", "ba"], processor.tokenizer, 1000)
    finally:
        processor.tokenizer.backend.pre_tokenizer.prepend_scheme = "first"
    a, b, spaced_a, spaced_b, ab, spaced_ab = map(
        processor.tokenizer.hf.convert_tokens_to_ids, ["a", "b", "▁a", "▁b", "ab", "▁ab"]
    )
    assert words.banned_after([]) == words.banned_after([spaced_a]) == {ab, spaced_ab}
    assert words.banned_after([b]) == words.banned_after([spaced_b]) == {ab, spaced_ab, a}


def test_they_combine_with_grammars_and_min_tokens(llm):
    rows = [
        greedy(structured_outputs={"regex": "[b-z]{3}"}, allowed_token_ids=LETTERS[:2]),
        greedy(allowed_token_ids=LETTERS[3:], max_tokens=3),
        greedy(structured_outputs={"choice": ["zab", "zac"]}, bad_words=["ab"]),
        SamplingParams(
            allowed_token_ids=[EOS, *LETTERS[:2]],
            bad_words=["b"],
            logit_bias={EOS: 100, LETTERS[1]: 50},
            min_tokens=2,
        ),
        greedy(allowed_token_ids=LETTERS[:1], bad_words=["aa"]),
        greedy(allowed_token_ids=[VOCAB_SIZE]),
    ]
    *outputs, stuck, outside = llm.generate(["Hi"] * 6, rows, return_exceptions=True)
    assert [output.outputs[0].text for output in outputs] == ["bbb", "ddd", "zac", "aa"]
    assert isinstance(stuck, RequestError) and "at output token 1" in str(stuck)
    assert "allowed_token_ids has token id 260, outside" in str(outside)


def test_a_stage_takes_them_for_the_job_and_for_a_row(alice):
    defaults = {"temperature": 0, "max_tokens": 12, "allowed_token_ids": LETTERS}
    stage = LoRAEngineStage(
        model=tiny_model(), lora_modules={"alice": alice.path}, sampling_params=defaults
    )
    rows = [{"sampling_params": {"bad_words": WORDS}}, {"sampling_params": None}]
    table = pa.Table.from_pylist([{"model": "alice", "prompt": "Hi", **row} for row in rows])
    results = asyncio.run(stage(table)).to_pylist()
    stage.shutdown()
    for row, words in zip(results, (WORDS, ()), strict=True):
        tokens = expected([BOS, *ids_of("Hi")], alice, 12, LETTERS, [*map(ids_of, words)])
        assert row["generated_tokens"] == tokens
