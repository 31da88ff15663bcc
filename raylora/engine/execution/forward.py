"""Runs a step's spans through the backbone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch

from raylora.model.packed import PackedModel
from raylora.model.step import Span


class Forward(Protocol):
    def hidden(self, spans: Sequence[Span], token_ids: torch.Tensor | None) -> torch.Tensor:
        """[tokens, hidden], valid until the next call.

        `token_ids` (int64 [tokens], on the device) replaces the spans' own, for tokens that were
        sampled in a step that the host has not waited for.
        """


class EagerForward:
    def __init__(self, model: PackedModel) -> None:
        self._model = model

    def hidden(self, spans: Sequence[Span], token_ids: torch.Tensor | None) -> torch.Tensor:
        step = self._model.prepare(spans)
        if token_ids is not None:
            step = replace(step, token_ids=token_ids[None])
        return self._model.run(step, self._model.embed(step))
