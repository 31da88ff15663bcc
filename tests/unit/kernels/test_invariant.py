"""What `batch_invariant` rests on, at sizes that the tiny models do not reach."""

import pytest
import torch

from raylora.kernels.cpu.backend import CPUKernels
from raylora.kernels.invariant_ops import torch_ops
from raylora.kernels.triton.invariant import InvariantTritonKernels
from raylora.kernels.triton.lora import MAX_SHORT_ROWS
from tests.support import recurrent_cases
from tests.support.invariance import TORCH_OPS, check_linear_rows, check_torch_op
from tests.support.recurrent_cases import DeltaRuleCase


@pytest.fixture(params=["cpu", "triton"])
def kernels(request):
    # Three threads, whatever the machine has, so that work does not divide evenly.
    before = torch.get_num_threads()
    torch.set_num_threads(3 if request.param == "cpu" else before)
    if request.param == "cpu":
        yield CPUKernels(invariant=True)
    else:
        yield InvariantTritonKernels("cpu", torch.float32)
    torch.set_num_threads(before)


def test_a_linears_row_is_the_same_in_a_large_step(kernels):
    check_linear_rows(kernels, MAX_SHORT_ROWS + 9)


@pytest.mark.parametrize("name", TORCH_OPS)
def test_a_torch_op_is_right_and_the_same_for_a_row_alone(kernels, name):
    check_torch_op(kernels, name, *((131, 1003) if kernels.name == "cpu" else (5, 75)))


def test_a_wider_vocabulary_beside_a_row_changes_no_logprob(kernels):
    logits = 3 * torch.randn(2, 2100, generator=torch.Generator().manual_seed(0))
    with torch_ops(kernels):
        padded = torch.nn.functional.pad(logits, (0, 2077), value=-torch.inf).log_softmax(1)
        assert torch.equal(padded[:, :2100], logits.log_softmax(1))


def test_the_recurrent_delta_rule_keeps_its_snapshots():
    recurrent_cases.check_snapshots(DeltaRuleCase, InvariantTritonKernels("cpu", torch.float32), 3)
