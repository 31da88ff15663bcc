import math

import pytest
import torch
import transformers

from raylora.config import LOGPROBS_MODES
from raylora.engine.completion import position_logprobs
from raylora.engine.sampling import random_sample
from raylora.engine.sampling.sampler import score_tokens
from raylora.errors import RequestError
from raylora.kernels.triton.backend import TritonKernels
from tests.support.sampling import completion, feed, launch, step, tiny_processor, tokens_of
from tests.support.tiny import EOS

# Several of the sampler's blocks, and not a whole number of them.
WIDTH = 700
PROMPT = [10, 300, 300, 650]
GENERATED = [300, 20, 20, 20, 699]
CASES = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.7, "top_k": 30},
    {"top_k": 3},
    {"top_k": WIDTH + 5},
    {"top_p": 0.8},
    {"top_p": 0.999, "temperature": 0.5},
    {"top_p": 1e-9},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"temperature": 1.3, "min_p": 0.02, "top_k": 40, "top_p": 0.7},
    {"min_p": 0.03, "top_p": 0.6},
    {"repetition_penalty": 1.4},
    {"presence_penalty": 1.0, "frequency_penalty": -0.5},
    {"logit_bias": {20: 2.0, 10: -math.inf}, "repetition_penalty": 1.3, "top_k": 12},
    {"min_tokens": 9, "stop_token_ids": [650], "top_p": 0.9},
]


def random_logits(rows=1, width=WIDTH, seed=0):
    return 2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def case_logits():
    logits = random_logits().clamp(max=4) + random_logits(seed=1) / 10
    logits[0, [EOS, 10, 20, 300, 650, 699]] = torch.tensor([6.0, 5.5, 5.0, 6.5, 5.8, -1.0])
    return logits


def case_sample(case, **more):
    return feed(completion(prompt=PROMPT, vocab_size=WIDTH, **case | more), GENERATED)


