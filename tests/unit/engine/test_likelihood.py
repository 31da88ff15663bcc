"""The logprobs of given completions, beside transformers + PEFT on the tokens that TRL makes."""

import asyncio
import random

import pyarrow as pa
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from raylora import LLM, ConfigError, RequestError, SamplingParams
from raylora.stage.schema import ERROR_COLUMN, output_schema
from raylora.stage.stage import LoRAEngineStage
from tests.support.adapter_files import request, train
from tests.support.parity import assert_exact, reference
from tests.support.tiny import BOS, DECODERS, EOS, VOCAB_SIZE, make_adapter, tiny_model

BASE = tiny_model("llama")
QUESTION = [{"role": "user", "content": "Name a colour."}]
ANSWER = {"role": "assistant", "content": "Naïve blue"}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return make_adapter(BASE, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def llm():
    with LLM(BASE) as engine:
        yield engine


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(BASE)


@pytest.fixture(scope="module")
def stage():
    made = LoRAEngineStage(BASE, "likelihood", should_continue_on_error=True)
    yield made
    made.shutdown()


def expected(base, folder, whole, start):
    table = reference(base, folder).logprobs(whole[:-1])[start - 1 :]
    return table[range(len(table)), whole[start:]]


def assert_scored(output, folder, whole, start, base=BASE):
    assert (output.prompt_token_ids, output.token_ids) == (whole[:start], whole[start:])
    assert (output.lora_digest is None) == (folder is None)
    actual = torch.tensor(output.logprobs)
    torch.testing.assert_close(actual, expected(base, folder, whole, start), atol=1e-3, rtol=0)
    if folder is not None and max(whole) < VOCAB_SIZE:
        assert (actual - expected(base, None, whole, start)).abs().max() > 3e-3


def chat_ids(tokenizer, turns, **options):
    return tokenizer.apply_chat_template(turns, return_dict=False, **options)


def computed(stage, rows):
    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    return asyncio.run(stage(table))


@pytest.mark.parametrize("family", DECODERS)
def test_every_family_scores_as_peft_does(family, tmp_path):
    base = tiny_model(family)
    folders = [make_adapter(base, tmp_path), None]
    encode = AutoTokenizer.from_pretrained(base).encode
    with LLM(base, "likelihood") as engine:
        outputs = engine.likelihood(["The sky is"] * 2, " very blue", [*map(request, folders)])
    for output, folder in zip(outputs, folders, strict=True):
        assert_scored(
            output, folder, encode("The sky is very blue"), len(encode("The sky is")), base
        )


def test_after_messages_it_is_the_whole_turn_with_its_end_marker(llm, adapter, tokenizer):
    start = len(chat_ids(tokenizer, QUESTION, add_generation_prompt=True))
    whole = chat_ids(tokenizer, [*QUESTION, ANSWER])
    assert whole[-1] == EOS
    for turns, completion in (
        (QUESTION, ANSWER["content"]),
        (QUESTION, [ANSWER]),
        ([*QUESTION, ANSWER], None),
    ):
        (output,) = llm.likelihood({"messages": turns}, completion, request(adapter))
        assert_scored(output, adapter, whole, start)
    for bare in ([*QUESTION, ANSWER], [[*QUESTION, ANSWER]]):
        assert llm.likelihood(bare)[0].token_ids == whole[start:]
    begun = {
        "messages": [*QUESTION, {**ANSWER, "content": "Naïve"}],
        "chat_template_kwargs": {"continue_final_message": True},
    }
    (output,) = llm.likelihood(begun, " blue", request(adapter))
    assert_scored(output, adapter, whole, len(whole) - len(" blue") - 1)


def test_token_ids_on_either_side(llm, adapter, tokenizer):
    prompt, ending = tokenizer.encode("Two"), tokenizer.encode(" more", add_special_tokens=False)
    for given in ("Two", {"prompt_token_ids": prompt}):
        for completion in (" more", ending, torch.tensor(ending)):
            (output,) = llm.likelihood(given, completion, request(adapter))
            assert_scored(output, adapter, prompt + ending, len(prompt))


def test_is_greedy_tells_the_adapters_own_answer(llm, adapter):
    greedy = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    answer = llm.generate("Go on", greedy, request(adapter))[0].outputs[0].token_ids
    other = [*answer[:-1], (answer[-1] + 1) % VOCAB_SIZE]
    outputs = llm.likelihood("Go on", [answer, other, answer], [*[request(adapter)] * 2, None])
    assert [output.is_greedy for output in outputs] == [True, False, False]


def test_the_context_is_computed_once(adapter):
    context, choices = "x" * 199, [" a", " b", " c", " d"]
    with LLM(BASE) as engine:
        outputs = engine.likelihood(context, choices, request(adapter))
        assert sorted(output.num_cached_tokens for output in outputs) == [0, 192, 192, 192]
        assert engine.stats().step_tokens == 202 + 3 * 10
        assert engine.stats().generated_tokens == 0
        # The cache now holds the scored positions too, and they are computed all the same.
        long = " and then some more, well past a block"
        first, again = (engine.likelihood(context, long, request(adapter))[0] for _ in range(2))
        assert again.num_cached_tokens == 192
        assert again.logprobs == pytest.approx(first.logprobs, abs=1e-4)
        assert engine.likelihood(context, " a")[0].num_cached_tokens == 0


@pytest.mark.parametrize("seed", range(3))
def test_small_steps_and_preemption_change_nothing(seed, tmp_path, either_pace):
    rng = random.Random(seed)
    train(BASE, tmp_path / "wider", vocab=VOCAB_SIZE + 5)
    folders = [None, make_adapter(BASE, tmp_path / "plain", seed), tmp_path / "wider"]
    shared = [BOS, *rng.choices(range(4, VOCAB_SIZE), k=40)]
    rows = [
        (
            shared[: rng.randint(1, 41)],
            rng.choices(range(4, VOCAB_SIZE), k=rng.randint(4, 30)),
            rng.choice(folders),
        )
        for _ in range(16)
    ]
    sizes = {"max_num_batched_tokens": rng.randint(5, 40), "num_gpu_blocks_override": 24}
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=1, prompt_logprobs=2)
    with LLM(BASE, block_size=4, max_model_len=96, **sizes) as engine:

        async def both():
            prompts = [{"prompt_token_ids": row[0]} for row in rows]
            adapters = [request(row[2]) for row in rows]
            return await asyncio.gather(
                asyncio.to_thread(engine.generate, prompts[:4], params, adapters[:4]),
                asyncio.to_thread(engine.likelihood, prompts, [row[1] for row in rows], adapters),
            )

        generated, scored = asyncio.run(both())
        assert engine.stats().kv_blocks_used == engine.stats().leases == 0
    for output, (prompt, completion, folder) in zip(scored, rows, strict=True):
        assert_scored(output, folder, prompt + completion, len(prompt))
    for output, (_, _, folder) in zip(generated, rows, strict=False):
        assert_exact(output, BASE, folder)


