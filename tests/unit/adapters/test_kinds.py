"""Every kind of adapter is exact in one batch with every other kind and with base rows."""

import functools
import json

import pytest
import torch

from raylora import LLM, SamplingParams
from tests.support.adapter_files import request, train
from tests.support.parity import assert_exact, reference
from tests.support.tiny import VOCAB_SIZE, tiny_model

PROMPT = [0, 45, 7, 201, 90, 12, 150, 9, 33, 64, 7]
ADDED = [VOCAB_SIZE, VOCAB_SIZE + 1, VOCAB_SIZE + 2]
GROWN = VOCAB_SIZE + len(ADDED)
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=5, prompt_logprobs=5)
BOTH = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"k_proj": 3, r"^model\.layers\.1\.mlp\.(up|down)_proj": 12, "lm_head": 2},
    "alpha_pattern": {r"layers\.0\..*_proj": 5.5, "k_proj": 40, "embed_tokens": 3},
}


def on(*targets, **options):
    return {"target_modules": list(targets), **options}


LLAMA_LIKE = {
    "base": None,
    **{f"rank {r}": {"r": r, "lora_alpha": 2 * r**0.5} for r in (1, 5, 64, 256)},
    "only k_proj": on("k_proj"),
    "only up_proj": on("up_proj"),
    "one layer": on("q_proj", "down_proj", layers_to_transform=[1], layers_pattern="layers"),
    "regex, with exclusions": {"target_modules": r".*attn\.\w+", "exclude_modules": ["v_proj"]},
    "rsLoRA with both patterns": on(
        "q_proj", "k_proj", "up_proj", *BOTH, use_rslora=True, **PATTERNS
    ),
    "lora_bias": {"lora_bias": True},
    "DoRA": {"use_dora": True},
    "DoRA on embeddings and head": on("v_proj", *BOTH, use_dora=True),
    "only embeddings": on("embed_tokens"),
    "only lm_head": on("lm_head"),
    "saved lm_head": on("q_proj", modules_to_save=["lm_head"]),
    "saved embeddings": on("q_proj", modules_to_save=["embed_tokens"]),
    "saved norms": on("q_proj", modules_to_save=["input_layernorm", "norm"]),
    "saved linears": on("q_proj", modules_to_save=["k_proj", "layers.1.mlp"]),
    "trained tokens": on("q_proj", trainable_token_indices=[201, 7]),
    "trained tokens, by module": on(
        "q_proj", trainable_token_indices={"embed_tokens": [7, 45], "lm_head": [9, 33, 64]}
    ),
    "trained tokens under a head's LoRA": on("lm_head", trainable_token_indices=[9, 7]),
    "added tokens": on("q_proj", vocab=GROWN),
    "added tokens, saved": on("q_proj", vocab=GROWN, modules_to_save=BOTH),
    "added tokens, LoRA": on(*BOTH, vocab=GROWN, use_dora=True),
    "added tokens, trained rows": on("q_proj", vocab=GROWN, trainable_token_indices=ADDED),
    "smaller vocabulary": on("q_proj", vocab=VOCAB_SIZE - 7),
}
KINDS = {
    # Untied, with no biases.
    "llama": LLAMA_LIKE
    | {
        "init: mica": on("o_proj", init_lora_weights="mica"),
        "init: orthogonal": on("o_proj", init_lora_weights="orthogonal"),
        "training state: velora": on("o_proj", velora_config={}),
        "training state: monteclora": on("o_proj", monteclora_config={}),
    },
    # Tied, with biases on q, k and v.
    "qwen2": LLAMA_LIKE
    | {
        "all biases": on("q_proj", bias="all"),
        "LoRA modules' biases, DoRA": on("q_proj", "v_proj", bias="lora_only", use_dora=True),
        "tied LoRA": on("embed_tokens", ensure_weight_tying=True),
        "tied saved modules": on("q_proj", modules_to_save=["lm_head"], ensure_weight_tying=True),
        "added tokens, one side saved": on("q_proj", vocab=GROWN, modules_to_save=["embed_tokens"]),
        "added tokens, rows alone": on(
            "q_proj",
            vocab=GROWN,
            trainable_token_indices=ADDED,
            save={"save_embedding_layers": False},
        ),
    },
    # Scaled embeddings, softcapped logits, and norms whose weights are offsets from one.
    "gemma2": {
        name: LLAMA_LIKE[name]
        for name in (
            *("base", "DoRA on embeddings and head", "saved embeddings", "saved lm_head"),
            *("saved norms", "trained tokens", "added tokens"),
        )
    },
    "qwen3": {"base": None, "saved head norms": on("v_proj", modules_to_save=["q_norm", "k_norm"])},
    "phi3": {"base": None, "fused": on("qkv_proj", "gate_up_proj"), "DoRA": {"use_dora": True}},
    # Conv1D's transposed weights, learned positions, and biases everywhere.
    "gpt2": {
        "base": None,
        "DoRA with all biases": {"use_dora": True, "bias": "all"},
        "lora_bias": {"lora_bias": True},
        "positions": on("wpe", "wte"),
        "saved": on("c_fc", modules_to_save=["c_attn", "attn.c_proj", "ln_f", "wpe"]),
    },
}
# Between them they fill every column of the kernel table and use every kind of patch.
ON_TRITON = (
    *("base", "rank 5", "lora_bias", "LoRA modules' biases, DoRA", "DoRA on embeddings and head"),
    *("saved linears", "saved norms", "trained tokens under a head's LoRA", "added tokens, saved"),
)


