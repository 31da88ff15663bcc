"""Quantized bases: results equal PEFT on transformers' own dequantized model."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

from raylora import LLM, ConfigError, LoRARequest, SamplingParams
from raylora.model.description import describe
from raylora.model.loading import load_checkpoint
from raylora.reference import Reference
from raylora.tasks import TASKS
from tests.support.parity import LOGPROB_TOLERANCE, VECTOR_TOLERANCE, assert_exact, reference
from tests.support.quantized import bitsandbytes, compressed, edited, fp8, in_bfloat16, mxfp4
from tests.support.tiny import make_adapter, tiny_model

PROMPT = {"prompt_token_ids": list(range(5, 25))}
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=2, prompt_logprobs=2)
SMALL = {"max_model_len": 64, "num_gpu_blocks_override": 16}
Q = "model.layers.1.self_attn.q_proj"

_packed = partial(compressed, stored_as="pack-quantized", num_bits=4, group_size=8)
_float8 = partial(compressed, stored_as="float-quantized", num_bits=8, type="float")
FORMATS = {
    "nf4": bitsandbytes,
    "fp4": partial(bitsandbytes, bnb_4bit_quant_type="fp4", bnb_4bit_use_double_quant=False),
    # As Unsloth's mirrors skip modules, and as FSDP needs them stored.
    "dynamic": partial(
        bitsandbytes,
        llm_int8_skip_modules=["lm_head", "model.layers.0.mlp", "model.layers.1.self_attn.k_proj"],
        bnb_4bit_quant_storage="bfloat16",
        max_shard_size="30KB",
    ),
    "nf4-head": partial(bitsandbytes, llm_int8_skip_modules=[]),
    "int8": partial(bitsandbytes, load_in_8bit=True),
    "fp8-block": fp8,
    "fp8-tensor": partial(fp8, block=None),
    "ct-int4": _packed,
    "ct-int4-asymmetric": partial(_packed, symmetric=False),
    "ct-int8": partial(compressed, stored_as="int-quantized", num_bits=8, strategy="channel"),
    "ct-fp8": partial(_float8, strategy="tensor"),
    "ct-fp8-block": partial(_float8, strategy="block", block_structure=[16, 32]),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A tiny model in bfloat16, as real ones are; with a format, quantized from that."""
    root = tmp_path_factory.mktemp("quantized")

    def make(family="llama", form=None, labels=None):
        folder = root / f"{family}-{form}-{labels}"
        if not folder.exists() and form is None:
            in_bfloat16(tiny_model(family, labels), folder)
        elif not folder.exists():
            (FORMATS | {"mxfp4": mxfp4})[form](make(family, None, labels), folder)
        return str(folder)

    return make


def generate(model, adapters, **engine_kwargs):
    requests = [path and LoRARequest(path, n, path) for n, path in enumerate(adapters, 1)]
    with LLM(model, **SMALL, **engine_kwargs) as llm:
        return llm.generate([PROMPT] * len(requests), GREEDY, requests)


