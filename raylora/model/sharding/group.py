"""What the model asks of the ranks that it is divided among."""

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch

from raylora.kernels.select import Check
from raylora.model.sharding.cuts import Cut

T = TypeVar("T")


class Group:
    """A group of one. In a larger one, every rank makes the same calls in the same order."""

    rank, size = 0, 1

    def connect(self) -> None:
        """Comes before the first collective."""

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The ranks' sum, with the same bits on each. It may overwrite x."""
        return x

    def all_gather(self, x: torch.Tensor, columns: Cut) -> torch.Tensor:
        """[rows, all columns] from each rank's own."""
        return x

    def everyones(self, value: T) -> list[T]:
        """By rank. It passes between the hosts, and waits for no device."""
        return [value]

    def agree(self, value: object, what: str) -> None:
        """Raises on every rank unless all have the same value."""
        if self.size > 1 and any(other != value for other in self.everyones(value)):
            raise RuntimeError(f"the engine's ranks disagree on {what}")

    def together(self) -> AbstractContextManager[None]:
        """If one rank raises inside, all do. Whatever catches an error needs this within it."""
        return nullcontext()

    def jointly(self, check: Check) -> Check:
        """A start-up check that fails on every rank if it finds a fault on one."""
        return check


ALONE = Group()
