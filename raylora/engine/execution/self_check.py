"""Start-up checks for a GPU: the kernels against plain torch, and a replay against an eager step.

A card, a driver or a compiler that raylora has never met must not give wrong rows silently. Each
check returns what is wrong, or None. Running them also compiles the kernels before the first row.
"""

from collections.abc import Iterator

import numpy as np
import torch

from raylora.adapters.adapter import BASE, Adapter
from raylora.adapters.layout import LM_HEAD
from raylora.adapters.pool import AdapterPool, Lease
from raylora.engine.execution.forward import EagerForward, Forward
from raylora.engine.sizing import Sizes
from raylora.kernels.interface import (
    ABSENT,
    BASE_SLOT,
    AttentionOptions,
    Column,
    Kernels,
    KVShape,
    Segments,
    Sequences,
    Site,
)
from raylora.kernels.reference import ReferenceKernels
from raylora.kernels.triton.attention import MIN_SPLIT_KEYS
from raylora.kernels.triton.lora import MAX_SHORT_ROWS
from raylora.model.description import ModelDescription
from raylora.model.packed import PackedModel
from raylora.model.step import Span

Results = Iterator[tuple[str, torch.Tensor]]


def kernel_fault(kernels: Kernels, model: ModelDescription, block_size: int) -> str | None:
    """Every kernel, at this model's shapes, against the reference in float32."""
    reference = ReferenceKernels(kernels.device, torch.float32)
    actual, expected = (
        _Probe(each, kernels.dtype, model, block_size).results() for each in (kernels, reference)
    )
    with torch.inference_mode():
        for (name, result), (_, wanted) in zip(actual, expected, strict=True):
            if fault := _difference(name, result, wanted, kernels.dtype):
                return fault
    return None


def replay_fault(graphs: Forward, model: PackedModel, sizes: Sizes) -> str | None:
    """One decode step of an adapter's row and a base row. The bank and the cache must be unused."""
    pool, eager = AdapterPool(model.bank, sizes.slots), EagerForward(model)
    base = pool.acquire(BASE)
    assert base is not None
    # A bank too small for this one has no room for an adapter of any use.
    adapted = pool.acquire(_random_adapter(model))
    leases: list[Lease] = [adapted or base, base][: min(sizes.max_num_seqs, sizes.blocks)]
    cached = min(3, sizes.block_size - 1, sizes.max_model_len - 1)
    tokens = [token % model.layout.vocab_size for token in range(5, 6 + cached)]
    prefill = [Span(lease, tokens[:-1], 0, [block]) for block, lease in enumerate(leases)]
    decode = [Span(lease, tokens[-1:], cached, [block]) for block, lease in enumerate(leases)]
    try:
        with torch.inference_mode():
            if cached:
                eager.hidden(prefill, None)
            # First, so that it cannot lean on keys and values that the eager step wrote.
            replayed = graphs.hidden(decode, None)
            return _difference("a replay", replayed, eager.hidden(decode, None), replayed.dtype)
    finally:
        if adapted is not None:
            model.bank.clear(adapted.slot)


def _difference(
    name: str, actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype
) -> str | None:
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
    allowed = max(8 * torch.finfo(dtype).eps, 1e-3)
    return None if error <= allowed else f"{name} is off by {error:.1%}, over {allowed:.1%}"


def _random_adapter(model: PackedModel) -> Adapter:
    """Rank 1 on every slice of the blocks, all reading the same two vectors."""
    layout = model.layout
    slices = {index: name for name, index in layout.slices.items() if name != LM_HEAD}
    widest = max(max(layout.modules[name].shape) for name in slices.values())
    size = widest + -widest % 16
    table = np.full((len(layout.slices), len(Column)), ABSENT, np.int64)
    table[:, Column.RANK] = 0
    table[list(slices), : Column.GAIN] = (1, 0, size)
    weights = torch.randn(2, size, generator=torch.Generator().manual_seed(0))
    weights *= torch.tensor([[size**-0.5], [0.5]])
    flat = weights.flatten().to(model.kernels.dtype)
    return Adapter("self-check", flat, table, {}, layout.vocab_size, None, {})


