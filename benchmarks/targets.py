"""The CPU targets, and the one table that says which are met."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

GIB = 1 << 30
INT8, NO_ADAPTERS = "raylora, int8", "raylora, no adapters"
INVARIANT = "raylora, batch-invariant"
ONNX, ONNX_INT8 = "ONNX Runtime, no adapters", "ONNX Runtime int8, no adapters"

# (workload, contender, the one it is divided by, the least ratio)
_RATIOS = [
    ("generate", "raylora", "before", 1.25),
    ("generate", "raylora", NO_ADAPTERS, 0.92),
    ("generate", INT8, "raylora", 1.5),
    ("generate", "raylora", "PEFT baseline", 6.0),
    ("generate", "raylora", "vLLM", 2.5),
    ("generate", NO_ADAPTERS, "vLLM, no adapters", 1.0),
    ("embed", "raylora", "before", 1.2),
    ("embed", "raylora", ONNX, 1.0),
    ("embed", INT8, "raylora", 2.0),
    ("embed", INT8, ONNX_INT8, 1.0),
    ("embed", "raylora", "PEFT baseline", 1.6),
    ("tenants", "raylora", "raylora, sorted rows", 0.9),
    ("sweep", "raylora", "raylora, no prefix cache", 4.0),
    ("hybrid", "raylora", "PEFT baseline", 4.0),
    ("hybrid", "raylora", NO_ADAPTERS, 0.8),
    ("experts", "raylora", "PEFT baseline", 4.0),
    ("experts", "raylora", NO_ADAPTERS, 0.8),
    *((name, INVARIANT, "raylora", 0.95) for name in ("generate", "embed", "hybrid", "experts")),
]
_MOST_GIB = {"generate": 1.5, "embed": 2.5}
LEAST_INT8_COSINE, MOST_INT8_PERPLEXITY = 0.99, 1.02


class Target(NamedTuple):
    what: str
    measured: float
    bound: float
    at_most: bool = False

    @property
    def is_met(self) -> bool:
        return self.measured <= self.bound if self.at_most else self.measured >= self.bound


def targets_of(workload: str, figures: dict[str, Any], avx2: bool) -> Iterator[Target]:
    """`figures` has a rate and a peak for each contender that ran.

    A CPU that is held to 8-float vectors need only be no slower than before.
    """
    ratios = [(workload, "raylora", "before", 1.0)] if avx2 else _RATIOS
    name = f"{workload}, AVX2" if avx2 else workload
    for own, ours, other, least in ratios:
        if own == workload and {ours, other} <= figures.keys():
            ratio = figures[ours]["rate"] / figures[other]["rate"]
            yield Target(f"{name}: {ours} / {other}", ratio, least)
    peak = figures["raylora"]["peak_bytes"]
    if workload in _MOST_GIB:
        yield Target(f"{name}: peak GiB", peak / GIB, _MOST_GIB[workload], at_most=True)
    if "before" in figures:
        ratio = peak / figures["before"]["peak_bytes"]
        yield Target(f"{name}: peak / before's", ratio, 1.0, at_most=True)


def print_targets(targets: Sequence[Target]) -> None:
    width = max((len(target.what) for target in targets), default=0)
    print("\ntargets")
    for target in targets:
        bound = f"at {'most ' if target.at_most else 'least'} {target.bound:<5}"
        verdict = "met" if target.is_met else "UNMET"
        print(f"  {target.what:<{width}}{target.measured:9.3f}   {bound} {verdict}")
