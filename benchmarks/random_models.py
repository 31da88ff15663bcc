"""Models with random weights, for the families whose real ones are too large or not at hand."""

from pathlib import Path
from typing import Any

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    # Half the layers of Granite 3.1 1B-A400M, in Qwen3's MoE class.
    "small-moe": {
        "model_type": "qwen3_moe",
        "vocab_size": 49152,
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
}


def write_model(name: str, folder: Path) -> None:
    """In bfloat16, as such checkpoints come."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[name], tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
