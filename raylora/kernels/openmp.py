"""torch's own OpenMP runtime, where it has one."""

import ctypes
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch

_PAUSE_SOFT = 1
# Among a Linux process's flags.
_FORKED_WITHOUT_EXEC = 0x40


@cache
def _function(name: str, *argument_types: Any) -> Any:
    try:
        function = getattr(ctypes.CDLL(torch._C.__file__), name)
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = argument_types, None
    return function


def parallel_entry() -> Any:
    """`parallel(function, argument, threads, flags)`, or None."""
    pointer, number = ctypes.c_void_p, ctypes.c_uint
    return _function("GOMP_parallel", pointer, pointer, number, number)


def dismiss_team() -> None:
    """Ends the workers that torch keeps for the calling thread. Its next op starts new ones.

    Every thread that has run a parallel op has such a team. Once they outnumber the cores, even
    idle, libgomp makes all workers sleep between ops, and each kernel of a step must wake them.
    """
    pause = _function("omp_pause_resource_all", ctypes.c_int)
    if pause and not _came_through_fork():
        pause(_PAUSE_SOFT)


def _came_through_fork() -> bool:
    """Such a thread still counts its parent's workers as its own, and would wait for them."""
    if threading.get_native_id() != os.getpid():
        return False
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
