"""Which part of each module a rank holds.

transformers' `tp_plan` says which linear modules are divided, and along which side. Where they are
cut follows from their parent: between heads in attention, and alike in all parts of an MLP. So a
fused projection is divided too, where transformers would gather it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any

from raylora.adapters.layout import EXPERT_PARAMETERS, LM_HEAD, ModelLayout
from raylora.errors import ConfigError
from raylora.kernels.operands import AttentionShape
from raylora.model.families.entry import Family
from raylora.model.sharding.cuts import Cut, Cutter, HeadCuts, ModuleCuts
from raylora.vllm_arguments import refusal, sizes_up_to

_ONLY_ONE = f"{sizes_up_to(1)}; use concurrency for more engines"


@dataclass(frozen=True)
class Sharding:
    size: int = 1
    # By the layout's name of a module, or the path of a bare parameter. All else is held whole.
    cuts: dict[str, Cut] = field(default_factory=dict)
    # See `ModuleCuts.counts`.
    counts: dict[str, Cut] = field(default_factory=dict)
    heads: dict[str, HeadCuts] = field(default_factory=dict)

    def shape(self, layout: ModelLayout, name: str, rank: int) -> tuple[int, ...]:
        shape = list(layout.modules[name].shape)
        if cut := self.cuts.get(name):
            shape[weight_axis(cut, len(shape))] = cut.width(rank)
        return tuple(shape)

    def attention(self, name: str, whole: AttentionShape, rank: int) -> AttentionShape:
        if name not in self.heads:
            return whole
        queries, keys = self.heads[name]
        return AttentionShape(queries.width(rank), keys.width(rank), whole.head_dim)

    def narrow(self, modules: Mapping[str, Any], rank: int) -> None:
        """Tells transformers' modules how many heads or channels they have on this rank."""
        for path, cut in self.counts.items():
            module, _, attribute = path.rpartition(".")
            if module.endswith(".config"):  # Shared with the model, which keeps its own.
                owner = modules[module.removesuffix(".config")]
                owner.config = _Overriding(owner.config, **{attribute: cut.width(rank)})
            else:
                setattr(modules[module], attribute, cut.width(rank))


class _Overriding:
    def __init__(self, config: Any, **fields: int) -> None:
        vars(self).update(fields, _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def weight_axis(cut: Cut, axes: int) -> int:
    """Of a weight in the layout's shape."""
    return axes - 1 if cut.of_inputs else max(axes - 2, 0)


def plan_sharding(
    size: int,
    config: Any,
    family: Family,
    layout: ModelLayout,
    modules: Mapping[str, Any],
    attention: Mapping[str, AttentionShape],
) -> Sharding:
    """`modules` and `attention` are the whole model's."""
    if size == 1:
        return Sharding()
    setting = f"tensor_parallel_size={size}"
    tp_plan = {**(config.base_model_tp_plan or {}), **family.tp_plan}
    if not (family.decoder and tp_plan):
        reason = f"transformers has no tp_plan for {layout.name} ({layout.family}), so {_ONLY_ONE}"
        raise refusal(setting, reason)
    planner = _Planner(tp_plan, family, layout, attention)
    try:
        planner.plan(modules, alone := Cutter(1))
    except ConfigError as error:
        raise refusal(setting, f"{error}, so {_ONLY_ONE}") from None
    most, what = min(alone.limits)
    if size > most:
        raise refusal(
            setting, f"{layout.name} has {most} {what} to share out, so {sizes_up_to(most)}"
        )
    return planner.plan(modules, Cutter(size))


@dataclass(frozen=True)
class _Planner:
    tp_plan: Mapping[str, str]
    family: Family
    layout: ModelLayout
    attention: Mapping[str, AttentionShape]

    def plan(self, modules: Mapping[str, Any], cutter: Cutter) -> Sharding:
        sharding = Sharding(cutter.size)
        for name, spec in self.layout.modules.items():
            if spec.kind == "embedding" or name == LM_HEAD:
                sharding.cuts[name] = cutter.features(spec.shape[0], "tokens")
        for name, module in modules.items():
            if own := self.family.own_module(module):
                found = own.cuts(module, cutter)
            elif name in self.attention:
                heads = cutter.heads(*self.attention[name][:2], "attention heads")
                sharding.heads[name], found = heads, self._attention(name, module, heads)
            elif name in self.layout.experts:
                found = self._experts(name, module, cutter)
            else:
                found = self._mlp(name, module, cutter)
            sharding.cuts.update({f"{name}.{path}": cut for path, cut in found.cuts.items()})
            sharding.counts.update({f"{name}.{path}": cut for path, cut in found.counts.items()})
        return sharding

    def _attention(self, name: str, module: Any, heads: HeadCuts) -> ModuleCuts:
        (total, kv_total, dim), (columns, rows) = self.attention[name], self._sides(name, module)
        if not columns:
            raise ConfigError(f"transformers' tp_plan does not divide {name}")
        queries, keys = heads.queries.times(dim), heads.keys.times(dim)
        cuts, counts = dict.fromkeys(rows, queries.as_inputs()), {}
        for child, (width, _) in columns.items():
            if not self.family.qkv:
                cuts[child] = queries.then(keys).then(keys)
                counts["config.num_attention_heads"] = heads.queries
                counts["num_key_value_heads"] = heads.keys
            elif child == self.family.qkv[0]:  # A gate may lie beside each head.
                cuts[child] = heads.queries.times(width // total)
            else:
                cuts[child] = keys
        # OLMo's norms are over all heads at once.
        for child, cut, count in (("q_norm", queries, total), ("k_norm", keys, kv_total)):
            spec = self.layout.modules.get(f"{name}.{child}")
            if spec and count > 1 and spec.shape == (count * dim,):
                cuts[child] = cut
        if hasattr(module, "sinks"):
            cuts["sinks"] = heads.queries
        return ModuleCuts(cuts, counts)

    def _mlp(self, name: str, module: Any, cutter: Cutter) -> ModuleCuts:
        columns, rows = self._sides(name, module)
        cuts = {}
        for down, (_, inner) in rows.items():
            features = cutter.features(inner, "features in an MLP")
            cuts[down] = features.as_inputs()
            for child, (width, _) in columns.items():
                cuts[child] = reduce(Cut.then, [features] * (width // inner))
        return ModuleCuts(cuts, {})

    def _experts(self, name: str, module: Any, cutter: Cutter) -> ModuleCuts:
        """Each rank has a part of every expert, so that its load does not depend on the routing."""
        gate_up, down = EXPERT_PARAMETERS
        inner = self.layout.modules[f"{name}.{down}"].shape[2]
        features = cutter.features(inner, "features in an expert")
        both = features.then(features) if module.is_concatenated else features.times(2)
        return ModuleCuts({gate_up: both, down: features.as_inputs()}, {})

    def _sides(self, name: str, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The shapes of its column-parallel children, and of the row-parallel one."""
        columns, rows, whole = {}, {}, []
        for child, _ in module.named_children():
            path = f"{name}.{child}"
            if (spec := self.layout.modules.get(path)) is None or spec.kind != "linear":
                continue
            styles = (style for key, style in self.tp_plan.items() if fnmatchcase(path, key))
            if "colwise" in (style := next(styles, "")):
                columns[child] = spec.shape
            elif "rowwise" in style:
                rows[child] = spec.shape
            else:
                whole.append(child)
        if (columns or rows) and not (columns and len(rows) == 1 and not whole):
            raise ConfigError(f"transformers' tp_plan divides {name} in a way that raylora lacks")
        return columns, rows
