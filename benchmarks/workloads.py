"""The CPU workloads: which model, which adapters, and which rows."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# Prompts draw from these ids, which are ordinary tokens in both models.
_TOKEN_RANGE = (1000, 30000)


@dataclass(frozen=True)
class Row:
    token_ids: list[int]
    # 0 for embed.
    new_tokens: int
    # An index into the workload's adapters; None for the base model.
    adapter: int | None


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    task: str
    ranks: tuple[int, ...]
    engine_kwargs: dict[str, Any] = field(default_factory=dict)

    def rows(self, draw: int) -> list[Row]:
        """Draws have the same lengths and adapters, and new tokens: no cache can carry over."""
        shape, content = np.random.default_rng(0), np.random.default_rng([1, draw])

        def tokens(count: int) -> list[int]:
            return content.integers(*_TOKEN_RANGE, count).tolist()

        if self.name == "sweep":
            prefix = tokens(256)
            prompts = [prefix + tokens(16) for _ in range(24)]
            return [Row(prompt, 8, adapter) for prompt in prompts for adapter in range(4)]
        count = {"generate": 64, "embed": 1024, "tenants": 256}[self.name]
        odds = np.ones(len(self.ranks))
        if self.name == "tenants":
            odds /= np.arange(1, len(odds) + 1)
        adapters = shape.choice(len(odds), count, p=odds / odds.sum())
        if self.name == "embed":
            lengths = shape.lognormal(math.log(40), 0.8, count).clip(8, 256).astype(int)
            outputs = np.zeros(count, int)
        else:
            lengths, outputs = shape.integers(16, 129, count), shape.integers(8, 65, count)
        columns = zip(lengths, outputs.tolist(), adapters.tolist(), strict=True)
        return [Row(tokens(length), new, adapter) for length, new, adapter in columns]

    def warm_up_rows(self) -> list[Row]:
        """One short row for each adapter that the workload uses."""
        firsts = {row.adapter: row for row in reversed(self.rows(draw=0))}
        return [
            replace(row, token_ids=row.token_ids[:16], new_tokens=min(row.new_tokens, 2))
            for row in firsts.values()
        ]

    def work(self, rows: list[Row]) -> int:
        """What a rate counts: generated tokens, or embedded rows."""
        return sum(row.new_tokens for row in rows) or len(rows)

    def adapter_path(self, folder: Path, adapter: int) -> str:
        return str(folder / self.task / f"{adapter}-rank-{self.ranks[adapter]}")

    def write_adapters(self, folder: Path) -> None:
        """LoRA on every linear layer of the blocks: A ~ N(0, 1/in), B ~ N(0, 0.02^2), scale 1."""
        import torch
        from safetensors.torch import save_file

        linears = block_linears(self)
        prefix = "base_model.model.model" if self.task == "generate" else "base_model.model"
        for adapter, rank in enumerate(self.ranks):
            path = Path(self.adapter_path(folder, adapter))
            if path.exists():
                continue
            path.mkdir(parents=True)
            torch.manual_seed(adapter)
            tensors = {}
            for name, (width, depth) in linears.items():
                tensors[f"{prefix}.{name}.lora_A.weight"] = torch.randn(rank, depth) / depth**0.5
                tensors[f"{prefix}.{name}.lora_B.weight"] = torch.randn(width, rank) * 0.02
            save_file(tensors, path / "adapter_model.safetensors")
            config = {
                "peft_type": "LORA",
                "base_model_name_or_path": self.model,
                "task_type": "CAUSAL_LM" if self.task == "generate" else None,
                "r": rank,
                "lora_alpha": rank,
                "target_modules": sorted({".".join(name.split(".")[-2:]) for name in linears})
                if self.task == "embed"
                else sorted({name.split(".")[-1] for name in linears}),
            }
            (path / "adapter_config.json").write_text(json.dumps(config))


def block_linears(workload: Workload) -> dict[str, tuple[int, ...]]:
    """Each linear layer of the model's blocks, and its [out, in]."""
    from raylora.model.description import describe
    from raylora.tasks import TASKS

    layout = describe(workload.model, TASKS["embed"]).layout
    return {name: layout.modules[name].shape for name in layout.slices}


_TENANT_RANKS = tuple(np.random.default_rng(2).choice([4, 8, 16, 32, 64], 100).tolist())

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("generate", GENERATOR, "generate", (16,) * 16),
        Workload("embed", EMBEDDER, "embed", (16,) * 16),
        Workload("tenants", GENERATOR, "generate", _TENANT_RANKS, {"max_loras": 16}),
        Workload("sweep", GENERATOR, "generate", (16,) * 4),
    )
}
