import random

import pytest
import torch

from raylora.kernels.cpu.backend import CPUKernels
from raylora.kernels.cpu.memory import ActivationPool
from tests.support.kernel_cases import check_mix
from tests.support.kernel_suite import KernelSuite, RecurrentSuite, ScoreTermsSuite


class TestCpuKernels(KernelSuite, ScoreTermsSuite, RecurrentSuite):
    @pytest.fixture(params=["OpenMP", "thread pool"])
    def kernels(self, request):
        # Three threads, whatever the machine has, so that work does not divide evenly.
        before = torch.get_num_threads()
        torch.set_num_threads(3)
        yield CPUKernels(openmp=request.param == "OpenMP")
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("rows", "depth", "widths"),
    [(1, 4100, (33,)), (230, 2100, (70, 400)), (700, 576, (40,)), (150, 64, (1000, 31))],
)
def test_linear_across_row_blocks_and_depth_chunks(rows, depth, widths):
    check_mix(CPUKernels(), "zipf", rows, depth, widths)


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
