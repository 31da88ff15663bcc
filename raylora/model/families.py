"""The model families that are tested to be exact, and what sets each one apart.

This is an allowlist because several other families run over packed tokens without an error and
give wrong results.
"""

from dataclasses import dataclass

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
    # Attention is q/k/v, optional per-head norms, full-width RoPE and o_proj, with nothing else.
    plain_attention: bool = False
    # RMS norms multiply by `norm_offset + weight`.
    norm_offset: float = 0.0
    # Norms whose input is [1, heads, tokens, dim] and not [1, tokens, ...].
    heads_first_norms: tuple[str, ...] = ()
    token_types: bool = False
    positions_follow_pad: bool = False
    # False if a step's shapes depend on its values, as with expert routing.
    capturable: bool = True


_PLAIN = Family(plain_attention=True)
_ROBERTA = Family(
    decoder=False,
    classifier=(HeadLayer("classifier.dense", "tanh"), HeadLayer("classifier.out_proj")),
    token_types=True,
    positions_follow_pad=True,
)

FAMILIES = {
    "llama": _PLAIN,
    "mistral": _PLAIN,
    "qwen2": _PLAIN,
    "qwen3": _PLAIN,
    "granite": _PLAIN,
    "qwen3_moe": Family(plain_attention=True, capturable=False),
    "gemma2": Family(norm_offset=1.0),
    "gemma3_text": Family(norm_offset=1.0, heads_first_norms=("q_norm", "k_norm")),
    "phi3": Family(),
    "olmo2": Family(),
    "gpt2": Family(),
    "bert": Family(
        decoder=False,
        classifier=(HeadLayer("pooler.dense", "tanh"), HeadLayer("classifier")),
        token_types=True,
    ),
    "distilbert": Family(
        decoder=False, classifier=(HeadLayer("pre_classifier", "relu"), HeadLayer("classifier"))
    ),
    "modernbert": Family(
        decoder=False,
        classifier=(
            HeadLayer("head.dense", "classifier_activation"),
            HeadLayer("head.norm"),
            HeadLayer("classifier"),
        ),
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
