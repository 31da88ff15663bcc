"""Tiny random models of every supported family, and real PEFT adapters for them.

Nothing in them is left at a neutral value: norms, biases, windows, softcaps and multipliers all
change the output, so an engine that ignores one fails parity.
"""

import copy
import hashlib
import json
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

BOS, PAD, EOS, UNK = range(4)
SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
MAX_POSITIONS = 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m['role'] }}] {{ m['content'] }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": MAX_POSITIONS,
}
_DECODER = {**_SIZES, "num_key_value_heads": 2}
_ALTERNATING = ["sliding_attention", "full_attention"]
_GEMMA = {
    **_DECODER,
    "head_dim": 16,
    "sliding_window": 6,
    "layer_types": _ALTERNATING,
    "query_pre_attn_scalar": 12,
}
# RoBERTa's positions start after the pad id.
_ROBERTA = {**_SIZES, "max_position_embeddings": MAX_POSITIONS + PAD + 1, "type_vocab_size": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_WINDOWED = {**_DECODER, "sliding_window": 6, "layer_types": _ALTERNATING}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_QWEN3_5 = {
    **_DECODER,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 24,
    "rope_parameters": {**_MROPE, "partial_rotary_factor": 0.5},
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 8,
}
_DECODERS = {
    "llama": {**_DECODER, "tie_word_embeddings": False},
    "qwen2": {**_DECODER, "tie_word_embeddings": True},
    "qwen3": {**_DECODER, "head_dim": 32, "tie_word_embeddings": True},
    "mistral": {**_DECODER, "sliding_window": 6},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 1.5},
    "gemma3_text": _GEMMA,
    "phi3": {**_DECODER, "original_max_position_embeddings": MAX_POSITIONS},
    "olmo2": _DECODER,
    "granite": {
        **_DECODER,
        "embedding_multiplier": 3.0,
        "logits_scaling": 0.8,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.35,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": MAX_POSITIONS},
    "qwen3_moe": {**_DECODER, **_EXPERTS, "norm_topk_prob": True},
}
_LATER_DECODERS = {
    "lfm2": {
        **_DECODER,
        "layer_types": ["conv", "full_attention"],
        "conv_bias": True,
        "block_auto_adjust_ff_dim": False,
    },
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 40},
    "gemma4_text": {
        **_DECODER,
        "num_hidden_layers": 4,
        "layer_types": _ALTERNATING * 2,
        "sliding_window": 6,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "final_logit_softcapping": 1.5,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "gpt_oss": {
        **_WINDOWED,
        "head_dim": 16,
        "intermediate_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_parameters": _YARN,
    },
    "smollm3": {**_DECODER, "no_rope_layers": [1, 0]},
    "ministral3": {
        **_DECODER,
        "head_dim": 16,
        "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.5},
    },
    "glm4": {**_DECODER, "head_dim": 16},
    "olmo3": _WINDOWED,
    "exaone4": _WINDOWED,
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_SIGLIP = {**_TOWER, "image_size": 32, "patch_size": 8}
_QWEN_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 64,
}
# Each wrapper's text model, what it changes of that one's settings, and its tower.
_WRAPPERS = {
    "gemma3": ("gemma3_text", {}, _SIGLIP),
    "gemma4": (
        "gemma4_text",
        {"use_bidirectional_attention": "vision"},
        {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "mistral3": ("ministral3", {}, {**_SIGLIP, "model_type": "pixtral", "head_dim": 8}),
    "idefics3": ("llama", {}, _SIGLIP),
    "smolvlm": ("llama", {}, _SIGLIP),
    "qwen2_5_vl": ("qwen2_5_vl_text", {**_DECODER, "rope_parameters": _MROPE}, _QWEN_TOWER),
    "qwen3_vl": (
        "qwen3_vl_text",
        {**_DECODER, "head_dim": 16, "rope_parameters": _MROPE},
        {**_QWEN_TOWER, "deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": ("qwen3_5_text", {}, _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, _QWEN_TOWER),
}
_ENCODERS = {
    "bert": _SIZES,
    "distilbert": {
        "dim": 64,
        "hidden_dim": 96,
        "n_layers": 2,
        "n_heads": 4,
        "max_position_embeddings": MAX_POSITIONS,
    },
    "modernbert": {
        **_SIZES,
        "local_attention": 8,
        "layer_types": _ALTERNATING[::-1],
        "cls_token_id": BOS,
        "sep_token_id": EOS,
    },
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": _ROBERTA,
    "deberta-v2": {
        **_SIZES,
        "relative_attention": True,
        "share_att_key": True,
        "pos_att_type": "p2c|c2p",
        "position_buckets": 16,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
        "pooler_hidden_size": 64,
    },
}
# A family's place here seeds its weights.
_SETTINGS = _DECODERS | _ENCODERS | _LATER_DECODERS | _WRAPPERS
WRAPPERS = tuple(_WRAPPERS)
DECODERS = (*_DECODERS, *_LATER_DECODERS, *WRAPPERS)
ENCODERS = tuple(_ENCODERS)
FAMILIES = DECODERS + ENCODERS
HYBRIDS = ("lfm2", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_5_moe")
WITH_EXPERTS = tuple(name for name in DECODERS if re.search("moe|gemma4|gpt_oss", name))
CLASSIFIERS = tuple(
    name for name in FAMILIES if name in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
)
_BARE_WEIGHTS = (".gate_up_proj", ".down_proj", "mlp.gate.weight", "mlp.router.weight")

transformers.utils.logging.disable_progress_bar()


def tiny_model(family="llama", num_labels=None, **config_overrides) -> str:
    """A model folder, shared by every test process: copy it before changing it.

    Decoders are saved as causal LMs and encoders bare; with `num_labels`, either is saved as a
    sequence classifier. llama has its own `lm_head`; qwen2, qwen3, the gemmas and gpt2 tie it.
    """

    def write(folder):
        random_model(family, num_labels, config_overrides).save_pretrained(folder)
        byte_tokenizer(family).save_pretrained(folder)

    return cached_folder(family, [num_labels, config_overrides], write)


def cached_folder(family, recipe, write) -> str:
    """The folder that `write` fills, once for each recipe and each version of this file."""
    recipe = [family, recipe, transformers.__version__]
    text = json.dumps(recipe, sort_keys=True) + Path(__file__).read_text()
    cache = Path(tempfile.gettempdir()) / f"raylora-tiny-{os.getuid()}"
    folder = cache / f"{family}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    if not folder.exists():
        cache.mkdir(exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=cache))
        write(staging)
        try:
            staging.rename(folder)
        except OSError:  # Another process finished the same folder first.
            shutil.rmtree(staging)
    return str(folder)


def make_adapter(base, folder, seed=0, task="generate", num_labels=None, **lora_config) -> str:
    """Save a PEFT adapter for `base` in which everything trainable has moved."""
    peft_model = adapted(load_base(base, task, num_labels), seed, task, **lora_config)
    return save_adapter(peft_model, folder)


def load_base(base, task="generate", num_labels=None):
    """The transformers model that a user would train `task` on."""
    options = {}
    if task == "generate":
        auto = _generator(
            json.loads(Path(base, "config.json").read_text())["model_type"]
            if Path(base).is_dir()
            else None
        )
    elif task == "embed":
        auto = transformers.AutoModel
    else:
        auto = transformers.AutoModelForSequenceClassification
        labels = num_labels or (1 if task == "score" else None)
        if labels:
            options = {"num_labels": labels, "ignore_mismatched_sizes": True}
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            # On transformers 5.17, only eager attention applies Gemma 2's softcap.
            options["attn_implementation"] = "eager"
            return auto.from_pretrained(base, dtype=torch.float32, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)


def adapted(model, seed=0, task="generate", **lora_config):
    """Wrap `model` with PEFT, and move every trainable tensor as training would."""
    import peft

    task_type = {"generate": "CAUSAL_LM", "embed": "FEATURE_EXTRACTION"}.get(task, "SEQ_CLS")
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": task_type}
    bare = [name for name, _ in model.named_parameters() if name.endswith(_BARE_WEIGHTS)]
    if bare and "target_modules" not in lora_config:
        if lora_config.get("use_dora"):  # PEFT has no DoRA for them.
            settings["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj"]
        else:
            settings["target_parameters"] = sorted({re.split(r"\.\d+\.", name)[1] for name in bare})
    if (
        model.config.model_type == "gemma4"
        and (settings | lora_config)["target_modules"] != "all-linear"
    ):
        settings["exclude_modules"] = ".*vision.*"  # PEFT cannot wrap that tower's `q_proj`.
    if task_type == "SEQ_CLS" and model.config.model_type == "deberta-v2":
        settings["modules_to_save"] = ["pooler"]
    if task_type == "SEQ_CLS" and model.config.model_type == "modernbert":
        settings["modules_to_save"] = ["head"]  # PEFT saves only `classifier` unasked.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        peft_model = peft.get_peft_model(model, peft.LoraConfig(**settings | lora_config))
        for name, parameter in peft_model.named_parameters():
            if parameter.requires_grad:
                spread = 0.02 if "lora_embedding_A" in name else 0.05
                parameter.add_(torch.randn_like(parameter) * spread)
    return peft_model


def save_adapter(peft_model, folder, **save_options) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peft_model.save_pretrained(str(folder), **save_options)
    return str(folder)


def _generator(family):
    wrapped = family in WRAPPERS
    return (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )


def random_model(family, num_labels, overrides, wrapper=None):
    """`overrides` go to the text model's config, and `wrapper` to the config around it."""
    text, changes, tower = _WRAPPERS.get(family, (family, {}, None))
    settings = {
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": BOS,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
        **_SETTINGS.get(text, {}),
        **changes,
        **overrides,
    }
    settings = copy.deepcopy(settings)  # Configs write into their RoPE settings.
    if tower:
        settings = {"text_config": {**settings, "model_type": text}, "vision_config": {**tower}}
        settings |= copy.deepcopy(wrapper or {})
    if num_labels:
        settings["num_labels"] = num_labels
        auto = transformers.AutoModelForSequenceClassification
    else:
        auto = _generator(family) if family in DECODERS else transformers.AutoModel
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = auto.from_config(transformers.AutoConfig.for_model(family, **settings))
        torch.manual_seed(list(_SETTINGS).index(family))
        for name, parameter in model.named_parameters():
            noise = torch.randn_like(parameter)
            if name.endswith("bias"):
                parameter.copy_(noise * 0.1)
            elif name.endswith(("A_log", "sinks")):
                parameter.copy_(noise - 2 * name.endswith("A_log"))  # A state that lasts.
            elif parameter.ndim == 1:  # A norm: around 1, or around 0 for Gemma's.
                parameter.add_(noise * 0.2)
            elif family.startswith("gemma") and "embed_tokens" in name:
                # Gemma scales these up; larger, and a tied head would only repeat its input.
                parameter.copy_(noise * 0.04)
            else:
                parameter.copy_(noise * 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.mul_(0.8)
    return model


def byte_tokenizer(family, **options):
    symbols = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    single, pair = "<s> $A </s>", "<s> $A </s> $B </s>"
    inputs = ["input_ids", "attention_mask"]
    if family in DECODERS:
        single, pair = "<s> $A", "<s> $A <s> $B"
    elif family == "bert":
        pair = "<s> $A </s> $B:1 </s>:1"
        inputs.append("token_type_ids")
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        model_max_length=MAX_POSITIONS,
        model_input_names=inputs,
        **{"chat_template": CHAT_TEMPLATE} | options,
    )
