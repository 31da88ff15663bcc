"""Measuring the card, the start-up check at real sizes, and loading beside the steps."""

import subprocess
import sys

import pytest
import torch
import transformers

from raylora import LLM
from raylora.adapters.sources import AdapterSources
from raylora.engine.device import measure_card
from raylora.errors import ConfigError
from raylora.kernels.operands import AttentionOptions, AttentionShape, LayerSizes
from raylora.kernels.self_check import kernel_fault
from raylora.kernels.triton.backend import TritonKernels
from raylora.model.description import describe
from raylora.model.packed import PackedModel
from raylora.tasks import TASKS
from tests.support import device_cases
from tests.support.real_shapes import save_config, step_bytes
from tests.support.tiny import make_adapter, tiny_model

SPOILING = """
import torch
from raylora.kernels.select import passes_start_up_check

def check():
    torch.ones(1, device="cuda")[torch.tensor([9], device="cuda")].item()

passes_start_up_check("kernels", check, torch.device("cuda", 0), "It falls back")
"""


def test_the_kv_cache_has_the_adapters_room_until_they_come(tmp_path, dtype, monkeypatch):
    device_cases.check_borrowing(tmp_path, "cuda", dtype, monkeypatch)


def test_an_8b_models_step_is_within_what_the_sizing_tests_describe(tmp_path):
    folder = save_config("8b", tmp_path, num_hidden_layers=2, tie_word_embeddings=True)
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(
            folder
        )
    description = describe(folder, TASKS["generate"])
    model = PackedModel(description, TritonKernels("cuda:0", torch.bfloat16))
    model.allocate(1, 0, 1, 16)
    card = measure_card(model)
    for tokens in (8192, 2048):
        described = step_bytes(description, tokens, 256)
        assert described / 4 < card.step_bytes(tokens, 256) <= described


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path):
    with pytest.raises(ConfigError, match="use a larger or emptier GPU"):
        LLM(save_config("32b", tmp_path, num_hidden_layers=512))


def test_a_float32_encoder_runs_in_float16():
    with LLM(tiny_model("bert"), "embed") as llm:
        assert llm._engine.loop.runner.model.kernels.dtype == torch.float16


def test_the_check_passes_at_gemma_2s_window_and_softcap(dtype):
    options = AttentionOptions(256**-0.5, causal=True, window=4096, softcap=50.0)
    layer = LayerSizes(2304, AttentionShape(8, 4, 256), options, decoder=True, block_size=16)
    assert kernel_fault(TritonKernels("cuda", dtype), layer) is None


def test_a_spoilt_context_is_an_error():
    run = subprocess.run([sys.executable, "-c", SPOILING], capture_output=True, text=True)
    assert run.returncode and "spoilt this process's CUDA context" in run.stderr


def test_a_dora_load_does_not_wait_for_the_steps(tmp_path):
    model = tiny_model("llama")
    paths = [make_adapter(model, tmp_path / str(i), seed=i, use_dora=True) for i in range(2)]
    first, second = (AdapterSources(None, None).read(path) for path in paths)
    with device_cases.triton_engine(model, "cuda", torch.float32) as llm:
        load = llm._engine.adapters._load
        load(first)  # Loading CUDA's own kernels and workspaces waits for every stream.
        torch.cuda._sleep(5_000_000_000)
        step = torch.cuda.current_stream().record_event()
        load(second)
        assert not step.query()
