import pytest
import torch


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU; tests/unit runs the same bodies under Triton's interpreter")


@pytest.fixture(params=["bf16", "fp16", "fp32"])
def dtype(request):
    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[request.param]