def prompt_for(options):
    return PROMPT + ADDED if options and options.get("vocab") == GROWN else PROMPT


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """family -> {kind: (folder, the trained model's logprobs before it was saved)}."""

    @functools.cache
    def build(family):
        built = {}
        for seed, (kind, options) in enumerate(KINDS[family].items()):
            built[kind] = (None, None)
            if options is not None:
                folder = tmp_path_factory.mktemp(family)
                trained = train(tiny_model(family), folder, seed, **options)
                with torch.no_grad():
                    logits = trained(torch.tensor([prompt_for(options)])).logits[0]
                built[kind] = (folder, logits.log_softmax(-1))
        return built

    return build


def run_together(family, kinds, adapters, params=GREEDY, **engine_kwargs):
    prompts = [{"prompt_token_ids": prompt_for(KINDS[family][kind])} for kind in kinds]
    requests = [request(adapters(family)[kind][0]) for kind in kinds]
    with LLM(tiny_model(family), **engine_kwargs) as llm:
        outputs = llm.generate(prompts, params, requests, return_exceptions=True)
        assert llm.stats().steps < len(kinds) * params.max_tokens, "the rows did not share steps"
    return dict(zip(kinds, outputs, strict=True))


@pytest.fixture(scope="module")
def outputs(adapters):
    return functools.cache(lambda family: run_together(family, list(KINDS[family]), adapters))


@pytest.mark.parametrize(("family", "kind"), [(f, kind) for f in KINDS for kind in KINDS[f]])
def test_kind_is_exact_among_the_others(family, kind, adapters, outputs):
    folder, before_saving = adapters(family)[kind]
    output = outputs(family)[kind]
    if isinstance(output, Exception):
        raise output
    assert_exact(output, tiny_model(family), folder)
    if folder is not None:  # The reference, too, reads the files as they were meant.
        reloaded = reference(tiny_model(family), folder).logprobs(output.prompt_token_ids)
        torch.testing.assert_close(reloaded, before_saving, atol=1e-4, rtol=0)


def test_kinds_are_exact_on_the_triton_kernels(adapters):
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=5)
    outputs = run_together("qwen2", ON_TRITON, adapters, params, kernel_backend="triton")
    for kind, output in outputs.items():
        assert_exact(output, tiny_model("qwen2"), adapters("qwen2")[kind][0])


def test_head_only_adapter_scores_its_own_generation_alike(adapters):
    model, folder = tiny_model("llama"), adapters("llama")["only lm_head"][0]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with LLM(model) as llm:
        (first,) = llm.generate({"prompt_token_ids": PROMPT}, params, request(folder))
        tokens = first.outputs[0].token_ids
        (second,) = llm.generate({"prompt_token_ids": PROMPT + tokens}, GREEDY, request(folder))
    for token, made, scored in zip(
        tokens, first.outputs[0].logprobs, second.prompt_logprobs[-4:], strict=True
    ):
        assert made[token].logprob == pytest.approx(scored[token].logprob, abs=1e-4)
    assert_exact(second, model, folder)


HEADS = {
    "base": None,
    "2 labels": {"labels": 2},
    "5 labels": {"labels": 5},
    "DoRA, biases": {"labels": 4, "use_dora": True, "bias": "all"},
    # Not SEQ_CLS, so the base's own head gets LoRA, or is left as it is.
    "LoRA on the head": {"task_type": None, "use_dora": True},
}


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert", "llama"])
def test_heads_of_different_sizes_share_a_batch(family, tmp_path):
    model = tiny_model(family, num_labels=3)
    folders = [options and tmp_path / name for name, options in HEADS.items()]
    for seed, (folder, options) in enumerate(zip(folders, HEADS.values(), strict=True)):
        if folder:
            train(model, folder, seed, "classify", **options)
    names = {"id2label": dict(enumerate("abcde"))}
    (tmp_path / "5 labels" / "config.json").write_text(json.dumps(names))

    with LLM(model, "classify") as llm:
        outputs = llm.encode(["a short text"] * len(folders), None, list(map(request, folders)))
    assert [len(output.outputs.data) for output in outputs] == [3, 2, 5, 4, 3]
    for output, folder in zip(outputs, folders, strict=True):
        assert_exact(output, model, folder, "classify")
    assert outputs[2].outputs.label == "abcde"[outputs[2].outputs.data.argmax()]


def test_encoder_kinds_embed_exactly(tmp_path):
    model = tiny_model("bert")
    tables = ["word_embeddings", "position_embeddings", "token_type_embeddings"]
    kinds = [
        {"use_dora": True, "bias": "all"},  # With the pooler, which embed does not run.
        on(*tables, use_dora=True),
        on("query", modules_to_save=["LayerNorm", "position_embeddings"]),
        on("query", trainable_token_indices=[7, 45]),
        on("query", vocab=GROWN),
    ]
    folders = [tmp_path / str(seed) for seed in range(len(kinds))]
    for seed, options in enumerate(kinds):
        train(model, folders[seed], seed, "embed", **options)
    prompts = [{"prompt_token_ids": prompt_for(options)} for options in (*kinds, None)]
    with LLM(model, "embed") as llm:
        outputs = llm.encode(prompts, None, [*map(request, folders), None])
    for output, folder in zip(outputs, [*folders, None], strict=True):
        assert_exact(output, model, folder, "embed")
