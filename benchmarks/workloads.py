"""The CPU workloads: which model, which adapters, and which rows."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.random_models import SHAPES

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_GENERATOR = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# Prompts draw from these ids, which are ordinary tokens in every model.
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

    def within(self, folder: Path) -> "Workload":
        """A model with random weights lies in the run's folder."""
        return replace(self, model=str(folder / self.model)) if self.model in SHAPES else self

    def rows(self, draw: int) -> list[Row]:
        """Draws have the same lengths and adapters, and new tokens: no cache can carry over."""
        shape, content = np.random.default_rng(0), np.random.default_rng([1, draw])

        def tokens(count: int) -> list[int]:
            return content.integers(*_TOKEN_RANGE, count).tolist()

        if self.name == "sweep":
            prefix = tokens(256)
            prompts = [prefix + tokens(16) for _ in range(24)]
            return [Row(prompt, 8, adapter) for prompt in prompts for adapter in range(4)]
        count = {"embed": 1024, "tenants": 256}.get(self.name, 64)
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
        return str(
            folder / "adapters" / Path(self.model).name / f"{adapter}-rank-{self.ranks[adapter]}"
        )

    def write_adapters(self, folder: Path) -> None:
        """On the blocks' linear layers and experts: A ~ N(0, 1/in), B ~ N(0, 0.02^2), scale 1."""
        import torch
        from safetensors.torch import save_file

        shapes = block_linears(self)
        linears = {name: shape for name, shape in shapes.items() if len(shape) == 2}
        experts = {name: shape for name, shape in shapes.items() if len(shape) == 3}
        prefix = "base_model.model.model" if self.task == "generate" else "base_model.model"
        for adapter, rank in enumerate(self.ranks):
            path = Path(self.adapter_path(folder, adapter))
            if path.exists():
                continue
            path.mkdir(parents=True)
            torch.manual_seed(adapter)
            tensors = {}
            for name, (*count, width, depth) in (linears | experts).items():
                # PEFT wraps the experts once for each parameter, the first one innermost.
                key = name.replace("experts.gate_up_proj", "experts.base_layer")
                key, ranks = key.replace("experts.down_proj", "experts"), rank * math.prod(count)
                tensors[f"{prefix}.{key}.lora_A.weight"] = torch.randn(ranks, depth) / depth**0.5
                tensors[f"{prefix}.{key}.lora_B.weight"] = torch.randn(width, ranks) * 0.02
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
            if experts:
                config["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
            (path / "adapter_config.json").write_text(json.dumps(config))


def block_linears(workload: Workload) -> dict[str, tuple[int, ...]]:
    """Each linear layer of the model's blocks but the routers: [out, in], or [experts, ...]."""
    from raylora.model.description import describe
    from raylora.tasks import TASKS

    layout = describe(workload.model, TASKS["embed"]).layout
    return {
        name: layout.modules[name].shape for name in layout.slices if name not in layout.routers
    }


_TENANT_RANKS = tuple(np.random.default_rng(2).choice([4, 8, 16, 32, 64], 100).tolist())

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("generate", GENERATOR, "generate", (16,) * 16),
        Workload("embed", EMBEDDER, "embed", (16,) * 16),
        Workload("tenants", GENERATOR, "generate", _TENANT_RANKS, {"max_loras": 16}),
        Workload("sweep", GENERATOR, "generate", (16,) * 4),
        Workload("larger", LARGER_GENERATOR, "generate", (16,) * 16),
        Workload("hybrid", "qwen3.5-0.8b", "generate", (16,) * 16),
        Workload("experts", "small-moe", "generate", (16,) * 16),
    )
}
