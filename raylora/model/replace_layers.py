"""Swaps a transformers model's layers for ours, keeping its forward code."""

from typing import Any

from transformers.activations import GELUActivation

from raylora.adapters.layout import LM_HEAD
from raylora.host import trim_allocator
from raylora.kernels.interface import Activation, AttentionOptions, Kernels
from raylora.model.attention import LayerAttention, PlainAttention, options_of
from raylora.model.description import ModelDescription
from raylora.model.layers import (
    GELU,
    Embedding,
    GatedMLP,
    LoRALinear,
    Norm,
    ProjectionPart,
    SharedProjection,
    adopt,
)
from raylora.model.rope import PerRequestRope, rope_rule
from raylora.model.step import ForwardContext
from raylora.model.task_model import backbone_of, named_modules

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


class ReplacedLayers:
    """`task_model`'s backbone, rebuilt in place on the kernels' device, and its new layers."""

    def __init__(
        self,
        task_model: Any,
        description: ModelDescription,
        kernels: Kernels,
        context: ForwardContext,
    ) -> None:
        self._description = description
        self._layout = description.layout
        self._kernels = kernels
        self._context = context
        # Emptied as layers are swapped, so that no weight is held twice for long.
        self._originals = named_modules(task_model)
        self.backbone = backbone_of(task_model)
        # By module name, the layer that now holds that module's base weights.
        self.owners: dict[str, LoRALinear | Norm | Embedding] = {}
        self.attentions: list[LayerAttention] = []
        self.head_tensors = {
            name: {
                key: adopt(value, kernels)
                for key, value in self._originals[name].named_parameters()
            }
            for name, spec in self._layout.modules.items()
            if spec.kind == "head" and spec.in_checkpoint
        }
        self.head_norm_eps = {
            name: self._originals[name].eps
            for name in self._layout.classifier
            if hasattr(self._originals[name], "eps")
        }
        self.lm_head = self._linear([LM_HEAD]) if LM_HEAD in self._layout.modules else None
        self._swap_all()
        self._originals.clear()

    def _swap_all(self) -> None:
        # It would pool the whole pack as one sequence; the classifier's head runs it per request.
        if getattr(self.backbone, "pooler", None) is not None:
            self.backbone.pooler = None
        family, attention = self._description.family, self._description.attention
        # Before any of their parts is swapped.
        options = {
            name: options_of(self._originals[name]) for name in attention if family.plain_attention
        }
        parents = [name for name in self._originals if name not in self._layout.modules]
        for name, spec in self._layout.modules.items():
            if spec.kind in ("norm", "embedding"):
                self.owners[name] = (self._norm if spec.kind == "norm" else self._embedding)(name)
                self._swap(name, self.owners[name])
        for name in parents:
            self._fuse_mlp(name)
        for name in attention:
            self._fuse_attention(name, options.get(name))
        for name in self._layout.slices:
            if name not in self.owners:
                self._swap(name, self._linear([name]))
        for name, module in list(self.backbone.named_modules(remove_duplicate=False)):
            if isinstance(module, GELUActivation):
                self._swap(name, GELU(self._kernels))
        rule = rope_rule(self._description)
        if rule.kind != "fixed":
            self._swap("rotary_emb", PerRequestRope(self.backbone.rotary_emb, rule, self._context))
        # What stays transformers' own, such as experts. Buffers keep their type: RoPE's is float32.
        for parameter in self.backbone.parameters():
            if parameter.dtype != self._kernels.dtype:
                parameter.data = adopt(parameter, self._kernels)
        self.backbone.to(self._kernels.device)

    def _fuse_mlp(self, parent: str) -> None:
        family = self._description.family
        gate_up = [f"{parent}.{child}" for child in family.gate_up]
        activation = getattr(self._description.config, family.activation, None)
        if gate_up and gate_up[0] in self._layout.slices and activation in _ACTIVATIONS:
            down = self._linear([f"{parent}.down_proj"])
            self._swap(parent, GatedMLP(self._linear(gate_up), down, _ACTIVATIONS[activation]))
            del self._originals[parent]

    def _fuse_attention(self, parent: str, plain: AttentionOptions | None) -> None:
        module, shape = self._originals.pop(parent), self._description.attention[parent]
        attend = module.packed_attention = LayerAttention(shape, self._kernels, self._context)
        self.attentions.append(attend)
        names = [f"{parent}.{child}" for child in self._description.family.qkv]
        if plain is not None:
            module.o_proj = self._linear([f"{parent}.o_proj"])
            self._swap(parent, PlainAttention(module, self._linear(names), attend, plain))
        elif names:
            shared = SharedProjection(self._linear(names))
            for name in names:
                self._swap(name, ProjectionPart(shared, name))

    def _linear(self, names: list[str]) -> LoRALinear:
        first = self._layout.slices[names[0]]
        assert [self._layout.slices[name] - first for name in names] == list(range(len(names)))
        modules = [self._originals.pop(name) for name in names]
        transposed = self._layout.modules[names[0]].transposed
        weights = [module.weight.data.T if transposed else module.weight.data for module in modules]
        biases = [None if module.bias is None else module.bias.data for module in modules]
        linear = LoRALinear(names, weights, biases, first, self._kernels, self._context)
        self.owners.update(dict.fromkeys(names, linear))
        trim_allocator()  # Or the checkpoint's copies would add up to a second model.
        return linear

    def _norm(self, name: str) -> Norm:
        family = self._description.family
        token_dim = 2 if name.endswith(family.heads_first_norms) else 1
        base = self._originals.pop(name)
        return Norm(name, base, family.norm_offset, token_dim, self._kernels, self._context)

    def _embedding(self, name: str) -> Embedding:
        tied = self.lm_head if self._layout.tied and name == self._layout.token_embedding else None
        return Embedding(name, self._originals.pop(name), tied, self._kernels, self._context)

    def _swap(self, name: str, layer: Any) -> None:
        self.backbone.set_submodule(name, layer)
