"""Weights that are dequantized when they are read, so that one layer's exist at a time."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

Read = Callable[[], torch.Tensor]


class DeferredWeight(NamedTuple):
    shape: tuple[int, ...]
    read: Read


def defer(module: Any, name: str, read: Read) -> None:
    """Replaces one of a module's parameters by a property that calls `read`."""
    delattr(module, name)
    vars(module).setdefault("_deferred", {})[name] = read
    module.__class__ = _with_property(module.__class__, name)


@cache
def _with_property(stock: type[nn.Module], name: str) -> type[nn.Module]:
    read = property(lambda module: module._deferred[name]())
    return type(stock.__name__, (stock,), {name: read, "__module__": stock.__module__})
