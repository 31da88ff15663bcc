"""The sizes of well-known models, and a bound on the memory of their steps."""

import transformers

from raylora.adapters.layout import LM_HEAD

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "max_position_embeddings"),
)
_SHAPES = {
    # Llama-3.2-1B, Llama-3.1-8B, Qwen3-14B and Qwen3-32B.
    "1b": ("llama", (128256, 2048, 8192, 16, 32, 131072), {"tie_word_embeddings": True}),
    "8b": ("llama", (128256, 4096, 14336, 32, 32, 131072), {}),
    "14b": ("qwen3", (151936, 5120, 17408, 40, 40, 40960), {"head_dim": 128}),
    "32b": ("qwen3", (151936, 5120, 25600, 64, 64, 40960), {"head_dim": 128}),
    "minilm": ("bert", (30522, 384, 1536, 6, 12, 512), {}),
    "xlm-roberta-large": ("xlm-roberta", (250002, 1024, 4096, 24, 16, 514), {}),
}


def save_config(name, folder, **overrides) -> str:
    family, sizes, others = _SHAPES[name]
    fields = dict(zip(_FIELDS, sizes, strict=True)) | others
    if family in ("llama", "qwen3"):
        fields["num_key_value_heads"] = 8
    transformers.AutoConfig.for_model(family, **fields | overrides).save_pretrained(folder)
    return str(folder)


def step_bytes(model, tokens, seats):
    """In 16 bits: the MLP's tensors and a few of the hidden size, then logits and their copies."""
    layout = model.layout
    inner = max(layout.modules[name].shape[0] for name in layout.slices if name != LM_HEAD)
    activations = 2 * tokens * (3 * inner + 8 * model.config.hidden_size)
    if not layout.task.generates:
        return activations
    # Top-p sorts 2^24 logits at a time, and CUDA's sort makes several copies with indices.
    return activations + 10 * seats * layout.vocab_size + (48 << 24)
