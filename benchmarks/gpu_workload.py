"""The GPU benchmark's rows, and the time that the card's measured rates would allow for them."""

from dataclasses import dataclass

import numpy as np

from benchmarks.gpu_models import RANK, block_linears, skeleton


@dataclass(frozen=True)
class Scale:
    models: tuple[str, ...]
    rows: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    # (adapters, how rows pick one). The most telling first, in case time runs out.
    mixes: tuple[tuple[int, str], ...]
    seats: int
    # For the card's rates and the kernels timed alone.
    matmul_size: int
    copy_bytes: int
    prefill_tokens: int


FULL = Scale(
    models=("llama-8b", "qwen3-0.6b"),
    rows=1024,
    prompt_tokens=(128, 1024),
    output_tokens=(32, 256),
    mixes=(
        (0, "uniform"),
        (64, "uniform"),
        (1000, "uniform"),
        (1000, "zipf"),
        (64, "zipf"),
        (1, "uniform"),
    ),
    seats=256,
    matmul_size=8192,
    copy_bytes=1 << 30,
    prefill_tokens=8192,
)
TOY = Scale(
    models=("toy",),
    rows=4,
    prompt_tokens=(3, 9),
    output_tokens=(2, 4),
    mixes=((0, "uniform"), (3, "uniform"), (9, "zipf")),
    seats=4,
    matmul_size=64,
    copy_bytes=1 << 20,
    prefill_tokens=18,
)


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    output_tokens: int
    adapter: str | None


@dataclass(frozen=True)
class Rates:
    bytes_per_second: float
    flops_per_second: float

    def seconds(self, moved_bytes: float, flops: float) -> float:
        return max(moved_bytes / self.bytes_per_second, flops / self.flops_per_second)


def make_rows(scale: Scale, vocab_size: int, adapters: list[str], mix: str, seed: int) -> list[Row]:
    """Only the token ids depend on `seed`: each run is the same work, and none is cached."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(*scale.prompt_tokens, scale.rows, endpoint=True)
    outputs = rng.integers(*scale.output_tokens, scale.rows, endpoint=True)
    choices = adapters or [None]
    odds = 1 / np.arange(1, len(choices) + 1) if mix == "zipf" else np.ones(len(choices))
    picks = rng.choice(len(choices), scale.rows, p=odds / odds.sum())
    ids = np.random.default_rng(seed)
    return [
        Row(ids.integers(0, vocab_size, prompt).tolist(), int(output), choices[pick])
        for prompt, output, pick in zip(prompts, outputs, picks, strict=True)
    ]


def roofline_seconds(model: str, rows: list[Row], seats: int, rates: Rates, itemsize: int) -> float:
    """Prefill at the matmul rate, then full decode steps with each adapter's rows together."""
    modules = skeleton(model)
    config, linears = modules.config, block_linears(modules).values()
    weights = sum(width * depth for width, depth in linears)
    head = config.vocab_size * config.hidden_size
    used = len({row.adapter for row in rows} - {None})
    adapter = sum(RANK * (width + depth) for width, depth in linears) if used else 0
    per_head = 2 * config.num_hidden_layers * config.head_dim

    prompts = np.array([len(row.prompt) for row in rows], float)
    decoded = np.array([row.output_tokens - 1 for row in rows], float)
    prefill_flops = 2 * (weights + adapter) * prompts.sum() + 2 * head * len(rows)
    prefill_flops += per_head * config.num_attention_heads * (prompts**2).sum()
    keys_read = (decoded * (prompts + (decoded + 1) / 2)).sum()
    adapters_per_step = max(1, used * seats / len(rows))
    entries = decoded.sum() / seats * (weights + head + adapter * adapters_per_step)
    entries += keys_read * per_head * config.num_key_value_heads
    decode_flops = 2 * (weights + head + adapter) * decoded.sum()
    return rates.seconds(0, prefill_flops) + rates.seconds(entries * itemsize, decode_flops)
