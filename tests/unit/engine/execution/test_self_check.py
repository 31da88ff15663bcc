"""The GPU's start-up checks, run on the interpreter with faults planted for them to find."""

import logging
from functools import partial

import pytest
import torch

from raylora import LLM
from raylora.errors import ConfigError
from raylora.kernels import select
from raylora.kernels.operands import (
    AttentionOptions,
    AttentionShape,
    ConvSizes,
    DeltaRuleSizes,
    ExpertsSizes,
    LayerSizes,
    Segments,
)
from raylora.kernels.self_check import kernel_fault
from raylora.kernels.triton import backend as triton_backend
from raylora.kernels.triton.graphs import StepGraphs
from raylora.kernels.triton.interpreter import interpret
from tests.support.device_cases import GREEDY, SMALL, prompts_of, requests_for
from tests.support.parity import assert_exact
from tests.support.tiny import make_adapter, tiny_model

# Left as it was allocated, the `out` of these might hold an earlier run's right answer.
WRITE_OUT = (
    "merge_attn_states",
    "delta_rule_decode",
    "delta_rule_scan",
    "combine_experts",
    "lora_expand_act_and_mul",
)


def skipping(name):
    """A launcher on which one kernel does nothing."""

    def launch(kernel, grid, *args, **named):
        if kernel.fn.__name__ != name:
            interpret(kernel, grid, *args, **named)
        elif name in WRITE_OUT:
            args[kernel.arg_names.index("out")].fill_(1)

    return launch


def ignoring(flag):
    """A launcher on which attention has no window, or no softcap."""

    def launch(kernel, grid, *args, **named):
        interpret(kernel, grid, *args, **named | {flag: 0} if flag in named else named)

    return launch


def withholding(argument):
    """A launcher on which no kernel is given one of its optional tensors."""

    def launch(kernel, grid, *args, **named):
        given = zip(kernel.arg_names, args, strict=False)
        interpret(kernel, grid, *(None if name == argument else v for name, v in given), **named)

    return launch


def layer_with(block_size=16, window=0, softcap=0.0):
    options = AttentionOptions(32**-0.5, True, window, softcap)
    return LayerSizes(32, AttentionShape(1, 1, 32), options, decoder=True, block_size=block_size)


@pytest.fixture
def run_checked(tmp_path, monkeypatch, caplog):
    """Starts an engine as on a GPU, checks its results, and gives its warnings and replays."""
    monkeypatch.setattr(select, "CHECKED_DEVICES", ("cpu",))

    def run():
        model = tiny_model("llama", **SMALL)
        adapters = [make_adapter(model, tmp_path), None]
        with LLM(model, device="cpu", kernel_backend="triton", max_num_seqs=4) as llm:
            outputs = llm.generate(prompts_of([3, 4]), GREEDY, requests_for(adapters))
            replays = llm.stats().graph_replays
        for output, adapter in zip(outputs, adapters, strict=True):
            assert_exact(output, model, adapter)
        loud = [r for r in caplog.records if r.name == "raylora" and r.levelno >= logging.WARNING]
        return " ".join(record.getMessage() for record in loud), replays

    return run


def test_sound_kernels_pass_in_silence(run_checked):
    assert run_checked() == ("", GREEDY.max_tokens)


def test_a_wrong_kernel_gives_way_to_plain_torch(run_checked, monkeypatch):
    monkeypatch.setattr(triton_backend, "launcher", lambda device: skipping("lora_expand"))
    warning, replays = run_checked()
    assert "LoRA over 20 rows is off by" in warning and "plain torch" in warning and not replays


def test_a_kernel_that_cannot_compile_gives_way_to_plain_torch(run_checked, monkeypatch):
    def launch(*args, **named):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton_backend, "launcher", lambda device: launch)
    warning, replays = run_checked()
    assert "Failed to find C compiler" in warning and not replays


