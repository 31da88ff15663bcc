"""Swaps a transformers model's layers for ours, keeping its forward code."""

from typing import Any

from transformers.activations import GELUActivation

from raylora.adapters.layout import EXPERT_PARAMETERS, LM_HEAD
from raylora.host import trim_allocator
from raylora.kernels.interface import Kernels
from raylora.kernels.operands import Activation, AttentionOptions, KernelUse, LayerSizes
from raylora.model.attention import (
    BertAttention,
    LayerAttention,
    PlainAttention,
    both_ways,
    options_of,
)
from raylora.model.blocks import GatedMLP, Intermediate, PostNormOutput, PreNormBlock
from raylora.model.description import ModelDescription
from raylora.model.experts import Experts, RouterWeight, is_experts
from raylora.model.layers import (
    GELU,
    Embedding,
    LoRALinear,
    Norm,
    ProjectionPart,
    SharedProjection,
    adopt,
)
from raylora.model.recurrent import RecurrentSizes, State
from raylora.model.rope import PerRequestRope, rope_rule
from raylora.model.sharding.layers import ParallelNorm, RowParallelLinear, VocabParallelEmbedding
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
        self._cuts = description.sharding.cuts
        self.kernels = kernels
        self.context = context
        named = description.family.activation
        self._activation = _ACTIVATIONS.get(getattr(description.config, named, named))
        # Emptied as layers are swapped, so that no weight is held twice for long.
        self._originals = named_modules(task_model)
        self.backbone = backbone_of(task_model)
        # By module name, the layer that now holds that module's base weights.
        self.owners: dict[str, LoRALinear | Norm | Embedding] = {}
        self.attentions: dict[str, LayerAttention] = {}
        self.states: list[State] = []
        self._experts: list[Experts] = []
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
        self.lm_head = self.linear([LM_HEAD]) if LM_HEAD in self._layout.modules else None
        self._swap_all()
        self._originals.clear()

    @property
    def caching(self) -> list[LayerAttention]:
        return [layer for layer in self.attentions.values() if layer.source is None]

    def kernel_uses(self, block_size: int) -> list[KernelUse]:
        """The distinct ones, once the model has run."""
        width, decoder = self._description.config.hidden_size, self._description.family.decoder
        layers = [
            LayerSizes(
                width, a.shape, a.options, decoder, block_size, a.has_sinks, a.has_bias, a.rotary
            )
            for a in self.attentions.values()
        ]
        uses: list[KernelUse] = [*layers]
        if (vision := self._description.vision) and vision.both_ways(self._description.config):
            uses += [layer._replace(options=both_ways(layer.options)) for layer in layers]
        uses += [state.sizes for state in self.states] + [each.sizes for each in self._experts]
        return list(dict.fromkeys(uses))

    def _swap_all(self) -> None:
        # It would pool the whole pack as one sequence; the classifier's head runs it per request.
        if getattr(self.backbone, "pooler", None) is not None:
            self.backbone.pooler = None
        family, attention = self._description.family, self._description.attention
        # Before any of their parts is swapped.
        options = {
            name: options_of(self._originals[name], family.qkv[0])
            for name in attention
            if family.plain_attention or family.block == "bert"
        }
        parents = [name for name in self._originals if name not in self._layout.modules]
        for name, spec in self._layout.modules.items():
            if spec.kind in ("norm", "embedding"):
                self.owners[name] = (self._norm if spec.kind == "norm" else self._embedding)(name)
                self._swap(name, self.owners[name])
        for name in parents:
            if own := family.own_module(self._originals[name]):
                self._swap(name, own.build(name, self._originals.pop(name), self))
            elif name in attention:
                self._fuse_attention(name, options.get(name))
            elif is_experts(self._originals[name]):
                self._swap_experts(name)
            else:
                self._fuse_mlp(name)
        for name, spec in self._layout.modules.items():
            if spec.is_router:
                self._reroute(name)
            elif spec.kind == "linear" and name not in self.owners:
                self._swap(name, self.linear([name]))
        for name, module in list(self.backbone.named_modules(remove_duplicate=False)):
            if isinstance(module, GELUActivation):
                self._swap(name, GELU(self.kernels))
        self._fuse_blocks()
        rule = rope_rule(self._description)
        if rule.kind != "fixed":
            self._swap("rotary_emb", PerRequestRope(self.backbone.rotary_emb, rule, self.context))
        # What is left, such as sinks. RoPE's buffer is not saved, and stays float32.
        for saved in self.backbone.state_dict(keep_vars=True).values():
            if saved.is_floating_point() and saved.dtype != self.kernels.dtype:
                saved.data = adopt(saved, self.kernels)
        self.backbone.to(self.kernels.device)

    def _fuse_mlp(self, parent: str) -> None:
        family = self._description.family
        gate_up = [f"{parent}.{child}" for child in family.gate_up]
        if gate_up and gate_up[0] in self._layout.slices and self._activation:
            down = self.linear([f"{parent}.{family.down}"])
            self._swap(parent, GatedMLP(self.linear(gate_up), down, self._activation))
            del self._originals[parent]

    def _fuse_blocks(self) -> None:
        """Once their parts are ours."""
        kind = self._description.family.block
        for name, module in list(self.backbone.named_modules()):
            parts = dict(module.named_children())
            if kind == "llama" and isinstance(parts.get("self_attn"), PlainAttention):
                self._swap(name, PreNormBlock(module))
            elif kind == "bert" and isinstance(parts.get("intermediate_act_fn"), GELU):
                self._swap(name, Intermediate(module))
            elif kind == "bert" and name.endswith(".output"):
                self._swap(name, PostNormOutput(module))

    def _swap_experts(self, name: str) -> None:
        first = self._layout.slices[f"{name}.{EXPERT_PARAMETERS[0]}"]
        experts = Experts(
            self._originals.pop(name), first, self._activation, self.kernels, self.context
        )
        self._experts.append(experts)
        self._swap(name, experts)
        trim_allocator()

    def _reroute(self, name: str) -> None:
        router = self._originals[name]
        # Past `nn.Module`, which takes only a parameter under this name.
        vars(router)["weight"] = RouterWeight(self.linear([name]))
        router._parameters.pop("weight", None)

    def _fuse_attention(self, parent: str, plain: AttentionOptions | None) -> None:
        module = self._originals.pop(parent)
        attend = module.packed_attention = self.attention(parent)
        names = [f"{parent}.{child}" for child in self._description.family.qkv]
        names = [name for name in names if name in self._layout.slices]
        if plain is not None and self._description.family.block == "bert":
            self._swap(parent, BertAttention(self.linear(names), attend, plain))
        elif plain is not None:
            module.o_proj = self.linear([f"{parent}.o_proj"])
            self._swap(parent, PlainAttention(module, self.linear(names), attend, plain))
        elif names:
            shared = SharedProjection(self.linear(names))
            for name in names:
                self._swap(name, ProjectionPart(shared, name))

    def attention(self, name: str) -> LayerAttention:
        shape, sources = self._description.attention[name], self._description.kv_sources
        source = self.attentions[sources[name]] if name in sources else None
        self.attentions[name] = LayerAttention(shape, source, self.kernels, self.context)
        return self.attentions[name]

    def state(self, sizes: RecurrentSizes) -> State:
        self.states.append(State(sizes, self.kernels))
        return self.states[-1]

    def linear(self, names: list[str]) -> LoRALinear:
        first = self._layout.slices[names[0]]
        assert [self._layout.slices[name] - first for name in names] == list(range(len(names)))
        modules = [self._originals.pop(name) for name in names]
        transposed = self._layout.modules[names[0]].transposed
        weights = [module.weight.data.T if transposed else module.weight.data for module in modules]
        biases = [getattr(module, "bias", None) for module in modules]
        cut = self._cuts.get(names[0])
        kind = RowParallelLinear if cut and cut.of_inputs else LoRALinear
        linear = kind(names, weights, biases, first, self.kernels, self.context)
        self.owners.update(dict.fromkeys(names, linear))
        trim_allocator()  # Or the checkpoint's copies would add up to a second model.
        return linear

    def _norm(self, name: str) -> Norm:
        family = self._description.family
        token_dim = 2 if name.endswith(family.heads_first_norms) else 1
        base = self._originals.pop(name)
        offset = 0.0 if name.endswith(family.norms_without_offset) else family.norm_offset
        parts = name, base, offset, token_dim, self.kernels, self.context
        return ParallelNorm(cut, *parts) if (cut := self._cuts.get(name)) else Norm(*parts)

    def _embedding(self, name: str) -> Embedding:
        tied = self.lm_head if self._layout.tied and name == self._layout.token_embedding else None
        parts = name, self._originals.pop(name), tied, self.kernels, self.context
        cut = self._cuts.get(name)
        return VocabParallelEmbedding(cut, *parts) if cut else Embedding(*parts)

    def _swap(self, name: str, layer: Any) -> None:
        self.backbone.set_submodule(name, layer)
