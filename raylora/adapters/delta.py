"""What an adapter does to one module, free of any file format."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ModuleDelta:
    """In order: `weight` and `bias` replace the base's; `rows` replace those of `token_ids`;
    `scale * b @ a` is added to the weight and `scale * lora_bias` to the bias; and each output
    feature's weights are rescaled to the length in `magnitude` (DoRA).

    A linear's weight is [out, in] and an embedding's [tokens, width].
    """

    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    rows: torch.Tensor | None = None
    token_ids: tuple[int, ...] = ()
    a: torch.Tensor | None = None
    b: torch.Tensor | None = None
    scale: float = 0.0
    lora_bias: torch.Tensor | None = None
    magnitude: torch.Tensor | None = None
    # The weight is a frozen copy that PEFT saved along, and so is usually the base's own.
    frozen: bool = False

    @property
    def rank(self) -> int:
        return 0 if self.a is None else len(self.a)

    @property
    def lora_has_effect(self) -> bool:
        if self.a is None or self.b is None or self.scale == 0:
            return False
        shifts = self.lora_bias is not None and bool(self.lora_bias.any())
        return shifts or bool(self.b.any() and self.a.any())