def test_a_replay_that_drops_adapters_gives_way_to_eager_steps(run_checked, monkeypatch):
    write = StepGraphs.write

    def without_adapters(self, bucket, per_token, segments, sequences):
        write(
            self, bucket, per_token, Segments(segments.lengths, segments.slots * 0 - 1), sequences
        )

    monkeypatch.setattr(StepGraphs, "write", without_adapters)
    monkeypatch.setattr("raylora.kernels.self_check.kernel_fault", lambda *_: None)
    warning, replays = run_checked()
    assert "a replay is off by" in warning and "eagerly" in warning and not replays


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("lora_expand_act_and_mul", "LoRA and gating over 20 rows"),
        ("lora_expand_rope_write_kv", "LoRA, RoPE and attention over 20 rows"),
        ("merge_attn_states", "decode attention"),
        ("rope", "RoPE"),
    ],
)
def test_the_check_reaches_the_later_kernels(kernel, named):
    kernels = triton_backend.TritonKernels("cpu", torch.float16)
    kernels.launch = skipping(kernel)
    layer = layer_with()._replace(rotary="normed" if "rope_write" in kernel else None)
    assert kernel_fault(kernels, layer).startswith(f"{named} is off by")


@pytest.mark.parametrize(
    ("family", "task", "flag", "settings"),
    [
        ("mistral", "generate", "WINDOW", {}),
        ("gemma2", "generate", "SOFTCAP", {"layer_types": ["full_attention"]}),
        ("modernbert", "embed", "WINDOW", {"layer_types": ["sliding_attention"]}),
    ],
)
def test_the_check_covers_the_attention_that_the_model_runs(
    monkeypatch, caplog, tmp_path, family, task, flag, settings
):
    monkeypatch.setattr(select, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(triton_backend, "launcher", lambda device: ignoring(flag))
    model = tiny_model(family, **SMALL, **settings)
    adapter = make_adapter(model, tmp_path, task=task)
    with LLM(model, task, device="cpu", kernel_backend="triton") as llm:
        run = partial(llm.generate, sampling_params=GREEDY) if task == "generate" else llm.encode
        (output,) = run(prompts_of([30]), lora_request=requests_for([adapter]))
    assert "attention is off by" in caplog.text
    assert_exact(output, model, adapter, task)


@pytest.mark.parametrize(
    ("flag", "real"), [("WINDOW", {"window": 1024}), ("SOFTCAP", {"softcap": 50})]
)
def test_the_check_reaches_a_real_models_window_and_softcap(flag, real):
    kernels, layer = triton_backend.TritonKernels("cpu", torch.float16), layer_with(0, **real)
    assert kernel_fault(kernels, layer) is None
    kernels.launch = ignoring(flag)
    assert kernel_fault(kernels, layer).startswith("attention is off by")


@pytest.mark.parametrize(
    ("use", "named", "kernels_skipped", "withheld"),
    [
        (layer_with()._replace(has_sinks=True), "attention", (), ["sinks"]),
        (layer_with(0)._replace(has_bias=True), "attention", (), ["buckets", "by_key"]),
        (ConvSizes(24, 3, True, False), "convolution", ["write_conv_states"], ["bias"]),
        (DeltaRuleSizes(1, 2, 8, 12), "delta", ["delta_rule_decode", "delta_rule_scan"], []),
        (ExpertsSizes(4, 2, 16, 8, True), "experts", ["lora_expand", "combine_experts"], ["bias"]),
    ],
    ids=["sinks", "bias", "conv", "delta rule", "experts"],
)
def test_the_check_covers_every_use_of_the_kernels(use, named, kernels_skipped, withheld):
    kernels = triton_backend.TritonKernels("cpu", torch.float16)
    assert kernel_fault(kernels, use) is None
    for kernels.launch in (*map(skipping, kernels_skipped), *map(withholding, withheld)):
        assert named in kernel_fault(kernels, use)


def test_the_check_of_large_experts_is_small():
    """These would take 13 GB in float32."""
    kernels, sizes = triton_backend.TritonKernels("cpu", torch.float16), []
    kernels.launch = lambda kernel, grid, *args, **named: sizes.extend(
        each.nbytes for each in args if torch.is_tensor(each)
    )
    kernel_fault(kernels, ExpertsSizes(128, 4, 2880, 2880, True))
    assert max(sizes) < 16 << 20


def test_a_fault_that_spoils_the_context_stops_the_start(run_checked, monkeypatch):
    def illegal_address(*args, **named):
        monkeypatch.setattr(torch.cpu, "synchronize", illegal_address)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(triton_backend, "launcher", lambda device: illegal_address)
    with pytest.raises(ConfigError, match=r"illegal memory access.*no fallback.*new process"):
        run_checked()
