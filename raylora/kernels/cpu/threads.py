"""Runs a compiled kernel on several threads.

The threads are torch's own OpenMP team where it has one. A second pool would spin on the cores
that the first one needs, between every torch op and the kernel after it.

Every thread calls `kernel(launch)`. At that address lie two shared counters, the number of
threads, and then the kernel's arguments: the fields of a NamedTuple, 8 bytes each. Further
NamedTuples may follow the first.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from llvmlite import binding, ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic

from raylora.kernels.cpu.simd import INT, compiled, integers, primitive, take_next
from raylora.kernels.openmp import parallel_entry

_HEADER_BYTES = 24
_LAUNCH_BYTES = 512
# Numba checks only a kernel's own file before reusing its compiled code, so this joins its name.
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]


def kernel(function: Callable[[int], None]) -> Any:
    """Compile `function(launch)`, and keep it on disk if allowed."""
    function.__qualname__ += f"_{_SOURCES}"
    try:
        return cfunc(types.void(types.int64), cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # No folder to cache in.
        return cfunc(types.void(types.int64), error_model="numpy")(function)


def emitted(name: str, emit: Callable[[Any, Any], None]) -> Any:
    """A `kernel` whose instructions are those of `emit(builder, argument)`."""
    body = primitive(types.void(types.int64))(lambda *given: emit(*given))
    # A copy with globals of its own. Numba would never find a closure's code in its cache.
    function = FunctionType(_run_body.__code__, globals() | {"_body": body})
    function.__qualname__ = name
    return kernel(function)


_body: Any = None


def _run_body(argument: int) -> None:
    _body(argument)


@intrinsic
def call_kernel(context: Any, address: Any, given: Any) -> Any:
    """Calls another `kernel` by its address, and gives it the address of these integers."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [INT]).as_pointer())
        fields = cgutils.alloca_once_value(builder, values[1])
        builder.call(function, [builder.ptrtoint(fields, INT)])
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(given))), generate


def linked(function: Callable[[int], None]) -> Any:
    """Compiles a `kernel` for others to call. They get its address by calling the result.

    Numba would compile a plain function anew into each of its callers, and each of theirs.
    """
    name, kept = f"raylora_{function.__name__}_{_SOURCES}", kernel(function)
    binding.add_symbol(name, kept.address)

    @primitive(types.int64())
    def address(builder: Any, kept: Any = kept) -> Any:
        shape = ir.FunctionType(ir.VoidType(), [INT])
        return builder.ptrtoint(cgutils.get_or_insert_function(builder.module, shape, name), INT)

    return address


@intrinsic
def arguments(context: Any, launch: Any, kind: Any) -> Any:
    """The launch's arguments as a `kind`, whose fields are int64 or float32."""
    fields = [
        types.float32 if is_float else types.int64 for is_float in _floats(kind.instance_class)
    ]
    result = types.BaseTuple.from_types(fields, kind.instance_class)

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        values = []
        for index, field in enumerate(fields):
            address = builder.add(given[0], INT(_HEADER_BYTES + 8 * index))
            pointer = builder.inttoptr(address, context.get_value_type(field).as_pointer())
            values.append(builder.load(pointer))
        return context.make_tuple(builder, result, values)

    return result(types.int64, kind), generate


@compiled
def next_worker(launch: int) -> int:
    """A number for the calling thread, from 0."""
    return take_next(launch)


@compiled
def next_task(launch: int) -> int:
    return take_next(launch + 8)


@compiled
def num_threads(launch: int) -> int:
    return integers(launch)[2]


@compiled
def next_rows(launch: int, rows: int) -> tuple[int, int]:
    """This thread's next share of the rows; (rows, rows) when none is left."""
    each = (rows + num_threads(launch) - 1) // num_threads(launch)
    first = min(rows, each * next_task(launch))
    return first, min(rows, first + each)


def _floats(kind: type) -> list[bool]:
    return [annotation is float for annotation in kind.__annotations__.values()]


@cache
def _writer(*kinds: type) -> Callable[..., None]:
    floats = [is_float for kind in kinds for is_float in _floats(kind)]
    fields = "".join("f4x" if is_float else "q" for is_float in floats)
    return struct.Struct(f"={fields}").pack_into


class Team:
    """For one calling thread at a time."""

    def __init__(self, openmp: bool = True) -> None:
        self._parallel: Any = parallel_entry() if openmp else None
        self._pool = None if self._parallel else ThreadPoolExecutor(256, "raylora-kernel")
        self._launch = (ctypes.c_int64 * (_LAUNCH_BYTES // 8))()
        self._address = ctypes.addressof(self._launch)

    def run(self, function: Any, threads: int, call: tuple[float, ...], *more: Any) -> None:
        """`more` are further NamedTuples."""
        _writer(type(call), *map(type, more))(self._launch, _HEADER_BYTES, *sum(more, call))
        self.again(function, threads)

    def again(self, function: Any, threads: int) -> None:
        """Runs another kernel on the last one's arguments."""
        self._launch[:3] = [0, 0, threads]
        if threads == 1:
            function.ctypes(self._address)
        elif self._pool is None:
            self._parallel(function.address, self._address, threads, 0)
        else:
            others = [self._pool.submit(function.ctypes, self._address) for _ in range(threads - 1)]
            function.ctypes(self._address)
            for other in others:
                other.result()
