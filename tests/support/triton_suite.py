"""What the Triton backend passes beyond `KernelSuite`, interpreted and on a GPU alike."""

import numpy as np
import pytest
import torch

from raylora.kernels.interface import BASE_SLOT, AttentionOptions, AttentionShape, Sequences, Site
from raylora.kernels.triton.attention import MIN_SPLIT_KEYS
from raylora.kernels.triton.lora import MAX_SHORT_ROWS, SHORT, TALL
from tests.support import kernel_cases as cases
from tests.support.kernel_suite import KernelSuite

PAST_INT32 = 2**31 + 64


def far_apart(tensor, device):
    """The same values with the last row past 2^31 entries. A CPU maps only the pages written."""
    row_stride = PAST_INT32 // (len(tensor) - 1) // 16 * 16 + 16
    strides = (row_stride, *tensor.contiguous().stride()[1:])
    spread = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    return spread.copy_(tensor)


class TritonSuite(KernelSuite):
    @pytest.mark.parametrize("rows", [MAX_SHORT_ROWS, MAX_SHORT_ROWS + 1])
    def test_both_sides_of_the_change_of_tiling(self, kernels, rows):
        """With runs on both sides of each tile's height, and an input wide enough to split."""
        case = cases.LinearCase(kernels, depth=272, widths=(16,))
        for slot, rank in enumerate((16, 17, 1, 8)):
            case.place(slot, case.adapter(rank))
        lengths = [SHORT.rows, SHORT.rows + 1, TALL.rows, TALL.rows + 1]
        case.check(np.repeat([BASE_SLOT, 0, 1, 2, 3], [rows - sum(lengths), *lengths]))

    def test_both_sides_of_splitting_a_context(self, kernels):
        cases.check_long_context(kernels, (2 * MIN_SPLIT_KEYS - 1, 2 * MIN_SPLIT_KEYS), dim=16)

    def test_an_empty_slot_is_refused(self, kernels):
        case = cases.LinearCase(kernels)
        case.place(1, case.adapter(2))
        case.bank.clear(1)
        with pytest.raises(ValueError, match=r"empty adapter slots: \[1\]"):
            case.launch([BASE_SLOT, 1])

    def test_adapters_and_activations_past_2_to_the_31(self, kernels):
        budget = (PAST_INT32 + (1 << 20)) * kernels.dtype.itemsize
        case = cases.LinearCase(kernels, budget=budget, bias=False)
        adapter = case.adapter(9, gain=True, shift=True)
        assert case.place(0, adapter, PAST_INT32 * kernels.dtype.itemsize).storage_offset() > 2**31
        slots = [BASE_SLOT, 0, 0, 0]
        x = cases.noise(case.rng, kernels.dtype, len(slots), case.depth)
        out = far_apart((x.float() @ case.weight.float().T).to(x.dtype), kernels.device)
        plan = kernels.plan_lora(cases.segments_of(slots), case.bank)
        site = Site(1, case.widths)
        kernels.add_lora(out, far_apart(x, kernels.device), site, plan)
        cases.assert_close(out.contiguous(), case.expected(x, slots), kernels.dtype)

    def test_cache_blocks_past_2_to_the_31(self, kernels):
        first_block = PAST_INT32 // (16 * 2 * 16) + 1
        case = cases.AttentionCase(kernels, (20, 5), 4, 2, 16, 16, first_block)
        options = AttentionOptions(0.25, True, 0, 0.0)
        case.check([(0, 0, 19), (1, 0, 5)], options)
        case.check([(0, 19, 1)], options)

    def test_rows_past_2_to_the_31(self, kernels):
        rng, device = np.random.default_rng(0), kernels.device
        x = cases.noise(rng, kernels.dtype, 4, 2, 16).to(device)
        near, far = x.clone(), far_apart(x, device)
        lengths = Sequences(np.array([3, 1], np.int32), np.zeros(2, np.int32), None)
        plan, options = (
            kernels.plan_attention(lengths, AttentionShape(2, 2, 16)),
            AttentionOptions(1.0, False, 0, 0.0),
        )

        def results(x):
            kernels.rope(x, *torch.ones(2, 4, 16, dtype=x.dtype, device=device))
            yield x
            yield kernels.attention(x, x, x, None, plan, options)
            yield kernels.rms_norm(x.flatten(1), near[0].flatten(), 1e-5, 0.0)
            yield kernels.act_and_mul(x.flatten(1), "silu")

        for expected, actual in zip(results(near), results(far), strict=True):
            assert torch.equal(actual, expected)
