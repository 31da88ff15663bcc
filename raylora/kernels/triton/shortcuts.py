"""Takes the interpreter's commonest operations straight to NumPy.

Triton works out and checks an operation's types on every call, which costs many times more than
the arithmetic on a small block. Here it does so once for each combination of operand types and
shapes, and later calls reuse the type that it gave. The first result also checks the formula.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

# Takes the result's NumPy type and shape, then the operands as arrays or Python's own values.
Formula = Callable[..., Any]


def shortcuts() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """(owner, name, replacement), for a `triton.language` that the interpreter has patched."""
    for owner, formulas in ((tl.tensor, _METHODS), (tl, _FUNCTIONS)):
        for name, formula in formulas.items():
            yield owner, name, _shortcut(getattr(owner, name), formula)
    yield tl, "store", _store_shortcut(tl.store)


def dot_by_rows(a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A GPU rounds every row of a block alike. BLAS would round each by its place there."""
    rows, columns = a.astype(dtype, copy=False)[:, None], b.astype(dtype, copy=False)
    return np.matmul(rows, columns)[:, 0]


def _shortcut(checked: Callable[..., Any], formula: Formula) -> Callable[..., Any]:
    known: dict[Hashable, Any] = {}

    def call(*args: Any, **named: Any) -> Any:
        # Triton's own functions pass options that the formulas do not know.
        if named and named != {"input_precision": "ieee"}:
            return checked(*args, **named)
        kinds, values = zip(*map(_operand, args), strict=True)
        if (model := known.get(kinds)) is None:
            result = checked(*args, **named)
            known[kinds] = _model(result, formula, values)
            return result
        if not model:
            return checked(*args, **named)
        fields, dtype, shape = model
        result, handle = object.__new__(tl.tensor), object.__new__(interpreter.TensorHandle)
        handle.data, handle.dtype, handle.attr = formula(dtype, shape, *values), fields["dtype"], {}
        result.__dict__ = {**fields, "handle": handle}
        return result

    return call


def _store_shortcut(checked: Callable[..., Any]) -> Callable[..., Any]:
    known: set[Hashable] = set()

    def store(*args: Any) -> None:
        kinds, operands = zip(*map(_operand, args), strict=True)
        if kinds in known:
            _store(*operands)
            return
        checked(*args)
        # Only where Triton converts nothing, and the pointers have the whole shape.
        as_given = isinstance(args[1], tl.tensor) and args[0].dtype.element_ty == args[1].dtype
        if as_given and np.broadcast(*operands).shape == operands[0].shape:
            known.add(kinds)

    return store


def _model(result: Any, formula: Formula, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """What later results share with this one. Nothing, unless the formula gives it exactly."""
    if not isinstance(result, tl.tensor):
        return ()
    # Triton labels a comparison with its operands' type, and then cannot broadcast it as a mask.
    result.handle.dtype = result.dtype
    _operand(result)
    data = result.handle.data
    dtype = data.dtype
    if result.dtype.is_ptr():
        dtype = np.dtype(np.uint64, metadata={"step": result.dtype.element_ty.itemsize})
    ours = formula(dtype, data.shape, *values)
    if (ours.dtype, ours.shape, ours.tobytes()) != (data.dtype, data.shape, data.tobytes()):
        return ()
    return {**vars(result), "handle": None}, dtype, data.shape


def _operand(value: Any) -> tuple[Any, Any]:
    """All that the result's type can depend on, and what a formula computes with."""
    cls = type(value)
    if cls is tl.tensor:
        try:
            return value.kind, value.handle.data
        except AttributeError:
            value.kind = f"{value.dtype.name}{value.handle.data.shape}{value.type.is_block()}"
            return value.kind, value.handle.data
    if cls is tl.constexpr:
        return _operand(value.value)
    if cls is tuple:
        return repr(value), value
    return (cls, value), value


def _arithmetic(ufunc: np.ufunc) -> Formula:
    return lambda dtype, _, a, b: ufunc(a, b, dtype=dtype, casting="unsafe")


def _reflected(formula: Formula) -> Formula:
    return lambda dtype, shape, a, b: formula(dtype, shape, b, a)


def _plain(function: Callable[..., Any]) -> Formula:
    return lambda _, __, *operands: function(*operands)


def _add(dtype: np.dtype, shape: tuple[int, ...], a: Any, b: Any) -> np.ndarray:
    if dtype.metadata is None:
        return np.add(a, b, dtype=dtype, casting="unsafe")
    pointer, offset = (a, b) if a.dtype == np.uint64 else (b, a)
    return pointer + (np.asarray(offset, np.int64) * dtype.metadata["step"]).view(np.uint64)


def _subtract(dtype: np.dtype, shape: tuple[int, ...], a: Any, b: Any) -> np.ndarray:
    if dtype.metadata is None:
        return np.subtract(a, b, dtype=dtype, casting="unsafe")
    return _add(dtype, shape, a, -b)


def _filled(dtype: Any, shape: tuple[int, ...], value: Any) -> np.ndarray:
    if type(value) is np.ndarray and value.shape == shape and value.dtype == dtype:
        return value
    filled = np.empty(shape, dtype)
    filled[...] = value
    return filled


def _load(
    dtype: np.dtype, shape: tuple[int, ...], pointers: Any, mask: Any = True, other: Any = 0
) -> np.ndarray:
    pointers, mask = _filled(np.uint64, shape, pointers), _filled(bool, shape, mask)
    return interpreter._interpreter.load(pointers, mask, _filled(dtype, shape, other), dtype)


def _store(pointers: np.ndarray, values: np.ndarray, mask: Any = True) -> None:
    values = np.ascontiguousarray(_filled(values.dtype, pointers.shape, values))
    interpreter._interpreter.store(pointers, values, _filled(bool, pointers.shape, mask))


_COMPARISONS = ("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__")
_METHODS: dict[str, Formula] = {
    "__add__": _add,
    "__radd__": _add,
    "__sub__": _subtract,
    "__rsub__": _reflected(_subtract),
    "__mul__": _arithmetic(np.multiply),
    "__rmul__": _arithmetic(np.multiply),
    "__truediv__": _arithmetic(np.divide),
    "__rtruediv__": _reflected(_arithmetic(np.divide)),
    # Both round towards zero.
    "__floordiv__": _plain(lambda a, b: (a - np.fmod(a, b)) // b),
    "__mod__": _arithmetic(np.fmod),
    "__and__": _arithmetic(np.bitwise_and),
    "__or__": _arithmetic(np.bitwise_or),
    **{name: _plain(getattr(operator, name)) for name in _COMPARISONS},
    "__getitem__": lambda _, shape, a, index: a.reshape(shape),
    "to": lambda dtype, _, a, to: a.astype(dtype),
}
_FUNCTIONS: dict[str, Formula] = {
    "load": _load,
    "arange": lambda dtype, _, start, end: np.arange(start, end, dtype=dtype),
    "full": lambda dtype, shape, _, value, __: _filled(dtype, shape, value),
    "where": lambda dtype, _, *operands: np.where(*operands).astype(dtype, copy=False),
    "maximum": _arithmetic(np.fmax),
    "minimum": _arithmetic(np.fmin),
    "exp": _plain(np.exp),
    "exp2": _plain(np.exp2),
    "trans": _plain(np.transpose),
    "dot": lambda dtype, _, a, b, total=0: dot_by_rows(a, b, dtype) + total,
    "sum": lambda dtype, shape, a, axis: a.sum(axis, dtype).reshape(shape),
    "max": lambda dtype, shape, a, axis: np.fmax.reduce(a, axis, dtype).reshape(shape),
}
