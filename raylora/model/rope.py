"""RoPE whose frequencies depend on a sequence's length.

transformers takes the longest row of a batch, so that one long row changes its neighbours. Here
each token has the length that it would have if its request ran alone.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from raylora.errors import ConfigError
from raylora.model.description import ModelDescription
from raylora.model.step import ForwardContext


@dataclass(frozen=True)
class RopeRule:
    kind: Literal["fixed", "longrope", "dynamic"] = "fixed"
    threshold: int = 0

    def length(self, prompt_len: Any, total_len: Any) -> Any:
        """0 for the usual frequencies. KV is valid only under the value it was computed with.

        longrope changes every position's frequencies once the sequence passes the threshold.
        dynamic sets the prompt's by the prompt's length, and each later token's by its own.
        The lengths are numbers, or arrays of them.
        """
        if self.kind == "longrope":
            return (self.threshold + 1) * (total_len > self.threshold)
        return prompt_len * (prompt_len > self.threshold) * (self.kind == "dynamic")


def rope_rule(description: ModelDescription) -> RopeRule:
    rope = description.rope
    for layer_type, nested in rope.items():
        if isinstance(nested, dict) and nested.get("rope_type") in ("dynamic", "longrope"):
            raise ConfigError(
                f"{description.layout.name} uses {nested['rope_type']} RoPE on its {layer_type} "
                "layers; raylora supports that only for a whole model"
            )
    if rope.get("rope_type") == "longrope":
        return RopeRule("longrope", rope["original_max_position_embeddings"])
    if rope.get("rope_type") == "dynamic":
        return RopeRule("dynamic", description.config.max_position_embeddings)
    return RopeRule()


class PerRequestRope(nn.Module):
    short: torch.Tensor
    long: torch.Tensor

    def __init__(self, base: Any, rule: RopeRule, context: ForwardContext) -> None:
        super().__init__()
        self.rule = rule
        self.context = context
        self.parameters_of_rope = base.config.rope_parameters
        self.scaling: float = base.attention_scaling
        long, _ = ROPE_INIT_FUNCTIONS[rule.kind](base.config, seq_len=rule.threshold + 1)
        self.register_buffer("short", base.original_inv_freq.float())
        self.register_buffer("long", long.float())

    def forward(
        self, x: torch.Tensor, position_ids: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        lengths = self.context.step.rope_lengths[..., None]
        long = self.long if self.rule.kind == "longrope" else self._stretched(lengths)
        frequencies = torch.where(lengths > self.rule.threshold, long, self.short)
        angles = (position_ids[..., None].float() * frequencies).repeat(1, 1, 2)
        return (angles.cos() * self.scaling).to(x.dtype), (angles.sin() * self.scaling).to(x.dtype)

    def _stretched(self, lengths: torch.Tensor) -> torch.Tensor:
        """Dynamic NTK scaling: the base grows with the length."""
        factor, theta = self.parameters_of_rope["factor"], self.parameters_of_rope["rope_theta"]
        dim = 2 * len(self.short)
        growth = (factor * (lengths / self.rule.threshold - 1) + 1).clamp(min=1)
        exponents = torch.arange(0, dim, 2, device=lengths.device) / dim
        return 1.0 / (theta * growth ** (dim / (dim - 2))) ** exponents
