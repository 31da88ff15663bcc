"""Weights in 16 bits and in int8, and the kernels on 8-float vectors."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks.workers import AVX2_ONLY, ROOT
from raylora.kernels.cpu.backend import CPUKernels
from raylora.kernels.cpu.simd import FEATURES, LANES
from raylora.kernels.operands import BASE_SLOT
from tests.support import panel_cases
from tests.support.experts_cases import ExpertsCase

# A small step; and a large one, whose panels are widened once, and cut along their depth.
SIZES = [(1, 1), (7, 67), (700, 2100)]


@pytest.mark.parametrize("sizes", SIZES[1:], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_stay_so_and_are_exact(dtype, sizes):
    if dtype == torch.float16 and "f16c" not in FEATURES:
        pytest.skip("this CPU keeps them in float32")
    panel_cases.check_16_bits(CPUKernels(), dtype, *sizes)


def test_one_weight_that_16_bits_cannot_hold_keeps_them_all_in_float32():
    weight = torch.ones(40, 30_000)
    weight[-1, -1] += 2**-20
    assert torch.equal(CPUKernels().pack(weight).rows(torch.tensor([39])), weight[-1:])


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_int8(sizes):
    panel_cases.check_int8(CPUKernels(int8=True), *sizes)


def test_an_outlier_costs_only_its_own_group():
    case = panel_cases.adapted_case(CPUKernels(int8=True), 256)
    case.weight[:, :64] = 0
    case.packed, x = case.kernels.pack(case.weight), torch.randn(3, 256)
    x[:, 5] = 1e4
    slots = [BASE_SLOT] * 3
    assert (panel_cases.multiply(case, x, slots) - case.expected(x, slots)).abs().max() < 0.05


@pytest.mark.parametrize("int8", [False, True])
def test_a_row_is_the_same_in_any_batch(int8):
    panel_cases.check_any_batch(CPUKernels(int8=int8))


def test_experts_in_16_bits_and_in_int8():
    sizes, slots = {"hidden": 200, "inner": 70}, [0] * 250 + [BASE_SLOT]
    exact, rounded = (ExpertsCase(CPUKernels(int8=on), [(4, 9)], **sizes) for on in (False, True))
    inputs = exact.tokens(len(slots))
    expected, actual = exact.launch(slots, *inputs), rounded.launch(slots, *inputs)
    assert 1e-3 < (actual - expected).norm() / expected.norm() < 0.02
    assert torch.equal(rounded.launch(slots[:1], *(each[:1] for each in inputs)), actual[:1])

    exact.weights = {index: weight.bfloat16() for index, weight in exact.weights.items()}
    exact.packed = {i: exact.kernels.pack_experts(weight) for i, weight in exact.weights.items()}
    exact.check(slots)


@pytest.mark.skipif(LANES == 8, reason="the other tests run on them")
def test_8_float_vectors_and_int8_without_vnni():
    command, settings = [sys.executable, "-m", panel_cases.__name__], os.environ | AVX2_ONLY
    assert subprocess.check_output(command, cwd=ROOT, env=settings, text=True).strip() == "8"
