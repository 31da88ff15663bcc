"""Measures the card's copy and matmul rates, and each kernel alone against its own roofline."""

import time
from functools import partial

import numpy as np
import torch

from benchmarks.gpu_models import RANK, config_of
from benchmarks.gpu_workload import Rates, Scale
from raylora.kernels.operands import (
    ABSENT,
    BANK_ALIGNMENT,
    AttentionOptions,
    AttentionShape,
    Column,
    Segments,
    Sequences,
    Site,
)
from raylora.kernels.triton.backend import TritonKernels

_BLOCK_SIZE = 16


def seconds_of(call, device) -> float:
    """On a GPU, the median of many calls, each from a cold L2 cache."""
    if device.type == "cuda":
        from triton.testing import do_bench

        return do_bench(call, warmup=5, rep=25, return_mode="median") / 1000
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_rates(scale: Scale, device, dtype) -> Rates:
    source, target = torch.zeros((2, scale.copy_bytes), dtype=torch.uint8, device=device)
    # Random, since a card multiplies zeros faster.
    a, b = torch.randn((2, scale.matmul_size, scale.matmul_size), dtype=dtype, device=device)
    return Rates(
        2 * scale.copy_bytes / seconds_of(lambda: target.copy_(source), device),
        2 * scale.matmul_size**3 / seconds_of(lambda: a @ b, device),
    )


class KernelTimer:
    """Each launch that the backend makes for a call is repeated alone, with the same arguments."""

    def __init__(self, model: str, scale: Scale, rates: Rates, device, dtype) -> None:
        self._config = config_of(model)
        self._scale = scale
        self._rates = rates
        self._kernels = TritonKernels(device, dtype)
        self._results: list[dict] = []

    def run(self) -> list[dict]:
        scale = self._scale
        prompt = sum(scale.prompt_tokens) // 2
        prompts = scale.prefill_tokens // prompt
        for adapters in (1, scale.seats // 2, scale.seats):
            self._lora(f"decode, {adapters} adapters", adapters, scale.seats // adapters)
        self._lora(f"prefill, {prompts} adapters", prompts, prompt)
        self._attention("prefill", prompts, new=prompt, cached=0)
        self._attention("decode", scale.seats, new=1, cached=prompt)
        self._attention("decode, one long context", 1, new=1, cached=4 * scale.prefill_tokens)
        self._pointwise("decode", scale.seats)
        self._pointwise("prefill", scale.prefill_tokens)
        return self._results

    def _noise(self, *shape):
        return torch.randn(shape, dtype=self._kernels.dtype, device=self._kernels.device)

    def _time(self, case: str, call, **work) -> None:
        """`work` gives each kernel's (entries moved, FLOPs)."""
        kernels, launches = self._kernels, []
        launch = kernels.launch
        kernels.launch = lambda kernel, *args, **named: launches.append((kernel, args, named))
        try:
            call()
        finally:
            kernels.launch = launch
        for kernel, args, named in launches:
            name = kernel.fn.__name__
            seconds = seconds_of(partial(launch, kernel, *args, **named), kernels.device)
            entries, flops = work[name]
            roofline = self._rates.seconds(entries * kernels.dtype.itemsize, flops)
            timing = {"microseconds": 1e6 * seconds, "share_of_roofline": roofline / seconds}
            self._results.append({"kernel": name, "case": case, **timing})

    def _lora(self, case: str, adapters: int, run: int) -> None:
        kernels, config = self._kernels, self._config
        hidden, inner, rows = config.hidden_size, config.intermediate_size, adapters * run
        q, kv = (
            n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
        )
        sites = {
            "qkv": (hidden, (q, kv, kv)),
            "gate_up": (hidden, (inner, inner)),
            "down": (inner, (hidden,)),
        }
        for name, (depth, widths) in sites.items():
            a_size, b_size = RANK * depth * len(widths), RANK * sum(widths)
            table = np.full((len(widths), len(Column)), ABSENT)
            table[:, Column.RANK] = RANK
            table[:, Column.A] = RANK * depth * np.arange(len(widths))
            table[:, Column.B] = a_size + RANK * (np.cumsum(widths) - widths)
            weights = (self._noise(a_size + b_size) * 0.01).cpu()
            room = weights.nbytes + -weights.nbytes % BANK_ALIGNMENT
            bank = kernels.new_bank(adapters, len(widths), adapters * room)
            for slot in range(adapters):
                bank.place(slot, slot * room, weights, table)
            slots = np.arange(adapters, dtype=np.int32)
            plan = kernels.plan_lora(Segments(np.full_like(slots, run), slots), bank)
            x, base = self._noise(rows, depth), self._noise(sum(widths), depth)
            self._time(
                f"{case}, {name}",
                partial(kernels.pack(base).linear, x, None, Site(0, widths), plan),
                lora_shrink=(rows * depth + adapters * a_size, 2 * rows * a_size),
                lora_expand=(2 * rows * sum(widths) + adapters * b_size, 2 * rows * b_size),
            )

    def _attention(self, case: str, spans: int, new: int, cached: int) -> None:
        kernels, config = self._kernels, self._config
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        dim, blocks = config.head_dim, (cached + new) // _BLOCK_SIZE + 1
        shape = AttentionShape(heads, kv_heads, dim)
        cache = kernels.new_cache(shape, spans * blocks, _BLOCK_SIZE)
        cache.keys.normal_()
        cache.values.normal_()
        tables = np.random.default_rng(0).permutation(spans * blocks).astype(np.int32)
        lengths = (np.full(spans, length, np.int32) for length in (new, cached))
        sequences = Sequences(*lengths, tables.reshape(spans, blocks))
        plan = kernels.plan_attention(sequences, shape)
        q, k, v = (self._noise(spans * new, n, dim) for n in (heads, kv_heads, kv_heads))
        options = AttentionOptions(dim**-0.5, causal=True, window=0, softcap=0.0)
        keys_seen = cached + (new + 1) / 2
        self._time(
            case,
            partial(kernels.attention, q, k, v, cache, plan, options),
            write_kv=(4 * k.numel(), 0),
            paged_attention=(
                2 * q.numel() + 2 * spans * (cached + new) * kv_heads * dim,
                4 * q.numel() * keys_seen,
            ),
            merge_attn_states=(2 * len(plan.decode) * heads * dim + q.numel(), 0),
        )

    def _pointwise(self, case: str, rows: int) -> None:
        kernels, config = self._kernels, self._config
        x, weight = self._noise(rows, config.hidden_size), self._noise(config.hidden_size)
        norm = partial(kernels.rms_norm, x, weight, 1e-5, 0.0)
        self._time(case, norm, rms_norm=(2 * x.numel(), 0))
        x = self._noise(rows, 2 * config.intermediate_size)
        self._time(case, partial(kernels.act_and_mul, x, "silu"), act_and_mul=(1.5 * x.numel(), 0))
        x = self._noise(rows, config.num_attention_heads, config.head_dim)
        angles = self._noise(rows, config.head_dim)
        rope = partial(kernels.rope, x, angles.cos(), angles.sin())
        self._time(case, rope, rope=(2 * x.numel() + 2 * angles.numel(), 0))