class _Probe:
    """Runs one backend on seeded inputs that `precision` holds exactly."""

    def __init__(
        self, kernels: Kernels, precision: torch.dtype, model: ModelDescription, block_size: int
    ) -> None:
        self._kernels = kernels
        self._precision = precision
        self._model = model
        self._block_size = block_size
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def results(self) -> Results:
        yield from self._lora()
        yield from self._attention()
        yield from self._pointwise()

    def _noise(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._kernels.device)
        return (values * scale).to(self._precision).to(self._kernels.dtype)

    def _lora(self) -> Results:
        kernels, model = self._kernels, self._model
        depth = model.config.hidden_size
        widths = tuple(heads * model.head_dim for heads in (model.heads, *[model.kv_heads] * 2))
        # Each slice of each adapter reads its own stretch of one block of noise.
        ranks = np.array([[24, 24, 24], [3, 0, 16]])
        size = 24 * max(depth, *widths) + 16 * 3 * len(Column)
        bank = kernels.new_bank(2, 3, 4 * size * kernels.dtype.itemsize)
        for slot in range(2):
            table = 16 * np.arange(3 * len(Column), dtype=np.int64).reshape(3, -1)
            table[:, Column.RANK] = ranks[slot]
            if slot == 0:
                table[:, Column.GAIN :] = ABSENT
            bank.place(slot, self._noise(size, scale=(24 * depth) ** -0.25).cpu(), table)
        packed = kernels.pack(self._noise(sum(widths), depth, scale=depth**-0.5))
        for longest in (17, MAX_SHORT_ROWS):
            segments = Segments(_ints(1, 2, longest), _ints(0, BASE_SLOT, 1))
            x, plan = self._noise(3 + longest, depth), kernels.plan_lora(segments, bank)
            yield f"LoRA over {len(x)} rows", kernels.linear(x, packed, None, Site(0, widths), plan)

    def _attention(self) -> Results:
        kernels, model = self._kernels, self._model
        heads, kv_heads, dim = model.heads, model.kv_heads, model.head_dim
        options = AttentionOptions(dim**-0.5, model.family.decoder, window=0, softcap=0.0)
        steps = {"attention": Sequences(_ints(1, 70), _ints(0, 0), None)}
        cache = None
        if model.layout.task == "generate":
            # Long enough for decoding to split it.
            prompts = _ints(1, 2 * MIN_SPLIT_KEYS + 3)
            blocks = int(prompts[1]) // self._block_size + 1
            (cache,) = kernels.new_cache(KVShape(1, 2 * blocks, self._block_size, kv_heads, dim))
            tables = np.arange(2 * blocks, dtype=np.int32)[::-1].reshape(2, -1).copy()
            steps = {
                "prefill attention": Sequences(prompts, _ints(0, 0), tables),
                "decode attention": Sequences(_ints(1, 1), prompts, tables),
            }
        for name, sequences in steps.items():
            fused = self._noise(int(sequences.query_lens.sum()), heads + 2 * kv_heads, dim)
            q, k, v = fused.split([heads, kv_heads, kv_heads], dim=1)
            plan = kernels.plan_attention(sequences, heads, kv_heads)
            yield name, kernels.attention(q, k, v, cache, plan, options)

    def _pointwise(self) -> Results:
        kernels, model = self._kernels, self._model
        if not model.family.decoder:
            return
        width, dim = model.config.hidden_size, model.head_dim
        yield "RMS norm", kernels.rms_norm(self._noise(5, width), self._noise(width), 1e-5, 1.0)
        yield "SiLU gating", kernels.act_and_mul(self._noise(5, 2 * width), "silu")
        yield "GELU gating", kernels.act_and_mul(self._noise(5, 2 * width), "gelu_tanh")
        heads = self._noise(5, model.heads, dim)
        kernels.rope(heads, self._noise(5, dim), self._noise(5, dim))
        yield "RoPE", heads


def _ints(*values: int) -> np.ndarray:
    return np.array(values, np.int32)
