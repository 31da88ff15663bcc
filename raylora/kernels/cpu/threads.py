"""Runs a compiled kernel on several threads.

The threads are torch's own OpenMP team where it has one. A second pool would spin on the cores
that the first one needs, between every torch op and the kernel after it.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from numba import cfunc, types

from raylora.kernels.openmp import parallel_entry

# A kernel's arguments are int64s at one address: two shared counters, the thread count, its own.
WORKERS, TASKS, THREADS, FIRST = 0, 8, 2, 3
_MOST_ARGUMENTS = 40

# Numba checks only a kernel's own file before reusing its compiled code, so this joins its name.
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]


def kernel(function: Callable[[int], None]) -> Any:
    """Compile `function(arguments)`, which every thread calls, and keep it on disk if allowed."""
    function.__qualname__ += f"_{_SOURCES}"
    try:
        return cfunc(types.void(types.int64), cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # No folder to cache in.
        return cfunc(types.void(types.int64), error_model="numpy")(function)


def bits(value: float) -> int:
    """A float32 as an integer argument."""
    return struct.unpack("<i", struct.pack("<f", value))[0]


class Team:
    """For one calling thread at a time."""

    def __init__(self, openmp: bool = True) -> None:
        self._parallel: Any = parallel_entry() if openmp else None
        self._pool = None if self._parallel else ThreadPoolExecutor(256, "raylora-kernel")
        self._arguments = (ctypes.c_int64 * _MOST_ARGUMENTS)()
        self._address = ctypes.addressof(self._arguments)
        self._writers = [struct.Struct(f"{count}q").pack_into for count in range(_MOST_ARGUMENTS)]

    def run(self, compiled: Any, threads: int, *arguments: int) -> None:
        self._writers[FIRST + len(arguments)](self._arguments, 0, 0, 0, threads, *arguments)
        if threads == 1:
            compiled.ctypes(self._address)
        elif self._pool is None:
            self._parallel(compiled.address, self._address, threads, 0)
        else:
            others = [self._pool.submit(compiled.ctypes, self._address) for _ in range(threads - 1)]
            compiled.ctypes(self._address)
            for other in others:
                other.result()
