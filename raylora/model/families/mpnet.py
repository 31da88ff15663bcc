"""MPNet's attention, which adds a learnt bias for the distance between two tokens."""

from functools import partial
from typing import Any

import torch
from torch import nn

from raylora.kernels.operands import AttentionOptions, RelativeBias
from raylora.kernels.transfer import upload
from raylora.model.families.entry import Family, HeadLayer, LayerFactory, OwnModule
from raylora.model.step import ForwardContext


class SelfAttention(nn.Module):
    def __init__(self, name: str, base: Any, layers: LayerFactory) -> None:
        super().__init__()
        self.qkv = layers.linear([f"{name}.{part}" for part in "qkv"])
        self.o = layers.linear([f"{name}.o"])
        self.attend = layers.attention(name)
        self.options = AttentionOptions(self.attend.shape.head_dim**-0.5, False, 0, 0.0)

    def forward(
        self, hidden: torch.Tensor, mask: None, bias: RelativeBias, **_: Any
    ) -> tuple[torch.Tensor]:
        q, k, v = self.qkv(hidden[0]).unflatten(1, (-1, self.attend.shape.head_dim)).chunk(3, dim=1)
        return (self.o(self.attend(q, k, v, self.options, bias=bias).view(hidden.shape)),)


def _encoder(name: str, base: Any, layers: LayerFactory) -> nn.Module:
    longest = base.config.max_position_embeddings
    # transformers measures from the query to the key.
    buckets = base.relative_position_bucket(torch.arange(longest - 1, -longest, -1, device="cpu"))
    buckets = buckets.to(layers.kernels.device, torch.int32)
    table = base.relative_attention_bias
    base.compute_position_bias = partial(_position_bias, table, buckets, layers.context)
    return base


def _position_bias(
    table: Any, buckets: torch.Tensor, context: ForwardContext, hidden: torch.Tensor
) -> RelativeBias:
    """Each token gets its own adapter's table."""
    runs = context.step.runs
    with context.for_each_run(table.size):
        tables = table(torch.arange(table.size, device=hidden.device).repeat(len(runs), 1))
    lengths = upload([run.stop - run.start for run in runs], hidden.device)
    by_query = tables.mT.contiguous().repeat_interleave(lengths, 0, output_size=hidden.shape[1])
    return RelativeBias(buckets, by_query, None)


MPNET = Family(
    decoder=False,
    reads_runs=True,
    classifier=(HeadLayer("classifier.dense", "tanh"), HeadLayer("classifier.out_proj")),
    token_classifier=(HeadLayer("classifier"),),
    positions_follow_pad=True,
    own_modules={
        "MPNetEncoder": OwnModule(_encoder),
        "MPNetSelfAttention": OwnModule(SelfAttention, is_attention=True),
    },
    # Its class has these written in.
    requires={"pad_token_id": 1, "relative_attention_num_buckets": 32},
)
