"""The model families that are tested to be exact, and what sets each one apart.

This is an allowlist because several other families run over packed tokens without an error and
give wrong results.
"""

from dataclasses import dataclass, replace

from raylora.errors import ConfigError


@dataclass(frozen=True)
class HeadLayer:
    module: str
    # What follows it: a transformers activation name, or the config field that holds one.
    activation: str = "linear"


@dataclass(frozen=True)
class Family:
    decoder: bool = True
    classifier: tuple[HeadLayer, ...] = (HeadLayer("score"),)
    # Config fields that only this family's classifier reads. An adapter's config.json may set them.
    classifier_fields: tuple[str, ...] = ()
    # Sibling linears that read one input, and so run as one matmul. Empty if they are one already.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    # The config fields that name the MLP's activation, and what divides and caps the logits.
    activation: str = "hidden_act"
    logits_divisor: str | None = None
    logits_softcap: str | None = None
    # Attention is q/k/v, optional per-head norms, full-width RoPE and o_proj, with nothing else.
    plain_attention: bool = False
    # RMS norms multiply by `norm_offset + weight`.
    norm_offset: float = 0.0
    # Norms whose input is [1, heads, tokens, dim] and not [1, tokens, ...].
    heads_first_norms: tuple[str, ...] = ()
    token_types: bool = False
    positions_follow_pad: bool = False
    # Config fields that checkpoints carry and the model's class never reads.
    unread_fields: tuple[str, ...] = ()
    # False if a step's shapes depend on its values, as with expert routing.
    capturable: bool = True


_PLAIN = Family(plain_attention=True)
_GEMMA = Family(
    activation="hidden_activation", logits_softcap="final_logit_softcapping", norm_offset=1.0
)
_BERT = Family(
    decoder=False,
    classifier=(HeadLayer("pooler.dense", "tanh"), HeadLayer("classifier")),
    qkv=("query", "key", "value"),
    token_types=True,
)
_ROBERTA = replace(
    _BERT,
    classifier=(HeadLayer("classifier.dense", "tanh"), HeadLayer("classifier.out_proj")),
    positions_follow_pad=True,
)

FAMILIES = {
    "llama": _PLAIN,
    "mistral": _PLAIN,
    "qwen2": _PLAIN,
    "qwen3": _PLAIN,
    "granite": replace(_PLAIN, logits_divisor="logits_scaling"),
    "qwen3_moe": replace(_PLAIN, capturable=False),
    "gemma2": _GEMMA,
    "gemma3_text": replace(_GEMMA, heads_first_norms=("q_norm", "k_norm")),
    "phi3": Family(qkv=(), gate_up=("gate_up_proj",)),
    "olmo2": Family(),
    "gpt2": Family(qkv=(), gate_up=()),
    "bert": _BERT,
    "distilbert": Family(
        decoder=False,
        classifier=(HeadLayer("pre_classifier", "relu"), HeadLayer("classifier")),
        qkv=("q_lin", "k_lin", "v_lin"),
    ),
    "modernbert": Family(
        decoder=False,
        classifier=(
            HeadLayer("head.dense", "classifier_activation"),
            HeadLayer("head.norm"),
            HeadLayer("classifier"),
        ),
        classifier_fields=("classifier_pooling", "classifier_activation"),
        qkv=(),
        unread_fields=("position_embedding_type",),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


def family_of(model: str, model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(
            f"{model} has the architecture {model_type!r}, which raylora does not support; "
            f"supported: {', '.join(sorted(FAMILIES))}"
        )
    return FAMILIES[model_type]
