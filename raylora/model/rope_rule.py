"""How a sequence's length decides its RoPE frequencies, and so which KV it can reuse."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RopeRule:
    kind: Literal["fixed", "longrope", "dynamic"] = "fixed"
    threshold: int = 0

    def length(self, prompt_len: int, total_len: int) -> int:
        """0 for the usual frequencies. KV is valid only under the value it was computed with.

        longrope changes every position's frequencies once the sequence passes the threshold.
        dynamic sets the prompt's by the prompt's length, and each later token's by its own.
        """
        if self.kind == "longrope" and total_len > self.threshold:
            return self.threshold + 1
        if self.kind == "dynamic" and prompt_len > self.threshold:
            return prompt_len
        return 0