def weights(model, task="generate", quantization=None):
    loaded, _ = load_checkpoint(describe(model, TASKS[task], None, quantization), torch.float32)
    return {
        f"{path}.{name}": getattr(module, name).float()
        for path, module in loaded.named_modules()
        for name in ("weight", "gate_up_proj", "down_proj")
        if isinstance(getattr(module, name, None), torch.Tensor)
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def assert_exact_and_quantized(model, plain, adapters):
    for output, adapter in zip(generate(model, adapters), adapters, strict=True):
        assert_exact(output, model, adapter)
        ours, unrounded = (
            reference(base, adapter).logprobs(output.prompt_token_ids) for base in (model, plain)
        )
        assert (ours - unrounded).abs().max() > 10 * LOGPROB_TOLERANCE


@pytest.mark.parametrize("form", FORMATS)
def test_weights_are_those_that_transformers_dequantizes(checkpoint, form):
    ours, plain = weights(checkpoint(form=form)), weights(checkpoint())
    theirs = reference(checkpoint(form=form), None).model.state_dict()
    assert ours.keys() == plain.keys()
    assert_same(ours, {name: theirs[name] for name in ours})
    assert 0 < (ours[f"{Q}.weight"] - plain[f"{Q}.weight"]).std() < 0.2 * plain[f"{Q}.weight"].std()


@pytest.mark.parametrize(
    ("family", "form"),
    [
        *(("qwen2", "dynamic"), ("lfm2", "int8"), ("gemma3", "nf4"), ("gpt2", "nf4")),
        *(("qwen3_5_moe", "fp8-block"), ("mistral3", "fp8-tensor"), ("qwen3_moe", "ct-int4")),
        *(("qwen3_moe", "ct-fp8"), ("gpt_oss", "mxfp4")),
    ],
)
def test_rows_equal_peft_on_the_dequantized_base(checkpoint, family, form, tmp_path):
    if form.startswith("ct-") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("transformers' own result differs for these experts")
    plain = checkpoint(family)
    lora = make_adapter(plain, tmp_path / "lora")
    dora = make_adapter(plain, tmp_path / "dora", seed=1, use_dora=True)
    assert_exact_and_quantized(checkpoint(family, form), plain, [lora, None, dora])


@pytest.mark.parametrize(
    ("family", "labels"), [("qwen2", None), ("gpt2", None), ("qwen3_moe", None), ("roberta", 3)]
)
def test_a_plain_checkpoint_is_rounded_as_transformers_quantizes_it(checkpoint, family, labels):
    plain, task = checkpoint(family, None, labels), "classify" if labels else "generate"
    rounded = weights(plain, task, "bitsandbytes")
    assert_same(rounded, weights(checkpoint(family, "nf4", labels), task))
    theirs = Reference(plain, None, task, quantization="bitsandbytes").model.state_dict()
    assert_same(rounded, {name: theirs[name] for name in rounded})


def test_rows_on_a_rounded_base_and_on_one_that_names_its_format(checkpoint, tmp_path, caplog):
    adapter, saved = make_adapter(checkpoint(), tmp_path), checkpoint(form="nf4")
    for model in (checkpoint(), saved):
        (output,) = generate(model, [adapter], quantization="bitsandbytes")
        assert_exact(output, saved, adapter)
    assert caplog.text.count("saves no memory yet") == 2


def test_a_classifiers_quantized_head_is_dequantized(checkpoint):
    model = checkpoint("bert", "nf4", 3)
    with LLM(model, task_type="classify") as llm:
        (output,) = llm.encode([PROMPT])
    assert_exact(output, model, None, "classify")
    plain = reference(checkpoint("bert", None, 3), None, "classify").pool(output.prompt_token_ids)
    assert (output.outputs.data - plain).abs().max() > 10 * VECTOR_TOLERANCE


def test_an_adapter_brings_a_head_that_a_quantized_base_lacks(checkpoint, tmp_path):
    adapter = make_adapter(checkpoint(), tmp_path, task="classify", num_labels=3)
    model = checkpoint(form="dynamic")
    with LLM(model, task_type="classify") as llm:
        (output,) = llm.encode([PROMPT], lora_request=LoRARequest("head", 1, adapter))
    assert_exact(output, model, adapter, "classify")


def test_no_quantized_weight_is_held_by_the_loaded_model(checkpoint):
    description = describe(checkpoint("qwen3_moe", "fp8-block"), TASKS["generate"])
    model, _ = load_checkpoint(description, torch.float32)
    assert [name for name, _ in model.named_parameters() if "_proj" in name] == []


def test_fp8_experts_load_from_fused_tensors(checkpoint, tmp_path):
    def fuse(tensors):
        for layer in (f"model.layers.{n}.mlp.experts" for n in range(2)):
            for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
                for end in ("", "_scale_inv"):
                    experts = [
                        torch.cat([tensors.pop(f"{layer}.{n}.{p}_proj.weight{end}") for p in parts])
                        for n in range(4)
                    ]
                    tensors[f"{layer}.{name}_proj{end}"] = torch.stack(experts)

    one_by_one = checkpoint("qwen3_moe", "fp8-block")
    fused = edited(one_by_one, tmp_path / "fused", fuse)
    assert_same(weights(fused), weights(one_by_one))
    with pytest.raises(ConfigError, match="transformers ignores"):
        Reference(fused, None, "generate")


def test_fp8_blocks_need_not_divide_a_matrix(checkpoint, tmp_path):
    name, settings = "model.layers.0.mlp.up_proj.weight", {"weight_block_size": [64, 64]}
    values, scales = torch.randn(96, 64).to(torch.float8_e4m3fn), torch.tensor([[2.0], [3.0]])
    change = partial(dict.update, **{name: values, f"{name}_scale_inv": scales})
    expected = torch.cat([values[:64].float() * 2, values[64:].float() * 3])
    config = {"quant_method": "fp8", **settings}
    model = edited(checkpoint(), tmp_path / "ragged", change, quantization_config=config)
    assert_same(weights(model)[name], expected)


def test_each_module_has_its_own_groups_scheme(checkpoint, tmp_path):
    attention, mlp = checkpoint(form="ct-int8"), checkpoint(form="ct-int4")
    wide, narrow = (
        json.loads(Path(model, "config.json").read_text())["quantization_config"]
        for model in (attention, mlp)
    )
    groups = {
        "wide": wide["config_groups"]["group_0"] | {"format": wide["format"]},
        "narrow": narrow["config_groups"]["group_0"] | {"targets": ["re:.*mlp.*"]},
    }

    def mix(tensors):
        for name in [name for name in tensors if "self_attn" in name]:
            del tensors[name]
        others = load_file(Path(attention, "model.safetensors"))
        tensors.update({name: t for name, t in others.items() if "self_attn" in name})

    settings = narrow | {"config_groups": groups}
    mixed = edited(mlp, tmp_path / "mixed", mix, quantization_config=settings)
    expected = weights(attention) | {n: t for n, t in weights(mlp).items() if "mlp" in n}
    assert_same(weights(mixed), expected)


@pytest.mark.parametrize("damage", ["missing", "short", "nan"])
@pytest.mark.parametrize(
    "form", ["nf4", "fp4", "int8", "fp8-block", "ct-int4-asymmetric", "ct-int8"]
)
def test_damage_to_any_tensor_of_a_weight_is_an_error(checkpoint, form, damage, tmp_path):
    def change(name, tensors):
        tensor = tensors.pop(name)
        if damage != "missing":
            tensors[name] = tensor[: len(tensor) // 2] if damage == "short" else tensor * torch.nan

    model = checkpoint(form=form)
    parts = {n: t for n, t in load_file(Path(model, "model.safetensors")).items() if Q in n}
    # Neither is needed: one is always 0, and the library has its own copy of the other.
    names = [name for name in parts if not name.endswith(("weight_format", ".quant_map"))]
    if damage == "nan":
        names = [name for name in names if parts[name].dtype in (torch.float32, torch.bfloat16)]
    assert names
    for name in names:
        with pytest.raises(ConfigError, match=r"q_proj|mismatched"):
            weights(edited(model, tmp_path / name, partial(change, name)))


@pytest.mark.parametrize("form", ["nf4", "int8", "fp8-block", "ct-int8"])
def test_quantized_values_without_their_config_are_an_error(checkpoint, form, tmp_path):
    with pytest.raises(ConfigError, match="hold quantized values"):
        weights(edited(checkpoint(form=form), tmp_path / "model", quantization_config=None))


@pytest.mark.parametrize("part", ["blocks", "scales"])
def test_mxfp4_experts_need_both_their_tensors(checkpoint, part, tmp_path):
    name = f"model.layers.0.mlp.experts.down_proj_{part}"
    model = edited(checkpoint("gpt_oss", "mxfp4"), tmp_path / "model", lambda t: t.pop(name))
    with pytest.raises(ConfigError, match="down_proj_scales"):
        weights(model)


def test_a_missing_expert_is_an_error(checkpoint, tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if "layers.0.mlp.experts.1.up_proj" in name]:
            del tensors[name]

    with pytest.raises(ConfigError, match=r"experts\.1\.up_proj\.weight is missing"):
        weights(edited(checkpoint("qwen3_moe", "fp8-block"), tmp_path / "model", drop))


def compression(stored_as="pack-quantized", weights=(), **settings):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, **dict(weights)}}}
    fields = {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}
    return {"quantization_config": fields | settings}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
        (compression("nvfp4-pack-quantized"), "nvfp4"),
        (compression(weights={"actorder": "group"}), "actorder"),
        (compression(transform_config={"config_groups": {}}), "transforms"),
        (compression(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
    ],
)
def test_other_formats_are_refused_from_the_config(fields, named, tmp_path):
    config = json.loads(Path(tiny_model(), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    with pytest.raises(ConfigError, match=f"{named}.*use the unquantized checkpoint"):
        LLM(str(tmp_path))


def test_gguf_is_refused_by_name(tmp_path):
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (tmp_path, file):
        with pytest.raises(ConfigError, match=r"GGUF.*use the unquantized checkpoint"):
            LLM(str(model))


@pytest.mark.parametrize(
    ("form", "asked", "message"),
    [
        (None, "fp8", "is not quantized"),
        ("fp8-block", "bitsandbytes", "already quantized with fp8"),
        ("nf4", "int8", "already quantized with bitsandbytes"),
        (None, "awq", "formats that load are bitsandbytes"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(checkpoint, form, asked, message):
    with pytest.raises(ConfigError, match=f"quantization='{asked}' cannot be honoured.*{message}"):
        LLM(checkpoint(form=form), quantization=asked)


@pytest.mark.parametrize(
    ("form", "extra"), [("nf4", "bitsandbytes"), ("ct-int4", "compressed-tensors")]
)
def test_a_missing_library_names_its_extra(checkpoint, form, extra, monkeypatch):
    model = checkpoint(form=form)
    monkeypatch.setitem(sys.modules, extra.replace("-", "_"), None)
    with pytest.raises(ConfigError, match=rf"raylora\[{extra}\]"):
        LLM(model)
