"""A base model as an adapter sees it: named modules and their shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from raylora.tasks import Task

LM_HEAD = "lm_head"
# In the order in which transformers registers them, and so PEFT wraps them.
EXPERT_PARAMETERS = ("gate_up_proj", "down_proj")

# "head": a linear or norm that runs once per request, after pooling (BERT's pooler, a classifier).
# "experts": one of `EXPERT_PARAMETERS`, which holds a matrix for each expert.
ModuleKind = Literal["linear", "experts", "embedding", "norm", "head"]


@dataclass(frozen=True)
class ModuleSpec:
    kind: ModuleKind
    # [out, in] for any linear, [rows, width] for an embedding, [width] for a norm, and
    # [experts, out, in].
    shape: tuple[int, ...]
    has_bias: bool
    # GPT-2's Conv1D and gpt-oss's experts: checkpoints hold the weight as [in, out].
    transposed: bool = False
    # False for a head that the checkpoint lacks: an adapter has to bring it.
    in_checkpoint: bool = True
    # It was an `nn.Linear` before transformers 5, and is a bare weight now.
    is_router: bool = False


@dataclass(frozen=True)
class VisionLayout:
    """The vision tower and its projector, named as the wrapper does (`visual.blocks.0.norm1`)."""

    # Those that LoRA can target. A convolution is a linear over its flattened patch.
    modules: Mapping[str, ModuleSpec]
    # The shape of every parameter, and of every buffer that a checkpoint holds.
    parameters: Mapping[str, tuple[int, ...]]
    buffers: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class ModelLayout:
    """Names are relative to the backbone (`layers.0.mlp.up_proj`); heads are at the top level.

    `lm_head` is there only for generate, and the classifier's modules only for classify and
    score. BERT's `pooler.dense` belongs to the backbone, so every task lists it.
    """

    name: str
    family: str
    task: Task
    # What task models put before the backbone's names: "model", "bert", "transformer"...
    prefix: str
    modules: Mapping[str, ModuleSpec]
    token_embedding: str
    # Whether `lm_head` shares the token embedding's weight.
    tied: bool
    # The modules that classify and score run, in order. The last has one output per label.
    classifier: tuple[str, ...]
    # The transformers class that the checkpoint was saved from, or "".
    architecture: str = ""
    decoder: bool = True
    # See `Family.unread_fields`.
    unread_fields: tuple[str, ...] = ()
    # See `Wrapper.towers`.
    towers: tuple[str, ...] = ()
    takes_added_tokens: bool = True
    # None unless it takes images.
    vision: VisionLayout | None = None

    @cached_property
    def slices(self) -> dict[str, int]:
        """Each linear module's, and each experts parameter's, row in an adapter's kernel table."""
        names = (name for name, spec in self.modules.items() if spec.kind in ("linear", "experts"))
        return {name: index for index, name in enumerate(names)}

    @cached_property
    def routers(self) -> list[str]:
        return [name for name, spec in self.modules.items() if spec.is_router]

    @cached_property
    def experts(self) -> list[str]:
        """The modules that hold `EXPERT_PARAMETERS`."""
        names = (name for name, spec in self.modules.items() if spec.kind == "experts")
        return list(dict.fromkeys(name.rpartition(".")[0] for name in names))

    @property
    def vocab_size(self) -> int:
        return self.modules[self.token_embedding].shape[0]
