"""Runs kernels on CPU tensors with Triton's interpreter, whatever TRITON_INTERPRET says.

Triton reads that variable as it is imported, and torch or transformers may have imported it
already. Setting it would also stop every other kernel in the process from compiling. So this
drives the interpreter directly, through private names, and undoes its patches after each launch.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from raylora.kernels.triton.shortcuts import dot_by_rows, shortcuts

# The interpreter patches `triton.language` and keeps the program's id in a global.
_ONE_AT_A_TIME = threading.Lock()
# It patches the modules that a function's globals hold. `tl.sum` and its kin need `tl.core`.
_BOTH_MODULES = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
    named = {name: named[name] for name in named.keys() - {"num_warps", "num_stages"}}
    signature = kernel.signature
    builder = interpreter.interpreter_builder
    sizes = (*grid, 1, 1)[:3]
    # Masked-off lanes overflow and divide by zero, harmlessly.
    with _ONE_AT_A_TIME, np.errstate(all="ignore"):
        patches = interpreter._LangPatchScope()
        try:
            for patch in _patches():
                patches.set_attr(*patch)
            arguments = {
                name: value
                if signature.parameters[name].annotation is tl.constexpr
                else interpreter._implicit_cvt(value)
                for name, value in signature.bind(*args, **named).arguments.items()
            }
            builder.set_grid_dim(*sizes)
            for program in itertools.product(*map(range, sizes)):
                builder.set_grid_idx(*program)
                _call(kernel, **arguments)
        finally:
            patches.restore()


@functools.cache
def _patches() -> list[tuple[Any, str, Any]]:
    """(owner, name, value). Finding them takes longer than a small launch does."""
    builder = interpreter.interpreter_builder
    patches = interpreter._patch_lang(_BOTH_MODULES)
    try:
        patches.set_attr(JITFunction, "__call__", _call)
        patches.set_attr(interpreter.InterpretedFunction, "__call__", _call)
        # Triton 3.6 converts an array of one entry in a way that NumPy has withdrawn.
        patches.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        # This check triples the cost of integer arithmetic, and only reports in debug mode.
        unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)
        patches.set_attr(builder, "options", unchecked)
        patches.set_attr(builder, "create_dot", _create_dot)
        for patch in shortcuts():
            patches.set_attr(*patch)
        changed = {(id(owner), name): (owner, name) for owner, name, _ in patches._changes}
        return [(owner, name, vars(owner)[name]) for owner, name in changed.values()]
    finally:
        patches.restore()


def _create_dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    product = dot_by_rows(a.data, b.data, total.data.dtype)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def _call(kernel: Any, *args: Any, **named: Any) -> Any:
    return _rewritten(kernel.fn)(*args, **named)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()
