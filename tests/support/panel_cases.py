"""Checks of the CPU kernels' number formats. As a program, they and a few more on its vectors."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from raylora.kernels.cpu.backend import CPUKernels
from raylora.kernels.cpu.simd import LANES
from raylora.kernels.operands import BASE_SLOT, Site
from tests.support import kernel_cases as cases

_GROUP = 64


def in_int8(x):
    """Each group of a row, rounded to whole 127ths of its largest value."""
    groups = F.pad(x, (0, -x.shape[-1] % _GROUP)).unflatten(-1, (-1, _GROUP))
    steps = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / steps).round() * steps).flatten(-2)[..., : x.shape[-1]]


def adapted_case(kernels, depth, widths=(70, 25)):
    case = cases.LinearCase(kernels, depth, widths)
    case.place(0, case.adapter(5, gain=True, shift=True))
    case.place(1, case.adapter(40))
    return case


def multiply(case, x, slots):
    plan = case.kernels.plan_lora(cases.segments_of(slots), case.bank)
    return case.packed.linear(x, case.bias, Site(1, case.widths), plan)


def check_16_bits(kernels, dtype, rows, depth):
    """Exact and half the size, whether it is given in that type or only holds such values."""
    case = adapted_case(kernels, depth)
    whole_bytes, case.weight = case.packed.panels.nbytes, case.weight.to(dtype)
    for given in (case.weight, case.weight.float()):
        case.packed = kernels.pack(given)
        assert 2 * case.packed.panels.nbytes == whole_bytes
        assert torch.equal(case.packed.rows(torch.arange(len(given))), given.float())
    case.check(cases.mixed_slots("uniform", rows, 2))


def check_int8(kernels, rows, depth):
    """Both sides of the base's product are rounded, and nothing of the adapters'."""
    case, slots = adapted_case(kernels, depth), cases.mixed_slots("uniform", rows, 2)
    rounded = case.packed.rows(torch.arange(len(case.weight)))
    torch.testing.assert_close(rounded, in_int8(case.weight))
    # Well short of a tie, where the last bit would decide how it rounds.
    whole = in_int8(cases.noise(case.rng, torch.float32, rows, depth))
    x = whole * (1 - 1e-3 * (torch.arange(depth) % 2))
    x[0, _GROUP:] = 0
    case.weight, bias = rounded, case.bias
    expected = case.expected(x, slots)
    case.bias = None
    # What the base's product loses by rounding x, under each row's gain.
    lost = case.expected(in_int8(x) - x, slots)
    case.weight = torch.zeros_like(rounded)
    expected += lost - case.expected(in_int8(x) - x, slots)
    case.bias = bias
    cases.assert_close(multiply(case, cases.strided(x, "cpu"), slots), expected, torch.float32)


def check_any_batch(kernels, rows=700, depth=200):
    """Not by a bit: alone, in a small step or a large one, beside NaN or huge values."""
    case, slots = adapted_case(kernels, depth), np.array([0, 1, BASE_SLOT]).repeat(rows // 3)
    x = cases.noise(case.rng, torch.float32, len(slots), depth)
    x[1, 7], x[2] = math.nan, 1e6
    together = multiply(case, x, slots)
    assert together[1].isnan().all() and together[2:].isfinite().all()
    for picked in (slice(0, 1), slice(rows // 2, rows // 2 + 2), slice(3, None, 20)):
        assert torch.equal(multiply(case, x[picked], slots[picked]), together[picked])


if __name__ == "__main__":
    exact, int8 = CPUKernels(), CPUKernels(int8=True)
    for sizes in ((7, 67), (300, 2100)):
        cases.check_mix(exact, "zipf", *sizes)
        check_16_bits(exact, torch.bfloat16, *sizes)
        check_int8(int8, *sizes)
    check_any_batch(int8)
    cases.check_paged_attention(exact)
    cases.check_cache_free_attention(exact, False, 6)
    cases.check_gelu(exact, 5, 13)
    cases.check_act_and_mul(exact, 5, 13, "silu")
    print(LANES)
