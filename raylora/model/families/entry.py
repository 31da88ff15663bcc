"""What an entry may say of a family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import nn

from raylora.kernels.interface import Kernels
from raylora.model.attention import LayerAttention
from raylora.model.layers import LoRALinear
from raylora.model.recurrent import RecurrentSizes, State
from raylora.model.sharding.cuts import Cutter, ModuleCuts
from raylora.model.step import ForwardContext
from raylora.tasks import Task


def usual_tp_plan(attention_out: str, *mlp: str) -> dict[str, str]:
    """`mlp` is the paths of gate, up and down within a layer, if it has them."""
    columns, rows = ["self_attn.[qkv]_proj", *mlp[:2]], [f"self_attn.{attention_out}", *mlp[2:]]
    styles = dict.fromkeys(columns, "colwise") | dict.fromkeys(rows, "rowwise")
    return {f"layers.*.{path}": style for path, style in styles.items()}


class LayerFactory(Protocol):
    """What a family's own module is built from. Names are the layout's."""

    kernels: Kernels
    context: ForwardContext

    def linear(self, names: list[str]) -> LoRALinear: ...

    def attention(self, name: str) -> LayerAttention: ...

    def state(self, sizes: RecurrentSizes) -> State: ...


@dataclass(frozen=True)
class OwnModule:
    """Stands in for a module of transformers' that would let packed rows see each other."""

    # (its name, that module, ...) -> what runs in its place. Its norms are ours already.
    build: Callable[[str, Any, LayerFactory], nn.Module]
    # What that module carries from one token to the next.
    states: Callable[[Any], tuple[RecurrentSizes, ...]] = lambda _: ()
    is_attention: bool = False
    # How that module is divided among ranks. transformers' plan knows only of linear modules.
    cuts: Callable[[Any, Cutter], ModuleCuts] = lambda *_: ModuleCuts({}, {})


@dataclass(frozen=True)
class HeadLayer:
    module: str
    # What follows it: a transformers activation name, or the config field that holds one.
    activation: str = "linear"


@dataclass(frozen=True)
class Family:
    decoder: bool = True
    classifier: tuple[HeadLayer, ...] = (HeadLayer("score"),)
    token_classifier: tuple[HeadLayer, ...] = (HeadLayer("score"),)
    # Config fields that only this family's classifier reads. An adapter's config.json may set them.
    classifier_fields: tuple[str, ...] = ()
    # Sibling linears that read one input, and so run as one matmul. Empty if they are one already.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    # The MLP's, as in `HeadLayer`.
    activation: str = "hidden_act"
    # The config fields that divide and cap the logits.
    logits_divisor: str | None = None
    logits_softcap: str | None = None
    # Attention is q/k/v, optional per-head norms, full-width RoPE and o_proj, with nothing else.
    plain_attention: bool = False
    # Whose block it has, with nothing added: its residual adds and activations can then be fused.
    block: Literal["llama", "bert"] | None = None
    # RMS norms multiply by `norm_offset + weight`, but for these.
    norm_offset: float = 0.0
    norms_without_offset: tuple[str, ...] = ()
    # Norms whose input is [1, heads, tokens, dim] and not [1, tokens, ...].
    heads_first_norms: tuple[str, ...] = ()
    token_types: bool = False
    # Whether its layers compute something for each run of a step, which no graph can repeat.
    reads_runs: bool = False
    positions_follow_pad: bool = False
    # Config fields that checkpoints carry and the model's class never reads.
    unread_fields: tuple[str, ...] = ()
    # Whether its class follows the config's `use_bidirectional_attention`.
    may_attend_both_ways: bool = False
    # By how the name of transformers' class ends.
    own_modules: Mapping[str, OwnModule] = field(default_factory=dict)
    # Whether an attention module reads the KV of the last one of its `layer_type` that does not.
    reuses_kv: Callable[[Any], bool] = lambda _: False
    # (backbone, token ids) -> its further arguments. It then has no place for added tokens.
    token_inputs: Callable[[Any, torch.Tensor], dict[str, Any]] | None = None
    # Config fields that raylora runs at only one value.
    requires: Mapping[str, Any] = field(default_factory=dict)
    # What transformers' `tp_plan` leaves out in some supported version, in its terms.
    tp_plan: Mapping[str, str] = field(default_factory=dict)

    def own_module(self, module: nn.Module) -> OwnModule | None:
        name = type(module).__name__
        return next((own for end, own in self.own_modules.items() if name.endswith(end)), None)

    def head_layers(self, task: Task) -> tuple[HeadLayer, ...]:
        layers = {"classifier": self.classifier, "token_classifier": self.token_classifier}
        return layers.get(task.head, ())


@dataclass(frozen=True)
class Vision:
    """How a multimodal model takes images."""

    # The children of its backbone that an image passes through.
    modules: tuple[str, ...]
    # transformers' classes, as `module:name` under `transformers.models`.
    processor: str
    image_processor: str
    # What stands for an image in a prompt, around the token that the processor expands.
    placeholder: str = "{}"
    # Whether a token has three positions: time, row and column. An image's size is then an area.
    mrope: bool = False
    # (the text model's config) -> the layers in which an image's tokens all see each other.
    both_ways: Callable[[Any], Literal["all", "sliding"] | None] = lambda _: None


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model. Its text model runs in the steps, and its vision tower apart."""

    # The children of its backbone that no text row passes through.
    towers: tuple[str, ...]
    text_model: str = "language_model"
    vision: Vision | None = None
    # The config's fields for tokens that it embeds as padding, wherever they stand.
    padded_tokens: tuple[str, ...] = ()
