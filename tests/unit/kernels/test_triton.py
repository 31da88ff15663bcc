"""The Triton kernels under the interpreter, and the reference kernels, against the formulas."""

import numpy as np
import pytest
import torch

from raylora import ConfigError
from raylora.kernels.operands import NO_STATE, AttentionShape, Bucket, GraphLimits, Sequences
from raylora.kernels.reference import ReferenceKernels
from raylora.kernels.triton.attention import MAX_SPLITS, capacities, cut_spans
from raylora.kernels.triton.backend import TritonKernels
from tests.support.experts_cases import ExpertsCase
from tests.support.kernel_cases import segments_of
from tests.support.kernel_suite import ExpertsSuite, KernelSuite, RecurrentSuite, ScoreTermsSuite
from tests.support.stepper import Recording
from tests.support.triton_suite import TritonSuite

LIMITS = GraphLimits([AttentionShape(1, 1, 16)], True, True, 1, 4, 4, 1, 16)
FOUR = Bucket(4, prefills=False, adapted=True)


class TestReference(KernelSuite, ScoreTermsSuite, RecurrentSuite, ExpertsSuite):
    @pytest.fixture
    def kernels(self):
        return ReferenceKernels("cpu", torch.float32)


class TestTriton(TritonSuite):
    @pytest.fixture(params=[torch.float32, torch.float16], ids=str)
    def kernels(self, request):
        if request.param == torch.float32 and "2_to_the_31" in request.node.name:
            # Half the address space, for the same offsets.
            pytest.skip("runs in float16")
        return TritonKernels("cpu", request.param)


def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(ConfigError, match="cannot multiply in bfloat16"):
        TritonKernels("cpu", torch.bfloat16)


@pytest.mark.parametrize("kv_heads", [1, 3, 8, 40])
def test_tiles_always_fit_the_fixed_buffers(kv_heads):
    rng, shape = np.random.default_rng(0), AttentionShape(3 * kv_heads, kv_heads, 64)
    for _ in range(200):
        rows, context = rng.choice([1, 2, 7, 64, 256, 1024]), rng.choice([300, 700, 1 << 20])
        new = rng.integers(1, rng.choice([2, 4, 100]), rows, np.int32)
        cached = rng.lognormal(rng.uniform(2, 10), rng.uniform(0, 3), rows).clip(0, context - new)
        tables = cut_spans(Sequences(new, cached.astype(np.int32), new[:, None]), shape)
        most = capacities(shape, int(new.sum()) * (new.max() > 1), rows, context)
        assert all(len(table) <= size for table, size in zip(tables, most, strict=False))
        assert len(tables.decode) >= sum(new == 1)


def test_one_long_context_among_short_ones_is_split():
    cached = np.array([100] * 255 + [100_000], np.int32)
    tables = cut_spans(
        Sequences(np.ones(256, np.int32), cached, cached[:, None]), AttentionShape(32, 8, 128)
    )
    assert tables.merges.tolist() == [[255, 255, MAX_SPLITS]]


@pytest.mark.parametrize(
    "states", [None, np.array([[0, 0, 3, 1]] * 3, np.int32)], ids=["none", "some"]
)
def test_a_graphs_padding_touches_no_state_and_no_adapter(states):
    kernels, ones = TritonKernels("cpu", torch.float32), np.ones(4, np.int32)
    bank = kernels.new_bank(1, 1, 1024)
    bank.place(0, 0, torch.zeros(16), np.array([[1, 0, 0, -1, -1]]))
    graphs = kernels.new_graphs(bank, LIMITS)
    tables = graphs.tables(FOUR)
    for rows, given in ((4, np.ones((4, 4), np.int32)), (3, states)):
        sequences = Sequences(ones[:rows], ones[:rows], ones[:rows, None], states=given)
        graphs.write(FOUR, np.zeros((1, rows), np.int64), segments_of([0] * rows), sequences)
    expected = [*sequences.state_table()[:, :3].tolist(), [NO_STATE] * 3]
    assert tables.states.decode[:, 1:].tolist() == expected
    assert tables.states.spans[:, 2:5].tolist() == expected
    assert tables.lora.slots.tolist() == [0, 0, 0, -1]


def test_no_routing_or_adapter_mix_changes_what_experts_launch(monkeypatch):
    kernels, ones = TritonKernels("cpu", torch.float32), np.ones(4, np.int32)
    case = ExpertsCase(kernels, [(3, 17), (0, 8)])
    graphs = kernels.new_graphs(case.bank, LIMITS)
    plan, (x, ids, shares) = graphs.tables(FOUR).lora, case.tokens(4)

    def recorded(slots, choices):
        sequences = Sequences(ones, ones, ones[:, None])
        graphs.write(FOUR, np.zeros((1, 4), np.int64), segments_of(slots), sequences)
        ids.copy_(case.tokens(4, choices)[1])
        with Recording().of(kernels, monkeypatch) as recording:
            routing = kernels.route(ids, case.experts, plan)
            inner = case.packed[1].linear(x, None, 1, routing, by_token=True)
            y = case.packed[2].linear(inner, None, 2, routing, by_token=False)
            kernels.combine(y, shares, routing)
        return recording

    first, second = recorded([-1] * 4, (0, 1)), recorded([0, 1, 1, -1], None)
    assert {"expert_matmul", "lora_expand"} <= {name for name, _ in first.calls}
    assert first.calls == second.calls and first.host_traffic == []
