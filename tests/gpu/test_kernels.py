"""The compiled kernels against the formulas."""

import pytest
import torch

from raylora.kernels.operands import (
    AttentionOptions,
    AttentionShape,
    ConvSizes,
    DeltaRuleSizes,
    ExpertsSizes,
    LayerSizes,
    Site,
)
from raylora.kernels.self_check import kernel_fault
from raylora.kernels.triton.backend import TritonKernels
from tests.support import experts_cases, fused_cases, recurrent_cases
from tests.support import kernel_cases as cases
from tests.support.recurrent_cases import ConvCase, DeltaRuleCase
from tests.support.triton_suite import TritonSuite

CAUSAL_128 = AttentionOptions(0.125, True, 128, 0.0)
TWO_SIDED = AttentionOptions(0.125, False, 0, 0.0)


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


@pytest.mark.parametrize("run", [40, 1100])
def test_fused_operations_at_a_real_size(kernels, run):
    fused_cases.check_gating(kernels, "silu", (3072, 3072), 1024, run)
    fused_cases.check_gelu(kernels, 3072, 1024, run)
    fused_cases.check_residual(kernels, False, 1024, 3072, run)
    fused_cases.check_rotary_attention(kernels, True, True, (16, 8, 128), 1024, run)


def test_gain_and_shift_at_a_real_size(kernels):
    cases.check_gain_shift_and_missing_slices(kernels, depth=1024, widths=(1024, 256, 256))


@pytest.mark.parametrize("window", [0, 700])
def test_attention_at_a_real_size(kernels, window):
    shape = {"heads": 32, "kv_heads": 8, "dim": 128, "window": window}
    cases.check_paged_attention(kernels, **shape)
    cases.check_long_context(kernels, (9000, 7, 513), **shape)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (ConvCase, {"channels": 8192}),
        (DeltaRuleCase, {"k_heads": 16, "heads": 32, "dk": 128, "dv": 128}),
    ],
)
def test_states_at_a_real_size(kernels, kind, sizes):
    recurrent_cases.check_steps(kind, kernels, prompt=100, **sizes)
    recurrent_cases.check_snapshots(kind, kernels, middle=40, **sizes)


def test_experts_at_an_aligned_size(kernels):
    experts_cases.check_mixed_adapters(kernels, experts=32, top_k=4, hidden=576, inner=320)
    experts_cases.check_crowded_experts(kernels, 300, hidden=576, inner=320)


@pytest.mark.parametrize(
    "use",
    [
        LayerSizes(2880, AttentionShape(64, 8, 64), CAUSAL_128, True, 16, has_sinks=True),
        LayerSizes(768, AttentionShape(12, 12, 64), TWO_SIDED, False, 0, has_bias=True),
        LayerSizes(1536, AttentionShape(8, 1, 512), AttentionOptions(1.0, True, 0, 0.0), True, 16),
        ConvSizes(2048, 3, True, False),
        DeltaRuleSizes(16, 48, 128, 128),
        ExpertsSizes(256, 8, 2048, 512, False),
    ],
    ids=["gpt-oss", "deberta", "gemma-4", "lfm2", "qwen3.5", "qwen3.5-moe"],
)
def test_the_start_up_check_passes_at_real_sizes(kernels, use):
    assert kernel_fault(kernels, use) is None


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
