"""Stands in for the torch ops whose rounding depends on the rows around a row.

They are in transformers' code as well as ours, so they are replaced as they are called:

- Matmuls and reductions pick their order of summing by shape. They go to `Kernels.invariant`.
- `topk` orders ties by k and by shape. Here the lowest index comes first.
- On a CPU, a function such as SiLU has a vectorised form and a scalar one that rounds differently,
  for what is left at the end of each thread's share. Here nothing is left.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from raylora.kernels.interface import Kernels, Reductions

_ELEMENTWISE = (
    *("exp", "exp2", "expm1", "log", "log1p", "pow", "rsqrt", "cos", "sin", "tanh", "erf"),
    *("sigmoid", "silu", "gelu", "softplus", "mish", "elu"),
)
_VECTORISED = {*_ELEMENTWISE, *(f"{name}_" for name in _ELEMENTWISE), "__pow__", "__rpow__"}
# torch gives this many entries to one thread, and its loops take at most this many in a step.
_PIECE, _STEP = 1 << 14, 128


def torch_ops(kernels: Kernels) -> AbstractContextManager[Any]:
    """What a step's torch ops run within."""
    reductions = kernels.invariant
    return nullcontext() if reductions is None else _InvariantOps(reductions, kernels.device)


def kernels_only(kernels: Kernels) -> AbstractContextManager[Any]:
    """Leaves `torch_ops`, which costs a little at every call, for code that only calls kernels."""
    leaves = kernels.invariant is not None and kernels.name != "reference"
    return torch._C.DisableTorchFunction() if leaves else nullcontext()


class _InvariantOps(TorchFunctionMode):
    def __init__(self, reductions: Reductions, device: torch.device) -> None:
        super().__init__()
        self._reductions = reductions
        self._device_type = device.type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _VECTORISED:
            return _vectorised(func, args, kwargs)
        if name not in _REPLACED:
            return func(*args, **kwargs)
        if not all(issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented  # A router's weight, which runs itself, and within this mode.
        # Beside a GPU the host takes only a head's softmax, which torch computes row by row.
        if args[0].device.type != self._device_type or not args[0].is_floating_point():
            return func(*args, **kwargs)
        return _REPLACED[name](self._reductions, *args, **kwargs)


def _vectorised(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    places = [place for place, value in enumerate(args) if isinstance(value, torch.Tensor)]
    if not args[places[0]].is_cpu:
        return func(*args, **kwargs)
    tensors = torch.broadcast_tensors(*(args[place] for place in places))
    count, given = tensors[0].numel(), list(args)
    flat = [tensor.contiguous().view(-1) for tensor in tensors]
    if count % _STEP:
        flat = [F.pad(each, (0, -count % _STEP)) for each in flat]
    results = []
    for pieces in zip(*(each.split(_PIECE) for each in flat), strict=True):
        for place, piece in zip(places, pieces, strict=True):
            given[place] = piece
        results.append(func(*given, **kwargs))
    if results[-1] is not given[0]:
        whole = results[0] if len(results) == 1 else torch.cat(results)
        return whole[:count].view(tensors[0].shape)
    if flat[0].data_ptr() != args[0].data_ptr():  # It works in place, and has worked on a copy.
        args[0].copy_(flat[0][:count].view(args[0].shape))
    return args[0]


def _linear(
    kernels: Reductions, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    y = kernels.matmul(x.reshape(1, -1, x.shape[-1]), weight[None]).view(*x.shape[:-1], len(weight))
    # Added apart, as a caller that batches several layers with `bmm` adds it.
    return y if bias is None else y + bias


def _matmul(kernels: Reductions, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.shape[-1] == 1:  # RoPE's angles: there is nothing to sum.
        return a * b
    if b.ndim == 2:
        return _linear(kernels, a, b.T)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x, weights = (each.expand(*batch, -1, -1).flatten(0, -3) for each in (a, b.mT))
    return kernels.matmul(x, weights).unflatten(0, batch)


def _along(
    dim: int, x: torch.Tensor, kernel: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    rows = x.movedim(dim, -1)
    y = kernel(rows.float().contiguous().view(-1, rows.shape[-1]))
    return y.view(*rows.shape[:-1], y.shape[1]).movedim(-1, dim)


def _sum(kernels: Reductions, x: torch.Tensor, dim: int, keepdim: bool = False) -> torch.Tensor:
    sums = _along(dim, x, kernels.row_sums).to(x.dtype)
    return sums if keepdim else sums.squeeze(dim)


def _mean(kernels: Reductions, x: torch.Tensor, dim: int, keepdim: bool = False) -> torch.Tensor:
    return (_sum(kernels, x.float(), dim, keepdim) / x.shape[dim]).to(x.dtype)


def _normalize(
    kernels: Reductions, x: torch.Tensor, p: float, dim: int, eps: float, out: None
) -> torch.Tensor:
    assert p == 2
    return x / _sum(kernels, x * x, dim, keepdim=True).sqrt().clamp(min=eps)


def _log_softmax(
    kernels: Reductions, x: torch.Tensor, dim: int, dtype: torch.dtype | None = None, **_: Any
) -> torch.Tensor:
    return _along(dim, x, kernels.log_softmax).to(dtype or x.dtype)


def _softmax(
    kernels: Reductions, x: torch.Tensor, dim: int, dtype: torch.dtype | None = None, **_: Any
) -> torch.Tensor:
    return _vectorised(torch.exp, (_along(dim, x, kernels.log_softmax),), {}).to(dtype or x.dtype)


def _topk(_: Reductions, x: torch.Tensor, k: int, dim: int = -1) -> Any:
    size = x.shape[dim]
    if k == 0:
        return x.topk(0, dim)
    if x.is_cpu and k < size:  # Ties are rare, and here it costs no wait to look for them.
        values, indices = (each.movedim(dim, 0) for each in x.topk(k + 1, dim))
        if (values[:-1] > values[1:]).all():
            indices = indices[:k].movedim(0, dim).contiguous()
            return torch.return_types.topk((x.gather(dim, indices), indices))
    # Integers that are ordered as the floats are, with the index in their lower half.
    bits = x.movedim(dim, -1).float().view(torch.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long().bitwise_left_shift_(32)
    keys -= torch.arange(size, device=x.device) - size
    indices = keys.topk(k).indices.movedim(-1, dim)
    return torch.return_types.topk((x.gather(dim, indices), indices))


# By name, which covers a function of torch's, its twin in `nn.functional` and the tensor's method.
_REPLACED: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _matmul),
    "sum": _sum,
    "mean": _mean,
    "normalize": _normalize,
    "log_softmax": _log_softmax,
    "softmax": _softmax,
    "topk": _topk,
}
