"""Every family equals transformers + PEFT, with different adapters and base rows in one batch."""

import json
import random
import shutil

import pytest
import torch

from raylora import LLM, ConfigError, LoRARequest, SamplingParams
from raylora.model.families import FAMILIES as SUPPORTED
from raylora.model.families import WRAPPERS as SUPPORTED_WRAPPERS
from raylora.reference import Reference
from tests.support.parity import assert_exact, reference
from tests.support.tiny import (
    CLASSIFIERS,
    DECODERS,
    FAMILIES,
    VOCAB_SIZE,
    WRAPPERS,
    make_adapter,
    tiny_model,
)

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=2, ignore_eos=True)


def prompts_of(*lengths):
    rng = random.Random(0)
    return [{"prompt_token_ids": [rng.randrange(4, VOCAB_SIZE) for _ in range(n)]} for n in lengths]


def mixed_rows(model, folder, task, **options):
    first = make_adapter(model, folder / "a", seed=1, task=task, **options)
    second = make_adapter(model, folder / "b", seed=2, task=task, r=3, **options)
    paths = [first, None, second, first]
    return paths, [path and LoRARequest("adapter", 1, path) for path in paths]


def test_every_supported_family_is_tested():
    inner = {reference(tiny_model(name), None).config.model_type for name in WRAPPERS}
    assert {*SUPPORTED, *SUPPORTED_WRAPPERS} == {*FAMILIES, *inner}


@pytest.mark.parametrize("family", DECODERS)
def test_generate(family, tmp_path):
    model = tiny_model(family)
    paths, requests = mixed_rows(model, tmp_path, "generate")
    with LLM(model, max_num_batched_tokens=48) as llm:
        outputs = llm.generate(prompts_of(70, 5, 33, 1), GREEDY, requests)
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, model, path)


@pytest.mark.parametrize(
    ("family", "task"),
    [(family, "embed") for family in FAMILIES] + [(family, "classify") for family in CLASSIFIERS],
)
def test_pooling(family, task, tmp_path):
    options = {"num_labels": 3} if task == "classify" else {}
    model = tiny_model(family, **options)
    paths, requests = mixed_rows(model, tmp_path, task, **options)
    prompts = prompts_of(70, 5, 33, 9)
    # Pad tokens shift RoBERTa's positions, and move the token that a decoder's head reads.
    prompts[3]["prompt_token_ids"][4] = prompts[3]["prompt_token_ids"][-1] = 1
    with LLM(model, task_type=task) as llm:
        outputs = llm.encode(prompts, lora_request=requests)
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, model, path, task)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mpnet", {"target_modules": ["q", "relative_attention_bias"]}),
        ("mpnet", {"target_modules": ["q"], "modules_to_save": ["relative_attention_bias"]}),
        (
            "deberta-v2",
            {
                "target_modules": ["key_proj"],
                "modules_to_save": ["query_proj", "encoder.LayerNorm"],
            },
        ),
        ("deberta-v2", {"use_dora": True, "bias": "all"}),
        (
            "qwen3_5_text",
            {"target_modules": ["in_proj_a"], "modules_to_save": ["linear_attn.norm"]},
        ),
        (
            "gemma4_text",
            {
                "target_modules": ["embed_tokens_per_layer"],
                "modules_to_save": ["pre_feedforward_layernorm_2"],
            },
        ),
    ],
    ids=str,
)
def test_an_adapter_may_change_a_familys_own_tables_and_norms(family, options, tmp_path):
    model, task = tiny_model(family), "embed"
    paths, requests = mixed_rows(model, tmp_path, task, **options)
    with LLM(model, task) as llm:
        outputs = llm.encode(prompts_of(30, 5, 3, 200), lora_request=requests)
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, model, path, task)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_embedding_gemma_attends_both_ways_within_its_window(backend, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(tiny_model("gemma3_text", use_bidirectional_attention=True))
    del body.modality_config["message"]
    dense = [
        modules.Dense(*sizes, bias=False, activation_function=torch.nn.Identity())
        for sizes in ((64, 96), (96, 64))
    ]
    model = SentenceTransformer(
        modules=[body, modules.Pooling(64), *dense, modules.Normalize()], device="cpu"
    )
    model.save(folder := str(tmp_path / "model"), create_model_card=False)
    paths, requests = mixed_rows(folder, tmp_path, "embed")
    texts = ["A text that is much longer than its window.", "Hi there", "Another one", "x"]
    with LLM(folder, kernel_backend=backend, task_type="embed") as llm:
        outputs = llm.encode(texts, lora_request=requests)
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, folder, path, "embed")
    expected = model.encode(texts[1], convert_to_tensor=True)
    torch.testing.assert_close(outputs[1].outputs.data, expected, atol=1e-4, rtol=0)
    with pytest.raises(ConfigError, match="use_bidirectional_attention and cannot generate"):
        LLM(folder, "generate")


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("deberta-v2", {"conv_kernel_size": 3}),
        ("deberta-v2", {"share_att_key": False}),
        ("qwen3_5_text", {"hidden_act": "gelu"}),
    ],
    ids=str,
)
def test_a_variant_of_a_family_that_is_not_run_is_refused_by_name(family, change):
    with pytest.raises(ConfigError, match=f"has {next(iter(change))}="):
        LLM(tiny_model(family, **change), "embed")


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 32,
    "factor": 16.0,
}
ROPES = {
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
    "yarn": {"factor": 16.0, "original_max_position_embeddings": 32},
    "linear": {"factor": 4.0},
}


