"""Where a prompt's images lie among its tokens, and so which features each step is given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from raylora.errors import RequestError
from raylora.model.step import ImageTokens, Spans


@dataclass(frozen=True, eq=False)
class EncodedImage:
    # Of its content, the processor's settings and the tower's weights.
    key: bytes
    # These three are as in `Processed`.
    replacement: str
    tokens: int
    grid: tuple[int, int] | None
    # As `ImageTokens.features`.
    features: torch.Tensor


class _Run(NamedTuple):
    """Tokens `start:stop`, which hold an image's features from `first` on."""

    start: int
    stop: int
    image: EncodedImage
    first: int


class PromptImages:
    """It never changes, so a request's samples share one."""

    def __init__(
        self, token_ids: list[int], images: Sequence[EncodedImage], feature_id: int, whole: bool
    ) -> None:
        """With `whole`, a run's tokens see each other, and so must be computed in one step."""
        places = np.flatnonzero(np.equal(token_ids, feature_id))
        counts = [image.features.shape[1] for image in images]
        if len(places) != sum(counts):
            raise RequestError(
                f"the images take {sum(counts):,} tokens, and the prompt has {len(places):,} for "
                "them; truncation cannot cut an image, so shorten the text, or make the images "
                "smaller with mm_processor_kwargs"
            )
        self._whole = whole
        self._runs: list[_Run] = []
        # By the position of each image's first token.
        self.keys: dict[int, bytes] = {}
        for image, own in zip(images, np.split(places, np.cumsum(counts)[:-1]), strict=True):
            self.keys[int(own[0])] = image.key
            firsts = [0, *(np.flatnonzero(np.diff(own) > 1) + 1).tolist()]
            for first, end in zip(firsts, [*firsts[1:], len(own)], strict=True):
                self._runs.append(_Run(int(own[first]), int(own[end - 1]) + 1, image, first))
        self._offsets, self.shift = _mrope_offsets(self._runs)

    def step_end(self, stop: int) -> int:
        """The first place from `stop` on at which a step may end."""
        inside = (run.stop for run in self._runs if run.start < stop < run.stop)
        return next(inside, stop) if self._whole else stop

    def common_tokens(self, other: "PromptImages | None") -> float:
        """Where the first image starts that the two do not share."""
        differing = self.keys.items() ^ (other.keys if other else {}).items()
        return min((start for start, _ in differing), default=np.inf)

    def within(self, start: int, stop: int) -> Iterable[tuple[int, torch.Tensor]]:
        """The position and the features of each run's part among these tokens."""
        for run in self._runs:
            if (low := max(start, run.start)) < (high := min(stop, run.stop)):
                skipped = run.first - run.start
                yield low, run.image.features[:, low + skipped : high + skipped]

    def offsets(self, start: int, stop: int) -> np.ndarray:
        """As `Spans.position_offsets`, up to the last image's end. From there on it is `shift`."""
        return self._offsets[:, start:stop]


def with_images(
    spans: Spans, reading: Iterable[tuple[int, PromptImages | None]], shifts: np.ndarray
) -> Spans:
    """`reading` has the spans that may hold images, and `shifts` has every span's `shift`."""
    offsets = np.tile(shifts.repeat(spans.query_lens), (3, 1))
    firsts, runs, features = spans.query_lens.cumsum() - spans.query_lens, [], []
    for span, images in reading:
        if images is None:
            continue
        start, row = int(spans.cached_lens[span]), int(firsts[span])
        stop = start + int(spans.query_lens[span])
        own = images.offsets(start, stop)
        offsets[:, row : row + own.shape[1]] = own
        for position, part in images.within(start, stop):
            runs.append((span, row + position - start, part.shape[1]))
            features.append(part)
    tokens = ImageTokens(np.array(runs, np.int64), torch.cat(features, dim=1)) if runs else None
    return replace(spans, images=tokens, position_offsets=offsets if offsets.any() else None)


def _mrope_offsets(runs: list[_Run]) -> tuple[np.ndarray, int]:
    """An image's tokens count along its rows and columns, and text goes on from the highest."""
    offsets, shift = np.zeros((3, runs[-1].stop if runs[0].image.grid else 0), np.int32), 0
    for start, stop, image, _ in runs:
        if image.grid is None:
            continue
        if stop - start != image.features.shape[1]:
            raise RequestError("an image's tokens must stand together in prompt_token_ids")
        index = np.arange(stop - start)
        offsets[:, start:stop] += np.array([0 * index, *np.divmod(index, image.grid[1])]) - index
        shift += max(image.grid) - len(index)
        offsets[:, stop:] = shift
    return offsets, shift
