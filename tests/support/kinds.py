"""Every kind of adapter, as options for `train`."""

from raylora import SamplingParams
from tests.support.adapter_files import train
from tests.support.tiny import VOCAB_SIZE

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


HEADS = {
    "base": None,
    "2 labels": {"labels": 2},
    "5 labels": {"labels": 5},
    "DoRA, biases": {"labels": 4, "use_dora": True, "bias": "all"},
    # Not SEQ_CLS, so the base's own head gets LoRA, or is left as it is.
    "LoRA on the head": {"task_type": None, "use_dora": True},
}


def train_each(model, kinds, folder, task="generate"):
    """Each kind's folder, by its name. The base's is None."""
    folders = {name: options and folder / name for name, options in kinds.items()}
    for seed, (name, options) in enumerate(kinds.items()):
        if options is not None:
            train(model, folders[name], seed, task, **options)
    return folders
