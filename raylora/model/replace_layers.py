"""Swaps a transformers model's layers for ours, keeping its forward code."""

from typing import Any

from transformers.activations import GELUActivation

from raylora.adapters.cache.memory import trim_allocator
from raylora.adapters.layout import LM_HEAD
from raylora.kernels.interface import Activation, Kernels
from raylora.model.attention import LayerAttention, PlainAttention
from raylora.model.description import ModelDescription, named_modules
from raylora.model.layers import (
    GELU,
    Embedding,
    GatedMLP,
    LoRALinear,
    Norm,
    ProjectionPart,
    SharedProjection,
)
from raylora.model.rope import PerRequestRope, rope_rule
from raylora.model.step import ForwardContext

# Sibling modules that read the same input.
_QKV_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
)
_GATE_UP_NAMES = (("gate_proj", "up_proj"), ("gate_up_proj",))
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


class Surgery:
    """Rebuilds `task_model`'s backbone in place, on the kernels' device."""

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
        self.backbone = task_model.base_model
        # By module name, the layer that now holds that module's base weights.
        self.owners: dict[str, LoRALinear | Norm | Embedding] = {}
        self.attentions: list[LayerAttention] = []
        self.head_tensors = {
            name: {
                key: value.data.to(kernels.device, copy=True)
                for key, value in self._originals[name].named_parameters()
            }
            for name, spec in self._layout.modules.items()
            if spec.kind == "head" and spec.in_checkpoint
        }
        self.lm_head = self._linear([LM_HEAD]) if LM_HEAD in self._layout.modules else None
        self._swap_all()

    def _swap_all(self) -> None:
        # It would pool the whole pack as one sequence; pooling.py runs it per request.
        if getattr(self.backbone, "pooler", None) is not None:
            self.backbone.pooler = None
        parents = [name for name in self._originals if name not in self._layout.modules]
        for name, spec in self._layout.modules.items():
            if spec.kind == "norm":
                self._swap(name, self._norm(name))
            elif spec.kind == "embedding":
                self._swap(name, self._embedding(name))
        for name in parents:
            self._fuse_mlp(name)
        for name in parents:
            if name and hasattr(self._originals.get(name), "is_causal"):
                self._fuse_attention(name)
        for name in self._layout.slices:
            if name not in self.owners:
                self._swap(name, self._linear([name]))
        for name, module in list(self.backbone.named_modules(remove_duplicate=False)):
            if isinstance(module, GELUActivation):
                self._swap(name, GELU(self._kernels))
        rule = rope_rule(self._description)
        if rule.kind != "fixed":
            self._swap("rotary_emb", PerRequestRope(self.backbone.rotary_emb, rule, self._context))
        self.backbone.to(self._kernels.device)

    def _fuse_mlp(self, parent: str) -> None:
        config = self._description.config
        name = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "")
        gate_up = self._children(parent, _GATE_UP_NAMES)
        if gate_up and name in _ACTIVATIONS:
            down = self._linear([f"{parent}.down_proj"])
            self._swap(parent, GatedMLP(self._linear(gate_up), down, _ACTIVATIONS[name]))
            del self._originals[parent]

    def _fuse_attention(self, parent: str) -> None:
        module = self._originals.pop(parent)
        module.packed_attention = LayerAttention(self._kernels, self._context)
        self.attentions.append(module.packed_attention)
        names = self._children(parent, _QKV_NAMES)
        if self._description.family.plain_attention:
            module.o_proj = self._linear([f"{parent}.o_proj"])
            self._swap(parent, PlainAttention(module, self._linear(names), module.packed_attention))
        elif names:
            shared = SharedProjection(self._linear(names))
            for name in names:
                self._swap(name, ProjectionPart(shared, name))

    def _children(self, parent: str, candidates: tuple[tuple[str, ...], ...]) -> list[str]:
        for children in candidates:
            names = [f"{parent}.{child}" for child in children]
            if all(name in self._layout.slices for name in names):
                return names
        return []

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
        norm = Norm(name, base, family.norm_offset, token_dim, self._kernels, self._context)
        self.owners[name] = norm
        return norm

    def _embedding(self, name: str) -> Embedding:
        tied = self.lm_head if self._layout.tied and name == self._layout.token_embedding else None
        embedding = Embedding(name, self._originals.pop(name), tied, self._kernels, self._context)
        self.owners[name] = embedding
        return embedding

    def _swap(self, name: str, layer: Any) -> None:
        self.backbone.set_submodule(name, layer)
