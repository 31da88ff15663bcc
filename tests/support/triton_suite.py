"""The shared suites and what else the Triton backend passes, interpreted and on a GPU alike."""

import numpy as np
import pytest
import torch

from raylora.kernels.operands import (
    BASE_SLOT,
    NO_STATE,
    AttentionOptions,
    AttentionShape,
    Sequences,
    Site,
)
from raylora.kernels.triton.attention import MIN_SPLIT_KEYS
from raylora.kernels.triton.lora import MAX_SHORT_ROWS, SHORT, TALL
from raylora.kernels.triton.routing import BLOCK_PAIRS, SHORT_ROWS
from raylora.kernels.triton.states import CHUNK
from tests.support import experts_cases, recurrent_cases
from tests.support import kernel_cases as cases
from tests.support.kernel_suite import ExpertsSuite, KernelSuite, RecurrentSuite, ScoreTermsSuite
from tests.support.recurrent_cases import ConvCase, DeltaRuleCase

PAST_INT32 = 2**31 + 64


def far_apart(tensor, device):
    """The same values with the last row past 2^31 entries. A CPU maps only the pages written."""
    row_stride = PAST_INT32 // (len(tensor) - 1) // 16 * 16 + 16
    strides = (row_stride, *tensor.contiguous().stride()[1:])
    spread = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    return spread.copy_(tensor)


class TritonSuite(KernelSuite, ScoreTermsSuite, RecurrentSuite, ExpertsSuite):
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

    def test_a_split_context_counts_its_sink_once(self, kernels):
        length = 2 * MIN_SPLIT_KEYS
        case = cases.AttentionCase(kernels, (length,), 2, 1, 16, block_size=16)
        case.launch([(0, 0, length - 1)], AttentionOptions(1.0, True, 1, 0.0))
        sinks = torch.tensor([6, 9], dtype=kernels.dtype)
        for window in (0, 20):
            case.check([(0, length - 1, 1)], AttentionOptions(0.25, True, window, 0.0), sinks)

    def test_the_widest_heads(self, kernels):
        case = cases.AttentionCase(kernels, (11,), 8, 1, 512, block_size=16)
        for span in ((0, 0, 10), (0, 10, 1)):
            case.check([span], AttentionOptions(512**-0.5, True, 0, 0.0))

    @pytest.mark.parametrize("middle", [CHUNK - 1, CHUNK, 2 * CHUNK + 1])
    def test_snapshots_on_both_sides_of_a_chunks_end(self, kernels, middle):
        recurrent_cases.check_snapshots(DeltaRuleCase, kernels, middle)

    def test_decoding_whole_blocks_of_one_head(self, kernels):
        recurrent_cases.check_steps(DeltaRuleCase, kernels, k_heads=2, heads=4, dk=128, dv=64)

    def test_a_chunk_of_one_repeated_key(self, kernels):
        """With beta near 1 and little decay, the powers of its matrix reach 10^8."""
        case = DeltaRuleCase(kernels, (2 * CHUNK,))
        _, k, _, _, b = case.split(case.inputs[0])
        k[:], b[:], case.gates[0] = k[0].clone(), 6, -9
        case.check([(0, 0, 2 * CHUNK)], None)

    def test_a_huge_decay_hides_no_later_one(self, kernels):
        case = DeltaRuleCase(kernels, (CHUNK + 9,))
        case.split(case.inputs[0])[3][2] = 60000
        case.check([(0, 0, CHUNK + 9)], None)

    @pytest.mark.parametrize("kind", [ConvCase, DeltaRuleCase])
    def test_states_past_2_to_the_31(self, kernels, kind):
        case = kind(kernels, (5,))
        case.states = far_apart(case.states, kernels.device)
        last = len(case.states) - 1
        for span in ((0, 0, 2), (0, 2, 1), (0, 3, 2)):
            case.check([span], [(last if span[1] else NO_STATE, last, NO_STATE, 0)])

    @pytest.mark.parametrize("tokens", [5 * SHORT_ROWS // 2, 5 * SHORT_ROWS // 2 + 1])
    def test_both_sides_of_the_experts_change_of_tiling(self, kernels, tokens):
        experts_cases.check_crowded_experts(kernels, tokens)

    def test_routing_more_pairs_than_a_block(self, kernels):
        case = experts_cases.ExpertsCase(kernels, [(4, 4), (2, 0)], experts=3, hidden=8, inner=8)
        case.check(np.repeat([1, BASE_SLOT, 0], [70, 30, BLOCK_PAIRS // 2]).tolist())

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
