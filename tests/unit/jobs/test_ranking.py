"""The bootstrap, on scores whose truth is known."""

import re
from collections import Counter

import numpy as np
import pytest

from raylora.jobs.resume.summary import Summary
from raylora.jobs.sweep.chart import step_chart
from raylora.jobs.sweep.ranking import rank
from raylora.jobs.sweep.scores import Scores
from raylora.stage.evaluation import EXACT_MATCH, LOSS


def ranking(amounts, metric=LOSS, weights=1, prefix="a", **options):
    """The first row of `amounts` is the base's."""
    amounts = np.array(amounts, np.float32)
    names = [None, *(f"{prefix}{index}" for index in range(1, len(amounts)))]
    summaries = [Summary(amounts.shape[1], adapters=Counter([(name, name)])) for name in names]
    weights = np.broadcast_to(np.float32(weights), amounts.shape)
    scores = Scores(amounts, weights, np.zeros(amounts.shape, bool), summaries)
    return rank(names, scores, metric, **options)


def ranked(*arguments, **options):
    return {entry.name: entry for entry in ranking(*arguments, **options).entries}


def test_pairing_shows_a_small_steady_gain_among_rows_that_vary():
    rng = np.random.default_rng(0)
    base, noise = rng.uniform(1, 5, 200), rng.normal(0, 0.05, 200)
    entries = ranked([base, base - 0.02, base - 0.019 + noise - noise.mean()])
    assert list(entries) == ["a1", "a2", None]
    assert entries["a1"].interval[1] > entries[None].score
    assert [entry.tied_with_best for entry in entries.values()] == [True, True, False]
    assert [entry.beats_base for entry in entries.values()] == [True, True, None]


def test_an_interval_is_the_binomial_one():
    right = np.arange(400) < 300
    low, high = ranked([right, ~right], EXACT_MATCH)[None].interval
    half = 1.96 * (0.75 * 0.25 / 400) ** 0.5
    assert (low, high) == pytest.approx((0.75 - half, 0.75 + half), abs=0.004)


def test_luck_seldom_parts_many_equal_adapters():
    rng = np.random.default_rng(1)
    trials = [ranked(rng.random((31, 100)) < 0.6, EXACT_MATCH).values() for _ in range(100)]
    # Each has a chance of 2.5%. Thirty separate comparisons would give about 25%.
    assert np.mean([any(entry.beats_base for entry in entries) for entries in trials]) < 0.08
    assert np.mean([not entry.tied_with_best for entries in trials for entry in entries]) < 0.05


def test_equal_scores_go_to_the_base_and_one_row_decides_nothing():
    same = ranked([[1, 2, 3]] * 2)
    assert list(same) == [None, "a1"] and same["a1"].tied_with_best and not same["a1"].beats_base
    single = ranked([[3], [1]])
    assert single[None].tied_with_best and not single["a1"].beats_base


def test_loss_by_token_or_by_batch():
    amounts, tokens = [[2, 12, 30]] * 2, [1, 3, 6]
    assert ranked(amounts, weights=tokens)[None].score == pytest.approx(44 / 10)
    by_batch = ranked(amounts, weights=tokens, batch_size=2)[None].score
    assert by_batch == pytest.approx((2 * 14 / 4 + 30 / 6) / 3)


@pytest.mark.parametrize(
    "losses", [[9, 0.31, 0.3, 0.32], [5, 4, 0.03, 0.02, 0.025], [2, 1, 1e-7], [1, 0, 0], [2, 2]]
)
def test_the_chart_keeps_checkpoints_apart_whatever_the_range(losses):
    chart = step_chart(ranking([[each] * 2 for each in losses], prefix="checkpoint-"))
    heights = [float(y) for y in re.findall(r'cy="([^"]+)"', chart)]
    assert all(0 < y < 340 for y in heights)
    order = np.argsort(losses[1:])
    gaps = -np.diff(np.take(heights, order))
    assert list(gaps > 5) == list(np.diff(np.take(losses[1:], order)) > 0)