def test_a_completion_that_merges_with_its_prompt_starts_at_the_merged_token(tmp_path):
    vocabulary = {piece: i for i, piece in enumerate(["<s>", "a", "b", "c", "bc"])}
    merging = Tokenizer(models.BPE(vocabulary, [("b", "c")]))
    merging.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=merging, eos_token="<s>").save_pretrained(tmp_path)
    stage = LoRAEngineStage(BASE, "likelihood", engine_kwargs={"tokenizer": tmp_path})
    (row,) = computed(
        stage, [{"prompt": "aab", "completion": "c", "choices": ["c", "a"]}]
    ).to_pylist()
    stage.shutdown()
    merged, apart = (float(expected(BASE, None, ids, 2).sum()) for ids in ([1, 1, 4], [1, 1, 2, 1]))
    assert (row["num_input_tokens"], row["num_completion_tokens"]) == (2, 1)
    assert row["completion_logprob"] == pytest.approx(merged, abs=1e-3)
    # Both sums are of what follows `aa`, or the second would not pay for its `b`.
    assert row["choice_logprobs"] == pytest.approx([merged, apart], abs=1e-3)


def test_what_a_trainer_adds_and_cuts(llm, adapter, tokenizer):
    whole = tokenizer.encode("0123456789abcdef")

    def scored(**options):
        return llm.likelihood("0123456789", "abcdef", request(adapter), options)[0]

    assert_scored(scored(add_eos_token=True), adapter, [*whole, EOS], 11)
    assert_scored(scored(score_prompt=True), adapter, whole, 1)
    assert_scored(scored(max_length=10), adapter, [BOS, *whole[-9:]], 4)
    assert_scored(scored(max_length=13, truncation_side="right"), adapter, whole[:13], 11)
    with pytest.raises(RequestError, match="none of the prompt"):
        scored(max_length=6)
    with pytest.raises(RequestError, match="none of the completion"):
        scored(max_length=11, truncation_side="right")


