"""Any LoraConfig that PEFT can train is exact or refused, never different.

The oracle is the trained model itself, before it is saved, so no reader of the files is trusted.
"""

import random

import pytest
import torch

from raylora import LLM, AdapterError, SamplingParams
from tests.support.adapter_files import request, train
from tests.support.tiny import VOCAB_SIZE, tiny_model

DRAWS = 40
PROMPT = [0, 45, 7, 201, 90, 12, 150, 9, 33, 64]
_LLAMA = {
    "linears": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    "tables": ["embed_tokens", "lm_head"],
    "norms": ["input_layernorm", "post_attention_layernorm", "norm"],
}
MODULES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "gemma3_text": _LLAMA,
    "gpt2": {
        "linears": ["c_attn", "attn.c_proj", "c_fc", "mlp.c_proj"],
        "tables": ["wte", "lm_head", "wpe"],
        "norms": ["ln_1", "ln_2", "ln_f"],
    },
}


def draw_options(rng, linears, tables, norms):
    def some(items, most):
        return rng.sample(items, rng.randint(1, min(most, len(items))))

    targets = some(linears, 4) + [table for table in tables if rng.random() < 0.3]
    untargeted = [name for name in linears + tables + norms if name not in targets]
    options = {"r": rng.choice([1, 2, 3, 8, 17, 40]), "lora_alpha": rng.choice([1, 7.5, 16])}
    options["target_modules"] = rng.choice(
        [targets, targets, targets, "all-linear", rf"(.*\.)?({'|'.join(targets)})"]
    )
    optional = [
        (0.3, "use_rslora", True),
        (0.3, "use_dora", True),
        (0.15, "lora_bias", True),
        (0.3, "bias", rng.choice(["all", "lora_only"])),
        (0.2, "lora_dropout", 0.1),
        (0.3, "rank_pattern", {name: rng.randint(1, 9) for name in some([*targets, r"1\..*"], 2)}),
        (
            0.3,
            "alpha_pattern",
            {name: rng.randint(1, 20) for name in some([*targets, r".*0.*"], 2)},
        ),
        (0.15, "layers_to_transform", rng.choice([0, [1], [0, 1]])),
        (0.15, "exclude_modules", rng.choice([some(linears, 2), r".*\.0\..*"])),
        (0.35, "modules_to_save", some(untargeted, 3)),
        (0.3, "ensure_weight_tying", True),
        (0.2, "trainable_token_indices", some(PROMPT, 3)),
        (0.1, "trainable_token_indices", {name: some(PROMPT, 3) for name in some(tables[:2], 2)}),
        (0.2, "vocab", VOCAB_SIZE + rng.choice([-9, 1, 12])),
        (0.2, "init_lora_weights", rng.choice([False, "gaussian", "nora", "pissa", "olora"])),
        (0.03, "alora_invocation_tokens", PROMPT[4:6]),
        (0.1, "save", {"safe_serialization": False}),
    ]
    options |= {name: value for chance, name, value in optional if rng.random() < chance}
    if "vocab" in options:
        # If these take a listed embedding out of the targets, PEFT saves no trace of a resize.
        options.pop("layers_to_transform", None)
    return options


def draw_adapters(family, root, seeds):
    """(folder, options, the trained model's logprobs) for the draws that PEFT accepts."""
    for seed in seeds:
        options = draw_options(random.Random(f"{family} {seed}"), **MODULES[family])
        try:
            trained = train(tiny_model(family), root / str(seed), seed, **options)
            with torch.no_grad():
                logits = trained(input_ids=torch.tensor([PROMPT])).logits[0]
        except (ValueError, TypeError, AttributeError, KeyError, RuntimeError):
            continue
        yield root / str(seed), options, logits.log_softmax(-1)


@pytest.mark.parametrize("family", MODULES)
def test_random_configs_are_exact_or_refused(family, tmp_path):
    drawn = list(draw_adapters(family, tmp_path, range(DRAWS)))
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=10, prompt_logprobs=10)
    with LLM(tiny_model(family)) as llm:
        outputs = llm.generate(
            [{"prompt_token_ids": PROMPT}] * len(drawn),
            params,
            [request(folder) for folder, _, _ in drawn],
            return_exceptions=True,
        )

    exact = 0
    for (_, options, expected), output in zip(drawn, outputs, strict=True):
        if isinstance(output, AdapterError):
            continue
        positions = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        for row, candidates in zip(expected, positions, strict=True):
            actual = torch.tensor([entry.logprob for entry in candidates.values()])
            assert (actual - row[list(candidates)]).abs().max() < 1e-3, options
        exact += 1
    assert len(drawn) > DRAWS / 2
    assert exact > 0.7 * len(drawn)
