"""The model families that are tested to be exact, and what sets each one apart.

This is an allowlist because several other families run over packed tokens without an error and
give wrong results.
"""

from dataclasses import replace

from raylora.errors import ConfigError
from raylora.model.families.deberta import DEBERTA
from raylora.model.families.entry import Family, HeadLayer, usual_tp_plan
from raylora.model.families.gemma4 import GEMMA4
from raylora.model.families.lfm2 import LFM2
from raylora.model.families.mpnet import MPNET
from raylora.model.families.qwen3_5 import QWEN3_5
from raylora.model.families.wrappers import WRAPPERS

_PLAIN = Family(plain_attention=True, block="llama")
_GEMMA = Family(
    activation="hidden_activation", logits_softcap="final_logit_softcapping", norm_offset=1.0
)
_ENCODER = Family(decoder=False, token_classifier=(HeadLayer("classifier"),))
_BERT = replace(
    _ENCODER,
    classifier=(HeadLayer("pooler.dense", "tanh"), HeadLayer("classifier")),
    qkv=("query", "key", "value"),
    token_types=True,
    block="bert",
)
_ROBERTA = replace(
    _BERT,
    classifier=(HeadLayer("classifier.dense", "tanh"), HeadLayer("classifier.out_proj")),
    positions_follow_pad=True,
)
_MODERNBERT_HEAD = (
    HeadLayer("head.dense", "classifier_activation"),
    HeadLayer("head.norm"),
    HeadLayer("classifier"),
)

FAMILIES = {
    "llama": _PLAIN,
    "mistral": _PLAIN,
    "qwen2": _PLAIN,
    "qwen3": _PLAIN,
    "granite": Family(plain_attention=True, logits_divisor="logits_scaling"),
    "qwen3_moe": _PLAIN,
    "qwen2_5_vl_text": Family(),
    "qwen3_vl_text": replace(
        _PLAIN, tp_plan=usual_tp_plan("o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    ),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5,
    "lfm2": LFM2,
    "gemma2": _GEMMA,
    "gemma3_text": replace(
        _GEMMA, heads_first_norms=("q_norm", "k_norm"), may_attend_both_ways=True
    ),
    "gemma4_text": GEMMA4,
    "gpt_oss": Family(tp_plan=usual_tp_plan("o_proj")),
    "smollm3": Family(),
    "ministral3": Family(),
    "glm4": Family(gate_up=("gate_up_proj",)),
    "exaone4": Family(heads_first_norms=("q_norm", "k_norm")),
    "phi3": Family(qkv=(), gate_up=("gate_up_proj",)),
    "olmo2": Family(),
    "olmo3": Family(),
    "gpt2": Family(qkv=(), gate_up=(), token_classifier=(HeadLayer("classifier"),)),
    "bert": _BERT,
    "distilbert": replace(
        _ENCODER,
        classifier=(HeadLayer("pre_classifier", "relu"), HeadLayer("classifier")),
        qkv=("q_lin", "k_lin", "v_lin"),
    ),
    "modernbert": Family(
        decoder=False,
        classifier=_MODERNBERT_HEAD,
        token_classifier=_MODERNBERT_HEAD,
        classifier_fields=("classifier_pooling", "classifier_activation"),
        qkv=(),
        unread_fields=("position_embedding_type",),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": MPNET,
    "deberta-v2": DEBERTA,
}


def family_of(model: str, model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(
            f"{model} has the architecture {model_type!r}, which raylora does not support, so run "
            f"it with transformers + PEFT; supported: {', '.join(sorted({*FAMILIES, *WRAPPERS}))}"
        )
    return FAMILIES[model_type]
