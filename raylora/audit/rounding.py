"""How far `quantization="int8"` moves rows from the exact reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from raylora.audit.probes import Probe, Values


@dataclass(frozen=True)
class Rounding:
    # Of the differences in all compared values.
    largest: float
    mean: float
    # embed: the lowest of the rows' cosines.
    cosine: float | None
    # Among greedy tokens, labels or choices: how many there are, and how many the reference shares.
    decisions: int
    same_decisions: int


def rounding_of(probes: Sequence[Probe], exact: Sequence[Values], embeds: bool) -> Rounding | None:
    """None if the values have no `gaps`."""
    rows = list(zip(probes, exact, strict=True))
    if (sizes := gaps([probe.values for probe in probes], exact)) is None:
        return None
    cosine = None
    if embeds:
        pairs = ((probe.values["data"], own["data"]) for probe, own in rows)
        cosine = min(float(F.cosine_similarity(*pair, dim=-1).min()) for pair in pairs)
    same = [
        ours == theirs
        for probe, own in rows
        for ours, theirs in zip(_picks(probe, probe.values), _picks(probe, own), strict=True)
    ]
    return Rounding(float(sizes.max()), float(sizes.mean()), cosine, len(same), sum(same))


def gaps(first: Sequence[Values], second: Sequence[Values]) -> torch.Tensor | None:
    """The size of each difference. None if the shapes differ, or a value is not finite."""
    pairs = [(a[name], b[name]) for a, b in zip(first, second, strict=True) for name in a]
    if any(a.shape != b.shape for a, b in pairs):
        return None
    sizes = torch.cat([(a - b).flatten() for a, b in pairs]).abs()
    return sizes if sizes.isfinite().all() else None


def _picks(probe: Probe, values: Values) -> Iterator[int]:
    if probe.candidates:
        steps = torch.tensor([step for step, _ in probe.candidates])
        yield from (int(values["logprobs"][steps == step].argmax()) for step in steps.unique())
    elif probe.labels:
        yield from torch.atleast_2d(values["logits"]).argmax(dim=1).tolist()
    elif "choice_logprobs" in values:
        yield int(values["choice_logprobs"].argmax())
