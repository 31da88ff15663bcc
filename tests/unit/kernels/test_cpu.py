import random
import subprocess
import sys

import pytest
import torch

from raylora.kernels.cpu.backend import CPUKernels
from raylora.kernels.cpu.memory import ActivationPool
from raylora.kernels.operands import BASE_SLOT
from tests.support import recurrent_cases
from tests.support.experts_cases import ExpertsCase, check_crowded_experts
from tests.support.kernel_cases import check_mix, check_paged_sinks, check_relative_bias
from tests.support.kernel_suite import ExpertsSuite, KernelSuite, RecurrentSuite, ScoreTermsSuite
from tests.support.recurrent_cases import ConvCase, DeltaRuleCase


class TestCpuKernels(KernelSuite, ScoreTermsSuite, RecurrentSuite, ExpertsSuite):
    @pytest.fixture(params=["OpenMP", "thread pool"])
    def kernels(self, request):
        # Three threads, whatever the machine has, so that work does not divide evenly.
        before = torch.get_num_threads()
        torch.set_num_threads(3)
        yield CPUKernels(openmp=request.param == "OpenMP")
        torch.set_num_threads(before)

    @pytest.mark.parametrize(("rows", "depth"), [(9, 1008), (200, 3056), (700, 1008)])
    def test_rows_that_lie_whole_pages_apart(self, kernels, rows, depth):
        """With the case's margin, that is. Such rows are copied, block by block."""
        check_mix(kernels, "zipf", rows, depth)

    def test_sinks_and_bias_across_pieces(self, kernels):
        check_paged_sinks(kernels, window=40, prompt=150)
        check_relative_bias(kernels, True, (9, 530), window=100)

    @pytest.mark.parametrize("tokens", [64, 150])
    @pytest.mark.parametrize(
        ("kind", "sizes"),
        [
            (ConvCase, {"channels": 6144}),
            (DeltaRuleCase, {"k_heads": 1, "heads": 3, "dk": 128, "dv": 128}),
        ],
    )
    def test_states_across_threads_and_chunks(self, kernels, kind, sizes, tokens):
        recurrent_cases.check_steps(kind, kernels, tokens, **sizes)
        recurrent_cases.check_snapshots(kind, kernels, tokens, **sizes)

    def test_experts_across_pieces_and_depth_chunks(self, kernels):
        check_crowded_experts(kernels, tokens=300, hidden=2100, inner=70)

    def test_threads_share_the_columns_of_few_experts(self, kernels):
        case = ExpertsCase(kernels, [(40, 9)], top_k=1, hidden=100, inner=200)
        case.check([0, 0, BASE_SLOT], choices=[2])


@pytest.mark.parametrize(
    ("rows", "depth", "widths"),
    [(1, 4100, (33,)), (230, 2100, (70, 400)), (700, 576, (40,)), (150, 64, (1000, 31))],
)
def test_linear_across_row_blocks_and_depth_chunks(rows, depth, widths):
    check_mix(CPUKernels(), "zipf", rows, depth, widths)


def test_the_backend_does_not_compile_what_few_models_need():
    script = "import sys, raylora.kernels.cpu.backend; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    own = {name.removeprefix("raylora.kernels.cpu.") for name in loaded}
    assert "linear" in own and not own & {"conv", "delta_rule", "experts"}


def test_states_that_the_plan_would_overrun_are_refused():
    case = ConvCase(CPUKernels(), (2,))
    with pytest.raises(ValueError, match="does not hold 10 contiguous"):
        case.launch([(0, 0, 2)], [(0, 9, 1, 1)])


def test_an_expert_that_does_not_exist_is_refused():
    case = ExpertsCase(CPUKernels(), [], experts=4)
    with pytest.raises(ValueError, match="ids below 4"):
        case.launch([BASE_SLOT], *case.tokens(1, choices=[0, 4]))


def test_an_activations_buffer_is_reused_only_after_its_last_view_is_gone():
    pool, rng, live = ActivationPool(), random.Random(0), {}
    for mark in range(300):
        shape = (rng.randint(1, 400), 512)
        whole = pool.empty(*shape).fill_(mark)
        assert whole.shape == shape and whole.is_contiguous()
        live[mark] = rng.choice([whole, whole[:, 3:9], whole.numpy()[-1]])
        if len(live) > 5:
            del live[rng.choice(list(live))]
        assert all((view == own).all() for own, view in live.items())

    pool = ActivationPool()
    pool.empty(400, 512).fill_(7)
    assert (pool.empty(300, 512) == 7).all()