def test_the_stage_gives_sums_and_the_best_choice(stage, adapter, tokenizer):
    choices = ["red", "sky blue", "ü"]
    table = computed(
        stage,
        [
            {"model": adapter, "prompt": "Colour: ", "completion": "red"},
            {"model": adapter, "prompt": "Colour: ", "choices": choices},
            {"model": adapter, "messages": QUESTION, "choices": choices},
        ],
    )
    assert table.select(output_schema("likelihood").names).schema == output_schema("likelihood")
    single, text, chat = table.to_pylist()
    wholes = [tokenizer.encode(f"Colour: {choice}") for choice in choices]
    sums = [float(expected(BASE, adapter, whole, 9).sum()) for whole in wholes]
    assert text["choice_logprobs"] == pytest.approx(sums, abs=1e-3)
    assert text["best_choice"] == sums.index(max(sums)) and text["completion_logprob"] is None
    assert abs(sums[0] - float(expected(BASE, None, wholes[0], 9).sum())) > 1e-2
    assert single["completion_logprob"] == pytest.approx(sums[0], abs=1e-3)
    assert (single["num_completion_tokens"], single["is_greedy"]) == (3, False)
    assert len(single["completion_logprobs"]) == 3 and single["best_choice"] is None

    start = len(chat_ids(tokenizer, QUESTION, add_generation_prompt=True))
    wholes = [chat_ids(tokenizer, [*QUESTION, {**ANSWER, "content": each}]) for each in choices]
    sums = [float(expected(BASE, adapter, whole, start).sum()) for whole in wholes]
    assert chat["choice_logprobs"] == pytest.approx(sums, abs=1e-3)


def test_the_stage_reads_trls_conversational_rows(stage, llm):
    (row,) = computed(stage, [{"prompt": QUESTION, "completion": [ANSWER]}]).to_pylist()
    (output,) = llm.likelihood({"messages": [*QUESTION, ANSWER]})
    assert row["completion_logprobs"] == pytest.approx(output.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a"}, "nothing to score: give a completion"),
        ({"messages": QUESTION}, "nothing to score: give a completion"),
        ({"prompt": "a", "completion": ""}, "the completion has no tokens"),
        ({"prompt": "a", "completion": 7}, "completion must be text"),
        ({"prompt": "a", "completion": [VOCAB_SIZE]}, "outside this row's vocabulary"),
        ({"prompt": "a", "completion": [ANSWER]}, "so the prompt must be too"),
        ({"prompt": "a", "completion": "b" * 600}, "the limit is 512"),
        ({"prompt": "a", "choices": "yes or no"}, "choices must be a list, as in"),
        ({"prompt": "a", "choices": ["yes", None]}, "choices[1] must be text"),
        ({"prompt": "a", "choices": ["b"] * 1025}, "the limit is 1024"),
    ],
)
def test_a_bad_row_names_its_cause(stage, row, cause):
    assert cause in computed(stage, [row])[ERROR_COLUMN][0].as_py()


def test_only_a_generating_model_has_likelihoods():
    with pytest.raises(ConfigError, match="sampling_params has no meaning"):
        LoRAEngineStage(BASE, "likelihood", sampling_params={"max_tokens": 3})
    with LLM(BASE, "embed") as engine, pytest.raises(RequestError, match="task_type='embed'"):
        engine.likelihood("a", "b")
