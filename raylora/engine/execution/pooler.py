"""From a step's token states to its prompts' results, in one call for each kind of head."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

import numpy as np
import torch

from raylora.kernels.transfer import Download
from raylora.model.heads.head import Pooling, PoolingHead, Prompts
from raylora.model.step import Spans
from raylora.outputs import PoolingOutput


def pool_step(
    hidden: torch.Tensor, spans: Spans, poolings: list[Pooling], head_in: Mapping[int, PoolingHead]
) -> Callable[[], list[PoolingOutput | None]]:
    """Only the returned function waits for the device. It gives None for what is not finite."""
    heads = [head_in[slot] for slot in spans.slots.tolist()]
    together: dict[tuple[Hashable, Pooling], list[int]] = defaultdict(list)
    for span, (head, pooling) in enumerate(zip(heads, poolings, strict=True)):
        together[head.kind, pooling].append(span)
    lengths = spans.query_lens.astype(np.int64)
    columns = np.stack([spans.slots, np.cumsum(lengths) - lengths, lengths])
    groups = []
    for (_, pooling), own in together.items():
        slots, starts, counts = columns[:, own]
        each = [heads[span] for span in own]
        groups.append(Prompts(pooling, each, slots, starts, counts, spans.token_ids))
    download = Download([prompts.heads[0].vectors(hidden, prompts) for prompts in groups])

    def read() -> list[PoolingOutput | None]:
        results: list[PoolingOutput | None] = [None] * len(heads)
        for own, prompts, tensor in zip(together.values(), groups, download.tensors(), strict=True):
            head, vectors = prompts.heads[0], tensor.numpy()
            with np.errstate(invalid="ignore"):  # Such rows are dropped below.
                outputs = head.outputs(vectors, prompts)
            finite = head.finite(vectors, prompts).tolist()
            for span, output, is_finite in zip(own, outputs, finite, strict=True):
                results[span] = output if is_finite else None
        return results

    return read
