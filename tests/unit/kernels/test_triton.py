"""The Triton kernels under the interpreter, and the reference kernels, against the formulas."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from raylora import ConfigError
from raylora.kernels.interface import NO_STATE, AttentionShape, Sequences
from raylora.kernels.reference import ReferenceKernels
from raylora.kernels.triton.attention import MAX_SPLITS, cut_spans, decode_capacity
from raylora.kernels.triton.backend import TritonKernels
from raylora.kernels.triton.bank import SideStreamUploads
from tests.support.experts_cases import ExpertsCase
from tests.support.kernel_cases import segments_of
from tests.support.kernel_suite import ExpertsSuite, KernelSuite, RecurrentSuite, ScoreTermsSuite
from tests.support.stepper import Recording
from tests.support.triton_suite import TritonSuite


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
def test_decode_tiles_always_fit_the_fixed_buffers(kv_heads):
    rng = np.random.default_rng(0)
    for _ in range(200):
        rows = rng.choice([1, 2, 7, 64, 256, 1024])
        cached = rng.lognormal(rng.uniform(2, 10), rng.uniform(0, 3), rows).clip(0, 1 << 20)
        sequences = Sequences(np.ones(rows, np.int32), cached.astype(np.int32), None)
        tables = cut_spans(sequences, AttentionShape(kv_heads, kv_heads, 64))
        tiles, merges = decode_capacity(rows, kv_heads)
        assert rows <= len(tables.decode) <= tiles and len(tables.merges) <= merges


def test_one_long_context_among_short_ones_is_split():
    cached = np.array([100] * 255 + [100_000], np.int32)
    tables = cut_spans(Sequences(np.ones(256, np.int32), cached, None), AttentionShape(32, 8, 128))
    assert tables.merges.tolist() == [[255, 255, MAX_SPLITS]]


@pytest.mark.parametrize(
    "states", [None, np.array([[0, 0, 3, 1]] * 3, np.int32)], ids=["none", "some"]
)
def test_a_graphs_padding_touches_no_state_and_no_adapter(states):
    kernels, ones = TritonKernels("cpu", torch.float32), np.ones(4, np.int32)
    bank = kernels.new_bank(1, 1, 1024)
    bank.place(0, 0, torch.zeros(16), np.array([[1, 0, 0, -1, -1]]))
    graphs = kernels.new_graphs(bank, [AttentionShape(1, 1, 16)], 1, 4, 1)
    tables = graphs.tables(4)
    for rows, given in ((4, np.ones((4, 4), np.int32)), (3, states)):
        sequences = Sequences(ones[:rows], ones[:rows], ones[:rows, None], states=given)
        assert graphs.write(np.zeros((1, rows), np.int64), segments_of([0] * rows), sequences) == 4
    expected = [*sequences.state_table()[:, :3].tolist(), [NO_STATE] * 3]
    assert tables.states.decode[:, 1:].tolist() == expected
    assert tables.states.spans[:, 2:5].tolist() == expected
    assert tables.lora.slots.tolist() == [0, 0, 0, -1]


def test_no_routing_or_adapter_mix_changes_what_experts_launch(monkeypatch):
    kernels, ones = TritonKernels("cpu", torch.float32), np.ones(4, np.int32)
    case = ExpertsCase(kernels, [(3, 17), (0, 8)])
    graphs = kernels.new_graphs(case.bank, [AttentionShape(1, 1, 16)], 1, 4, 1)
    plan, (x, ids, shares) = graphs.tables(4).lora, case.tokens(4)

    def recorded(slots, choices):
        sequences = Sequences(ones, ones, ones[:, None])
        graphs.write(np.zeros((1, 4), np.int64), segments_of(slots), sequences)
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


def test_uploads_are_ordered_against_steps_both_ways(monkeypatch):
    """With streams that only log. tests/gpu races the real ones."""
    log = []

    class Event(str):
        def query(self):
            return False

    class Stream(str):
        def record_event(self):
            return Event(f"{self} until {len(log)}")

        def wait_event(self, other):
            log.append(f"{self} waits for {other}")

        wait_stream = wait_event

    @contextmanager
    def on(stream):
        yield
        log.append(f"{stream} copies")

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream("side"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream("steps"))
    monkeypatch.setattr(torch.cuda, "stream", on)
    arena = torch.zeros(12)
    uploads = SideStreamUploads(arena)
    uploads.retire(0, 4)
    uploads.copy(torch.ones(4), 4)
    uploads.copy(torch.ones(2), 2)
    assert arena.tolist() == [0] * 2 + [1] * 6 + [0] * 4
    assert log == [
        "side waits for steps",
        *("side copies", "steps waits for side"),
        *("side waits for steps until 1", "side copies", "steps waits for side"),
    ]