def expected_logits(case):
    """By transformers' logits processors, in vLLM's order."""
    history, scores = torch.tensor([PROMPT + GENERATED]), case_logits()
    if "logit_bias" in case:
        bias = {(token_id,): value for token_id, value in case["logit_bias"].items()}
        scores = transformers.SequenceBiasLogitsProcessor(bias)(history, scores)
    if "min_tokens" in case:
        scores = transformers.MinNewTokensLengthLogitsProcessor(
            len(PROMPT), case["min_tokens"], [EOS, *case["stop_token_ids"]]
        )(history, scores)
    if "repetition_penalty" in case:
        penalty = transformers.RepetitionPenaltyLogitsProcessor(case["repetition_penalty"])
        scores = penalty(history, scores)
    # transformers has neither of these two: this is OpenAI's definition.
    counts = torch.bincount(torch.tensor(GENERATED), minlength=WIDTH)
    scores = scores - case.get("frequency_penalty", 0) * counts
    scores = scores - case.get("presence_penalty", 0) * (counts > 0)
    for name, warper in (
        ("temperature", transformers.TemperatureLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
    ):
        if name in case:
            scores = warper(case[name])(history, scores)
    return scores[0]


def expected_probabilities(case):
    return expected_logits(case).softmax(0)


def test_a_mixed_batch_is_drawn_from_transformers_distributions(monkeypatch):
    race, seen = random_sample._race, {}

    def recording_race(weights, streams, positions):
        seen.update(zip(streams.tolist(), weights[:, :WIDTH], strict=True))
        return race(weights, streams, positions)

    monkeypatch.setattr(random_sample, "_race", recording_race)
    samples = [case_sample(case, seed=seed) for seed, case in enumerate(CASES)]
    step(case_logits().repeat(len(CASES), 1), samples)
    for case, sample in zip(CASES, samples, strict=True):
        weights, expected = seen[sample.stream], expected_probabilities(case)
        assert torch.equal(weights > 0, expected > 0), case
        torch.testing.assert_close(weights / weights.sum(), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("case", "over"),
    [
        (CASES[0], "seeds"),
        (CASES[0], "positions"),
        (CASES[10], "samples"),
        (CASES[14], "positions"),
    ],
)
def test_frequencies_match_the_distribution(case, over):
    draws = 6000
    if over == "positions":
        samples, positions = [case_sample(case)] * draws, list(range(draws))
    else:
        name = "seed" if over == "seeds" else "index"
        samples = [completion(vocab_size=WIDTH, **case, **{name: i}) for i in range(draws)]
        positions = None
    tokens = [token.token_id for token in step(case_logits().repeat(draws, 1), samples, positions)]
    counts = torch.bincount(torch.tensor(tokens), minlength=WIDTH)
    expected = draws * expected_probabilities(case)
    assert not counts[expected == 0].any()
    common = expected >= 5
    chi_square = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_square < common.sum() + 4 * (2 * common.sum()).sqrt()


def test_greedy_rows_take_the_likeliest_adjusted_token():
    samples = [case_sample(case, temperature=0) for case in CASES]
    # As a slice of a wider table, which is how a padded head may deliver them.
    logits = torch.nn.functional.pad(case_logits().repeat(len(CASES), 1), (0, 9))[:, :WIDTH]
    sampled = launch(logits, samples, [len(GENERATED)] * len(CASES))
    expected = [int(expected_probabilities(case).argmax()) for case in CASES]
    assert sampled.token_ids.tolist() == [t.token_id for t in tokens_of(sampled)] == expected
    assert set(expected) == {300, EOS}


def test_a_seeded_row_ignores_neighbours_padding_and_the_engines_seed():
    logits = random_logits(len(CASES))
    padded = torch.nn.functional.pad(logits, (0, 333), value=-math.inf)
    for position in range(5, 12):
        alone = [
            step(logits[[row]], [case_sample(case, seed=7)], [position])[0].token_id
            for row, case in enumerate(CASES)
        ]
        samples = [case_sample(case, seed=7, fallback_seed=1) for case in CASES[::-1]]
        together = step(padded.flip(0), samples, [position] * len(CASES))
        assert [token.token_id for token in together[::-1]] == alone


def test_rounding_in_the_logits_rarely_changes_a_seeded_draw():
    """Batches round differently. A cumulative-sum draw would change in most of these rows."""
    logits = random_logits(100, 20_000) / 2
    samples = [completion(vocab_size=20_000, seed=seed) for seed in range(100)]
    rounded = step(logits.bfloat16().float() + torch.linspace(0, 0.005, 20_000), samples)
    assert (
        sum(a.token_id != b.token_id for a, b in zip(step(logits, samples), rounded, strict=True))
        <= 3
    )


def test_tokens_that_tie_at_the_cut_all_stay():
    logits = torch.full((200, WIDTH), -9.0)
    logits[:, [5, 400, 600]] = 3.0
    for case in ({"top_k": 2}, {"top_p": 0.4}):
        samples = [completion(index, vocab_size=WIDTH, **case) for index in range(200)]
        assert {token.token_id for token in step(logits, samples)} == {5, 400, 600}


def test_logprobs_are_the_models_own():
    logits = random_logits(3)
    logits[2, 6:] = -math.inf
    shared = {"vocab_size": WIDTH, "max_tokens": 1}
    samples = [
        completion(**shared),
        completion(**shared, logprobs=2, temperature=0.3, logit_bias={9: 100}),
        completion(**shared, logprobs=10, temperature=0),
    ]
    for sample, token in zip(samples, step(logits, samples), strict=True):
        sample.append(*token)
    plain, biased, narrow = (sample.output() for sample in samples)
    assert plain.logprobs is plain.cumulative_logprob is None
    raw = logits.log_softmax(1)
    assert list(biased.logprobs[0]) == [9, *raw[1].topk(2).indices.tolist()]
    for token_id, entry in biased.logprobs[0].items():
        assert entry.logprob == pytest.approx(float(raw[1, token_id]))
        assert entry.rank == 1 + (raw[1] > raw[1, token_id]).sum()
    assert biased.cumulative_logprob == pytest.approx(float(raw[1, 9]))
    assert list(narrow.logprobs[0]) == raw[2].topk(6).indices.tolist()


@pytest.mark.parametrize(
    ("mode", "backend"),
    [*((mode, "torch") for mode in LOGPROBS_MODES), ("processed_logprobs", "triton")],
)
def test_each_logprobs_mode_reports_transformers_values_and_draws_the_same(mode, backend):
    draw = TritonKernels("cpu", torch.float32).draw if backend == "triton" else None
    samples = [case_sample(case, seed=3, logprobs=WIDTH) for case in CASES]
    samples.append(case_sample(CASES[14], temperature=0, logprobs=WIDTH))
    cases = [*CASES, {name: value for name, value in CASES[14].items() if name != "top_k"}]
    samples.append(case_sample(CASES[10], seed=3))
    logits = case_logits().repeat(len(samples), 1)
    *tokens, unscored = drawn = tokens_of(launch(logits.clone(), samples, None, draw, mode))
    assert [t.token_id for t in drawn] == [t.token_id for t in step(logits, samples)]
    assert unscored.scores is None
    for case, (token_id, _, scores) in zip(cases, tokens, strict=True):
        expected = expected_logits(case if mode.startswith("processed") else {})
        expected = expected.log_softmax(0) if mode.endswith("logprobs") else expected
        torch.testing.assert_close(torch.tensor(scores.top_logprobs), expected[scores.top_ids])
        assert scores.logprob == pytest.approx(float(expected[token_id]), abs=1e-5)
        assert scores.rank == 1 + (expected > expected[token_id]).sum()


def test_score_prompt():
    logits, processor = random_logits(3, 260), tiny_processor()
    raw = logits.log_softmax(1)
    for row, (token_id, scores) in enumerate(
        zip([68, EOS, 70], score_tokens(logits, [68, EOS, 70], 1), strict=True)
    ):
        entries = position_logprobs(scores, processor, 1)
        assert list(entries) == [token_id, int(raw[row].argmax())]
        assert entries[token_id].logprob == pytest.approx(float(raw[row, token_id]))
        assert entries[token_id].decoded_token == ["a", "</s>", "c"][row]


@pytest.mark.parametrize(
    "case", [{"temperature": 0}, {}, {"top_p": 0.5, "logprobs": 2}, {"top_k": 4, "top_p": 0.5}]
)
def test_a_row_with_nothing_to_draw_fails_alone(case):
    logits = random_logits(4)
    logits[0, 650], logits[1, 3] = math.nan, math.inf
    all_banned = dict.fromkeys(range(WIDTH), -math.inf)
    samples = [
        completion(vocab_size=WIDTH, logit_bias=bias, **case)
        for bias in (None, None, all_banned, None)
    ]
    tokens = step(logits, samples)
    for row, message in enumerate(["not finite", "not finite", "no token is allowed"]):
        assert tokens[row].token_id == 0
        with pytest.raises(RequestError, match=message):
            samples[row].append(*tokens[row])
    assert tokens[3] == step(logits[3:], samples[3:])[0]


@pytest.mark.parametrize("params", [{"logit_bias": {260: 1}}, {"stop_token_ids": [2**70]}])
def test_ids_outside_the_rows_vocabulary_fail_before_any_step(params):
    with pytest.raises(RequestError, match="outside this row's vocabulary of 260"):
        completion(**params)