@pytest.mark.parametrize("kind", ROPES)
def test_scaled_rope(kind, tmp_path):
    model = tiny_model(rope_parameters={"rope_type": kind, "rope_theta": 1e4, **ROPES[kind]})
    paths, requests = mixed_rows(model, tmp_path, "generate")
    with LLM(model) as llm:
        outputs = llm.generate(prompts_of(70, 5, 33, 1), GREEDY, requests)
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, model, path)


def test_longrope_follows_each_rows_own_length_even_across_the_threshold(tmp_path, either_pace):
    config = reference(tiny_model(), None).model.config
    half = config.head_dim // 2
    factors = {"short_factor": [1.0] * half, "long_factor": [3.0 + i for i in range(half)]}
    model = tiny_model(rope_parameters=LONGROPE | factors)
    adapter = make_adapter(model, tmp_path / "a")
    (long,) = prompts_of(70)
    prompts = [{"prompt_token_ids": long["prompt_token_ids"][:n]} for n in (70, 20, 30)]
    with LLM(model, num_scheduler_steps=8, block_size=4) as llm:
        outputs = llm.generate(prompts, GREEDY, LoRARequest("a", 1, adapter))
    for output in outputs:
        tokens, completion = list(output.prompt_token_ids), output.outputs[0]
        for token, entry in zip(completion.token_ids, completion.logprobs, strict=True):
            expected = reference(model, adapter).logprobs(tokens)[-1]
            assert token == expected.argmax()
            assert entry[token].logprob == pytest.approx(float(expected[token]), abs=1e-3)
            tokens.append(token)


def test_dynamic_rope_follows_each_rows_own_length(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=32)
    adapter = make_adapter(model, tmp_path / "a")
    (long,) = prompts_of(70)
    prompts = [{"prompt_token_ids": long["prompt_token_ids"][:n]} for n in (20, 30, 50, 70)]
    with LLM(model, block_size=4) as llm:
        outputs = llm.generate(prompts, GREEDY, LoRARequest("a", 1, adapter))
    for output in outputs:
        # A fresh model, since transformers keeps the frequencies of the longest row it has seen.
        expected = Reference(model, adapter, "generate").model.generate(
            input_ids=torch.tensor([output.prompt_token_ids]),
            max_new_tokens=6,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        completion = output.outputs[0]
        for token, entry, logits in zip(
            completion.token_ids, completion.logprobs, expected.logits, strict=True
        ):
            logprob = float(logits[0].log_softmax(0)[token])
            assert entry[token].logprob == pytest.approx(logprob, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "bloom"}, "architecture 'bloom'"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantized \(gptq\)"),
        ({"num_hidden_layers": 3}, "no weights for layers.2"),
    ],
)
def test_what_cannot_be_exact_is_refused_at_start_up(change, cause, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ConfigError, match=cause):
        LLM(folder)


@pytest.mark.parametrize(("family", "task"), [("bert", "generate"), ("granite", "classify")])
def test_a_task_that_a_family_lacks_is_refused(family, task):
    with pytest.raises(ConfigError, match=task):
        LLM(tiny_model(family), task)
