"""`batch_invariant` on a card, with real graphs. None of this has run on a GPU."""

import pytest
import torch

from raylora.kernels.triton.invariant import InvariantTritonKernels
from tests.support.invariance import (
    TORCH_OPS,
    check_invariance,
    check_linear_rows,
    check_torch_op,
    mixed_adapters,
    odd_model,
)
from tests.support.kernel_suite import RecurrentSuite


class TestTheRecurrentKernels(RecurrentSuite):
    @pytest.fixture
    def kernels(self, dtype):
        return InvariantTritonKernels("cuda", dtype)


def test_a_linears_row_is_the_same_in_a_large_step(dtype):
    check_linear_rows(InvariantTritonKernels("cuda", dtype), 9000)


@pytest.mark.parametrize("name", TORCH_OPS)
def test_a_torch_op_is_right_and_the_same_for_a_row_alone(name):
    check_torch_op(InvariantTritonKernels("cuda", torch.float32), name, 300, 5003)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        *((name, "generate") for name in ("qwen3", "gemma4_text", "gpt_oss", "qwen3_5_moe_text")),
        ("modernbert", "classify"),
        ("deberta-v2", "embed"),
    ],
)
def test_no_schedule_changes_a_bit(family, task, dtype, tmp_path):
    model = odd_model(family, 3 if task == "classify" else None)
    paths, exact = mixed_adapters(family, model, tmp_path, task), dtype == torch.float32
    check_invariance(model, paths, task, length=400, exact=exact, device="cuda", dtype=dtype)
