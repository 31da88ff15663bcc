import pytest
import torch

from raylora.kernels.cpu.backend import CPUKernels
from tests.support.kernel_cases import check_mix
from tests.support.kernel_suite import KernelSuite


class TestCpuKernels(KernelSuite):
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
