"""Weights that are read and dequantized when asked for, so that one layer's exist at a time."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from raylora.model.sharding.cuts import take_spans

Read = Callable[[], torch.Tensor]


class DeferredWeight(NamedTuple):
    shape: tuple[int, ...]
    read: Read
    # As `part`, for one that would be costly to put together first.
    read_part: Callable[[int, Sequence[range]], torch.Tensor] | None = None

    def part(self, axis: int, spans: Sequence[range]) -> torch.Tensor:
        if self.read_part is not None:
            return self.read_part(axis, spans)
        return take_spans(self.read(), axis, spans)


def defer(module: Any, name: str, read: Read) -> None:
    """Replaces one of a module's parameters by a property that calls `read`."""
    if deferred_read(module, name) is None:
        delattr(module, name)
        module.__class__ = _with_property(module.__class__, name)
    vars(module).setdefault("_deferred", {})[name] = read


def read_deferred(module: Any) -> None:
    """Makes parameters again of all that `defer` replaced."""
    for name, read in reversed(vars(module).pop("_deferred", {}).items()):
        module.__class__ = module.__class__.__base__
        setattr(module, name, nn.Parameter(read()))


def deferred_read(module: Any, name: str) -> Read | None:
    return vars(module).get("_deferred", {}).get(name)


@cache
def _with_property(stock: type[nn.Module], name: str) -> type[nn.Module]:
    read = property(lambda module: module._deferred[name]())
    return type(stock.__name__, (stock,), {name: read, "__module__": stock.__module__})
