"""The weights that `quantization="int8"` leaves exact. The kernels round the rest."""

from functools import partial
from typing import Any

import torch
from torch import nn

from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.kernels.unrounded import Unrounded
from raylora.model.quantization.deferred import Read, defer, deferred_read
from raylora.model.task_model import named_modules


def mark_unrounded(task_model: Any, layout: ModelLayout) -> None:
    """`lm_head`, which may be the embedding too, and routers, where a near tie picks an expert."""
    modules = named_modules(task_model)
    for name, spec in layout.modules.items():
        if name == LM_HEAD and (read := deferred_read(modules[name], "weight")):
            defer(modules[name], "weight", partial(_marked, read))
        elif name == LM_HEAD or spec.is_router:
            weight = modules[name].weight.data.as_subclass(Unrounded)
            modules[name].weight = nn.Parameter(weight, requires_grad=False)


def _marked(read: Read) -> torch.Tensor:
    return read().as_subclass(Unrounded)
