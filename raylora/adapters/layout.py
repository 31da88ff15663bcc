"""A base model as an adapter sees it: named modules and their shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from raylora.tasks import Task

LM_HEAD = "lm_head"

# "head": a linear or norm that runs once per request, after pooling (BERT's pooler, a classifier).
ModuleKind = Literal["linear", "embedding", "norm", "head"]


@dataclass(frozen=True)
class ModuleSpec:
    kind: ModuleKind
    # [out, in] for any linear, [rows, width] for an embedding, [width] for a norm.
    shape: tuple[int, ...]
    has_bias: bool
    # GPT-2's Conv1D: checkpoints hold its weight as [in, out].
    transposed: bool = False
    # False for a head that the checkpoint lacks: an adapter has to bring it.
    in_checkpoint: bool = True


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

    @cached_property
    def slices(self) -> dict[str, int]:
        """Each linear module's row in an adapter's kernel table."""
        linears = (name for name, spec in self.modules.items() if spec.kind == "linear")
        return {name: index for index, name in enumerate(linears)}

    @property
    def vocab_size(self) -> int:
        return self.modules[self.token_embedding].shape[0]
