"""DeBERTa-v3's attention, in which each token also meets an embedding of every distance.

Those embeddings go through the query and key projections, and so differ by adapter.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from raylora.kernels.operands import AttentionOptions, RelativeBias
from raylora.model.families.entry import Family, HeadLayer, LayerFactory, OwnModule
from raylora.model.step import ForwardContext, Step


class _Distances(NamedTuple):
    """Only those that the step's longest prompt has."""

    buckets: torch.Tensor
    # [runs, buckets, hidden], and a step whose rows are these.
    embeddings: torch.Tensor
    step: Step


class SelfAttention(nn.Module):
    def __init__(self, name: str, base: Any, layers: LayerFactory) -> None:
        super().__init__()
        self.qk = layers.linear([f"{name}.query_proj", f"{name}.key_proj"])
        self.v = layers.linear([f"{name}.value_proj"])
        self.attend = layers.attention(name)
        self.context = layers.context
        # A score has three terms.
        self.options = AttentionOptions((3 * self.attend.shape.head_dim) ** -0.5, False, 0, 0.0)

    def forward(
        self, hidden: torch.Tensor, *_: Any, rel_embeddings: _Distances, **__: Any
    ) -> tuple[torch.Tensor, None]:
        heads, (buckets, embeddings, step) = self.attend.shape[::2], rel_embeddings
        qk = self.qk(hidden[0]).unflatten(1, (2, *heads))
        with self.context.to(step):
            tables = self.qk(embeddings).unflatten(2, (2, *heads)) * self.options.scale
        # Queries meet the distances' keys, and keys their queries.
        tables, tokens = tables.flip(2).permute(0, 2, 3, 4, 1), qk.permute(1, 2, 0, 3)
        runs = zip(self.context.step.runs, tables, strict=True)
        terms = torch.cat([tokens[:, :, run.start : run.stop] @ table for run, table in runs], 2)
        bias = RelativeBias(buckets, *terms.transpose(1, 2))
        v = self.v(hidden[0]).unflatten(1, heads)
        return self.attend(qk[:, 0], qk[:, 1], v, self.options, bias=bias).flatten(1)[None], None


def _encoder(name: str, base: Any, layers: LayerFactory) -> nn.Module:
    # Importing it costs a second, which other families should not pay.
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    longest, size = base.layer[0].attention.config.max_position_embeddings, base.rel_embeddings.size
    distances = torch.arange(1 - longest, longest, device="cpu")
    if base.position_buckets > 0:
        limits = base.position_buckets, base.max_relative_positions
        distances = make_log_bucket_position(distances, *limits)
    buckets = (distances.int() + size // 2).clamp(0, size - 1)
    norm = getattr(base, "LayerNorm", nn.Identity())
    tables = buckets.tolist(), buckets.to(layers.kernels.device)
    base.get_rel_embedding = partial(_distances, base.rel_embeddings, norm, *tables, layers.context)
    # Each would be a matrix over the whole pack.
    base.get_attention_mask = base.get_rel_pos = lambda *_: None
    return base


def _distances(
    table: Any, norm: Any, on_host: list[int], buckets: torch.Tensor, context: ForwardContext
) -> _Distances:
    middle, reach, runs = len(on_host) // 2, context.step.longest - 1, len(context.step.runs)
    first, last = on_host[middle - reach], on_host[middle + reach]
    ids = torch.arange(first, last + 1, device=buckets.device)
    with context.for_each_run(len(ids)):
        embeddings = norm(table(ids.repeat(runs)[None])).view(runs, len(ids), -1)
        return _Distances(
            buckets[middle - reach : middle + reach + 1] - first, embeddings, context.step
        )


DEBERTA = Family(
    decoder=False,
    reads_runs=True,
    classifier=(HeadLayer("pooler.dense", "gelu"), HeadLayer("classifier")),
    token_classifier=(HeadLayer("classifier"),),
    token_types=True,
    own_modules={
        "DebertaV2Encoder": OwnModule(_encoder),
        "DisentangledSelfAttention": OwnModule(SelfAttention, is_attention=True),
    },
    requires={
        "relative_attention": True,
        "share_att_key": True,
        "pos_att_type": ["c2p", "p2c"],
        "conv_kernel_size": 0,
        "pooler_hidden_act": "gelu",
    },
)
