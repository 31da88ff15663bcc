"""The GPU benchmark's rows, and the time that the card's measured rates would allow for them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.gpu_models import RANK, block_linears, config_of, skeleton, task_of


class Case(NamedTuple):
    adapters: int
    # How rows pick one.
    mix: str = "uniform"
    sampled: bool = False

    def __str__(self) -> str:
        return (
            f"{self.adapters}" + f" {self.mix}" * (self.mix != "uniform") + " top-p" * self.sampled
        )


@dataclass(frozen=True)
class Scale:
    models: tuple[str, ...]
    rows: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    embedded_rows: int
    embedded_tokens: tuple[int, int]
    # The most telling first, in case time runs out. Each comes after its adapter-free baseline.
    cases: tuple[Case, ...]
    seats: int
    # For the card's rates, and the steps and kernels timed alone.
    matmul_size: int
    copy_bytes: int
    prefill_tokens: int


FULL = Scale(
    models=("bert", "qwen3-0.6b", "llama-8b"),
    rows=1024,
    prompt_tokens=(128, 1024),
    output_tokens=(32, 256),
    embedded_rows=32768,
    embedded_tokens=(32, 256),
    cases=(
        *(Case(0), Case(64), Case(1000), Case(0, sampled=True), Case(64, sampled=True)),
        *(Case(1000, "zipf"), Case(1)),
    ),
    seats=256,
    matmul_size=8192,
    copy_bytes=1 << 30,
    prefill_tokens=8192,
)
TOY = Scale(
    models=("toy-bert", "toy"),
    rows=4,
    prompt_tokens=(3, 9),
    output_tokens=(2, 4),
    embedded_rows=4,
    embedded_tokens=(3, 9),
    cases=(Case(0), Case(2), Case(9, "zipf"), Case(0, sampled=True)),
    seats=4,
    matmul_size=64,
    copy_bytes=1 << 20,
    prefill_tokens=18,
)


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    # 0 for a row to embed.
    output_tokens: int
    adapter: str | None
    sampled: bool = False

    @property
    def counted_tokens(self) -> int:
        return self.output_tokens or len(self.prompt)

    @property
    def sampling(self) -> dict:
        """The same keywords for raylora and for vLLM."""
        drawn = {"temperature": 0.8, "top_p": 0.95} if self.sampled else {"temperature": 0}
        return drawn | {"max_tokens": self.output_tokens, "ignore_eos": True}


@dataclass(frozen=True)
class Rates:
    bytes_per_second: float
    flops_per_second: float

    def seconds(self, moved_bytes: float, flops: float) -> float:
        return max(moved_bytes / self.bytes_per_second, flops / self.flops_per_second)


def make_rows(scale: Scale, model: str, adapters: list[str], case: Case, seed: int) -> list[Row]:
    """Only the token ids depend on `seed`: each run is the same work, and none is cached."""
    rng, embeds = np.random.default_rng(0), task_of(model) == "embed"
    count = scale.embedded_rows if embeds else scale.rows
    lengths = scale.embedded_tokens if embeds else scale.prompt_tokens
    prompts = rng.integers(*lengths, count, endpoint=True)
    outputs = rng.integers(*scale.output_tokens, count, endpoint=True) * (not embeds)
    choices = adapters or [None]
    odds = 1 / np.arange(1, len(choices) + 1) if case.mix == "zipf" else np.ones(len(choices))
    picks = rng.choice(len(choices), count, p=odds / odds.sum())
    ids = np.random.default_rng(seed).integers(0, config_of(model).vocab_size, prompts.sum())
    return [
        Row(prompt.tolist(), int(output), choices[pick], case.sampled)
        for prompt, output, pick in zip(
            np.split(ids, prompts.cumsum()[:-1]), outputs, picks, strict=True
        )
    ]


def roofline_seconds(model: str, rows: list[Row], seats: int, rates: Rates, itemsize: int) -> float:
    """Prefill at the matmul rate, then full decode steps with each adapter's rows together."""
    modules = skeleton(model)
    config, linears = modules.config, block_linears(modules).values()
    weights = sum(width * depth for width, depth in linears)
    head = config.vocab_size * config.hidden_size
    used = len({row.adapter for row in rows} - {None})
    adapter = sum(RANK * (width + depth) for width, depth in linears) if used else 0
    prompts = np.array([len(row.prompt) for row in rows], float)
    if task_of(model) == "embed":
        attention = 4 * config.num_hidden_layers * config.hidden_size * (prompts**2).sum()
        return rates.seconds(0, 2 * (weights + adapter) * prompts.sum() + attention)

    per_head = 2 * config.num_hidden_layers * config.head_dim
    decoded = np.array([row.output_tokens - 1 for row in rows], float)
    prefill_flops = 2 * (weights + adapter) * prompts.sum() + 2 * head * len(rows)
    prefill_flops += per_head * config.num_attention_heads * (prompts**2).sum()
    keys_read = (decoded * (prompts + (decoded + 1) / 2)).sum()
    adapters_per_step = max(1, used * seats / len(rows))
    entries = decoded.sum() / seats * (weights + head + adapter * adapters_per_step)
    entries += keys_read * per_head * config.num_key_value_heads
    decode_flops = 2 * (weights + head + adapter) * decoded.sum()
    return rates.seconds(0, prefill_flops) + rates.seconds(entries * itemsize, decode_flops)
