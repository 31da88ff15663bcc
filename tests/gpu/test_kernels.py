"""The compiled kernels against the formulas."""

import pytest
import torch

from raylora.kernels.interface import Site
from raylora.kernels.triton.backend import TritonKernels
from tests.support import kernel_cases as cases
from tests.support.triton_suite import TritonSuite


@pytest.fixture
def kernels(dtype):
    yield TritonKernels("cuda", dtype)
    # The tests of large offsets take gigabytes, and other processes may share the card.
    torch.cuda.empty_cache()


class TestCompiled(TritonSuite):
    pass


@pytest.mark.parametrize(("mix", "rows"), [*((mix, 256) for mix in cases.MIXES), ("zipf", 2048)])
def test_lora_at_a_real_size(kernels, mix, rows):
    """Aligned sizes compile to vector loads and pipelines, which the odd ones never reach."""
    cases.check_mix(kernels, mix, rows, depth=2048, widths=(2048, 512, 512))


def test_gain_and_shift_at_a_real_size(kernels):
    cases.check_gain_shift_and_missing_slices(kernels, depth=1024, widths=(1024, 256, 256))


@pytest.mark.parametrize("window", [0, 700])
def test_attention_at_a_real_size(kernels, window):
    shape = {"heads": 32, "kv_heads": 8, "dim": 128, "window": window}
    cases.check_paged_attention(kernels, **shape)
    cases.check_long_context(kernels, (9000, 7, 513), **shape)


def test_an_upload_waits_for_a_step_that_still_reads_its_memory(kernels):
    case = cases.LinearCase(kernels)
    old, new, slots = case.adapter(8), case.adapter(8), [0] * 5
    case.place(0, old)
    x = cases.noise(case.rng, kernels.dtype, len(slots), case.depth)
    on_device, bias = x.cuda(), case.bias.cuda()

    def step():
        plan = kernels.plan_lora(cases.segments_of(slots), case.bank)
        result = case.packed.linear(on_device, bias, Site(1, case.widths), plan)
        return result, case.expected(x, slots)

    step()  # Compiles, which would outlast the delay.
    torch.cuda._sleep(500_000_000)
    delayed = step()
    case.bank.clear(0)
    case.place(0, new)
    following = step()
    cases.assert_close(*delayed, kernels.dtype)
    cases.assert_close(*following, kernels.dtype)
