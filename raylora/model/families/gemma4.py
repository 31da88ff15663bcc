"""Gemma 4, whose layers each embed the token anew, and whose late layers reuse earlier KV."""

from typing import Any

import torch

from raylora.model.families.entry import Family


def _per_layer_inputs(backbone: Any, token_ids: torch.Tensor) -> dict[str, Any]:
    """Left to itself, transformers would search the vocabulary for each token's embedding."""
    if not backbone.hidden_size_per_layer_input:
        return {}
    return {"per_layer_inputs": backbone.get_per_layer_inputs(token_ids, None)}


GEMMA4 = Family(
    activation="hidden_activation",
    logits_softcap="final_logit_softcapping",
    may_attend_both_ways=True,
    reuses_kv=lambda attention: attention.is_kv_shared_layer,
    token_inputs=_per_layer_inputs,
)
