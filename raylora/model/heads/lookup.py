"""Which head a task has, and what each adapter makes of it."""

from typing import Any
from weakref import WeakKeyDictionary

from raylora.adapters.adapter import Adapter, Variant
from raylora.model.heads.classifier import ClassifierHead
from raylora.model.heads.embedding import EmbeddingHead
from raylora.model.heads.lm import LMHead
from raylora.model.packed import PackedModel

# By `Task.head`.
_OF_BASE = {"lm": LMHead, "embedding": EmbeddingHead.of_base, "classifier": ClassifierHead.of_base}


class Heads:
    def __init__(self, model: PackedModel) -> None:
        self.base: Any = _OF_BASE[model.layout.task.head](model)
        self._own: WeakKeyDictionary[Adapter, Any] = WeakKeyDictionary()

    def of(self, variant: Variant) -> Any:
        if not isinstance(variant, Adapter):
            return self.base
        if variant not in self._own:
            self._own[variant] = self.base.for_adapter(variant)
        return self._own[variant]
