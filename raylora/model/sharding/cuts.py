"""How one axis of a tensor is shared out among ranks. Rank 0 never gets less than another."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

# Matmuls like widths that are a multiple of this. It gives way until a rank has several.
_WIDEST_UNIT, _UNITS_PER_RANK = 64, 8


@dataclass(frozen=True)
class Cut:
    # For each rank, the stretches that it holds, in order. Several ranks may hold the same.
    spans: tuple[tuple[range, ...], ...]
    # Whether it divides a linear's inputs, so that the ranks' outputs add up to the whole one.
    of_inputs: bool = False

    @property
    def total(self) -> int:
        return max(own[-1].stop for own in self.spans)

    def width(self, rank: int) -> int:
        return sum(map(len, self.spans[rank]))

    def repeats(self, rank: int) -> bool:
        """Whether an earlier rank holds the same."""
        return self.spans[rank] in self.spans[:rank]

    def times(self, width: int) -> "Cut":
        """From heads to their features."""
        wide = ([range(s.start * width, s.stop * width) for s in own] for own in self.spans)
        return Cut(tuple(map(tuple, wide)))

    def then(self, other: "Cut") -> "Cut":
        """For a fused projection, in which `other`'s features follow these."""
        start = self.total
        moved = ([range(s.start + start, s.stop + start) for s in own] for own in other.spans)
        return Cut(tuple((*own, *more) for own, more in zip(self.spans, moved, strict=True)))

    def as_inputs(self) -> "Cut":
        return Cut(self.spans, of_inputs=True)

    def ending_at(self, total: int) -> "Cut":
        """For an adapter's own vocabulary. The last rank has the tokens that it adds."""
        bounds = [*(min(own[0].start, total) for own in self.spans), total]
        return Cut(tuple((range(*each),) for each in pairwise(bounds)))

    def take(self, whole: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
        return take_spans(whole, axis, self.spans[rank])

    def join(self, parts: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
        """The reverse of `take`, from every rank's part."""
        pieces = {
            span.start: piece
            for own, part in zip(self.spans, parts, strict=True)
            for span, piece in zip(own, part.split([*map(len, own)], axis), strict=True)
        }
        return torch.cat([pieces[start] for start in sorted(pieces)], axis)


def take_spans(whole: torch.Tensor, axis: int, spans: Sequence[range]) -> torch.Tensor:
    """A copy, which touches no other part of `whole`."""
    return torch.cat([whole.narrow(axis, span.start, len(span)) for span in spans], axis)


class HeadCuts(NamedTuple):
    queries: Cut
    keys: Cut


class Cutter:
    """Makes cuts for `size` ranks, and notes how many ranks they could have been made for."""

    def __init__(self, size: int) -> None:
        self.size = size
        # By what there are that many of.
        self.limits: set[tuple[int, str]] = set()

    def features(self, count: int, what: str) -> Cut:
        self.limits.add((count, what))
        unit = _WIDEST_UNIT
        while unit > 1 and count < unit * _UNITS_PER_RANK * self.size:
            unit //= 2
        units = _shares(-(-count // unit), self.size)
        return Cut(tuple((range(s.start * unit, min(s.stop * unit, count)),) for s in units))

    def heads(self, heads: int, kv_heads: int, what: str) -> HeadCuts:
        """Whole groups to each rank. With too few, ranks divide a group and each hold its KV."""
        self.limits.add((heads, what))
        group = heads // kv_heads
        if kv_heads >= self.size:
            keys = Cut(tuple((share,) for share in _shares(kv_heads, self.size)))
            return HeadCuts(keys.times(group), keys)
        places = [
            (range(key * group + share.start, key * group + share.stop), range(key, key + 1))
            for key, ranks in enumerate(reversed(_shares(self.size, kv_heads)))
            for share in _shares(group, len(ranks))
        ]
        return HeadCuts(*(Cut(tuple((own[side],) for own in places)) for side in (0, 1)))


def _shares(count: int, parts: int) -> list[range]:
    each, extra = divmod(count, parts)
    bounds = accumulate((each + (part < extra) for part in range(parts)), initial=0)
    return [range(*pair) for pair in pairwise(bounds)]


class ModuleCuts(NamedTuple):
    """How one of transformers' modules is divided. Paths are relative to it."""

    # A child's outputs, rows or inputs; or the first axis of a bare parameter.
    cuts: dict[str, Cut]
    # Attributes that its code reads, each of which is to be the width of a rank's part.
    counts: dict[str, Cut]
