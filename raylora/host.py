"""The cores and the memory that this machine or container can give."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# (limit, usage, the statistic for page cache that can be dropped) in cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)


def host_budget(share: float, cgroup: Path = _CGROUP) -> int:
    """`share` of the memory that is available to this machine or container."""
    available = psutil.virtual_memory().available
    for limit, usage, statistics, droppable in _CGROUP_FILES:
        try:
            words = (cgroup / statistics).read_text().split()
            used = int((cgroup / usage).read_text()) - int(words[words.index(droppable) + 1])
            available = min(available, int((cgroup / limit).read_text()) - used)
        except (OSError, ValueError):  # Not this version, or the limit is "max".
            continue
    return int(max(available, 0) * share)


def usable_cpus(cgroup: Path = _CGROUP) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = (cgroup / "cpu.max").read_text().split()
        return min(cpus, max(1, int(quota) // int(period)))
    except (OSError, ValueError):
        return cpus


def share_of_cores(part: int, parts: int, each: int) -> set[int] | None:
    """Where `parts` users of `each` threads fill this process's cores, one user's. Else None."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return set(cores[part * each :][:each]) if len(cores) == parts * each else None


def keep_thread_on(cores: set[int] | None) -> None:
    """The calling thread, and those that it starts."""
    if cores:
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setaffinity(0, cores)


def gpus_on_node() -> int:
    """From the driver, since Ray hides the other actors' GPUs from torch."""
    return max(1, len(list(Path("/proc/driver/nvidia/gpus").glob("*"))))


def trim_allocator() -> None:
    """glibc keeps freed memory per thread, which can add up to several times the budget."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
