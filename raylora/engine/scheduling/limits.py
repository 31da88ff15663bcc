"""How large a step may be. That is halved when one runs out of memory, and grows back later."""

from dataclasses import dataclass, field

_STEPS_BEFORE_GROWING = 1000


@dataclass
class StepLimits:
    max_sequences: int
    max_tokens: int
    # Whether a prompt may be computed in pieces.
    chunked: bool
    # Whether sequences start strictly in the order of their arrival.
    in_order: bool = False
    tokens: int = field(init=False)
    _steps_since_change: int = field(init=False)

    def __post_init__(self) -> None:
        self.set_tokens(self.max_tokens)

    @property
    def shrunk(self) -> bool:
        return self.tokens < self.max_tokens

    @property
    def sequences(self) -> int:
        return min(self.max_sequences, self.tokens)

    def set_tokens(self, tokens: int) -> None:
        self.tokens, self._steps_since_change = max(1, min(tokens, self.max_tokens)), 0

    def count_step(self) -> None:
        self._steps_since_change += 1
        if self._steps_since_change >= _STEPS_BEFORE_GROWING:
            self.set_tokens(2 * self.tokens)
