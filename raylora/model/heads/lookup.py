"""Which head a task has, and what each adapter makes of it."""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from raylora.adapters.adapter import Adapter, Variant
from raylora.errors import AdapterError, ConfigError
from raylora.model.description import ModelDescription
from raylora.model.heads.classifier import ClassifierHead
from raylora.model.heads.embedding import EmbeddingHead
from raylora.model.heads.head import Head
from raylora.model.heads.lm import LMHead
from raylora.model.heads.logit_score import LogitScoreHead
from raylora.model.heads.token_classifier import TokenClassifierHead
from raylora.model.packed import PackedModel


class Heads:
    """Given only a description, the heads judge adapters and requests, and cannot compute."""

    def __init__(self, model: PackedModel | ModelDescription) -> None:
        self._device = (
            model.kernels.device if isinstance(model, PackedModel) else torch.device("cpu")
        )
        self.base: Any = _base_head(model).to(self._device)
        self._own: WeakKeyDictionary[Adapter, Any] = WeakKeyDictionary()

    def of(self, variant: Variant) -> Any:
        if not isinstance(variant, Adapter):
            return self.base
        if variant not in self._own:
            self._own[variant] = self.base.for_adapter(variant)
        return self._own[variant]

    def on_device(self, adapter: Adapter) -> Any:
        """A copy for the adapter's slot, so that it leaves the device when the adapter does."""
        return self.of(adapter).to(self._device)


def _base_head(model: PackedModel | ModelDescription) -> Head:
    packed = model if isinstance(model, PackedModel) else None
    description = model.description if isinstance(model, PackedModel) else model
    try:
        match description.layout.task.head:
            case "lm":
                return LMHead(packed) if packed else Head()
            case "embedding":
                return EmbeddingHead.of_base(description)
            case "classifier":
                return ClassifierHead.of_base(description, packed.layers if packed else None)
            case "token_classifier":
                return TokenClassifierHead.of_base(description, packed.layers if packed else None)
            case "logit_score":
                return LogitScoreHead.of_base(description, packed)
    except AdapterError as error:
        raise ConfigError(f"{description.layout.name} cannot be used: {error}") from error
