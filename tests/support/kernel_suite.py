"""The tests that every backend passes. Subclass the suites beside a `kernels` fixture."""

import pytest

from tests.support import experts_cases, fused_cases, recurrent_cases
from tests.support import kernel_cases as cases
from tests.support.recurrent_cases import ConvCase, DeltaRuleCase


class KernelSuite:
    @pytest.mark.parametrize("mix", cases.MIXES)
    def test_each_row_gets_its_own_adapter(self, kernels, mix):
        cases.check_mix(kernels, mix, rows=19 if mix == "distinct" else 37)

    @pytest.mark.parametrize("rank", [1, 2, 7, 15, 16, 17, 64, 100, 256])
    def test_any_rank(self, kernels, rank):
        cases.check_rank(kernels, rank)

    @pytest.mark.parametrize(
        ("depth", "widths"),
        [(1, (1,)), (2100, (5,)), (32, (256, 257, 16)), (16, (3, 16, 5, 40, 7))],
    )
    def test_any_site(self, kernels, depth, widths):
        cases.check_rank(kernels, 9, depth, widths)

    def test_a_long_step(self, kernels):
        cases.check_mix(kernels, "zipf", rows=1025, depth=33, widths=(21,))

    def test_gain_shift_and_missing_slices(self, kernels):
        cases.check_gain_shift_and_missing_slices(kernels)

    def test_lora_is_an_operation_of_its_own(self, kernels):
        cases.check_lora_after_another_matmul(kernels)

    @pytest.mark.parametrize(("activation", "widths"), [("silu", (37, 37)), ("gelu_tanh", (74,))])
    def test_gated_linear(self, kernels, activation, widths):
        fused_cases.check_gating(kernels, activation, widths)

    def test_gelu_linear(self, kernels):
        fused_cases.check_gelu(kernels)

    @pytest.mark.parametrize("bias", [False, True])
    def test_linear_add(self, kernels, bias):
        fused_cases.check_residual(kernels, bias)

    @pytest.mark.parametrize(("normed", "paged"), [(True, True), (False, False)])
    def test_rotary_attention(self, kernels, normed, paged):
        fused_cases.check_rotary_attention(kernels, normed, paged)

    def test_a_reused_slot_inherits_nothing(self, kernels):
        cases.check_reused_slot(kernels)

    def test_the_whole_budget_can_be_used(self, kernels):
        cases.check_budget(kernels)

    @pytest.mark.parametrize(
        "shape",
        [
            {},
            {"heads": 1, "kv_heads": 1, "dim": 80, "block_size": 1},
            {"heads": 20, "kv_heads": 1, "dim": 8, "block_size": 128},
            {"heads": 2, "kv_heads": 1, "dim": 128, "block_size": 4, "window": 9},
            {"heads": 4, "kv_heads": 2, "dim": 16, "window": 40, "softcap": 2.5},
        ],
        ids=str,
    )
    def test_paged_attention(self, kernels, shape):
        cases.check_paged_attention(kernels, **shape)

    @pytest.mark.parametrize(("causal", "window"), [(False, 0), (False, 6), (True, 0)])
    def test_attention_without_a_cache(self, kernels, causal, window):
        cases.check_cache_free_attention(kernels, causal, window)

    def test_a_prefix_shared_within_one_call(self, kernels):
        cases.check_shared_prefix(kernels)

    @pytest.mark.parametrize("window", [0, 20])
    def test_a_long_context(self, kernels, window):
        cases.check_long_context(kernels, window=window)

    @pytest.mark.parametrize(("rows", "width", "offset"), [(1, 7, 0), (37, 100, 1), (3, 4100, 0)])
    def test_rms_norm(self, kernels, rows, width, offset):
        cases.check_rms_norm(kernels, rows, width, offset)

    @pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
    @pytest.mark.parametrize(("rows", "width"), [(37, 13), (3, 1100)])
    def test_act_and_mul(self, kernels, rows, width, activation):
        cases.check_act_and_mul(kernels, rows, width, activation)

    @pytest.mark.parametrize(("rows", "width"), [(37, 13), (17, 1100)])
    def test_gelu(self, kernels, rows, width):
        cases.check_gelu(kernels, rows, width)

    @pytest.mark.parametrize(("tokens", "heads", "dim"), [(1, 1, 2), (13, 5, 24), (3, 9, 128)])
    def test_rope(self, kernels, tokens, heads, dim):
        cases.check_rope(kernels, tokens, heads, dim)

    def test_rows_of_a_packed_weight(self, kernels):
        cases.check_rows(kernels)


class ScoreTermsSuite:
    """Attention's sinks and relative bias."""

    @pytest.mark.parametrize("window", [0, 5])
    def test_sinks_with_a_cache(self, kernels, window):
        cases.check_paged_sinks(kernels, window)

    def test_sinks_without_a_cache(self, kernels):
        cases.check_cache_free_sinks(kernels)

    @pytest.mark.parametrize("by_key", [False, True])
    def test_relative_bias(self, kernels, by_key):
        cases.check_relative_bias(kernels, by_key)

    def test_relative_bias_with_shared_keys_and_a_window(self, kernels):
        cases.check_relative_bias(kernels, True, (2, 37), heads=4, window=6)


class RecurrentSuite:
    """`causal_conv` and `gated_delta_rule`."""

    @pytest.mark.parametrize(
        "sizes",
        [
            {"prompt": 37},
            {"channels": 8, "taps": 3, "bias": True, "silu": False},
            {"channels": 530, "taps": 2, "bias": True},
        ],
        ids=str,
    )
    def test_causal_conv(self, kernels, sizes):
        recurrent_cases.check_steps(ConvCase, kernels, **sizes)

    @pytest.mark.parametrize(
        "sizes",
        [
            {"heads": 1, "dk": 8, "dv": 8, "prompt": 19},
            {"k_heads": 2, "heads": 4, "prompt": 2},
            {"heads": 1, "dk": 24, "dv": 70, "prompt": 2},
        ],
        ids=str,
    )
    def test_gated_delta_rule(self, kernels, sizes):
        recurrent_cases.check_steps(DeltaRuleCase, kernels, **sizes)

    @pytest.mark.parametrize("kind", [ConvCase, DeltaRuleCase])
    def test_a_snapshot_resumes_its_prefix(self, kernels, kind):
        recurrent_cases.check_snapshots(kind, kernels)

    @pytest.mark.parametrize("kind", [ConvCase, DeltaRuleCase])
    def test_spans_without_states_start_from_zeros(self, kernels, kind):
        recurrent_cases.check_without_states(kind, kernels)

    @pytest.mark.parametrize("kind", [ConvCase, DeltaRuleCase])
    def test_a_span_does_not_change_with_the_span_before_it(self, kernels, kind):
        recurrent_cases.check_span_before(kind, kernels)


class ExpertsSuite:
    """`pack_experts`, `route`, the packed experts' `linear`, and `combine`."""

    @pytest.mark.parametrize(
        "sizes", [{}, {"experts": 3, "top_k": 3, "hidden": 64, "inner": 8, "bias": False}], ids=str
    )
    def test_each_token_gets_its_own_adapter_on_its_experts(self, kernels, sizes):
        experts_cases.check_mixed_adapters(kernels, **sizes)

    def test_experts_without_adapters(self, kernels):
        experts_cases.check_base_alone(kernels)

    def test_crowded_and_idle_experts(self, kernels):
        experts_cases.check_crowded_experts(kernels)

    def test_a_token_does_not_change_with_the_tokens_before_it(self, kernels):
        experts_cases.check_tokens_before(kernels)
